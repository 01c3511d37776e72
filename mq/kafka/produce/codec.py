"""The bytes of Produce, versions 0 to 8. Records stay where they lie, which kio cannot do.

    request   transactional id (from 3), acks i16, timeout in ms i32,
              topics of (name, partitions of (number i32, records))
    response  topics of (name, partitions of (number i32, error i16, base offset i64,
              append time i64 (from 2), log start offset i64 (from 5),
              record errors and a message (from 8))), throttle time i32 (from 1)

Numbers are big-endian. A text follows its size in 2 bytes, records theirs in 4, and a list its
length in 4; -1 stands for null.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from mq.kafka.limits import MAX_ENTRIES
from mq.kafka.pacing import Steps
from mq.protocol.errors import InvalidRequest

MAX_MESSAGE_BYTES = 1000
NO_OFFSET = -1

_I16 = struct.Struct(">h")
_I32 = struct.Struct(">i")
_FIXED_FIELDS = struct.Struct(">hii")
_PARTITION = struct.Struct(">ii")
_RESULT_0 = struct.Struct(">ihq")
_RESULT_2 = struct.Struct(">ihqq")
_RESULT_5 = struct.Struct(">ihqqq")
_RESULT_8 = struct.Struct(">ihqqqih")
_NO_APPEND_TIME = -1
_NO_THROTTLE = _I32.pack(0)


class TopicRecords(NamedTuple):
    name: str
    partitions: list[tuple[int, memoryview]]
    """Each one's number and records. Null records are empty."""


class ProduceRequest(NamedTuple):
    transactional_id: str | None
    acks: int
    timeout_ms: int
    topics: list[TopicRecords]


class PartitionResult(NamedTuple):
    """What became of one partition's records."""

    code: int
    base_offset: int = NO_OFFSET
    log_start_offset: int = NO_OFFSET
    message: str | None = None


Layout = list[tuple[str, list[int]]]
"""The topics of a request, each with its partitions' numbers."""


def decode_request(
    body: memoryview, version: int, most_entries: int = MAX_ENTRIES
) -> Steps[ProduceRequest]:
    try:
        return (yield from _decode_request(body, version, most_entries))
    except (struct.error, UnicodeDecodeError) as error:
        raise InvalidRequest(f"A Produce request is malformed: {error}") from None


def _decode_request(body: memoryview, version: int, most_entries: int) -> Steps[ProduceRequest]:
    transactional_id, at = _text(body, 0) if version >= 3 else (None, 0)
    acks, timeout_ms, topic_count = _FIXED_FIELDS.unpack_from(body, at)
    at += _FIXED_FIELDS.size
    room = _room_after(most_entries, topic_count)
    topics = []
    for _ in range(topic_count):
        yield
        name, at = _text(body, at)
        if name is None:
            raise InvalidRequest("A Produce request has a topic without a name.")
        (count,) = _I32.unpack_from(body, at)
        at += _I32.size
        room = _room_after(room, count)
        partitions = []
        for _ in range(count):
            yield
            number, size = _PARTITION.unpack_from(body, at)
            start = at + _PARTITION.size
            at = start + size if size >= 0 else _after_null(start, size)
            partitions.append((number, body[start:at]))
        topics.append(TopicRecords(name, partitions))
    # Kafka overlooks bytes after the last field, so clients may have come to send some.
    if at > len(body):
        raise InvalidRequest(f"A Produce request lists {at:,} bytes but has {len(body):,}.")
    return ProduceRequest(transactional_id, acks, timeout_ms, topics)


def _text(body: memoryview, at: int) -> tuple[str | None, int]:
    (size,) = _I16.unpack_from(body, at)
    start = at + _I16.size
    if size < 0:
        return None, _after_null(start, size)
    return str(body[start : start + size], "utf-8"), start + size


def _after_null(at: int, size: int) -> int:
    if size != -1:
        raise InvalidRequest(f"A Produce request has a field of size {size}.")
    return at


def _room_after(room: int, more: int) -> int:
    if not 0 <= more <= room:
        raise InvalidRequest(
            f"A Produce request has a list of {more:,}. It may name {MAX_ENTRIES:,} topics and "
            "partitions in all."
        )
    return room - more


def encode_response(
    layout: Layout, results: Iterable[PartitionResult], version: int
) -> Steps[bytes]:
    """`results` has one for each partition of the layout, in order."""
    rest = iter(results)
    parts = [_I32.pack(len(layout))]
    for name, numbers in layout:
        yield
        encoded = name.encode()
        parts += _I16.pack(len(encoded)), encoded, _I32.pack(len(numbers))
        for number in numbers:
            yield
            parts.append(_encode_result(number, next(rest), version))
    if version >= 1:
        parts.append(_NO_THROTTLE)
    return b"".join(parts)


def _encode_result(number: int, result: PartitionResult, version: int) -> bytes:
    code, offset, start, message = result
    if version < 2:
        return _RESULT_0.pack(number, code, offset)
    if version < 5:
        return _RESULT_2.pack(number, code, offset, _NO_APPEND_TIME)
    if version < 8:
        return _RESULT_5.pack(number, code, offset, _NO_APPEND_TIME, start)
    if message is None:
        return _RESULT_8.pack(number, code, offset, _NO_APPEND_TIME, start, 0, -1)
    text = message.encode()[:MAX_MESSAGE_BYTES].decode(errors="ignore").encode()
    return _RESULT_8.pack(number, code, offset, _NO_APPEND_TIME, start, 0, len(text)) + text
