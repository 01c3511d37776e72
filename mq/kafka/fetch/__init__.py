"""Kafka's readers: records that the shards lend, and the offsets to read from."""
