"""The state that is kept in Kafka: how it is committed, restored, followed and trimmed."""
