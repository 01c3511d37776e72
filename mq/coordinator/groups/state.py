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
from mq.protocol.groups import CommittedOffset, GroupKind
from mq.protocol.metadata import PartitionId
from mq.protocol.view import View

PartitionsByMember = dict[str, dict[PartitionId, None]]


@dataclass(slots=True, eq=False)
class Group:
    name: str
    metadata: GroupMetadata | None = None
    native_members: dict[str, NativeMember] = field(default_factory=dict)
    topics: dict[int, TopicStart] = field(default_factory=dict)
    partitions: dict[PartitionId, GroupPartition] = field(default_factory=dict)

    # These follow from `partitions`. `incoming` counts those that each member is next to own.
    assigned: PartitionsByMember = field(default_factory=dict)
    revoking: PartitionsByMember = field(default_factory=dict)
    incoming: Counter[str] = field(default_factory=Counter)
    offset_metadata_bytes: int = 0

    # A classic group has these in place of `native_members`, and its partitions have no owners.
    generation: Generation | None = None
    classic_members: dict[str, ClassicMember] = field(default_factory=dict)
    assignments: dict[str, ClassicAssignment] = field(default_factory=dict)

    # These follow from `classic_members`.
    key_by_member_id: dict[str, str] = field(default_factory=dict)
    support: Counter[str] = field(default_factory=Counter)
    """How many members offer each protocol."""

    subscription_bytes: int = 0

    @property
    def kind(self) -> GroupKind:
        return self.metadata.kind if self.metadata else "native"

    @property
    def member_count(self) -> int:
        return len(self.native_members) + len(self.classic_members)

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
        return any(stored.committed for stored in self.partitions.values())

    def owned_by(self, member_key: str) -> list[PartitionId]:
        return [*self.assigned.get(member_key, ()), *self.revoking.get(member_key, ())]

    def assignment_of(self, member_key: str) -> bytes:
        return self.assignments[member_key].data if member_key in self.assignments else b""

    def put_classic_member(self, member_key: str, new: ClassicMember | None) -> None:
        old = self.classic_members.get(member_key)
        self.subscription_bytes += subscription_bytes(new) - subscription_bytes(old)
        _put(self.classic_members, member_key, new)
        if old:
            self.key_by_member_id.pop(old.member_id, None)
            for name in {each.name for each in old.protocols}:
                _put(self.support, name, self.support[name] - 1 or None)
        if new:
            self.key_by_member_id[new.member_id] = member_key
            self.support.update({each.name for each in new.protocols})

    def put_partition(self, partition: PartitionId, new: GroupPartition | None) -> None:
        old = self.partitions.get(partition)
        self.offset_metadata_bytes += offset_metadata_bytes(new) - offset_metadata_bytes(old)
        _put(self.partitions, partition, new)
        if (
            old
            and new
            and (old.owner, old.revoked, old.next_owner) == (new.owner, new.revoked, new.next_owner)
        ):
            return
        if old and old.owner:
            index = self.revoking if old.revoked else self.assigned
            del index[old.owner][partition]
            if not index[old.owner]:
                del index[old.owner]
        if old and old.next_owner:
            _put(self.incoming, old.next_owner, self.incoming[old.next_owner] - 1 or None)
        if new and new.owner:
            index = self.revoking if new.revoked else self.assigned
            index.setdefault(new.owner, {})[partition] = None
        if new and new.next_owner:
            self.incoming[new.next_owner] += 1


class StoredGroups:
    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.departures: OrderedDict[DepartureKey, Departure] = OrderedDict()
        """The oldest first. They outlast their group."""

        self.dropped: OrderedDict[str, RecordValue] = OrderedDict()
        """The groups whose offsets were dropped to make room, the oldest first."""

        self.offset_metadata_bytes = 0
        self.classic_member_count = 0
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
            self.offset_metadata_bytes -= group.offset_metadata_bytes
            group.put_partition(PartitionId(key.topic_id, key.number), value)
            self.offset_metadata_bytes += group.offset_metadata_bytes
        elif isinstance(key, GroupKey):
            assert value is None or isinstance(value, GroupMetadata)
            group.metadata = value
        elif isinstance(key, NativeMemberKey):
            _put(group.native_members, key.member_key, value)
        elif isinstance(key, GenerationKey):
            assert value is None or isinstance(value, Generation)
            group.generation = value
        elif isinstance(key, ClassicMemberKey):
            assert value is None or isinstance(value, ClassicMember)
            old = group.classic_members.get(key.member_key)
            self.classic_member_count += (value is not None) - (old is not None)
            self.payload_bytes += subscription_bytes(value) - subscription_bytes(old)
            group.put_classic_member(key.member_key, value)
        elif isinstance(key, ClassicAssignmentKey):
            self.payload_bytes -= len(group.assignment_of(key.member_key))
            _put(group.assignments, key.member_key, value)
            self.payload_bytes += len(group.assignment_of(key.member_key))
        else:
            _put(group.topics, key.topic_id, value)
        native = group.metadata or group.partitions or group.native_members or group.topics
        if not (native or group.generation or group.classic_members or group.assignments):
            del self.groups[group.name]


def subscription_bytes(member: ClassicMember | None) -> int:
    return sum(len(p.name) + len(p.subscription) for p in member.protocols) if member else 0


def offset_metadata_bytes(stored: GroupPartition | None) -> int:
    return len(stored.committed.metadata.encode()) if stored and stored.committed else 0


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def surviving_offset(
    view: View, partition_id: PartitionId, stored: GroupPartition
) -> CommittedOffset | None:
    """The committed offset, taken back if the partition has since lost the records before it.

    New records get the lost ones' offsets, so a group that resumed where it stood would skip them.
    """
    committed, partition = stored.committed, view.partitions.get(partition_id)
    for revision, offset in partition.cuts if partition else ():
        if committed and stored.revision < revision and offset < committed.offset:
            return CommittedOffset(offset, metadata=committed.metadata)
    return committed
