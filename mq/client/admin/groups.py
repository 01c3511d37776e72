"""The calls of `Admin` that describe and delete consumer groups, and that move their offsets."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from mq.client.admin.descriptions import (
    GroupDescription,
    MemberDescription,
    OffsetChange,
    PartitionProgress,
)
from mq.client.admin.steps import CHECKED, ask
from mq.client.arguments import group_name, topic_name, whole
from mq.client.consumer import arguments
from mq.client.consumer.arguments import Place
from mq.client.consumer.group.owned_partition import backlog_metadata
from mq.client.consumer.partition import AtTime, Start
from mq.client.net.metadata import unknown_partition
from mq.client.net.offsets import first_record, topic_offsets
from mq.client.runtime.session import Operation, Session
from mq.protocol import classic_groups, groups
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import (
    CorruptRecord,
    GroupInUse,
    InvalidConfig,
    Unauthorized,
    UnknownGroup,
    UnknownTopic,
)
from mq.protocol.groups import CommittedOffset, GroupInfo, GroupSummary, MemberInfo, ProgressInfo
from mq.protocol.metadata import PartitionId
from mq.records import Record

_OFFSETS_PER_REQUEST = 4000


class _BeforeEnd(NamedTuple):
    records: int


_Target = Start | _BeforeEnd


def list_groups(session: Session) -> Operation[list[str]]:
    """The names of all consumer groups, sorted."""
    return [group.name for group in (yield from summarize_groups(session))]


def summarize_groups(session: Session) -> Operation[list[GroupSummary]]:
    """Each group's name, number of members and topics."""
    yield CHECKED
    return list((yield from ask(session, groups.ListGroups())))


def describe_group(session: Session, name: str) -> Operation[GroupDescription]:
    """A group's members, and each partition's owner, offset and lag, the worst first."""
    name, now_ms = group_name(name), time.time_ns() // 1_000_000
    yield CHECKED
    group = yield from ask(session, groups.DescribeGroup(name))
    partitions: list[PartitionProgress] = []
    for topic_id, each in group.topic_names.items():
        try:
            topic, offsets = yield from topic_offsets(session, each, session.now + session.timeout)
        except UnknownTopic:
            continue  # It was deleted a moment ago.
        for progress in group.partitions:
            if progress.partition.topic_id == topic_id == topic.id:
                found = offsets.get(progress.partition.number)
                partitions.append((yield from _measure(session, topic, progress, found, now_ms)))
    partitions.sort(key=_worst_first)
    members = [
        MemberDescription(m.member_id, _process(m), m.instance_id, list(m.topics), m.away)
        for m in group.members
    ]
    return GroupDescription(name, group.kind, members, partitions)


def seek_group(
    session: Session,
    name: str,
    to: Place | Literal["retained"],
    topics: str | Iterable[str] | None = None,
    *,
    partitions: Iterable[int] | None = None,
    dry_run: bool = False,
) -> Operation[list[OffsetChange]]:
    """Set the offsets of a group without members, and return them as they were and are.

    `to` is "earliest", "latest", a datetime, an offset in a single partition, or a negative
    number for so many before the end. It covers all the group's topics unless `topics` are
    named, and then it also makes a group that does not exist.

    "retained" moves only the offsets whose records are gone, to the oldest that is left. The
    group's members may be running then.
    """
    names = None if topics is None else arguments.topic_names(topics)
    if names == []:
        raise InvalidConfig("`topics` is empty. Leave it out to seek in them all.")
    numbers, target = arguments.numbers(partitions), None
    if to != "retained":
        target = _BeforeEnd(-to) if isinstance(to, int) and to < 0 else arguments.start(to)
    group_name(name)
    yield CHECKED
    if target is None:
        return (yield from _seek_to_retained(session, name, names, numbers, dry_run))
    try:
        group: GroupInfo | None = yield from ask(session, groups.DescribeGroup(name))
    except UnknownGroup:
        if not names:
            raise
        group = None
    if not (names := names or sorted(group.topic_names.values() if group else ())):
        raise InvalidConfig(f"Group {name!r} has no offsets. Name the topics to seek in.")
    known = group.partitions if group else ()
    before = {each.partition: each.committed.offset for each in known if each.committed}
    chosen: list[tuple[TopicInfo, int, Offsets]] = []
    for each in names:
        chosen += yield from _partition_offsets(session, each, numbers, target)
    if isinstance(target, int) and len(chosen) > 1:
        raise InvalidConfig(
            f"Offset {target} means something else in each of {len(chosen)} partitions. "
            "Name one topic and one partition, or seek to a time, the start or the end."
        )
    offsets = {PartitionId(t.id, n): _resolve(target, t, n, found) for t, n, found in chosen}
    if not dry_run:
        tokens = group.token if group else None, session.random.randrange(1, 1 << 53)
        yield from ask(session, groups.SeekGroup(name, *tokens, tuple(offsets.items())))
    return [
        OffsetChange(topic.name, number, before.get(partition), after)
        for (topic, number, _), (partition, after) in zip(chosen, offsets.items(), strict=True)
    ]


def skip_record(
    session: Session, group: str, topic: str, partition: int, offset: int
) -> Operation[Record | None]:
    """Move a group, live or not, past the record at which it stands or is stuck.

    Returns the record, unless it can no longer be read.
    """
    topic, partition = topic_name(topic), whole("partition", partition, 0)
    offset, group = whole("offset", offset, 0), group_name(group)
    yield CHECKED
    ((info, _, found),) = yield from _partition_offsets(session, topic, [partition], offset)
    if offset >= found.end:
        raise InvalidConfig(
            f"Partition {partition} of topic {topic!r} has no offset {offset} yet. "
            f"See where the group stands with `mq group describe {group}`."
        )
    record = yield from _peek(session, info, partition, range(max(offset, found.start), offset + 1))
    yield from ask(session, groups.SkipRecord(group, PartitionId(info.id, partition), offset))
    return record


def delete_group(session: Session, name: str) -> Operation[None]:
    """Delete a group without members, and its offsets."""
    group_name(name)
    yield CHECKED
    group = yield from ask(session, groups.DescribeGroup(name))
    yield from ask(session, groups.DeleteGroup(name, group.token))


def delete_group_offsets(session: Session, name: str, topic: str) -> Operation[dict[int, int]]:
    """Drop a group's offsets for a topic that no member reads, and return them by partition."""
    name, topic = group_name(name), topic_name(topic)
    yield CHECKED
    group = yield from ask(session, groups.DescribeGroup(name))
    held = [p for p in group.partitions if group.topic_names[p.partition.topic_id] == topic]
    if not held:
        raise UnknownTopic(
            f"Group {name!r} has no offsets for a topic {topic!r}. "
            "`mq group list` shows each group's topics."
        )
    request = classic_groups.DeleteOffsets(name, tuple(each.partition for each in held))
    if (yield from ask(session, request)).refused:
        raise GroupInUse(
            f"Members of group {name!r} read topic {topic!r}. Stop them, or start them "
            "without it, first."
        )
    return {each.partition.number: each.committed.offset for each in held if each.committed}


def _seek_to_retained(
    session: Session,
    name: str,
    topics: Sequence[str] | None,
    numbers: Sequence[int] | None,
    dry_run: bool,
) -> Operation[list[OffsetChange]]:
    """Retention may delete more before the group reads on, so the rest is noted as its backlog."""
    group = yield from ask(session, groups.DescribeGroup(name))
    before = {p.partition: p.committed.offset for p in group.partitions if p.committed}
    changes, offsets = [], []
    for each in topics or sorted(group.topic_names.values()):
        chosen = yield from _partition_offsets(session, each, numbers, "earliest")
        for topic, number, found in chosen:
            partition = PartitionId(topic.id, number)
            if before.get(partition, found.start) < found.start:
                changes.append(OffsetChange(topic.name, number, before[partition], found.start))
                metadata = backlog_metadata(range(found.start, found.end))
                offsets.append((partition, CommittedOffset(found.start, None, metadata)))
    for first in range(0, 0 if dry_run else len(offsets), _OFFSETS_PER_REQUEST):
        some = tuple(offsets[first : first + _OFFSETS_PER_REQUEST])
        yield from ask(session, groups.SkipLost(name, some))
    return changes


def _measure(
    session: Session, topic: TopicInfo, progress: ProgressInfo, found: Offsets | None, now_ms: int
) -> Operation[PartitionProgress]:
    number = progress.partition.number
    committed = progress.committed.offset if progress.committed else None
    lag = lag_seconds = None
    if found is not None:
        unread = range(max(committed or 0, found.start), found.end)
        lag, lag_seconds = len(unread), None if unread else 0.0
        if record := (yield from _peek(session, topic, number, unread)):
            lag_seconds = max(now_ms - record.timestamp, 0) / 1000
    return PartitionProgress(
        *(topic.name, number, committed, found.end if found else None, lag, lag_seconds),
        *(progress.owner, progress.moving, progress.stuck_at),
    )


def _peek(
    session: Session, topic: TopicInfo, number: int, offsets: range
) -> Operation[Record | None]:
    try:
        return (yield from first_record(session, topic, number, offsets))
    except (CorruptRecord, Unauthorized):
        return None  # An operator may lack read, and needs these calls most for a bad record.


def _partition_offsets(
    session: Session, name: str, numbers: Sequence[int] | None, to: _Target
) -> Operation[list[tuple[TopicInfo, int, Offsets]]]:
    """Of the partitions with these numbers, or of all. Raises unless each has a leader."""
    timestamp_ms = to.timestamp_ms if isinstance(to, AtTime) else None
    deadline = session.now + session.timeout
    topic, offsets = yield from topic_offsets(session, name, deadline, timestamp_ms)
    chosen = []
    for number in numbers or range(len(topic.partitions)):
        if number >= len(topic.partitions):
            raise unknown_partition(topic, number)
        if number not in offsets:
            raise session.metadata.explain(topic, number, None)
        chosen.append((topic, number, offsets[number]))
    return chosen


def _process(member: MemberInfo) -> str:
    return member.name if member.host is None else f"{member.name}@{member.host}"


def _resolve(to: _Target, topic: TopicInfo, number: int, found: Offsets) -> int:
    if isinstance(to, _BeforeEnd):
        return max(found.end - to.records, found.start)
    if isinstance(to, AtTime):
        return found.end if found.at_time is None else found.at_time
    if isinstance(to, str):
        return found.start if to == "earliest" else found.end
    if not found.start <= to <= found.end:
        raise InvalidConfig(
            f"Partition {number} of topic {topic.name!r} has no offset {to}. "
            f"Use one from {found.start} to {found.end}."
        )
    return to


def _worst_first(progress: PartitionProgress) -> tuple[float, float, str, int]:
    lag = math.inf if progress.lag is None else progress.lag
    return -lag, -(progress.lag_seconds or 0), progress.topic, progress.partition
