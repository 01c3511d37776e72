"""The calls of `Admin`, as operations."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from mq.client.admin import alter_preview
from mq.client.admin.descriptions import (
    AlterationPreview,
    ClusterDescription,
    PartitionDescription,
    TopicDescription,
)
from mq.client.net import calls
from mq.client.net.metadata import EVERY_TOPIC, unknown_partition
from mq.client.net.offsets import topic_offsets
from mq.client.runtime.session import Operation, Session
from mq.protocol import control
from mq.protocol.control import CoordinatorStatus, Election, Offsets, PossibleLoss, TopicInfo
from mq.protocol.errors import Error, TopicExists
from mq.protocol.metadata import PartitionId, is_internal
from mq.protocol.settings import SETTINGS

Settings = dict[str, str | None]


class Administration:
    def __init__(self, session: Session) -> None:
        self._session = session

    def create_topic(
        self,
        name: str,
        partitions: int | None,
        replicas: int | None,
        config: Settings,
        exist_ok: bool,
    ) -> Operation[bool]:
        deadline = self._deadline()
        topic_id = self._session.random.randrange(1, 1 << 53)
        request = control.CreateTopic(topic_id, name, partitions or 1, replicas, config)
        existed = False
        try:
            yield from calls.ask_coordinator(self._session, request, deadline)
        except TopicExists:
            if not exist_ok:
                raise
            existed = True
        topic, _ = yield from topic_offsets(self._session, name, deadline)
        if existed:
            if found := "; ".join(_differences(topic, partitions, replicas, config)):
                self._session.log(
                    logging.WARNING, "Topic %r exists already, and differs: it has %s.", name, found
                )
            return False
        first = topic.partitions[0]
        if len(first.replicas) == first.min_isr == 2:
            self._session.log(
                logging.WARNING,
                "Topic %r has two replicas, so writes stop while either is down. Three avoid that.",
                name,
            )
        return True

    def delete_topic(self, name: str) -> Operation[None]:
        deadline = self._deadline()
        topic = yield from calls.find_topic(self._session, name, deadline)
        yield from calls.ask_coordinator(self._session, control.DeleteTopic(topic.id), deadline)

    def alter_topic(self, name: str, config: Settings) -> Operation[None]:
        deadline = self._deadline()
        topic = yield from calls.find_topic(self._session, name, deadline)
        request = control.AlterTopic(topic.id, config)
        yield from calls.ask_coordinator(self._session, request, deadline)

    def preview_alter_topic(self, name: str, config: Settings) -> Operation[AlterationPreview]:
        session, deadline = self._session, self._deadline()
        topic = yield from calls.find_topic(session, name, deadline)
        request = control.AlterTopic(topic.id, config, dry_run=True)
        yield from calls.ask_coordinator(session, request, deadline)
        old, new = topic.config, topic.config.altered(config)
        settings = _describe(replace(topic, config=new), {}).config
        changes = config if alter_preview.keeps_less(old, new) else None
        if changes is None and not alter_preview.compacts_more(old, new):
            return AlterationPreview(settings, 0, exact=True, uncounted=[])
        offsets: dict[int, Offsets] = {}
        with suppress(Error):  # A leader in trouble must not stand in the way of freeing space.
            topic, offsets = yield from topic_offsets(session, name, deadline, changes=changes)
        count = alter_preview.RemovedRecordCounter(session, topic, new)
        for number, found in offsets.items():
            yield from count.add(number, found)
        uncounted = [number for number in range(len(topic.partitions)) if number not in offsets]
        return AlterationPreview(settings, count.removed, count.exact, uncounted)

    def add_partitions(self, name: str, total: int) -> Operation[None]:
        deadline = self._deadline()
        topic = yield from calls.find_topic(self._session, name, deadline)
        request = control.AddPartitions(topic.id, total)
        yield from calls.ask_coordinator(self._session, request, deadline)

    def list_topics(self, internal: bool) -> Operation[list[str]]:
        metadata = yield from calls.look_up(self._session, [EVERY_TOPIC], self._deadline())
        return sorted(t.name for t in metadata.topics if internal or not is_internal(t.name))

    def describe_topic(self, name: str) -> Operation[TopicDescription]:
        topic, offsets = yield from topic_offsets(self._session, name, self._deadline())
        return _describe(topic, offsets)

    def describe_cluster(self) -> Operation[ClusterDescription]:
        metadata = yield from calls.look_up(self._session, [EVERY_TOPIC], self._deadline())
        return ClusterDescription(
            metadata.cluster_id,
            sorted(metadata.nodes, key=lambda node: node.id),
            metadata.coordinator,
            [_describe(topic, {}) for topic in sorted(metadata.topics, key=lambda t: t.name)],
        )

    def describe_coordinator(self) -> Operation[CoordinatorStatus]:
        request = control.DescribeCoordinator()
        return (yield from calls.ask_coordinator(self._session, request, self._deadline()))

    def move_replicas(
        self, name: str, number: int, replicas: Sequence[int], throttle: int | None = None
    ) -> Operation[None]:
        deadline = self._deadline()
        topic = yield from calls.find_topic(self._session, name, deadline)
        request = control.MoveReplicas(_partition_id(topic, number), tuple(replicas), throttle)
        yield from calls.ask_coordinator(self._session, request, deadline)

    def elect_accepting_loss(
        self, name: str | None, numbers: Sequence[int] | None
    ) -> Operation[list[Election]]:
        deadline = self._deadline()
        if name is None:
            topics = (yield from calls.look_up(self._session, [EVERY_TOPIC], deadline)).topics
        else:
            topics = ((yield from calls.find_topic(self._session, name, deadline)),)
        chosen = tuple(
            _partition_id(topic, number)
            for topic in topics
            for number in (_leaderless(topic) if numbers is None else numbers)
        )
        request = control.ElectAcceptingLoss(chosen)
        return list((yield from calls.ask_coordinator(self._session, request, deadline)))

    def acknowledge_losses(self, through_ms: int | None) -> Operation[list[PossibleLoss]]:
        status = yield from self.describe_coordinator()
        losses = [
            loss
            for loss in status.possible_losses
            if not loss.acknowledged and (through_ms is None or loss.timestamp_ms <= through_ms)
        ]
        if losses:
            request = control.AcknowledgeLosses(max(loss.timestamp_ms for loss in losses))
            yield from calls.ask_coordinator(self._session, request, self._deadline())
        return losses

    def _deadline(self) -> float:
        return self._session.now + self._session.timeout


def _differences(
    topic: TopicInfo, partitions: int | None, replicas: int | None, config: Settings
) -> Iterator[str]:
    if partitions not in (None, count := len(topic.partitions)):
        yield f"partitions={count}, not {partitions}"
    first = topic.partitions[0]
    if replicas not in (None, count := len(first.replicas) - len(first.newcomers)):
        yield f"replicas={count}, not {replicas}"
    asked = replace(topic, config=topic.config.altered(config))
    present, wanted = _describe(topic, {}).config, _describe(asked, {}).config
    for setting in SETTINGS:
        if (has := present[setting.name]) != (wants := wanted[setting.name]):
            yield f"{setting.name}={setting.spell(has)}, not {setting.spell(wants)}"


def _leaderless(topic: TopicInfo) -> list[int]:
    return [number for number, found in enumerate(topic.partitions) if found.leader is None]


def _partition_id(topic: TopicInfo, number: int) -> PartitionId:
    if not 0 <= number < len(topic.partitions):
        raise unknown_partition(topic, number)
    return PartitionId(topic.id, number)


def _describe(topic: TopicInfo, offsets: Mapping[int, Offsets]) -> TopicDescription:
    partitions = []
    for number, partition in enumerate(topic.partitions):
        found = offsets.get(number)
        partitions.append(
            PartitionDescription(
                number,
                partition.leader,
                list(partition.replicas),
                list(partition.isr),
                partition.min_isr,
                list(partition.awaited),
                found.start if found else None,
                found.end if found else None,
                found.size_bytes if found else None,
                list(partition.newcomers),
                _boundaries(topic, found) if found else {},
            )
        )
    config = topic.config.by_name()
    if config["min.insync.replicas"] is None:
        config["min.insync.replicas"] = topic.partitions[0].min_isr
    has_kafka_clients = any(found.has_kafka_clients for found in offsets.values())
    return TopicDescription(topic.name, config, partitions, has_kafka_clients)


def _boundaries(topic: TopicInfo, found: Offsets) -> dict[int, int]:
    """No committed record lies beyond one that is not final."""
    offsets = [boundary.offset for boundary in found.boundaries] + [found.end]
    epochs = [boundary.leader_epoch for boundary in found.boundaries]
    return {count: offsets[bisect_left(epochs, epoch)] for count, epoch in topic.growths}
