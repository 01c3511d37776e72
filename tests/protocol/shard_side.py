"""A shard's half of the produce and fetch formats, for tests that play the shard.

A real one has these in compiled code, which works on its logs and not on values.
"""

import struct
from typing import NamedTuple

import msgspec

from mq.protocol.errors import Failure
from mq.protocol.fetch import POSITION
from mq.protocol.metadata import PartitionId


class Mode(NamedTuple):
    wait_for_isr: bool
    resumes: bool = False
    tell_starts: bool = False


class Produce(NamedTuple):
    mode: Mode
    batches: list
    placed_for: list


def decode_produce(body):
    flags, count = struct.unpack_from("<BxH", body)
    position = 4 + 20 * count
    request = Produce(Mode(*(bool(flags >> bit & 1) for bit in range(3))), [], [])
    for topic_id, number, size, placed_for in struct.iter_unpack("<QIII", body[4:position]):
        request.batches.append((PartitionId(topic_id, number), body[position : position + size]))
        request.placed_for.append(placed_for)
        position += size
    assert position == len(body)
    return request


def decode_coordinator_produce(body):
    return decode_produce(body[8:])


def encode_produce_reply(results, starts=()):
    parts = [struct.pack("<q", start) for start in starts]
    for result in results:
        failure = b"" if isinstance(result, int) else msgspec.json.encode(Failure.of(result))
        parts += struct.pack("<qI", 0 if failure else result, len(failure)), failure
    return b"".join(parts)


def encode_records_opening(position, size, next_offset, leaders_offsets):
    fields = *position.fields(), 0, *leaders_offsets, next_offset, size
    return struct.pack(POSITION.format + "BqqqqI", *fields)
