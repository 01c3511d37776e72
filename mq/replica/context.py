"""What the parts of one shard's state machine have in common."""

from dataclasses import dataclass, field
from typing import Protocol

from mq.cluster.access import Guard
from mq.cluster.view import View
from mq.log import Storage, Workers
from mq.protocol.errors import Fenced, Unavailable
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import ShardId
from mq.replica.effects import Effect
from mq.replica.meters import Meters
from mq.replica.transactions import Enrolments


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

    secured: bool = False
    node_epoch: int = 0
    started: bool = False
    """Whether the logs that the first metadata put here have been opened."""

    meters: Meters = field(default_factory=Meters)
    view: View = field(default_factory=View)
    effects: list[Effect] = field(default_factory=list)
    enrolments: Enrolments = field(default_factory=Enrolments)
    touched: dict[PartitionId, None] = field(default_factory=dict)
    """An ordered set: the partitions whose role, end or high watermark changed in this turn.
    Their readers are woken when the turn ends, so that many appends share one reply."""

    def __post_init__(self) -> None:
        self.guard = Guard(self.view, secured=self.secured)

    def has_room_for(self, partition: PartitionId) -> bool:
        """Internal topics may use the reserve, so that commits go on when the disk is full."""
        return not self.storage.full or self.view.topics[partition.topic_id].internal

    def check_coordinator(self, epoch: int) -> None:
        """A request of the coordinator's counts only in the epoch that this shard knows.

        That needs no state on disk. Whoever leads a partition later is elected at a later
        revision, and so knows this epoch or a higher one.
        """
        known = self.view.coordinator_epoch
        if epoch < known:
            raise Fenced(f"The coordinator of epoch {epoch} has a successor, in epoch {known}.")
        if epoch > known:
            raise Unavailable(f"Node {self.me.node} has yet to hear of coordinator epoch {epoch}.")

    def wall_ms(self) -> int:
        return int(self.clock.time() * 1000)
