"""What the parts of one shard's state machine have in common."""

from dataclasses import dataclass, field
from typing import Protocol

from mq.auth.authorizer import Authorizer
from mq.log import IoThreads, Storage
from mq.protocol.errors import DiskFull, Error, Fenced, NotLeader, Unavailable
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.replication import ShardId
from mq.protocol.view import View
from mq.replica.damage.scrubber import Scrubber
from mq.replica.effects import Effect
from mq.replica.metrics import ShardMetrics
from mq.replica.transactions import AddedPartitions


class Clock(Protocol):
    """The `time` module, or a simulator's stand-in."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...


@dataclass
class ShardContext:
    me: ShardId
    clock: Clock
    storage: Storage
    threads: IoThreads
    lag_seconds: float
    """A follower that has not caught up for this long leaves the ISR."""

    secured: bool = False
    node_epoch: int = 0
    started: bool = False
    """Whether the logs that the first metadata put here have been opened."""

    metrics: ShardMetrics = field(default_factory=ShardMetrics)
    view: View = field(default_factory=View)
    effects: list[Effect] = field(default_factory=list)
    added_partitions: AddedPartitions = field(default_factory=AddedPartitions)
    patch_peers: dict[ShardId, float] = field(default_factory=dict)
    """The shards that have been asked for patches, and since when."""

    changed: dict[PartitionId, None] = field(default_factory=dict)
    """An ordered set: the partitions whose role, end or high watermark changed in this turn.
    Their readers are woken when the turn ends, so that many appends share one reply."""

    def __post_init__(self) -> None:
        self.authorizer = Authorizer(self.view, secured=self.secured)
        self.scrubber = Scrubber(self.threads)

    def has_room_for(self, partition: PartitionId) -> bool:
        """Internal topics may use the reserve, so that commits go on when the disk is full."""
        return not self.storage.full or self.view.topics[partition.topic_id].internal

    def disk_full_error(self, state: Partition) -> Error:
        """Why a partition that is led here takes no write: final only if no handover can help."""
        me, name = self.me.node, self.view.name_of(state.id)
        full = [
            node_id
            for node_id in sorted(state.replicas)
            if self.view.nodes[node_id].disk_full or (node_id == me and self.storage.full)
        ]
        if len(state.replicas) - len(full) >= state.min_isr:
            return NotLeader(
                f"The disk of node {me} is full, and another has yet to take over {name}. "
                "See `mq cluster health`."
            )
        return DiskFull(
            f"{name} takes no writes, since the disk is down to its reserve on node "
            f"{', '.join(map(str, full))}. Free some space, or lower a topic's retention; writes "
            "then resume by themselves."
        )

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
        now_ms = int(self.clock.time() * 1000)
        self.storage.observe_clock(now_ms, int(self.clock.monotonic() * 1000))
        return now_ms
