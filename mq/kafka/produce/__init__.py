"""Produce: `handler` splits a request by partition, and a `shard_queue` takes each batch on."""
