from mq.protocol.metadata import PartitionId
from mq.protocol.replication import ReplicaFetch
from mq.replica.context import ShardContext
from mq.replica.replication.throttle import ReplicationThrottle

KEEPALIVE_SECONDS: float
"""A fetch with nothing to send waits this long. A high watermark that moved with no records to
carry it is sent as often."""

class FollowerSessions:
    def __init__(self, context: ShardContext, throttle: ReplicationThrottle) -> None: ...
    def receive(self, peer: bytes, request: ReplicaFetch) -> None: ...
    def adopt(self, partition: PartitionId) -> None:
        """Give a leader the positions that came before it led, or before it knew the follower."""

    def wake(self, partition: PartitionId) -> None:
        """A partition has new records, or a new high watermark."""

    def tick(self) -> None: ...
