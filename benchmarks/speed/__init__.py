"""Speed, memory and latency of reweigh beside Faust, Quix Streams and Kafka Streams, on one broker in one run."""
