"""What the parts of the group core have in common, and the one way in which they change state."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from mq.coordinator.effects import Result, Turn
from mq.coordinator.groups import records
from mq.coordinator.groups.classic.attendance import Attendance, RebalanceState
from mq.coordinator.groups.pending import PendingOffsetIndex
from mq.coordinator.groups.records import (
    DroppedKey,
    GroupKey,
    GroupMetadata,
    GroupPartition,
    PartitionKey,
    RecordKey,
    RecordValue,
    TopicKey,
    TopicStart,
)
from mq.coordinator.groups.sessions import NativeSession, ServiceClock
from mq.coordinator.groups.state import Group, StoredGroups
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import MAX_GROUP_MEMBERS, MAX_MEMBERS, RESUMED_AFTER_MS, GroupKind
from mq.protocol.metadata import PartitionId, Topic
from mq.protocol.view import View

_STAMP_BITS = 36


@dataclass
class GroupContext:
    turn: Turn
    view: View
    clock: ServiceClock
    wall_clock_ms: Callable[[], int]
    random: Random
    state: StoredGroups
    pending: PendingOffsetIndex
    append: Callable[[bytes, bytes | None], None]
    reply: Callable[[object, Result], None]
    """The reply leaves once all that was written before it is durable."""

    sessions: dict[tuple[str, str], NativeSession] = field(default_factory=dict)
    """One for each seat, by group and seat."""

    attendance: Attendance = field(default_factory=Attendance)
    unbalanced: dict[str, None] = field(default_factory=dict)
    """An ordered set: the groups whose members or topics have changed."""

    changed_assignments: dict[str, dict[str, None]] = field(default_factory=dict)
    """By group, the seats whose assignment has changed since it last got a version."""

    _stamps: int = 0

    def draw_number(self) -> int:
        """A number above all that this or an earlier coordinator has drawn."""
        self._stamps += 1
        return (self.view.coordinator_epoch << _STAMP_BITS) + self._stamps

    def write(self, key: RecordKey, value: RecordValue | None) -> None:
        """A crash may keep any prefix of the writes, so each must leave a safe state."""
        self.state.apply(key, value)
        self.append(*records.encode(key, value))

    def write_partition(
        self, group: Group, partition: PartitionId, new: GroupPartition | None, revision: int = 0
    ) -> None:
        """`revision` is for a bookmark that was committed earlier than now, in a transaction."""
        old, current = group.partitions.get(partition), self.view.partitions.get(partition)
        if new and current and current.cuts and not (old and old.committed is new.committed):
            new = replace(new, revision=revision or self.view.revision)
        self.write(PartitionKey(group.name, *partition), new)
        if (
            old
            and new
            and (old.ownership_number, old.revoked, old.next_owner)
            == (new.ownership_number, new.revoked, new.next_owner)
        ):
            return
        changed_assignments = self.changed_assignments.setdefault(group.name, {})
        for stored in (old, new):
            if stored and stored.destination:
                changed_assignments[stored.destination] = None

    def write_metadata(
        self, name: str, token: int, *, empty: bool, kind: GroupKind | None = None
    ) -> Group:
        """Without a kind, the group keeps the one that it has."""
        now_ms = self.wall_clock_ms()
        group = self.state.groups.get(name) or Group(name)
        old = group.metadata or GroupMetadata(group.kind, token, made_ms=now_ms)
        resumed = old.resumed
        if old.empty_since_ms is not None:  # Commits without a member have no runs, only pauses.
            resumed |= now_ms - (old.empty_since_ms if empty else old.made_ms) >= RESUMED_AFTER_MS
        if name in self.state.dropped:
            self.write(DroppedKey(name), None)
        since_ms = now_ms if empty else None
        self.write(
            GroupKey(name), GroupMetadata(kind or old.kind, token, since_ms, old.made_ms, resumed)
        )
        return self.state.groups[name]

    def meeting(self, group: Group) -> RebalanceState:
        return self.attendance.rebalances[group.name]

    def begin_topics(self, group: Group, topics: Iterable[Topic]) -> None:
        for topic in topics:
            if topic.id not in group.topics:
                self.write(TopicKey(group.name, topic.id), TopicStart(topic.partition_count))

    def check_member_count(self, group: Group | None) -> None:
        """Refuse one more member past the limits."""
        for what, count, limit in (
            ("in a group", group.member_count if group else 0, MAX_GROUP_MEMBERS),
            ("in all groups", len(self.sessions) + self.state.classic_member_count, MAX_MEMBERS),
        ):
            if count >= limit:
                raise InvalidConfig(
                    f"This member would pass the limit of {limit:,} members {what}. "
                    "Run fewer consumers."
                )

    def topics_named(self, names: Iterable[str]) -> list[Topic]:
        """Those that exist."""
        view = self.view
        return [view.topics[view.topic_ids[name]] for name in names if name in view.topic_ids]
