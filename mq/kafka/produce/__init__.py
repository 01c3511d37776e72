"""Kafka's producers: their ids, and their batches on the way to the shards."""
