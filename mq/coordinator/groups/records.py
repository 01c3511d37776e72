"""The records of `__offsets`. A key is a JSON array; a value is `[version, {...}]`, or null."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from mq.protocol.classic_groups import GroupProtocol
from mq.protocol.errors import CorruptRecord, UnsupportedVersion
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
    """What owns partitions: a member id, or for a static member "@" and its instance id."""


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


class Departure(_Value, frozen=True):
    reason: Reason


class TopicStart(_Value, frozen=True):
    partitions: int
    """How many the topic had when the group began on it."""


class GroupPartition(_Value, frozen=True):
    """One record has both owner and offset, so a partition never has two owners."""

    committed: CommittedOffset | None = field(default=None, name="bookmark")
    owner: str | None = None
    ownership_number: int = field(default=0, name="grant")
    sequence: int | None = None
    """Of the last commit under this grant."""

    revoked: int | None = None
    """While the owner is to give it up: a version that no assignment listing it reaches."""

    next_owner: str | None = field(default=None, name="heir")
    """The seat that gets it then."""

    abandoned: bool = False
    skipped: int | None = None
    """The last offset that an operator skipped, by which a repeat of that request is known."""

    revision: int = 0
    """Of the metadata when the bookmark was committed, if the partition had any cuts by then."""

    @property
    def destination(self) -> str | None:
        return self.next_owner if self.revoked else self.owner


class Generation(_Value, frozen=True):
    """Of a classic group. It outlasts the members, and means nothing while the group is native."""

    number: int
    protocol_type: str
    phase: Phase
    protocol: str | None = None
    leader: str | None = None
    """A seat. Neither it nor the protocol is known until the group's first members have joined."""


class ClassicMember(_Value, frozen=True):
    """Of a classic group."""

    member_id: str
    client_id: str
    host: str
    protocols: tuple[GroupProtocol, ...]
    session_timeout_ms: int
    rebalance_timeout_ms: int
    instance_id: str | None = None


class ClassicAssignment(_Value, frozen=True):
    data: bytes
    """The assignment that a classic group's leader gave the seat."""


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
_OPENINGS = tuple(b"[%d," % version for version in range(1, VERSION + 1))


def member_key_of(member_id: str, instance_id: str | None) -> str:
    return member_id if instance_id is None else f"@{instance_id}"


def encode(key: RecordKey, value: RecordValue | None) -> tuple[bytes, bytes | None]:
    encoded = None if value is None else msgspec.json.encode((VERSION, value))
    return msgspec.json.encode(key), encoded


def decode(key: bytes, value: bytes | None) -> tuple[RecordKey, RecordValue | None]:
    if value is not None and not value.startswith(_OPENINGS):
        raise UnsupportedVersion(
            f"The record begins {value[:12]!r}, and this release reads versions 1 to {VERSION}. "
            "Upgrade this node."
        )
    try:
        decoded = _KEY.decode(key)
    except ValueError:
        raise UnsupportedVersion(
            f"This release knows no record with the key {key[:80]!r}. Upgrade this node."
        ) from None
    try:
        return decoded, None if value is None else _VALUES[type(decoded)].decode(value)[1]
    except ValueError as error:
        raise CorruptRecord(f"The record is malformed: {str(error)[:200]!r}") from None
