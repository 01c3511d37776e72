"""Leaders and followers: a shard's core, which has no sockets, threads or clock of its own.

Start at `host.py`, which takes events and gives effects. Each partition has a replica
(`partition.py`), which is a `Leader`, a `Follower` or neither.
"""
