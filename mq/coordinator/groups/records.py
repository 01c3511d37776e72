"""The records of `__offsets`. A key is a JSON array; a value is `[version, {...}]`, or null."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from mq.protocol.errors import CorruptRecord, UnsupportedVersion
from mq.protocol.groups import Bookmark

VERSION = 1
CONSUMER = "consumer"
"""The kind of a group whose partitions the coordinator assigns."""

Reason = Literal["closed", "stalled", "unsure", "expired", "unyielding", "replaced"]


class _Key(Struct, frozen=True, array_like=True, gc=False):
    group: str


class GroupKey(_Key, frozen=True, tag="group"):
    pass


class SeatKey(_Key, frozen=True, tag="seat"):
    seat: str
    """What owns partitions: a member id, or for a static member "@" and its instance id."""


class DepartureKey(_Key, frozen=True, tag="departure"):
    member_id: str


class TopicKey(_Key, frozen=True, tag="topic"):
    topic_id: int


class PartitionKey(_Key, frozen=True, tag="partition"):
    topic_id: int
    number: int


class _Value(Struct, frozen=True, omit_defaults=True, gc=False):
    pass


class Standing(_Value, frozen=True):
    kind: str
    token: int
    empty_since_ms: int | None = None


class Seat(_Value, frozen=True):
    member_id: str
    name: str
    topics: tuple[str, ...]
    session_timeout_ms: int
    max_poll_interval_ms: int
    instance_id: str | None = None
    away: bool = False


class Departure(_Value, frozen=True):
    reason: Reason


class Beginning(_Value, frozen=True):
    partitions: int
    """How many the topic had when the group began on it."""


class Progress(_Value, frozen=True):
    """One record has both owner and offset, so a partition never has two owners."""

    bookmark: Bookmark | None = None
    owner: str | None = None
    grant: int = 0
    sequence: int | None = None
    """Of the last commit under this grant."""

    revoked: int | None = None
    """While the owner is to give it up: a version that no assignment listing it reaches."""

    heir: str | None = None
    """The seat that gets it then."""

    abandoned: bool = False
    skipped: int | None = None
    """The last offset that an operator skipped, by which a repeat of that request is known."""

    @property
    def destination(self) -> str | None:
        return self.heir if self.revoked else self.owner


Key = GroupKey | SeatKey | DepartureKey | TopicKey | PartitionKey
Value = Standing | Seat | Departure | Beginning | Progress

_KEY: "msgspec.json.Decoder[Key]" = msgspec.json.Decoder(Key)
_VALUES: "dict[type[Key], msgspec.json.Decoder[Any]]" = {
    GroupKey: msgspec.json.Decoder(tuple[int, Standing]),
    SeatKey: msgspec.json.Decoder(tuple[int, Seat]),
    DepartureKey: msgspec.json.Decoder(tuple[int, Departure]),
    TopicKey: msgspec.json.Decoder(tuple[int, Beginning]),
    PartitionKey: msgspec.json.Decoder(tuple[int, Progress]),
}
_OPENING = b"[%d," % VERSION


def encode(key: Key, value: Value | None) -> tuple[bytes, bytes | None]:
    encoded = None if value is None else msgspec.json.encode((VERSION, value))
    return msgspec.json.encode(key), encoded


def decode(key: bytes, value: bytes | None) -> tuple[Key, Value | None]:
    if value is not None and not value.startswith(_OPENING):
        raise UnsupportedVersion(
            f"The record begins {value[:12]!r}, and this release reads version {VERSION}. "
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
