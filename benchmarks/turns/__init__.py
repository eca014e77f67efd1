"""The costliest turn of a leader, and how the cost of each operation grows with the pool."""
