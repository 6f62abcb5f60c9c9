"""What the commands ask of Kafka, with no worker needed."""
