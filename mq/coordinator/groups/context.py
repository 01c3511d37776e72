"""What the modules of the group coordinator share, and the one way in which they change state.

The sessions here are not stored: a new coordinator gives every member a fresh one. Their times are
by the `ServiceClock`, except for the deadline of a held request, which is by the real clock.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from mq.coordinator.effects import Result, Turn
from mq.coordinator.groups import records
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
from mq.coordinator.groups.state import Group, StoredGroups
from mq.coordinator.internal_topics.state_log import StateLog
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import (
    MAX_GROUP_MEMBERS,
    MAX_MEMBERS,
    RESUMED_AFTER_MS,
    GroupKind,
    GrowthProgress,
    StuckRecord,
)
from mq.protocol.metadata import PartitionId, Topic
from mq.protocol.view import View

_hand_over_of = attrgetter("ownership_number", "revoked", "next_owner")


class ServiceClock:
    """Runs only while the coordinator can serve, so that its own outages expire no member."""

    LONGEST_STEP = 0.25
    """Ticks come more often, so a longer gap means that the process stood still."""

    def __init__(self, now: float) -> None:
        self.now = 0.0
        self._read_at = now

    def advance(self, now: float, *, serving: bool) -> None:
        if serving:
            self.now += min(now - self._read_at, self.LONGEST_STEP)
        self._read_at = now


class HeldPoll(NamedTuple):
    """A join or a heartbeat that waits for an assignment above `seen`."""

    caller: object
    seen: int
    deadline: float
    is_join: bool


@dataclass(slots=True, eq=False)
class NativeSession:
    group: str
    member_key: str
    expires_at: float
    version: int = 0
    """The version of its assignment, or 0 until this coordinator has balanced the group with it."""

    poll: HeldPoll | None = None
    sequence: int | None = None
    """The sequence number of its latest heartbeat."""

    pattern: str | None = None
    stuck: tuple[StuckRecord, ...] = ()
    growth_progress: dict[PartitionId, GrowthProgress] = field(default_factory=dict)
    revocations: deque[tuple[int, float]] = field(default_factory=deque)
    """Assignment versions that it has yet to confirm as released, each with a deadline."""


class HeldRequest(NamedTuple):
    """A join while the group is joining, and a sync while it is syncing."""

    caller: object
    deadline: float


@dataclass(slots=True, eq=False)
class ClassicSession:
    topics: tuple[str, ...] = ()
    """Those that its subscription names."""

    expires_at: float = 0.0
    held: HeldRequest | None = None


@dataclass(slots=True, eq=False)
class RebalanceState:
    """A classic group's sessions, and the members that its present phase waits for."""

    sessions: dict[str, ClassicSession] = field(default_factory=dict)
    """By member key."""

    awaited: set[str] = field(default_factory=set)
    """The members that have yet to join again or, once that phase is over, to sync."""

    deadline: float = 0.0
    gathers_until: float = 0.0
    """A group's first members wait for others that started with them."""

    began_at: float = 0.0


@dataclass
class GroupContext:
    turn: Turn
    view: View
    clock: ServiceClock
    wall_clock_ms: Callable[[], int]
    random: Random
    state: StoredGroups
    pending: PendingOffsetIndex
    log: StateLog
    reply: Callable[[object, Result], None]
    """The reply leaves once all that was written before it is durable."""

    sessions: dict[tuple[str, str], NativeSession] = field(default_factory=dict)
    """One for each native member, by group and member key."""

    rebalances: dict[str, RebalanceState] = field(default_factory=dict)
    """One for each group that has classic members."""

    offered_ids: OrderedDict[tuple[str, str], float] = field(default_factory=OrderedDict)
    """When each member id offered to a classic client lapses, by group and id, the oldest first."""

    unbalanced: dict[str, None] = field(default_factory=dict)
    """An ordered set: the groups whose members or topics have changed."""

    changed_assignments: dict[str, dict[str, None]] = field(default_factory=dict)
    """By group, the members whose assignment has changed since it last got a version."""

    def write(self, key: RecordKey, value: RecordValue | None) -> None:
        """Apply a record and append it to `__offsets`.

        A crash may keep any prefix of the writes, so each must leave a safe state.
        """
        self.state.apply(key, value)
        self.log.append(*records.encode(key, value))

    def write_partition(
        self, group: Group, partition: PartitionId, new: GroupPartition | None, revision: int = 0
    ) -> None:
        """`revision` is given for an offset that a transaction brought at an earlier revision."""
        old, current = group.partitions.get(partition), self.view.partitions.get(partition)
        if new and current and current.cuts and not (old and old.committed is new.committed):
            new = replace(new, revision=revision or self.view.revision)
        self.write(PartitionKey(group.name, *partition), new)
        if old and new and _hand_over_of(old) == _hand_over_of(new):
            return
        changed = self.changed_assignments.setdefault(group.name, {})
        for stored in (old, new):
            if stored and stored.destination:
                changed[stored.destination] = None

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
        """Names of topics that do not exist are left out."""
        view = self.view
        return [view.topics[view.topic_ids[name]] for name in names if name in view.topic_ids]
