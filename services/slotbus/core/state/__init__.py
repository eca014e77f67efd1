"""The state of a pool. Only decisions and node reports change it; all else reads it."""
