"""A pool that secures itself: its certificates and credentials, and joining it."""
