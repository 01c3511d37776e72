"""Produce: `handler` splits a request by partition, and a `shard_queue` takes each batch on.

`pending` gathers the results and replies. `retries` deals with the batches that a shard refuses.
"""
