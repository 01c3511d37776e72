from mq.protocol.metadata import PartitionId
from mq.protocol.replication import ReplicaFetchReply, ShardId
from mq.replica.context import ShardContext
from mq.replica.follower import Follower

SILENCE_SECONDS: float
"""A leader responds within its keepalive, so after this long the session is taken for lost."""

class ReplicaFetcher:
    def __init__(self, context: ShardContext) -> None: ...
    def follow(self, partition: PartitionId, follower: Follower | None) -> None:
        """Note that the partition's follower has moved on, begun or ended."""

    def receive(self, leader: ShardId, reply: ReplicaFetchReply) -> None: ...
    def tick(self, now: float) -> None: ...
