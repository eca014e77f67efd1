"""Measuring a pool: real services, real Kafka, and a client that does little but count."""
