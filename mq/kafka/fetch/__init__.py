"""Kafka's readers: Fetch, which sends records from the shards' files, and the offset queries."""
