"""Plumbing for Kafka and Faust, with no knowledge of events."""
