"""The real core in virtual time, with no Kafka."""
