"""The calls of `Admin` that describe the cluster, and that accept the loss of records."""

from collections.abc import Iterable

from mq.client.admin.descriptions import ClusterDescription
from mq.client.admin.steps import CHECKED, ask
from mq.client.admin.topics import description_of
from mq.client.arguments import topic_name, whole
from mq.client.net import calls
from mq.client.net.metadata import EVERY_TOPIC, unknown_partition
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import (
    AcknowledgeLosses,
    CoordinatorStatus,
    DescribeCoordinator,
    ElectAcceptingLoss,
    Election,
    PossibleLoss,
    TopicInfo,
)
from mq.protocol.errors import InvalidConfig
from mq.protocol.metadata import PartitionId


def describe_cluster(session: Session) -> Operation[ClusterDescription]:
    """The nodes, and where every partition is. It needs no coordinator."""
    yield CHECKED
    metadata = yield from calls.look_up(session, [EVERY_TOPIC], session.now + session.timeout)
    return ClusterDescription(
        metadata.cluster_id,
        sorted(metadata.nodes, key=lambda node: node.id),
        metadata.coordinator,
        [description_of(topic, {}) for topic in sorted(metadata.topics, key=lambda t: t.name)],
    )


def describe_coordinator(session: Session) -> Operation[CoordinatorStatus]:
    """The state of the coordinator's store, and the elections that may have lost records."""
    yield CHECKED
    return (yield from ask(session, DescribeCoordinator()))


def elect_accepting_loss(
    session: Session, topic: str | None = None, partitions: Iterable[int] | None = None
) -> Operation[list[Election]]:
    """Give leaderless partitions their best live replica, which may lack acknowledged records.

    It covers all of them, or those of `topic`, or only its `partitions`.
    """
    if topic is None and partitions is not None:
        raise InvalidConfig("`partitions` needs a `topic`.")
    name = None if topic is None else topic_name(topic)
    numbers = None if partitions is None else [whole("partition", n, 0) for n in partitions]
    yield CHECKED
    deadline = session.now + session.timeout
    if name is None:
        topics = (yield from calls.look_up(session, [EVERY_TOPIC], deadline)).topics
    else:
        topics = ((yield from calls.find_topic(session, name, deadline)),)
    chosen = tuple(
        partition_id(each, number)
        for each in topics
        for number in (_leaderless(each) if numbers is None else numbers)
    )
    return list((yield from calls.ask_coordinator(session, ElectAcceptingLoss(chosen), deadline)))


def acknowledge_losses(
    session: Session, through_ms: int | None = None
) -> Operation[list[PossibleLoss]]:
    """Take note of the possible losses, so that the cluster can count as healthy again.

    It covers all of them, or those up to a `timestamp_ms`, and returns those that were open.
    """
    if through_ms is not None:
        whole("through_ms", through_ms, 0)
    yield CHECKED
    losses = [
        loss
        for loss in (yield from ask(session, DescribeCoordinator())).possible_losses
        if not loss.acknowledged and (through_ms is None or loss.timestamp_ms <= through_ms)
    ]
    if losses:
        yield from ask(session, AcknowledgeLosses(max(loss.timestamp_ms for loss in losses)))
    return losses


def partition_id(topic: TopicInfo, number: int) -> PartitionId:
    if not 0 <= number < len(topic.partitions):
        raise unknown_partition(topic, number)
    return PartitionId(topic.id, number)


def _leaderless(topic: TopicInfo) -> list[int]:
    return [number for number, found in enumerate(topic.partitions) if found.leader is None]
