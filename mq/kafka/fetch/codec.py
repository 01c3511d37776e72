"""Fetch requests and responses, versions 4 to 11. Records are never copied out of their files."""

import struct
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from mq.kafka.call import FileRange
from mq.kafka.pacing import Steps
from mq.protocol.errors import InvalidRequest
from mq.protocol.limits import MAX_TOPIC_NAME_LENGTH
from mq.protocol.sendfile import LogOffsets
from mq.protocol.wire import take, unpack

VERSIONS = range(4, 12)

NO_EPOCH = -1
NO_OFFSETS = LogOffsets(-1, -1, -1)

NO_SESSION = 0
NEW_SESSION_EPOCH = 0
NO_SESSION_EPOCH = -1

_INT16 = struct.Struct(">h")
_INT32 = struct.Struct(">i")
_FIXED_FIELDS = struct.Struct(
    ">4xiiib"
)  # The replica id is skipped: followers do not come this way.
_SESSION = struct.Struct(">ii")
_POSITION_4, _POSITION_5, _POSITION_9 = map(struct.Struct, (">iqi", ">iq8xi", ">iiq8xi"))

_CODE_AND_SESSION = struct.Struct(">hi")
_PARTITION = struct.Struct(">ihqq")
_START_OFFSET = struct.Struct(">q")
_NONE_ABORTED = _INT32.pack(0)
"""The shard takes aborted records out, so a client has none to skip."""

_NO_PREFERRED_REPLICA = _INT32.pack(-1)
_MOST_JOINED_BYTES = 32 << 10

Records = bytes | FileRange


class FetchPosition(NamedTuple):
    leader_epoch: int
    offset: int
    max_bytes: int


class FetchRequest(NamedTuple):
    max_wait_ms: int
    min_bytes: int
    max_bytes: int
    committed: bool
    session_id: int
    session_epoch: int
    partitions: dict[tuple[str, int], FetchPosition]
    forgotten: list[tuple[str, int]]


class FetchedPartition(NamedTuple):
    topic: str
    number: int
    code: int
    offsets: LogOffsets
    records: Sequence[Records]


class _BodyReader:
    def __init__(self, body: memoryview) -> None:
        self._body = body
        self._position = 0

    def fields(self, layout: struct.Struct) -> tuple[int, ...]:
        fields = unpack(layout, self._body, self._position)
        self._position += layout.size
        return fields

    def topics(self, row: struct.Struct) -> Iterable[tuple[str, Iterable[tuple[int, ...]]]]:
        for _ in range(self._count()):
            (size,) = self.fields(_INT16)
            if not 0 <= size <= MAX_TOPIC_NAME_LENGTH:
                raise InvalidRequest(f"A fetch has a topic name of {size} bytes.")
            try:
                name = str(self._take(size), "utf-8")
            except UnicodeDecodeError:
                raise InvalidRequest("A fetch has a topic name that is not UTF-8.") from None
            yield name, row.iter_unpack(self._take(self._count() * row.size))

    def _count(self) -> int:
        (count,) = self.fields(_INT32)
        if count < 0:
            raise InvalidRequest(f"A fetch has a list of {count} entries.")
        return count

    def _take(self, size: int) -> memoryview:
        self._position += size
        return take(self._body, self._position - size, size)


def decode_request(body: memoryview, version: int) -> Steps[FetchRequest]:
    """The rack that ends version 11 is not read: only leaders serve."""
    reader = _BodyReader(body)
    max_wait_ms, min_bytes, max_bytes, isolation = reader.fields(_FIXED_FIELDS)
    if isolation not in (0, 1):
        raise InvalidRequest(f"A fetch has an isolation level of 0 or 1, not {isolation}.")
    session_id, epoch = reader.fields(_SESSION) if version >= 7 else (NO_SESSION, NO_SESSION_EPOCH)
    layout = _POSITION_9 if version >= 9 else _POSITION_5 if version >= 5 else _POSITION_4
    partitions, forgotten = {}, []
    for name, rows in reader.topics(layout):
        yield
        for row in rows:
            yield
            leader_epoch = row[1] if version >= 9 else NO_EPOCH
            partitions[name, row[0]] = FetchPosition(leader_epoch, row[-2], row[-1])
    for name, rows in reader.topics(_INT32) if version >= 7 else ():
        yield
        for (number,) in rows:
            yield
            forgotten.append((name, number))
    return FetchRequest(
        max_wait_ms, min_bytes, max_bytes, bool(isolation), session_id, epoch, partitions, forgotten
    )


def encode_response(
    version: int, session_id: int, partitions: Iterable[FetchedPartition], code: int = 0
) -> Steps[list[bytearray | Records]]:
    """The parts of a response. Neighbours of one topic share its entry."""
    topics = []
    for name, neighbours in groupby(partitions, attrgetter("topic")):
        yield
        topics.append((name, list(neighbours)))
    parts: list[bytearray | Records] = []
    out = bytearray(_INT32.pack(0))  # No throttle time.
    if version >= 7:
        out += _CODE_AND_SESSION.pack(code, session_id)
    out += _INT32.pack(len(topics))
    before_records = _NONE_ABORTED + (_NO_PREFERRED_REPLICA if version >= 11 else b"")
    for name, fetched in topics:
        encoded = name.encode()
        out += _INT16.pack(len(encoded)) + encoded + _INT32.pack(len(fetched))
        for _, number, error, offsets, records in fetched:
            yield
            out += _PARTITION.pack(number, error, offsets.high_watermark, offsets.stable_offset)
            if version >= 5:
                out += _START_OFFSET.pack(offsets.start_offset)
            out += before_records
            out += _INT32.pack(sum(map(size_of, records)))
            for piece in records:
                if isinstance(piece, bytes) and len(piece) <= _MOST_JOINED_BYTES:
                    out += piece
                else:
                    parts += (out, piece) if out else (piece,)
                    out = bytearray()
    return [*parts, out] if out else parts


def size_of(records: Records) -> int:
    return len(records) if isinstance(records, bytes) else records.size
