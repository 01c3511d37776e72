"""The stored state of all groups. Only records change it, live and in a replay alike.

Compaction leaves each key's last record, so a replay may meet them in any order.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

from mq.coordinator.groups.records import (
    ClassicAssignment,
    ClassicAssignmentKey,
    ClassicMember,
    ClassicMemberKey,
    Departure,
    DepartureKey,
    DroppedKey,
    Generation,
    GenerationKey,
    GroupKey,
    GroupMetadata,
    GroupPartition,
    NativeMember,
    NativeMemberKey,
    PartitionKey,
    RecordKey,
    RecordValue,
    TopicStart,
)
from mq.protocol.groups import GroupKind
from mq.protocol.metadata import PartitionId

PartitionsByMember = dict[str, dict[PartitionId, None]]


@dataclass(slots=True, eq=False)
class Group:
    name: str
    standing: GroupMetadata | None = None
    seats: dict[str, NativeMember] = field(default_factory=dict)
    topics: dict[int, TopicStart] = field(default_factory=dict)
    partitions: dict[PartitionId, GroupPartition] = field(default_factory=dict)

    # These follow from `partitions`.
    granted: PartitionsByMember = field(default_factory=dict)
    revoked: PartitionsByMember = field(default_factory=dict)
    awaited: Counter[str] = field(default_factory=Counter)
    metadata_bytes: int = 0

    # A classic group has these in place of `seats`, and its partitions have no owners.
    generation: Generation | None = None
    members: dict[str, ClassicMember] = field(default_factory=dict)
    allotments: dict[str, ClassicAssignment] = field(default_factory=dict)

    # These follow from `members`.
    seat_of: dict[str, str] = field(default_factory=dict)
    support: Counter[str] = field(default_factory=Counter)
    """How many members offer each protocol."""

    subscription_bytes: int = 0

    @property
    def kind(self) -> GroupKind:
        return self.standing.kind if self.standing else "native"

    @property
    def headcount(self) -> int:
        return len(self.seats) + len(self.members)

    @property
    def current(self) -> Generation:
        assert self.generation, "it is written before the first classic member"
        return self.generation

    @property
    def size(self) -> int:
        """Its partitions, with those that a join has brought and that have no record yet."""
        return max(len(self.partitions), sum(each.partitions for each in self.topics.values()))

    @property
    def has_offsets(self) -> bool:
        return any(progress.bookmark for progress in self.partitions.values())

    def owned_by(self, seat: str) -> list[PartitionId]:
        return [*self.granted.get(seat, ()), *self.revoked.get(seat, ())]

    def assignment_of(self, seat: str) -> bytes:
        return self.allotments[seat].data if seat in self.allotments else b""

    def put_member(self, seat: str, new: ClassicMember | None) -> None:
        old = self.members.get(seat)
        self.subscription_bytes += subscription_bytes(new) - subscription_bytes(old)
        _put(self.members, seat, new)
        if old:
            self.seat_of.pop(old.member_id, None)
            for name in {each.name for each in old.protocols}:
                _put(self.support, name, self.support[name] - 1 or None)
        if new:
            self.seat_of[new.member_id] = seat
            self.support.update({each.name for each in new.protocols})

    def put(self, partition: PartitionId, new: GroupPartition | None) -> None:
        old = self.partitions.get(partition)
        self.metadata_bytes += metadata_bytes(new) - metadata_bytes(old)
        _put(self.partitions, partition, new)
        if old and new and (old.owner, old.revoked, old.heir) == (new.owner, new.revoked, new.heir):
            return
        if old and old.owner:
            index = self.revoked if old.revoked else self.granted
            del index[old.owner][partition]
            if not index[old.owner]:
                del index[old.owner]
        if old and old.heir:
            _put(self.awaited, old.heir, self.awaited[old.heir] - 1 or None)
        if new and new.owner:
            index = self.revoked if new.revoked else self.granted
            index.setdefault(new.owner, {})[partition] = None
        if new and new.heir:
            self.awaited[new.heir] += 1


class StoredGroups:
    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.departures: OrderedDict[DepartureKey, Departure] = OrderedDict()
        """The oldest first. They outlast their group."""

        self.dropped: OrderedDict[str, RecordValue] = OrderedDict()
        """The groups whose offsets were dropped to make room, the oldest first."""

        self.metadata_bytes = 0
        self.classic_members = 0
        self.payload_bytes = 0
        """Their subscriptions and assignments."""

    def apply(self, key: RecordKey, value: RecordValue | None) -> None:
        if isinstance(key, DepartureKey):
            self.departures.pop(key, None)
            _put(self.departures, key, value)
            return
        if isinstance(key, DroppedKey):
            _put(self.dropped, key.group, value)
            return
        group = self.groups.get(key.group)
        if group is None:
            group = self.groups[key.group] = Group(key.group)
        if isinstance(key, PartitionKey):
            assert value is None or isinstance(value, GroupPartition)
            self.metadata_bytes -= group.metadata_bytes
            group.put(PartitionId(key.topic_id, key.number), value)
            self.metadata_bytes += group.metadata_bytes
        elif isinstance(key, GroupKey):
            assert value is None or isinstance(value, GroupMetadata)
            group.standing = value
        elif isinstance(key, NativeMemberKey):
            _put(group.seats, key.seat, value)
        elif isinstance(key, GenerationKey):
            assert value is None or isinstance(value, Generation)
            group.generation = value
        elif isinstance(key, ClassicMemberKey):
            assert value is None or isinstance(value, ClassicMember)
            old = group.members.get(key.seat)
            self.classic_members += (value is not None) - (old is not None)
            self.payload_bytes += subscription_bytes(value) - subscription_bytes(old)
            group.put_member(key.seat, value)
        elif isinstance(key, ClassicAssignmentKey):
            self.payload_bytes -= len(group.assignment_of(key.seat))
            _put(group.allotments, key.seat, value)
            self.payload_bytes += len(group.assignment_of(key.seat))
        else:
            _put(group.topics, key.topic_id, value)
        native = group.standing or group.partitions or group.seats or group.topics
        if not (native or group.generation or group.members or group.allotments):
            del self.groups[group.name]


def subscription_bytes(member: ClassicMember | None) -> int:
    return sum(len(p.name) + len(p.subscription) for p in member.protocols) if member else 0


def metadata_bytes(progress: GroupPartition | None) -> int:
    return len(progress.bookmark.metadata.encode()) if progress and progress.bookmark else 0


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
