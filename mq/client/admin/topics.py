"""The calls of `Admin` that create, change, describe and delete topics."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from mq.client import arguments
from mq.client.admin.alter_preview import RemovedRecordCounter, compacts_more, keeps_less
from mq.client.admin.descriptions import AlterationPreview, PartitionDescription, TopicDescription
from mq.client.admin.steps import CHECKED
from mq.client.arguments import Config, topic_name, whole
from mq.client.net import calls
from mq.client.net.metadata import EVERY_TOPIC
from mq.client.net.offsets import topic_offsets
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import (
    AddPartitions,
    AlterTopic,
    CreateTopic,
    DeleteTopic,
    Offsets,
    TopicInfo,
)
from mq.protocol.errors import Error, TopicExists
from mq.protocol.metadata import is_internal
from mq.protocol.settings import SETTINGS


def create_topic(
    session: Session,
    name: str,
    partitions: int | None = None,
    replicas: int | None = None,
    config: Config | None = None,
    exist_ok: bool = False,
) -> Operation[bool]:
    """Create a topic, and return `True` once it is writable.

    `partitions` defaults to 1. `replicas` defaults to 3. With fewer nodes the topic gains them
    as nodes join, and in a new cluster it waits for the second. With `exist_ok`, a topic that
    exists is left as it is and `False` is returned. A warning then names each way in which it
    differs from the arguments given.
    """
    topic_name(name)
    if partitions is not None:
        whole("partitions", partitions, 1)
    if replicas is not None:
        whole("replicas", replicas, 1)
    settings = arguments.settings(config or {})
    yield CHECKED
    deadline, existed = session.now + session.timeout, False
    topic_id = session.random.randrange(1, 1 << 53)
    request = CreateTopic(topic_id, name, partitions or 1, replicas, settings)
    try:
        yield from calls.ask_coordinator(session, request, deadline)
    except TopicExists:
        if not exist_ok:
            raise
        existed = True
    topic, _ = yield from topic_offsets(session, name, deadline)
    if existed:
        if found := "; ".join(_differences(topic, partitions, replicas, settings)):
            session.log(
                logging.WARNING, "Topic %r exists already, and differs: it has %s.", name, found
            )
        return False
    first = topic.partitions[0]
    if len(first.replicas) == first.min_isr == 2:
        session.log(
            logging.WARNING,
            "Topic %r has two replicas, so writes stop while either is down. Three avoid that.",
            name,
        )
    return True


def delete_topic(session: Session, name: str) -> Operation[None]:
    """Delete a topic and all its records."""
    topic_name(name)
    yield CHECKED
    deadline = session.now + session.timeout
    topic = yield from calls.find_topic(session, name, deadline)
    yield from calls.ask_coordinator(session, DeleteTopic(topic.id), deadline)


def alter_topic(session: Session, name: str, config: Config) -> Operation[None]:
    """Change the settings named. `None` brings back a setting's default."""
    name, settings = topic_name(name), arguments.settings(config)
    yield CHECKED
    deadline = session.now + session.timeout
    topic = yield from calls.find_topic(session, name, deadline)
    yield from calls.ask_coordinator(session, AlterTopic(topic.id, settings), deadline)


def preview_alter_topic(
    session: Session, name: str, config: Config
) -> Operation[AlterationPreview]:
    """Check a change as `alter_topic` would, and count the stored records that it removes."""
    name, settings = topic_name(name), arguments.settings(config)
    yield CHECKED
    deadline = session.now + session.timeout
    topic = yield from calls.find_topic(session, name, deadline)
    request = AlterTopic(topic.id, settings, dry_run=True)
    yield from calls.ask_coordinator(session, request, deadline)
    old, new = topic.config, topic.config.altered(settings)
    altered = description_of(replace(topic, config=new), {}).config
    changes = settings if keeps_less(old, new) else None
    if changes is None and not compacts_more(old, new):
        return AlterationPreview(altered, 0, exact=True, uncounted=[])
    offsets: dict[int, Offsets] = {}
    with suppress(Error):  # A leader in trouble must not stand in the way of freeing space.
        topic, offsets = yield from topic_offsets(session, name, deadline, changes=changes)
    counter = RemovedRecordCounter(session, topic, new)
    for number, found in offsets.items():
        yield from counter.add(number, found)
    uncounted = [number for number in range(len(topic.partitions)) if number not in offsets]
    return AlterationPreview(altered, counter.removed, counter.exact, uncounted)


def add_partitions(session: Session, name: str, total: int) -> Operation[None]:
    """Raise the number of partitions to `total`. Most keys then go to another partition."""
    name, total = topic_name(name), whole("total", total, 1)
    yield CHECKED
    deadline = session.now + session.timeout
    topic = yield from calls.find_topic(session, name, deadline)
    yield from calls.ask_coordinator(session, AddPartitions(topic.id, total), deadline)


def list_topics(session: Session, *, internal: bool = False) -> Operation[list[str]]:
    """The names of the topics, sorted. `internal` adds mq's own, such as `__offsets`."""
    yield CHECKED
    metadata = yield from calls.look_up(session, [EVERY_TOPIC], session.now + session.timeout)
    return sorted(t.name for t in metadata.topics if internal or not is_internal(t.name))


def describe_topic(session: Session, name: str) -> Operation[TopicDescription]:
    """A topic's settings, and the leader, replicas, offsets and size of each partition."""
    topic_name(name)
    yield CHECKED
    topic, offsets = yield from topic_offsets(session, name, session.now + session.timeout)
    return description_of(topic, offsets)


def description_of(topic: TopicInfo, offsets: Mapping[int, Offsets]) -> TopicDescription:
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
    """A boundary that is not final counts as the end: no committed record lies beyond it."""
    offsets = [boundary.offset for boundary in found.boundaries] + [found.end]
    epochs = [boundary.leader_epoch for boundary in found.boundaries]
    return {count: offsets[bisect_left(epochs, epoch)] for count, epoch in topic.growths}


def _differences(
    topic: TopicInfo, partitions: int | None, replicas: int | None, config: dict[str, str | None]
) -> Iterator[str]:
    if partitions not in (None, count := len(topic.partitions)):
        yield f"partitions={count}, not {partitions}"
    first = topic.partitions[0]
    if replicas not in (None, count := len(first.replicas) - len(first.newcomers)):
        yield f"replicas={count}, not {replicas}"
    asked = replace(topic, config=topic.config.altered(config))
    present, wanted = description_of(topic, {}).config, description_of(asked, {}).config
    for setting in SETTINGS:
        if (has := present[setting.name]) != (wants := wanted[setting.name]):
            yield f"{setting.name}={setting.spell(has)}, not {setting.spell(wants)}"
