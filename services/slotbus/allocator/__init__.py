"""The allocator: one writes the ledger, and any number stand by.

`replica`, `leader`, `drafts` and `node_updates` are pure; `service` connects them to Kafka.
"""
