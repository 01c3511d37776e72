"""A cluster's rates, worked out from two samples of each node. `mq top --json` prints them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from heapq import nlargest
from itertools import accumulate
from typing import Literal

from msgspec import Struct, structs

from mq import ClusterDescription, CoordinatorStatus, Unavailable
from mq.client.tooling import ControlClient, Operation
from mq.monitor.health import Diagnosis, diagnose
from mq.monitor.lag import GroupLag, LagMonitor, LagReport
from mq.monitor.samples import (
    ClusterSample,
    NodeSample,
    cluster_ids_of,
    identify_servers,
    sample_nodes,
)
from mq.protocol import wire
from mq.protocol.control import DescribeCoordinator, Metadata, NodeInfo
from mq.protocol.stats import (
    LATENCY_BOUNDS_SECONDS,
    ClusterCounts,
    Latencies,
    ShardStats,
    Traffic,
    Usage,
)

MAX_HOT_PARTITIONS = 100
_LAG_CPU_SHARE = 0.05

NodeState = Literal["up", "starting", "stalled", "silent", "down"]
"""`stalled`: a shard does not reply. `silent`: the node does not, though it counts as alive."""


class Rates(Struct, frozen=True):
    """Each per second."""

    messages_in: float = 0.0
    bytes_in: float = 0.0
    messages_out: float = 0.0
    bytes_out: float = 0.0

    @classmethod
    def between(cls, old: Traffic, new: Traffic, seconds: float) -> "Rates":
        counts = zip(structs.astuple(old), structs.astuple(new), strict=True)
        return cls(*(max(after - before, 0) / seconds for before, after in counts))

    @classmethod
    def sum(cls, parts: list["Rates"]) -> "Rates":
        return cls(*map(sum, zip(*map(structs.astuple, parts), strict=True)))


class ShardRow(Struct, frozen=True):
    node: int
    shard: int
    per_second: Rates
    cpu_cores: float
    request_ring_fill: float
    reply_ring_fill: float
    produce_p99_seconds: float | None
    """The upper bound of its bucket; for the last bucket, which has none, the lower one."""

    leaders: int
    replicas: int


class NodeLoad(Struct, frozen=True):
    per_second: Rates
    errors_per_second: float
    router_cpu_cores: float
    kafka_cpu_cores: float | None
    """`None` without a Kafka listener."""

    resident_bytes: int
    """Of the router, any Kafka listener and the shards."""

    log_bytes: int
    disk_free_bytes: int
    disk_full: bool


class NodeRow(Struct, frozen=True):
    id: int
    address: str
    state: NodeState
    coordinator: bool
    drained: bool
    load: NodeLoad | None
    """`None` until there are two complete samples from one start of the node."""


class PartitionRow(Struct, frozen=True):
    topic: str
    partition: int
    node: int
    per_second: Rates


class Overview(Struct, frozen=True):
    cluster: ClusterCounts | None
    per_second: Rates
    nodes: list[NodeRow]
    shards: list[ShardRow]
    partitions: list[PartitionRow]
    """Those with traffic, the most bytes first."""

    groups: list[GroupLag]
    groups_error: str | None
    """Why there are no `groups`, if there may be some."""

    health: Diagnosis | None = None


Samples = Mapping[int, NodeSample]


class OverviewMonitor:
    """Samples a cluster again and again, and keeps what the next overview needs of the last."""

    def __init__(self, client: ControlClient) -> None:
        self._client = client
        self._lag = LagMonitor(client, _LAG_CPU_SHARE)
        self._samples: Samples = {}
        self._cluster_ids: dict[str, str] | None = None
        self._described: tuple[tuple[str, int], ClusterDescription] | None = None

    def refresh(self, timeout: float, delay: float = 0.0) -> Overview:
        """Wait for `delay`, sample each node within `timeout`, and give the rates since last time.

        Raises if no node replies, or if the client's key may not read the cluster.
        """
        return self._client.run(self._refresh(timeout, delay))

    def _refresh(self, timeout: float, delay: float) -> Operation[Overview]:
        client = self._client
        yield from client.sleep(delay)
        metadata = yield from client.metadata([])
        if self._cluster_ids is None:
            replies = yield from identify_servers(client, metadata.nodes)
            self._cluster_ids = cluster_ids_of(replies)
        version = metadata.cluster_id, metadata.revision
        if self._described is None or self._described[0] != version:  # It lists every partition.
            self._described = version, (yield from client.describe_cluster())
        deadline = client.now + timeout
        yield from self._lag.report(client.now)  # This starts a measurement, beside the sampling.
        addresses, before = client.live_nodes(), self._samples
        self._samples = samples = yield from sample_nodes(client, addresses.values(), deadline)
        lag = yield from self._lag.report(deadline)
        groups = lag.lags if isinstance(lag, LagReport) else str(lag or "Measuring...")
        coordinator: CoordinatorStatus | None = None
        if metadata.coordinator in samples and (address := addresses.get(metadata.coordinator)):
            request, deadline = DescribeCoordinator(), client.now + timeout
            with suppress(Unavailable):
                coordinator = yield from client.ask(address, wire.COORDINATOR, request, deadline)
        sampled = ClusterSample(samples, self._cluster_ids)
        health = diagnose(self._described[1], coordinator, sampled)
        return structs.replace(overview(metadata, before, samples, groups), health=health)


def overview(
    metadata: Metadata, before: Samples, after: Samples, groups: list[GroupLag] | str
) -> Overview:
    nodes, shards, partitions = [], list[ShardRow](), list[PartitionRow]()
    for node in metadata.nodes:
        old, new, load = before.get(node.id), after.get(node.id), None
        if old and new and (numbers := _comparable_shards(old, new)):
            rows = [_shard_row(number, old, new) for number in numbers]
            shards += rows
            for number in numbers:
                partitions += _partition_rows(node.id, old.shards[number], new.shards[number])
            if len(numbers) == len(new.router.rings):
                load = _load(old, new, rows)
        state, is_coordinator = _state(node, new), node.id == metadata.coordinator
        nodes.append(NodeRow(node.id, node.address, state, is_coordinator, node.drained, load))
    newest = max((s.router for s in after.values()), key=lambda r: r.revision, default=None)
    return Overview(
        newest.cluster if newest else None,
        Rates.sum([shard.per_second for shard in shards]),
        nodes,
        shards,
        nlargest(MAX_HOT_PARTITIONS, partitions, key=lambda row: _bytes_moved(row.per_second)),
        *(([], groups) if isinstance(groups, str) else (groups, None)),
    )


def _bytes_moved(rates: Rates) -> float:
    return rates.bytes_in + rates.bytes_out


def _comparable_shards(old: NodeSample, new: NodeSample) -> list[int]:
    """Counts begin again when a node restarts, which can happen in the middle of a sample."""
    epoch = new.router.node_epoch
    return [
        number
        for number, shard in new.shards.items()
        if (earlier := old.shards.get(number))
        and old.router.node_epoch == earlier.node_epoch == shard.node_epoch == epoch
        and _seconds(earlier.usage, shard.usage) > 0
    ]


def _state(node: NodeInfo, sample: NodeSample | None) -> NodeState:
    if sample is None:
        return "silent" if node.alive else "down"
    if sample.silent_shards:
        return "stalled"
    return "up" if all(shard.started for shard in sample.shards.values()) else "starting"


def _load(old: NodeSample, new: NodeSample, rows: list[ShardRow]) -> NodeLoad:
    shards = new.shards.values()
    kafka_before, kafka = old.router.kafka_usage, new.router.kafka_usage
    usages = [new.router.usage, kafka, *(shard.usage for shard in shards)]
    return NodeLoad(
        Rates.sum([row.per_second for row in rows]),
        (_errors(new) - _errors(old)) / _seconds(old.router.usage, new.router.usage),
        _cores(old.router.usage, new.router.usage),
        _cores(kafka_before, kafka) if kafka_before and kafka else None,
        sum(usage.resident_bytes for usage in usages if usage),
        sum(topic.size_bytes for shard in shards for topic in shard.topics.values()),
        min(shard.disk_free_bytes for shard in shards),
        any(shard.disk_full for shard in shards),
    )


def _shard_row(number: int, before: NodeSample, after: NodeSample) -> ShardRow:
    old, new, fill = before.shards[number], after.shards[number], after.router.rings[number]
    return ShardRow(
        after.router.node_id,
        number,
        Rates.between(old.traffic, new.traffic, _seconds(old.usage, new.usage)),
        _cores(old.usage, new.usage),
        fill.requests,
        fill.replies,
        _p99(old.produce_latencies, new.produce_latencies),
        new.leaders,
        new.replicas,
    )


def _partition_rows(node_id: int, old: ShardStats, new: ShardStats) -> Iterator[PartitionRow]:
    seconds, nothing = _seconds(old.usage, new.usage), Traffic()
    for name, topic in new.topics.items():
        earlier = old.topics[name].partitions if name in old.topics else {}
        for number, traffic in topic.partitions.items():
            if traffic != (was := earlier.get(number, nothing)):
                yield PartitionRow(name, number, node_id, Rates.between(was, traffic, seconds))


def _p99(old: Latencies, new: Latencies) -> float | None:
    reached = list(accumulate(b - a for a, b in zip(old.counts, new.counts, strict=True)))
    if not reached[-1]:
        return None
    buckets = zip(LATENCY_BOUNDS_SECONDS, reached, strict=False)
    return next((at for at, n in buckets if n >= 0.99 * reached[-1]), LATENCY_BOUNDS_SECONDS[-1])


def _errors(sample: NodeSample) -> int:
    in_shards = sum(sum(shard.errors.values()) for shard in sample.shards.values())
    kafka = sample.router.kafka_counts
    in_listener = sum(kafka.errors.values()) if kafka else 0
    return in_shards + in_listener + sum(sample.router.errors.values())


def _cores(old: Usage, new: Usage) -> float:
    return (new.cpu_seconds - old.cpu_seconds) / _seconds(old, new)


def _seconds(old: Usage, new: Usage) -> float:
    return new.clock_seconds - old.clock_seconds
