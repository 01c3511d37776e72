"""Sets what a workload asks of the whole cluster against what one node gives."""

import math
from dataclasses import dataclass
from fractions import Fraction

from mq.sizing.costs import Costs

DEFAULT_HEADROOM = Fraction(30, 100)

FRAMING_BYTES = 10
"""About what the batch format adds to a record: its lengths, its offset and its timestamp."""


@dataclass(frozen=True, kw_only=True)
class PlannedWorkload:
    messages_per_second: Fraction
    message_bytes: Fraction
    retention_seconds: Fraction
    replicas: int
    readers: int
    """How often each message is read: once for each consumer group."""


@dataclass(frozen=True, kw_only=True)
class NodeCapacity:
    """What is `None` sets no limit."""

    disk_bytes: Fraction | None
    disk_bytes_per_second: Fraction | None = None
    nic_bytes_per_second: Fraction | None = None
    messages_per_second: Fraction | None = None
    """How many it can append, as leader and follower together."""

    cores: Fraction | None = None


@dataclass(frozen=True)
class Limit:
    name: str
    unit: str
    demand: float
    """Of the whole cluster, before framing and headroom."""

    capacity: float | None
    """Of one node."""

    bare_nodes: int | None
    nodes: int | None
    """With framing, headroom and the nodes that may be lost."""

    load: float
    """On each node of the planned cluster once those are lost, with framing."""


@dataclass(frozen=True)
class Sizing:
    ingest_bytes_per_second: float
    retained_bytes: float
    stored_bytes: float
    bare_nodes: int
    bare_bound_by: str
    nodes: int
    bound_by: str
    limits: list[Limit]


def size_cluster(
    workload: PlannedWorkload, node: NodeCapacity, headroom: Fraction, lose_nodes: int, costs: Costs
) -> Sizing:
    """`headroom` is the share of each limit that stays unused, even with `lose_nodes` gone."""
    replicas = workload.replicas
    ingest = workload.messages_per_second * workload.message_bytes
    retained = ingest * workload.retention_seconds
    framed = 1 + FRAMING_BYTES / workload.message_bytes
    sent = ingest * (replicas - 1 + workload.readers)
    appended = workload.messages_per_second * replicas
    written = ingest * replicas * Fraction(costs.write_amplification)
    cpu_seconds = costs.cpu_seconds(float(workload.message_bytes), replicas, workload.readers)
    cores = workload.messages_per_second * Fraction(cpu_seconds)
    demands = [
        _Demand("disk space", "B", retained * replicas, framed, node.disk_bytes),
        _Demand("disk writes", "B/s", written, framed, node.disk_bytes_per_second),
        _Demand("network in", "bit/s", 8 * ingest * replicas, framed, _bits(node)),
        _Demand("network out", "bit/s", 8 * sent, framed, _bits(node)),
        _Demand("processing", "msg/s", appended, Fraction(1), node.messages_per_second),
        _Demand("CPU", "cores", cores, Fraction(1), node.cores),
    ]
    # The fullest limit binds, even where rounding up gives another as many nodes.
    barest = max(demands, key=lambda demand: demand.bare_nodes)
    tightest = max(demands, key=lambda demand: demand.bare_nodes * demand.framing)

    def with_margins(demand: _Demand) -> int:
        return math.ceil(demand.bare_nodes * demand.framing / (1 - headroom)) + lose_nodes

    nodes = max(with_margins(tightest), replicas)
    limits = [
        Limit(
            each.name,
            each.unit,
            float(each.total),
            float(each.capacity) if each.capacity else None,
            math.ceil(each.bare_nodes) if each.capacity else None,
            with_margins(each) if each.capacity else None,
            float(each.total * each.framing / (nodes - lose_nodes)),
        )
        for each in demands
    ]
    return Sizing(
        float(ingest),
        float(retained),
        float(retained * replicas),
        max(math.ceil(barest.bare_nodes), replicas),
        barest.name if math.ceil(barest.bare_nodes) >= replicas else "replicas",
        nodes,
        tightest.name if with_margins(tightest) >= replicas else "replicas",
        limits,
    )


@dataclass(frozen=True)
class _Demand:
    name: str
    unit: str
    total: Fraction
    framing: Fraction
    capacity: Fraction | None

    @property
    def bare_nodes(self) -> Fraction:
        return self.total / self.capacity if self.capacity else Fraction(0)


def _bits(node: NodeCapacity) -> Fraction | None:
    return node.nic_bytes_per_second and 8 * node.nic_bytes_per_second
