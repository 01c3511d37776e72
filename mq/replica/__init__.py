"""The leader and follower state machines: everything a shard does, without sockets or clocks.

`host.ReplicaHost` is the way in. It keeps a `Replica` for each partition, which is a `Leader`, a
`Follower` or neither. `produce`, `fetches` and `offsets` serve clients; `downstream` serves
followers; `upstream` pulls from leaders.
"""
