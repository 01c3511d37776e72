"""The bodies of a fetch request and its reply. Followers get their records in the same form.

    position  topic id u64, partition u32, leader epoch i32, offset i64, last epoch i32 (-1: none)
    request   wait in ms u32, most bytes u32, read-committed u8, session u32, sequence u64,
              then positions
    reply     sections: the position asked for, kind u8, high watermark i64,
              cleaned by all i64, deleted below i64, next offset i64, size u32,
              then that many bytes: batches (kind 0), a notice as JSON (1), or for a follower the
              ages of the batches in the section before (2), each an offset i64 and an age i64

A fetch is a long poll. The reply has a section only for the partitions that have records or a
notice, and is empty when the wait ran out.

A shard keeps one session for each connection. A fetch with sequence 0 begins one and ends the last;
the others count up from there, and may be sent without waiting. A fetch adds its positions to the
session. Records move a position to their next offset, and a notice takes it out. Partitions with
records take turns. A fetch that is out of sequence, or whose session has been idle too long, is
told `Busy`. After that, or a reply that is lost, the client begins another session.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from mq.protocol.errors import Failure, InvalidRequest
from mq.protocol.limits import MAX_CONTROL_BYTES
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Buffer, decode_json, take, unpack

MAX_WAIT_MS = 5000

POSITION = struct.Struct("<QIiqi")
_OPENING = struct.Struct("<IIBIQ")
_SECTION = struct.Struct(POSITION.format + "BqqqqI")
SECTION_BYTES = _SECTION.size
_AGE = struct.Struct("<qq")
AGE_BYTES = _AGE.size
_RECORDS, _NOTICE_KIND, _AGES = range(3)
MAX_POSITIONS = (MAX_CONTROL_BYTES - _OPENING.size) // POSITION.size
"""In a session: as many as one fetch can list."""


class Position(NamedTuple):
    """Where a reader stands. An offset past the high watermark just waits for its record."""

    partition: PartitionId
    leader_epoch: int
    """The current one, as the reader knows it. Any other is refused."""

    offset: int
    last_epoch: int | None
    """The leader epoch of the batch before `offset`, by which the leader sees a divergence."""

    def fields(self) -> tuple[int, ...]:
        (topic_id, number), leader_epoch, offset, last_epoch = self
        return topic_id, number, leader_epoch, offset, -1 if last_epoch is None else last_epoch

    @classmethod
    def from_fields(cls, fields: Sequence[int]) -> "Position":
        topic_id, number, leader_epoch, offset, last_epoch = fields
        partition = PartitionId(topic_id, number)
        return cls(partition, leader_epoch, offset, None if last_epoch < 0 else last_epoch)


class Fetch(NamedTuple):
    wait_ms: int
    max_bytes: int
    positions: list[Position]
    committed: bool = False
    """Stop at the last stable offset, and serve aborted batches as headers without records.
    The first fetch of a session decides."""

    session: int = 0
    sequence: int = 0


class Age(NamedTuple):
    """The records below `offset` were first stored at least so long ago."""

    offset: int
    ms: int


class Records(NamedTuple):
    """Whole batches, of which the first may begin before the offset asked for.

    Compaction leaves gaps between batches and inside them, and batches without any records.
    """

    batches: memoryview
    next_offset: int
    high_watermark: int
    cleaned_by_all: int = 0
    """For a follower: every replica has durably compacted its log up to here."""

    deleted_below: int = 0
    """For a follower: the records below this were deleted on request."""

    ages: tuple[Age, ...] = ()
    """For a follower, unless the batches are new."""


class Diverged(msgspec.Struct, frozen=True, tag="Diverged"):
    """The reader has records that the leader lacks: the leader's `epoch` ends at `end_offset`."""

    epoch: int | None
    end_offset: int


class Expired(msgspec.Struct, frozen=True, tag="Expired", omit_defaults=True):
    """Retention or a deletion has passed the reader."""

    start_offset: int
    origin: bytes = b""
    """For a follower: what a log needs to begin at `start_offset`."""


class Refused(msgspec.Struct, frozen=True, tag="Refused"):
    failure: Failure


Notice = Diverged | Expired | Refused
_NOTICE = msgspec.json.Decoder(Notice)


def encode_request(fetch: Fetch) -> bytes:
    wait_ms, max_bytes, positions, committed, session, sequence = fetch
    opening = _OPENING.pack(wait_ms, max_bytes, committed, session, sequence)
    return b"".join([opening, *(POSITION.pack(*position.fields()) for position in positions)])


def decode_request(body: memoryview) -> Fetch:
    wait_ms, max_bytes, committed, session, sequence = unpack(_OPENING, body)
    if committed > 1:
        raise InvalidRequest(f"A fetch has an isolation of 0 or 1, not {committed}.")
    positions = [Position.from_fields(row) for row in decode_rows(POSITION, body[_OPENING.size :])]
    return Fetch(wait_ms, max_bytes, positions, bool(committed), session, sequence)


def decode_rows(layout: struct.Struct, table: memoryview) -> Iterator[tuple[int, ...]]:
    if len(table) % layout.size:
        raise InvalidRequest("The message ends inside a position.")
    return layout.iter_unpack(table)


def encode_notice(position: Position, notice: Notice) -> bytes:
    payload = msgspec.json.encode(notice)
    return _SECTION.pack(*position.fields(), _NOTICE_KIND, 0, 0, 0, 0, len(payload)) + payload


def encode_ages(position: Position, ages: Sequence[Age]) -> bytes:
    payload = b"".join(_AGE.pack(*age) for age in ages)
    return _SECTION.pack(*position.fields(), _AGES, 0, 0, 0, 0, len(payload)) + payload


def decode_notice(payload: Buffer) -> Notice:
    notice: Notice = decode_json(payload, _NOTICE)
    return notice


def decode_ages(payload: memoryview) -> tuple[Age, ...]:
    return tuple(map(Age._make, decode_rows(_AGE, payload)))


def decode_reply(body: Buffer) -> list[tuple[Position, Records | Notice]]:
    view = memoryview(body)
    sections: list[tuple[Position, Records | Notice]] = []
    start = 0
    while start < len(view):
        fields = unpack(_SECTION, view, start)
        kind, watermark, cleaned, deleted, next_offset, size = fields[5:]
        payload = take(view, start + SECTION_BYTES, size)
        position = Position.from_fields(fields[:5])
        if kind == _AGES:
            if not (sections and isinstance(records := sections[-1][1], Records)):
                raise InvalidRequest("The message has ages without their records.")
            ages = decode_ages(payload)
            sections[-1] = sections[-1][0], records._replace(ages=ages)
        elif kind:
            sections.append((position, decode_notice(payload)))
        else:
            sections.append((position, Records(payload, next_offset, watermark, cleaned, deleted)))
        start += SECTION_BYTES + size
    return sections
