"""The models' adapters and the learning. Knows nothing of Kafka, Faust or files of events."""
