"""The group calls of `Admin`, as operations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mq.client.admin.group_descriptions import (
    GroupDescription,
    MemberDescription,
    OffsetChange,
    PartitionProgress,
)
from mq.client.consumer.group.owned_partition import backlog_metadata
from mq.client.consumer.partition import AtTime, Start
from mq.client.net import calls
from mq.client.net.metadata import unknown_partition
from mq.client.net.offsets import first_record, topic_offsets
from mq.client.runtime.session import Operation, Session
from mq.protocol import classic_groups, groups
from mq.protocol.control import Offsets, Request, TopicInfo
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

_BOOKMARKS_A_REQUEST = 4000


class BeforeEnd(NamedTuple):
    records: int


Target = Start | BeforeEnd


class GroupAdministration:
    def __init__(self, session: Session) -> None:
        self._session = session

    def summarize(self) -> Operation[list[GroupSummary]]:
        return list((yield from self._ask(groups.ListGroups())))

    def delete(self, name: str) -> Operation[None]:
        group = yield from self._ask(groups.DescribeGroup(name))
        yield from self._ask(groups.DeleteGroup(name, group.token))

    def delete_offsets(self, name: str, topic: str) -> Operation[dict[int, int]]:
        group = yield from self._ask(groups.DescribeGroup(name))
        held = [p for p in group.partitions if group.topic_names[p.partition.topic_id] == topic]
        if not held:
            raise UnknownTopic(
                f"Group {name!r} has no offsets for a topic {topic!r}. "
                "`mq group list` shows each group's topics."
            )
        request = classic_groups.DeleteOffsets(name, tuple(each.partition for each in held))
        if (yield from self._ask(request)).refused:
            raise GroupInUse(
                f"Members of group {name!r} read topic {topic!r}. Stop them, or start them "
                "without it, first."
            )
        return {each.partition.number: each.committed.offset for each in held if each.committed}

    def describe(self, name: str, now_ms: int) -> Operation[GroupDescription]:
        group = yield from self._ask(groups.DescribeGroup(name))
        partitions: list[PartitionProgress] = []
        for topic_id, topic_name in group.topic_names.items():
            try:
                topic, offsets = yield from topic_offsets(
                    self._session, topic_name, self._deadline()
                )
            except UnknownTopic:
                continue  # It was deleted a moment ago.
            for progress in group.partitions:
                if progress.partition.topic_id == topic_id == topic.id:
                    found = offsets.get(progress.partition.number)
                    partitions.append((yield from self._measure(topic, progress, found, now_ms)))
        partitions.sort(key=_worst_first)
        members = [
            MemberDescription(m.member_id, _process(m), m.instance_id, list(m.topics), m.away)
            for m in group.members
        ]
        return GroupDescription(name, group.kind, members, partitions)

    def seek(
        self,
        name: str,
        to: Target,
        topics: Sequence[str] | None,
        numbers: Sequence[int] | None,
        dry_run: bool,
    ) -> Operation[list[OffsetChange]]:
        try:
            group: GroupInfo | None = yield from self._ask(groups.DescribeGroup(name))
        except UnknownGroup:
            if not topics:
                raise
            group = None
        names = topics or sorted(group.topic_names.values() if group else ())
        if not names:
            raise InvalidConfig(f"Group {name!r} has no offsets. Name the topics to seek in.")
        known = group.partitions if group else ()
        before = {each.partition: each.committed.offset for each in known if each.committed}
        places: list[tuple[TopicInfo, int, Offsets]] = []
        for topic_name in names:
            places += yield from self._locate(topic_name, numbers, to)
        if isinstance(to, int) and len(places) > 1:
            raise InvalidConfig(
                f"Offset {to} means something else in each of {len(places)} partitions. "
                "Name one topic and one partition, or seek to a time, the start or the end."
            )
        offsets = {PartitionId(t.id, n): _resolve(to, t, n, found) for t, n, found in places}
        if not dry_run:
            tokens = group.token if group else None, self._session.random.randrange(1, 1 << 53)
            yield from self._ask(groups.SeekGroup(name, *tokens, tuple(offsets.items())))
        return [
            OffsetChange(topic.name, number, before.get(partition), after)
            for (topic, number, _), (partition, after) in zip(places, offsets.items(), strict=True)
        ]

    def skip_lost(
        self, name: str, topics: Sequence[str] | None, numbers: Sequence[int] | None, dry_run: bool
    ) -> Operation[list[OffsetChange]]:
        """Retention may go on before the group does, so what is left counts as its backlog."""
        group = yield from self._ask(groups.DescribeGroup(name))
        before = {p.partition: p.committed.offset for p in group.partitions if p.committed}
        changes, bookmarks = [], []
        for topic_name in topics or sorted(group.topic_names.values()):
            for topic, number, found in (yield from self._locate(topic_name, numbers, "earliest")):
                partition = PartitionId(topic.id, number)
                if before.get(partition, found.start) < found.start:
                    changes.append(OffsetChange(topic.name, number, before[partition], found.start))
                    metadata = backlog_metadata(range(found.start, found.end))
                    bookmarks.append((partition, CommittedOffset(found.start, None, metadata)))
        for first in range(0, 0 if dry_run else len(bookmarks), _BOOKMARKS_A_REQUEST):
            share = tuple(bookmarks[first : first + _BOOKMARKS_A_REQUEST])
            yield from self._ask(groups.SkipLost(name, share))
        return changes

    def skip(
        self, name: str, topic_name: str, number: int, offset: int
    ) -> Operation[Record | None]:
        ((topic, _, found),) = yield from self._locate(topic_name, [number], offset)
        if offset >= found.end:
            raise InvalidConfig(
                f"Partition {number} of topic {topic_name!r} has no offset {offset} yet. "
                f"See where the group stands with `mq group describe {name}`."
            )
        record = yield from self._peek(topic, number, range(max(offset, found.start), offset + 1))
        yield from self._ask(groups.SkipRecord(name, PartitionId(topic.id, number), offset))
        return record

    def _measure(
        self, topic: TopicInfo, progress: ProgressInfo, found: Offsets | None, now_ms: int
    ) -> Operation[PartitionProgress]:
        number = progress.partition.number
        committed = progress.committed.offset if progress.committed else None
        lag = lag_seconds = None
        if found is not None:
            unread = range(max(committed or 0, found.start), found.end)
            lag, lag_seconds = len(unread), None if unread else 0.0
            if record := (yield from self._peek(topic, number, unread)):
                lag_seconds = max(now_ms - record.timestamp, 0) / 1000
        return PartitionProgress(
            *(topic.name, number, committed, found.end if found else None, lag, lag_seconds),
            *(progress.owner, progress.moving, progress.stuck_at),
        )

    def _peek(self, topic: TopicInfo, number: int, offsets: range) -> Operation[Record | None]:
        try:
            return (yield from first_record(self._session, topic, number, offsets))
        except (CorruptRecord, Unauthorized):
            return None  # An operator may lack read, and needs these calls most for a bad record.

    def _locate(
        self, name: str, numbers: Sequence[int] | None, to: Target
    ) -> Operation[list[tuple[TopicInfo, int, Offsets]]]:
        timestamp_ms = to.timestamp_ms if isinstance(to, AtTime) else None
        topic, offsets = yield from topic_offsets(
            self._session, name, self._deadline(), timestamp_ms
        )
        places = []
        for number in numbers or range(len(topic.partitions)):
            if number >= len(topic.partitions):
                raise unknown_partition(topic, number)
            if number not in offsets:
                raise self._session.metadata.explain(topic, number, None)
            places.append((topic, number, offsets[number]))
        return places

    def _ask(self, request: Request[calls.Reply]) -> Operation[calls.Reply]:
        return calls.ask_coordinator(self._session, request, self._deadline())

    def _deadline(self) -> float:
        return self._session.now + self._session.timeout


def _process(member: MemberInfo) -> str:
    return member.name if member.host is None else f"{member.name}@{member.host}"


def _resolve(to: Target, topic: TopicInfo, number: int, found: Offsets) -> int:
    if isinstance(to, BeforeEnd):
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
