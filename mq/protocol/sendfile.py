"""How the Kafka listener fetches from a shard, which shares its files instead of copying records.

Requests are of kind `SENDFILE_FETCH`, in MessagePack. They use a consumer's fetch session (see
`fetch.py`), one for each connection and shard. The reply to a `SendfileFetch` is empty if the wait
ran out, or else

    | the batches that were copied | a `SendfileReply` in MessagePack | its size u32 |

Beside the rings the two processes share a socket pair, whose packets are the number u64 of a file
set. From the shard a packet brings the set's descriptors, ahead of the reply. From the listener it
releases them. Both sides are of one release, so nothing here has a version.
"""

import struct

import msgspec
from msgspec import Struct

from mq.protocol.errors import Failure
from mq.protocol.metadata import PartitionId

FILE_SET = struct.Struct("<Q")

MAX_SHARED_FILES = 250
"""The descriptors that one shard shares at a time. One packet can carry them all."""

_SIZE = struct.Struct("<I")


class PartitionFetch(Struct, frozen=True, array_like=True):
    partition: PartitionId
    leader_epoch: int
    offset: int
    max_bytes: int


class SendfileFetch(Struct, frozen=True, tag="Borrow", array_like=True):
    """A fetch. If it adds a partition it does not wait, so that the `LogOffsets` come at once."""

    sequence: int
    wait_ms: int
    max_bytes: int
    committed: bool
    added: list[PartitionFetch]
    removed: list[PartitionId]


class EndWait(Struct, frozen=True, tag="Hurry", array_like=True):
    """End the wait of the session's open fetch, if it has one. This has no reply of its own."""


class CloseSession(Struct, frozen=True, tag="Leave", array_like=True):
    """End the session. This has no reply."""


class LogOffsets(Struct, frozen=True, array_like=True):
    start_offset: int
    stable_offset: int
    high_watermark: int


class BatchRange(Struct, frozen=True, array_like=True):
    """Whole batches of one partition, from where the session stood."""

    partition: PartitionId
    next_offset: int
    file: int | None
    """Which of the file set's descriptors has them. `None` if the reply does."""

    position: int
    size: int


class SendfileReply(Struct, frozen=True, array_like=True):
    loan: int | None
    batches: list[BatchRange]
    marks: list[tuple[PartitionId, LogOffsets]]
    failures: list[tuple[PartitionId, Failure]]
    """These partitions have left the session."""


encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(SendfileFetch | EndWait | CloseSession).decode
_REPLY = msgspec.msgpack.Decoder(SendfileReply)


def encode_trailer(reply: SendfileReply) -> bytes:
    """What follows the copied batches."""
    encoded = encode(reply)
    return encoded + _SIZE.pack(len(encoded))


def decode_reply(body: memoryview) -> SendfileReply:
    if not body:
        return SendfileReply(None, [], [], [])
    end = len(body) - _SIZE.size
    (size,) = _SIZE.unpack_from(body, end)
    return _REPLY.decode(body[end - size : end])
