"""A cluster's health: a verdict, its causes, and what to do about each.

`check_health` asks the cluster. `diagnose` is a pure function of what the cluster replied.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from mq import (
    Admin,
    ClusterDescription,
    CoordinatorStatus,
    PartitionDescription,
    PossibleLoss,
    Unavailable,
)
from mq.client.tooling import ControlClient
from mq.monitor.samples import ClusterSample, sample_cluster
from mq.protocol.metadata import is_internal
from mq.protocol.stats import FaultyReplica

_MOST_NAMED = 3

_ACKNOWLEDGE = (
    "Send again what was written shortly before. Then run `mq cluster acknowledge`, which lists "
    "each case and clears this."
)
_FREE_SPACE = (
    "Free space there: remove what other programs left, run `mq topic delete NAME`, or lower a "
    "retention with `mq topic alter NAME -c retention.ms=1h`. Writes resume by themselves once "
    "the free space is well above disk_reserve."
)


class Verdict(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    """Every partition takes reads and writes, but with less to spare than it should have; or
    records may have been lost, and nobody has acknowledged that."""

    FAILING = "failing"
    """Some partitions refuse reads, or writes with `acks="all"`; or commits are refused."""


class Finding(Struct, frozen=True):
    verdict: Verdict
    """What this alone would make of the cluster."""

    cause: str
    advice: str
    """What to do next. Commands are in backticks."""


class Diagnosis(Struct, frozen=True):
    verdict: Verdict
    findings: tuple[Finding, ...]
    """The worst first."""

    @property
    def is_final(self) -> bool:
        """Whether nothing is left to wait for: a loss never passes by itself."""
        return all(
            finding.verdict is Verdict.HEALTHY or finding.advice == _ACKNOWLEDGE
            for finding in self.findings
        )


class _NodeProblems(NamedTuple):
    """What is wrong with nodes, and with one partition's replicas on them."""

    dead: set[int]
    full: set[int]
    faults: Mapping[int, FaultyReplica]


class ClusterStatus(NamedTuple):
    cluster: ClusterDescription
    coordinator: CoordinatorStatus | None
    """`None` if none replied."""


def read_status(servers: str | None, timeout: float) -> ClusterStatus:
    """Raises `Unavailable` if no node replies."""
    with Admin(servers, timeout=timeout) as admin:
        cluster = admin.describe_cluster()
        try:
            coordinator = admin.describe_coordinator()
        except Unavailable:
            return ClusterStatus(cluster, None)
        # The reply may have had to wait for a takeover, which changes the metadata.
        return ClusterStatus(admin.describe_cluster(), coordinator)


def check_health(
    servers: str | None, timeout: float, status: ClusterStatus | None = None
) -> Diagnosis:
    """Sample every node and diagnose the cluster. `status` spares reading that again."""
    cluster, coordinator = status or read_status(servers, timeout)
    with ControlClient(servers, timeout) as client:
        return diagnose(cluster, coordinator, client.run(sample_cluster(client, cluster)))


def diagnose(
    cluster: ClusterDescription,
    coordinator: CoordinatorStatus | None,
    sampled: ClusterSample | None = None,
) -> Diagnosis:
    """`coordinator` is `None` if none replied. Without `sampled`, only the metadata counts."""
    full = {node.id for node in cluster.nodes if node.alive and node.disk_full}
    faults: dict[tuple[str, int], dict[int, FaultyReplica]] = defaultdict(dict)
    findings: list[Finding] = []
    if sampled:
        findings += [*_of_addresses(sampled.cluster_ids), *_of_samples(cluster, sampled)]
        for node_id, sample in sampled.nodes.items():
            for shard in sample.shards.values():
                full.update([node_id] if shard.disk_full else [])
                for fault in shard.faults:
                    faults[fault.topic, fault.partition][node_id] = fault
    findings += [*_of_coordinator(cluster, coordinator), *_of_nodes(cluster, full)]
    findings += [*_of_topics(cluster, full, faults), *_of_listeners(cluster)]
    if coordinator:
        findings += _of_internal_topics(coordinator)
    if coordinator and (losses := [p for p in coordinator.possible_losses if not p.acknowledged]):
        findings.append(_of_losses(losses))
    findings.sort(key=lambda finding: list(Verdict).index(finding.verdict), reverse=True)
    return Diagnosis(findings[0].verdict if findings else Verdict.HEALTHY, tuple(findings))


def _of_addresses(clusters: Mapping[str, str]) -> Iterator[Finding]:
    by_cluster: dict[str, list[str]] = defaultdict(list)
    for address, cluster_id in clusters.items():
        by_cluster[cluster_id].append(address)
    if len(by_cluster) > 1:
        listed = "; ".join(f"{', '.join(found)} to {each}" for each, found in by_cluster.items())
        yield Finding(
            Verdict.FAILING,
            f"The addresses belong to {len(by_cluster)} clusters: {listed}. A client that is given "
            "them all uses whichever answers first.",
            "Give clients the addresses of one cluster. If the nodes were meant to form one, start "
            "those of the other on empty data folders, with unused node ids and the same store as "
            "the rest. Their records stay in the old folders, so copy those that you need first.",
        )


def _of_samples(cluster: ClusterDescription, sampled: ClusterSample) -> Iterator[Finding]:
    for node in cluster.nodes:
        if not node.alive:
            continue
        sample = sampled.nodes.get(node.id)
        if sample is None or sample.silent_shards:
            yield Finding(
                Verdict.DEGRADED,
                f"Node {node.id} ({node.address}) counts as up, but "
                f"{f'its shard {sample.silent_shards[0]}' if sample else 'it'} does not answer.",
                "A node replaces a hung process within seconds: `mq cluster health --wait`. "
                "If this lasts, check that clients can reach that address.",
            )
        elif not all(shard.started for shard in sample.shards.values()):
            yield Finding(
                Verdict.DEGRADED,
                f"Node {node.id} ({node.address}) is opening its logs.",
                "Let it finish: `mq cluster health --wait`.",
            )
        elif sample.short_of_files:
            yield Finding(
                Verdict.DEGRADED,
                f"Node {node.id} ({node.address}) has run out of file descriptors, and turns "
                "requests or connections away for clients to retry.",
                "Raise its hard limit on open files, which under systemd is LimitNOFILE, and "
                "restart it.",
            )
        elif (kafka := sample.router.kafka_counts) and kafka.crowded:
            yield Finding(
                Verdict.DEGRADED,
                f"The Kafka listener of node {node.id} ({node.kafka_address}) has too many "
                "connections, and turns new ones away.",
                "Close clients that are not needed. It takes 10,000, or half the limit on open "
                "files if that is less: raise that, under systemd with LimitNOFILE, and restart.",
            )


def _of_coordinator(
    cluster: ClusterDescription, status: CoordinatorStatus | None
) -> Iterator[Finding]:
    stalled = "Leaders go on serving, but nothing can fail over or change"
    if status is None:
        yield Finding(
            Verdict.DEGRADED,
            f"No coordinator answers; the last was on node {cluster.coordinator}. {stalled}, "
            "and what is known of nodes and partitions may be out of date.",
            "A standby takes over within seconds if it reaches the store: "
            "`mq cluster health --wait`. If none does, check the store and the nodes' logs.",
        )
    elif status.store_error:
        yield Finding(
            Verdict.DEGRADED,
            f"The store {status.store} is down: {status.store_error.rstrip('.')}. {stalled}.",
            "Bring the store back, then run `mq cluster health --wait`.",
        )


def _of_internal_topics(status: CoordinatorStatus) -> Iterator[Finding]:
    for what, error in (("groups", status.group_error), ("transactions", status.transaction_error)):
        if error:
            yield Finding(
                Verdict.FAILING,
                f"Commits and all other requests of {what} are refused: {error}",
                "Mend whatever else is listed here, and they resume by themselves. If a record "
                "cannot be read, run the release that wrote it on every node.",
            )


def _of_nodes(cluster: ClusterDescription, full: set[int]) -> Iterator[Finding]:
    for node in cluster.nodes:
        if not node.alive:
            yield Finding(
                Verdict.DEGRADED,
                f"Node {node.id} ({node.address}) is down.",
                "Start it again as it was started before, then run `mq cluster health --wait`.",
            )
        elif node.id in full:
            yield Finding(
                Verdict.DEGRADED,
                f"Node {node.id} ({node.address}) is down to its reserve of disk space, and takes "
                "no records.",
                _FREE_SPACE,
            )


def _of_listeners(cluster: ClusterDescription) -> Iterator[Finding]:
    """Counts as healthy: otherwise a rolling restart that turns listeners on would stall."""
    alive = [node for node in cluster.nodes if node.alive]
    without = [node.id for node in alive if not node.kafka_address]
    if 0 < len(without) < len(alive):
        yield Finding(
            Verdict.HEALTHY,
            f"There is no Kafka listener on {_nodes(without)}, so Kafka clients cannot reach "
            "what is led or coordinated there.",
            "Set kafka_listen on every node, or on none.",
        )


def _of_topics(
    cluster: ClusterDescription,
    full: set[int],
    faults: Mapping[tuple[str, int], Mapping[int, FaultyReplica]],
) -> Iterator[Finding]:
    """One finding for all the partitions that have the same problem with the same nodes."""
    dead = {node.id for node in cluster.nodes if not node.alive}
    by_finding: dict[Finding, list[tuple[str, int]]] = defaultdict(list)
    for topic in cluster.topics:
        for partition in topic.partitions:
            key = topic.name, partition.partition
            problems = _NodeProblems(dead, full, faults.get(key, {}))
            if finding := _of_partition(partition, problems, is_internal(topic.name)):
                by_finding[finding].append(key)
    for finding, partitions in by_finding.items():
        count = f"{len(partitions):,} partition{'s' * (len(partitions) != 1)}"
        cause = f"{count} ({_named(partitions)}): {finding.cause}"
        reported = ((n, f) for key in partitions for n, f in faults.get(key, {}).items() if f.cause)
        for node_id, fault in islice(reported, 1):
            cause += f" Node {node_id} says: {fault.cause}"
        yield Finding(finding.verdict, cause, finding.advice.replace("TOPIC", partitions[0][0]))


def _of_partition(
    partition: PartitionDescription, problems: _NodeProblems, uses_reserve: bool
) -> Finding | None:
    replicas, leader = set(partition.replicas), partition.leader
    if leader is None:
        return _of_leaderless(partition, problems)
    if leader in problems.faults and set(partition.isr) <= set(problems.faults):
        cause = (
            f"damaged on node {leader}, the last replica in sync, so readers stop at the damage."
            if problems.faults[leader].damaged
            else f"offline on node {leader} after a disk error, so no reads or writes."
        )
        return Finding(Verdict.FAILING, cause, _repair_advice(leader, problems.faults[leader]))
    if len(replicas) < partition.min_isr:
        return Finding(
            Verdict.FAILING,
            'fewer replicas than min.insync.replicas, so writes with acks="all" are refused.',
            "Add replicas with `mq topic alter TOPIC -r N`, or run "
            "`mq topic alter TOPIC --reset min.insync.replicas`.",
        )
    full = set() if uses_reserve else replicas & problems.full
    if len(replicas - full) < partition.min_isr:
        cause = f"writes get DiskFull, for lack of space on {_nodes(full)}."
        return Finding(Verdict.FAILING, cause, _FREE_SPACE)
    missing = replicas.difference(partition.isr, partition.newcomers).union(problems.faults)
    if len(set(partition.isr) - full) < partition.min_isr <= len(partition.isr):
        cause = f"writes stop, for lack of space on {_nodes(full)} and of other replicas in sync."
        return Finding(Verdict.FAILING, cause, " ".join(_catch_up_advice(missing | full, problems)))
    if not missing:
        return None
    advice = " ".join(_catch_up_advice(missing, problems))
    behind = f"Out of sync: {_nodes(missing)}."
    if len(partition.isr) < partition.min_isr:
        cause = f'below the minimum ISR, so writes with acks="all" are refused. {behind}'
        return Finding(Verdict.FAILING, cause, advice)
    return Finding(Verdict.DEGRADED, f"under-replicated. {behind}", advice)


def _of_leaderless(partition: PartitionDescription, problems: _NodeProblems) -> Finding:
    awaited = set(partition.awaited or partition.replicas)
    cause = f"no leader, so no reads or writes. The election waits for {_nodes(awaited)}."
    dead, full = awaited & problems.dead, awaited & problems.full
    if faulty := sorted(awaited.intersection(problems.faults)):
        advice = _repair_advice(faulty[0], problems.faults[faulty[0]])
        if dead:
            advice = f"Bring back {_nodes(dead)}. If that is not enough: {advice}"
    elif full and not dead:
        advice = f"The disk is full on {_nodes(full)}. {_FREE_SPACE}"
    elif dead:
        advice = f"Bring back {_nodes(dead)}."
    else:
        advice = (
            "Those it waits for are up, and it ends once their logs are open: "
            "`mq cluster health --wait`. If this lasts, see the nodes' logs."
        )
        return Finding(Verdict.FAILING, cause, advice)
    if set(partition.replicas).difference(problems.dead, problems.faults):
        advice += (
            " If that cannot be done, `mq cluster elect --accept-loss` elects a replica that "
            "may lack acknowledged records."
        )
    return Finding(Verdict.FAILING, cause, advice)


def _repair_advice(node_id: int, fault: FaultyReplica) -> str:
    if fault.damaged:
        return (
            f"Stop node {node_id}, run `mq log repair DATA_DIR` on its data folder, and start it. "
            "The repair first says which records it would drop."
        )
    return f"Mend the disk of node {node_id}, then restart that node."


def _catch_up_advice(missing: set[int], problems: _NodeProblems) -> Iterator[str]:
    """Advises waiting only if no replica needs more than time."""
    dead, full = missing & problems.dead, missing & problems.full
    failed = {node_id for node_id, fault in problems.faults.items() if not fault.damaged}
    if dead:
        yield (
            f"Bring back {_nodes(dead)}, or copy to other nodes with "
            f"`mq cluster remove {' '.join(map(str, sorted(dead)))}`."
        )
    if failed:
        yield (
            "A disk error keeps a replica offline until its node restarts: mend or replace the "
            f"disk, and restart {_nodes(failed)}."
        )
    if full:
        yield f"The disk is full on {_nodes(full)}. {_FREE_SPACE}"
    if not (dead or failed or full):
        yield "Let the copies catch up: `mq cluster health --wait`."


def _of_losses(losses: list[PossibleLoss]) -> Finding:
    latest = max(losses, key=lambda loss: loss.timestamp_ms)
    partitions = sorted({(loss.election.topic, loss.election.partition) for loss in losses})
    return Finding(
        Verdict.DEGRADED,
        f"Acknowledged records may have been lost from {_named(partitions)}, most recently at "
        f"{format_loss_time(latest)}: {latest.cause.rstrip('.')}.",
        _ACKNOWLEDGE,
    )


def format_loss_time(loss: PossibleLoss) -> str:
    return f"{datetime.fromtimestamp(loss.timestamp_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _named(partitions: list[tuple[str, int]]) -> str:
    named = ", ".join(f"{topic}/{number}" for topic, number in partitions[:_MOST_NAMED])
    rest = len(partitions) - _MOST_NAMED
    return f"{named} and {rest:,} more" if rest > 0 else named


def _nodes(ids: Iterable[int]) -> str:
    *others, last = sorted(ids)
    return f"nodes {', '.join(map(str, others))} and {last}" if others else f"node {last}"
