"""The reporter: one machine's heartbeats, and the processes that hold its slots."""
