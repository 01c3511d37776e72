"""What the parts of one shard's state machine have in common."""

from dataclasses import dataclass, field
from typing import Protocol

from mq.cluster.view import View
from mq.log import Storage, Workers
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import ShardId
from mq.replica.effects import Effect


class Clock(Protocol):
    """The `time` module, or a simulator's stand-in."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...


@dataclass
class Context:
    me: ShardId
    clock: Clock
    storage: Storage
    workers: Workers
    lag_seconds: float
    """A follower that has not caught up for this long leaves the ISR."""

    node_epoch: int = 0
    view: View = field(default_factory=View)
    effects: list[Effect] = field(default_factory=list)
    touched: dict[PartitionId, None] = field(default_factory=dict)
    """An ordered set: the partitions whose role, end or high watermark changed in this turn.
    Their readers are woken when the turn ends, so that many appends share one reply."""

    def has_room_for(self, partition: PartitionId) -> bool:
        """Internal topics may use the reserve, so that commits go on when the disk is full."""
        return not self.storage.full or self.view.topics[partition.topic_id].internal

    def wall_ms(self) -> int:
        return int(self.clock.time() * 1000)
