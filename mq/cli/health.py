"""The diagnosis behind `mq cluster health`: a pure function of what the cluster says of itself."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from enum import StrEnum

from msgspec import Struct

from mq import ClusterDescription, CoordinatorStatus, PartitionDescription, PossibleLoss
from mq.cli.output import counted

_MOST_NAMED = 3


class Verdict(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    """Every partition takes reads and writes, but with less to spare than it should have."""

    FAILING = "failing"
    """Some partitions refuse reads, or writes with `acks="all"`."""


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


def diagnose(cluster: ClusterDescription, coordinator: CoordinatorStatus | None) -> Diagnosis:
    """`coordinator` is `None` if none answered."""
    findings = [*_of_coordinator(cluster, coordinator), *_of_nodes(cluster), *_of_topics(cluster)]
    findings += _of_listeners(cluster)
    if coordinator and coordinator.possible_losses:
        findings.append(_of_losses(coordinator.possible_losses))
    findings.sort(key=lambda finding: list(Verdict).index(finding.verdict), reverse=True)
    return Diagnosis(findings[0].verdict if findings else Verdict.HEALTHY, tuple(findings))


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


def _of_nodes(cluster: ClusterDescription) -> Iterator[Finding]:
    for node in cluster.nodes:
        if not node.alive:
            yield Finding(
                Verdict.DEGRADED,
                f"Node {node.id} ({node.address}) is down.",
                "Start it again as it was started before, then run `mq cluster health --wait`.",
            )


def _of_listeners(cluster: ClusterDescription) -> Iterator[Finding]:
    """It leaves the verdict alone, or the rolling restart that turns listeners on would stall."""
    alive = [node for node in cluster.nodes if node.alive]
    without = [node.id for node in alive if not node.kafka_address]
    if 0 < len(without) < len(alive):
        yield Finding(
            Verdict.HEALTHY,
            f"There is no Kafka listener on {_nodes(without)}, so Kafka clients cannot reach "
            "what is led or coordinated there.",
            "Set kafka_listen on every node, or on none.",
        )


def _of_topics(cluster: ClusterDescription) -> Iterator[Finding]:
    """One finding for all the partitions that have the same trouble with the same nodes."""
    dead = {node.id for node in cluster.nodes if not node.alive}
    groups: dict[Finding, list[tuple[str, int]]] = defaultdict(list)
    for topic in cluster.topics:
        for partition in topic.partitions:
            if finding := _of_partition(partition, dead):
                groups[finding].append((topic.name, partition.partition))
    for finding, places in groups.items():
        subject = f"{counted(len(places), 'partition')} ({_named(places)})"
        advice = finding.advice.replace("TOPIC", places[0][0])
        yield Finding(finding.verdict, f"{subject}: {finding.cause}", advice)


def _of_partition(partition: PartitionDescription, dead: set[int]) -> Finding | None:
    if partition.leader is None:
        awaited = partition.awaited or partition.replicas
        advice = f"Bring back {_nodes(set(awaited) & dead or awaited)}."
        if set(partition.replicas) - dead:
            advice += (
                " If that cannot be done, `mq cluster elect --accept-loss` elects a replica that "
                "may lack acknowledged records."
            )
        cause = f"no leader, so no reads or writes. The election waits for {_nodes(awaited)}."
        return Finding(Verdict.FAILING, cause, advice)
    if len(partition.replicas) < partition.min_isr:
        return Finding(
            Verdict.FAILING,
            'fewer replicas than min.insync.replicas, so writes with acks="all" are refused.',
            "Add replicas with `mq topic alter TOPIC -r N`, or run "
            "`mq topic alter TOPIC --reset min.insync.replicas`.",
        )
    missing = set(partition.replicas).difference(partition.isr, partition.newcomers)
    if not missing:
        return None
    if missing & dead:
        advice = (
            f"Bring back {_nodes(missing & dead)}, or copy to other nodes with "
            f"`mq cluster remove {' '.join(map(str, sorted(missing & dead)))}`."
        )
    else:
        advice = "Let the copies catch up: `mq cluster health --wait`."
    behind = f"Out of sync: {_nodes(missing)}."
    if len(partition.isr) < partition.min_isr:
        cause = f'below the minimum ISR, so writes with acks="all" are refused. {behind}'
        return Finding(Verdict.FAILING, cause, advice)
    return Finding(Verdict.DEGRADED, f"under-replicated. {behind}", advice)


def _of_losses(losses: tuple[PossibleLoss, ...]) -> Finding:
    """History, which no repair can undo: it is always told, but leaves the verdict alone."""
    latest = max(losses, key=lambda loss: loss.timestamp_ms)
    places = sorted({(loss.election.topic, loss.election.partition) for loss in losses})
    moment = datetime.fromtimestamp(latest.timestamp_ms / 1000, UTC)
    return Finding(
        Verdict.HEALTHY,
        f"Acknowledged records may have been lost from {_named(places)}, most recently at "
        f"{moment:%Y-%m-%d %H:%M:%S} UTC: {latest.cause.rstrip('.')}.",
        "Send again what was written shortly before. `mq cluster status --json` lists each case.",
    )


def _named(places: list[tuple[str, int]]) -> str:
    named = ", ".join(f"{topic}/{number}" for topic, number in places[:_MOST_NAMED])
    rest = len(places) - _MOST_NAMED
    return f"{named} and {rest:,} more" if rest > 0 else named


def _nodes(ids: Iterable[int]) -> str:
    *others, last = sorted(ids)
    return f"nodes {', '.join(map(str, others))} and {last}" if others else f"node {last}"
