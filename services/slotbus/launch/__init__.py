"""Running several parts of a pool from one command: `kafka`, `up` and `demo`."""
