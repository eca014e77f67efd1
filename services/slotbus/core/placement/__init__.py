"""Where a request goes: filter, rank, verify."""
