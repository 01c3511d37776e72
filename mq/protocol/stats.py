"""The control requests by which a node's processes are watched, and their replies.

Counts run from the start of the process that keeps them. A node's router and shards start
together, under a new node epoch.
"""

from typing import Annotated

from msgspec import Meta, Struct

from mq.protocol.control import Request
from mq.protocol.metadata import PartitionId

LATENCY_BOUNDS_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.02),
    *(0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0),
)
"""The upper bounds of a histogram's buckets. One more bucket takes what is slower."""

MAX_BACKLOGS = 128
"""In one request. Each may cost a small read from the disk."""

STALL_SECONDS = 0.005
"""A turn of a process's loop that takes longer is a stall."""


class Latencies(Struct):
    """A histogram over `LATENCY_BOUNDS_SECONDS`. Each duration counts in one bucket only."""

    counts: list[int]
    total_seconds: float = 0.0


class TurnTimes(Struct, frozen=True):
    """Of a process's loop."""

    durations: Latencies
    stall_seconds: dict[str, float]
    """By cause."""


class Usage(Struct, frozen=True):
    """What one process has taken of its machine."""

    clock_seconds: float
    """Its monotonic clock, by which two samples give a rate however long they travelled."""

    cpu_seconds: float
    resident_bytes: int
    turns: TurnTimes | None = None


# A router.


class RingFill(Struct, frozen=True):
    """One shard's rings, as shares of their capacity."""

    requests: float
    replies: float
    backlog_bytes: int
    """Requests that wait in the router for room in the ring."""


class ClusterCounts(Struct, frozen=True):
    """The whole cluster, as the metadata on one node has it."""

    nodes: int
    dead_nodes: int
    partitions: int
    offline: int
    """Without a leader. These count in neither of the next two."""

    under_replicated: int
    below_min_isr: int
    elections: int
    isr_shrinks: int
    isr_expansions: int
    full_nodes: int = 0


class KafkaCounts(Struct, frozen=True):
    connections: int
    errors: dict[str, int]
    """The batches that the listener refused itself, by the error's name."""

    crowded: bool = False
    """Whether it has lately turned a connection away because there were too many."""


class RouterStats(Struct, frozen=True):
    node_id: int
    node_epoch: int | None
    """`None` until the cluster has admitted the node."""

    alive: bool
    """Whether the node counts as alive in the last metadata that it got."""

    revision: int
    usage: Usage
    rings: tuple[RingFill, ...]
    """One for each shard."""

    errors: dict[str, int]
    """The requests that it refused itself, by the error's name."""

    cluster: ClusterCounts
    kafka_usage: Usage | None = None
    """Of the node's Kafka listener, if it has one."""

    kafka_counts: KafkaCounts | None = None
    """The latest that the listener has reported."""

    short_of_files: bool = False
    """Whether it has lately closed connections for lack of file descriptors."""


class GetRouterStats(Request[RouterStats], frozen=True, tag="GetRouterStats"):
    pass


# A shard.


class Traffic(Struct, array_like=True, gc=False):
    """What clients have written and read. Bytes are those of batches as stored."""

    messages_in: int = 0
    bytes_in: int = 0
    messages_out: int = 0
    bytes_out: int = 0

    def add(self, other: "Traffic") -> None:
        self.messages_in += other.messages_in
        self.bytes_in += other.bytes_in
        self.messages_out += other.messages_out
        self.bytes_out += other.bytes_out


class TopicStats(Struct, gc=False):
    size_bytes: int
    """Of the shard's replicas, followers included."""

    partitions: dict[int, Traffic]
    """By number: those that have had traffic here, even if they are now led elsewhere."""


class FaultyReplica(Struct, frozen=True, array_like=True):
    """A replica whose log is damaged, or has failed after a disk error."""

    topic: str
    partition: int
    damaged: bool
    cause: str
    """Empty beyond a shard's first few, since one failed disk can take thousands."""


class ShardStats(Struct, frozen=True):
    node_epoch: int
    started: bool
    """Whether it has had metadata, and has opened the logs that the first gave it."""

    usage: Usage
    traffic: Traffic
    """That of deleted topics included."""

    replication_bytes_in: int
    replication_bytes_out: int
    produce_latencies: Latencies
    fetch_latencies: Latencies
    errors: dict[str, int]
    """By the error's name: the requests, batches and fetch positions that were refused."""

    replicas: int
    leaders: int
    under_replicated: int
    """Of the partitions that it leads."""

    faulty_replicas: int
    disk_free_bytes: int
    disk_full: bool
    topics: dict[str, TopicStats]
    faults: tuple[FaultyReplica, ...] = ()
    short_of_files: bool = False
    """Whether it has lately run out of file descriptors."""


class GetShardStats(Request[ShardStats], frozen=True, tag="GetShardStats"):
    pass


class Backlog(Struct, frozen=True, array_like=True):
    """What lies between an offset, or the partition's start if that is later, and its end."""

    offsets: int
    oldest_ms: int | None
    """When its first batch of records begins. `None` if it has none, or that cannot be read."""


class MeasureBacklogs(Request[tuple[Backlog | None, ...]], frozen=True, tag="MeasureBacklogs"):
    """The reply has an entry for each place: `None` unless this shard leads the partition."""

    places: Annotated[
        tuple[tuple[PartitionId, Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]], ...],
        Meta(max_length=MAX_BACKLOGS),
    ]
