"""The HTTP API, the dashboard and the pool-wide metrics, over a read-only copy of the pool."""
