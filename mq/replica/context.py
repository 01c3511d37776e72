"""What the parts of a shard's core share: its clock, metadata, storage, counters and effects."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Protocol

from mq.auth.authorizer import Authorizer
from mq.log import IoThreads, Log, Storage
from mq.protocol.errors import DiskFull, Error, Fenced, NotLeader, Unavailable
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.replication import ShardId
from mq.protocol.stats import LATENCY_BOUNDS_SECONDS, Latencies, Traffic
from mq.protocol.view import View
from mq.replica.damage.scrubber import Scrubber
from mq.replica.effects import Caller, Reply
from mq.replica.transactions import AddedPartitions
from mq.replica.turn import BaseContext


class Clock(Protocol):
    """The `time` module, or a simulator's stand-in."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...


class ReadSource(Protocol):
    """The replica from which records are read: a leader, or any that serves a patch."""

    log: Log
    traffic: Traffic

    def may_recover_from(self, error: Error) -> bool:
        """Whether a reader should ask again. Safe on any thread."""

    def read_failed(self, error: Error) -> None: ...


class ShardMetrics:
    """What a shard counts as it serves: plain numbers, updated once for a request or a batch."""

    def __init__(self) -> None:
        self.traffic: defaultdict[int, dict[int, Traffic]] = defaultdict(dict)
        """By topic id and number, for each partition that has been led here."""

        self.kafka_topics: set[int] = set()
        """The ids of the topics that Kafka's clients have written or read here."""

        self.of_deleted_topics = Traffic()
        self.replication_bytes_in = 0
        self.replication_bytes_out = 0
        self.produce_latencies = Latencies([0] * (len(LATENCY_BOUNDS_SECONDS) + 1))
        self.fetch_latencies = Latencies([0] * (len(LATENCY_BOUNDS_SECONDS) + 1))
        self.errors: Counter[str] = Counter()

    def traffic_of(self, partition: PartitionId) -> Traffic:
        """The same for each of the partition's leaders here, so that its counts never fall."""
        return self.traffic[partition.topic_id].setdefault(partition.number, Traffic())

    def refused(self, error: Error) -> None:
        self.errors[type(error).__name__] += 1

    def forget(self, topic_ids: Iterable[int]) -> None:
        for topic_id in topic_ids:
            self.kafka_topics.discard(topic_id)
            for traffic in self.traffic.pop(topic_id, {}).values():
                self.of_deleted_topics.add(traffic)


class ShardContext(BaseContext):
    def __init__(
        self,
        me: ShardId,
        clock: Clock,
        storage: Storage,
        threads: IoThreads,
        lag_seconds: float,
        secured: bool,
    ) -> None:
        self.me = me
        self.clock = clock
        self.storage, self.space = storage, storage.space
        self.threads = threads
        self.lag_seconds = lag_seconds
        """A follower that has not caught up for this long leaves the ISR."""

        self.secured = secured
        self.node_epoch = 0
        self.started = False
        """Whether the logs that the first metadata put here have been opened."""

        self.metrics = ShardMetrics()
        self.view = View()
        self.authorizer = Authorizer(self.view, secured=secured)
        self.scrubber = Scrubber(threads)
        self.added_partitions = AddedPartitions()
        self.patch_peers: dict[ShardId, float] = {}
        """The shards that this one has asked for patches, and when it connected to each."""

    def reply(self, caller: Caller, body: bytes) -> None:
        self.effects.append(Reply(caller.client, caller.header.reply(len(body)), body))

    def disk_full_error(self, state: Partition) -> Error:
        """Why a partition that is led here takes no write. It is final if no election can help."""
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
        """Refuse a coordinator's request unless it is of the epoch that this shard knows.

        That needs no state on disk. Whoever leads a partition later is elected at a later
        revision, and so knows this epoch or a higher one.
        """
        known = self.view.coordinator_epoch
        if epoch < known:
            raise Fenced(f"The coordinator of epoch {epoch} has a successor, in epoch {known}.")
        if epoch > known:
            raise Unavailable(f"Node {self.me.node} has yet to hear of coordinator epoch {epoch}.")
