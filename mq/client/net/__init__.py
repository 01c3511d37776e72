"""The SDK's network layer, which producers, consumers and `Admin` share.

`requests` and `metadata` are state without I/O, and `calls` builds control requests on them.
`connections` owns the sockets and carries out the effects, with `shm` for a node on this machine.
"""
