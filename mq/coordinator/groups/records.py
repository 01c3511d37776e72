"""The records of `__offsets`. A key is a JSON array; a value is `[version, {...}]`, or null.

The tags and field names are a stored format. Some differ from the names in Python, and are pinned.

A *member key* identifies a member's place in its group, and is what owns partitions. It is the
member id, or for a static member "@" and the instance id, so that it outlasts a restart.
"""

from enum import Enum, auto
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from mq.coordinator.internal_topics.state_log import malformed, unknown_version, version_prefixes
from mq.protocol.classic_groups import GroupProtocol
from mq.protocol.errors import UnsupportedVersion
from mq.protocol.groups import CommittedOffset, GroupKind, Phase

VERSION = 2

Reason = Literal["closed", "stalled", "unsure", "expired", "unyielding", "replaced"]


class _Key(Struct, frozen=True, array_like=True, gc=False):
    group: str


class GroupKey(_Key, frozen=True, tag="group"):
    pass


class DroppedKey(_Key, frozen=True, tag="dropped"):
    pass


class NativeMemberKey(_Key, frozen=True, tag="seat"):
    member_key: str


class DepartureKey(_Key, frozen=True, tag="departure"):
    member_id: str


class TopicKey(_Key, frozen=True, tag="topic"):
    topic_id: int


class PartitionKey(_Key, frozen=True, tag="partition"):
    topic_id: int
    number: int


class GenerationKey(_Key, frozen=True, tag="generation"):
    pass


class ClassicMemberKey(_Key, frozen=True, tag="member"):
    member_key: str


class ClassicAssignmentKey(_Key, frozen=True, tag="allotment"):
    member_key: str


class _Value(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class GroupMetadata(_Value, frozen=True):
    kind: GroupKind
    token: int
    """Changes when the group gains its first member, loses its last, or is sought."""

    empty_since_ms: int | None = None
    made_ms: int = 0
    resumed: bool = False
    """It was used again after a pause, so it is no throwaway."""


class Dropped(_Value, frozen=True):
    """Stands for a group whose offsets were dropped to make room."""


class NativeMember(_Value, frozen=True):
    member_id: str
    name: str
    topics: tuple[str, ...]
    session_timeout_ms: int
    max_poll_interval_ms: int
    instance_id: str | None = None
    away: bool = False
    """A static member has stopped, and its partitions wait for a successor."""


class Departure(_Value, frozen=True):
    """Why a member id is no longer in its group. It is refused from then on."""

    reason: Reason


class TopicStart(_Value, frozen=True):
    partitions: int
    """How many the topic had when the group began on it."""


class Ownership(Enum):
    """Where a partition of a native group stands. `ownership.py` has the transitions."""

    UNOWNED = auto()
    ASSIGNED = auto()
    REVOKING = auto()


class GroupPartition(_Value, frozen=True):
    """One record has both owner and offset, so a partition never has two owners."""

    committed: CommittedOffset | None = field(default=None, name="bookmark")
    owner: str | None = None
    ownership_number: int = field(default=0, name="grant")
    """Drawn anew for each owner. A commit names it, so that a former owner's commit is refused."""

    sequence: int | None = None
    """The sequence number of the last commit under this ownership number."""

    revoked: int | None = None
    """Set while the owner is to give it up. No assignment of this version or later lists it."""

    next_owner: str | None = field(default=None, name="heir")
    """The key of the member that gets it then."""

    abandoned: bool = False
    skipped: int | None = None
    """The last offset that an operator skipped, by which a repeat of that request is known."""

    revision: int = 0
    """The cluster's revision when the offset was committed, if the partition had cuts by then."""

    @property
    def state(self) -> Ownership:
        if self.owner is None:
            return Ownership.UNOWNED
        return Ownership.REVOKING if self.revoked else Ownership.ASSIGNED

    @property
    def destination(self) -> str | None:
        """The member that owns the partition once any hand-over has ended."""
        return self.next_owner if self.revoked else self.owner


class Generation(_Value, frozen=True):
    """Of a classic group. It outlasts the members, and means nothing while the group is native."""

    number: int
    protocol_type: str
    phase: Phase
    protocol: str | None = None
    leader: str | None = None
    """A member key. Neither it nor the protocol is known until the first members have joined."""


class ClassicMember(_Value, frozen=True):
    member_id: str
    client_id: str
    host: str
    protocols: tuple[GroupProtocol, ...]
    session_timeout_ms: int
    rebalance_timeout_ms: int
    instance_id: str | None = None


class ClassicAssignment(_Value, frozen=True):
    data: bytes
    """The assignment that a classic group's leader gave the member."""


ClassicKey = GenerationKey | ClassicMemberKey | ClassicAssignmentKey
RecordKey = (
    GroupKey | DroppedKey | NativeMemberKey | DepartureKey | TopicKey | PartitionKey | ClassicKey
)
RecordValue = (
    GroupMetadata
    | Dropped
    | NativeMember
    | Departure
    | TopicStart
    | GroupPartition
    | Generation
    | ClassicMember
    | ClassicAssignment
)

_KEY: "msgspec.json.Decoder[RecordKey]" = msgspec.json.Decoder(RecordKey)
_VALUES: "dict[type[RecordKey], msgspec.json.Decoder[Any]]" = {
    GroupKey: msgspec.json.Decoder(tuple[int, GroupMetadata]),
    DroppedKey: msgspec.json.Decoder(tuple[int, Dropped]),
    NativeMemberKey: msgspec.json.Decoder(tuple[int, NativeMember]),
    DepartureKey: msgspec.json.Decoder(tuple[int, Departure]),
    TopicKey: msgspec.json.Decoder(tuple[int, TopicStart]),
    PartitionKey: msgspec.json.Decoder(tuple[int, GroupPartition]),
    GenerationKey: msgspec.json.Decoder(tuple[int, Generation]),
    ClassicMemberKey: msgspec.json.Decoder(tuple[int, ClassicMember]),
    ClassicAssignmentKey: msgspec.json.Decoder(tuple[int, ClassicAssignment]),
}
_PREFIXES = version_prefixes(VERSION)


def member_key_of(member_id: str, instance_id: str | None) -> str:
    return member_id if instance_id is None else f"@{instance_id}"


def encode(key: RecordKey, value: RecordValue | None) -> tuple[bytes, bytes | None]:
    encoded = None if value is None else msgspec.json.encode((VERSION, value))
    return msgspec.json.encode(key), encoded


def decode(key: bytes, value: bytes | None) -> tuple[RecordKey, RecordValue | None]:
    if value is not None and not value.startswith(_PREFIXES):
        raise unknown_version(value, VERSION)
    try:
        decoded = _KEY.decode(key)
    except ValueError:
        raise UnsupportedVersion(
            f"This release knows no record with the key {key[:80]!r}. Upgrade this node."
        ) from None
    try:
        return decoded, None if value is None else _VALUES[type(decoded)].decode(value)[1]
    except ValueError as error:
        raise malformed(error) from None
