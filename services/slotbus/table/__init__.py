"""The slot table: each node's heartbeat joined with its assignment, and whether it is alive.

`partition`, `node`, `inputs` and `totals` decide and do no I/O. The rest runs them under Faust.
"""
