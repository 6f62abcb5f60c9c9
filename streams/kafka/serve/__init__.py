"""The Kafka side of `reweigh serve`. No request waits for anything here."""
