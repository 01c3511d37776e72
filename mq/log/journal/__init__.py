"""A shard's journal: one synced write makes the small batches of all its partitions durable.

`writer` owns the files while the shard runs, and `frames` is their format. After a crash, `replay`
puts the batches into their segments, before any log is opened.
"""
