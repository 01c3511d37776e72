"""The ports by which requests reach a shard: the router's, and the Kafka listener's."""
