"""The whole service on a private Kafka, on simulated card transactions."""
