"""Everything that speaks to Kafka. No other package imports Faust or aiokafka."""
