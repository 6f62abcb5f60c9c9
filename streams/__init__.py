"""The application: the service on Kafka, replay, and the command line."""
