"""Describes in the node's log what a metadata entry changes."""

from collections.abc import Callable, Iterator, Sequence
from logging import INFO, WARNING
from typing import TypeVar

from mq.coordinator.cluster.state import REMEMBERED_LOSSES, MetadataEntry
from mq.coordinator.effects import LogLine
from mq.protocol.control import PossibleLoss
from mq.protocol.metadata import Partition
from mq.protocol.view import View

T = TypeVar("T")

LINES_PER_KIND = 10


def describe_entry(entry: MetadataEntry, before: View) -> Iterator[LogLine]:
    change = entry.change
    for topic_id in change.deleted_topics:
        yield LogLine(INFO, f"Deleted topic {before.topics[topic_id].name}")
    for topic in change.topics:
        verb = "Changed" if topic.id in before.topics else "Created"
        yield LogLine(INFO, f"{verb} topic {topic.name} (partitions: {topic.partition_count})")

    elected: list[Partition] = []
    leaderless: list[Partition] = []
    regrouped: list[Partition] = []
    for new in change.partitions:
        if old := before.partitions.get(new.id):
            if new.leader != old.leader:
                (leaderless if new.leader is None else elected).append(new)
            elif new.isr != old.isr or new.replicas != old.replicas:
                regrouped.append(new)

    def describe(partition: Partition) -> str:
        name = before.name_of(partition.id)
        if partition.leader is None:
            awaited = list(partition.eligible or partition.last_full_isr)
            return f"{name} has no leader, and waits for nodes {awaited}"
        return (
            f"{name}: leader {partition.leader} in epoch {partition.leader_epoch}, "
            f"ISR {list(partition.isr)} of {list(partition.replicas)}"
        )

    yield from summarized(INFO, elected, describe, "partitions have a new leader")
    yield from summarized(INFO, leaderless, describe, "partitions have no leader")
    yield from summarized(INFO, regrouped, describe, "partitions have a new ISR or new replicas")
    or_more = "or more " * (len(entry.losses) == REMEMBERED_LOSSES)
    summary = f"{or_more}partitions may have lost acknowledged records"
    yield from summarized(WARNING, entry.losses, _describe_loss, summary)


def summarized(
    level: int, items: Sequence[T], describe: Callable[[T], str], summary: str
) -> Iterator[LogLine]:
    if len(items) <= LINES_PER_KIND:
        yield from (LogLine(level, describe(item)) for item in items)
    else:
        yield LogLine(level, f"{len(items):,} {summary}. The first: {describe(items[0])}")


def _describe_loss(loss: PossibleLoss) -> str:
    topic, partition = loss.election.topic, loss.election.partition
    return f"{topic}/{partition} may have lost acknowledged records: {loss.cause}"
