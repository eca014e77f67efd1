"""Diagnosing a set-up: this machine first, which needs no Kafka, then the pool."""
