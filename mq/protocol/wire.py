"""The header that begins every message between a client and a node.

A message is one ZeroMQ frame with the header, then the body, cut into any number of frames:

    0      2         3      4            8       10       12          16
    | "mq" | version | kind | request id | route | unused | body size |

Numbers are little-endian. A reply repeats its request's id and route, and its kind unless that
is `ERROR`.
"""

import struct
from enum import IntEnum
from typing import NamedTuple, TypeVar

import msgspec

from mq.protocol.errors import Error, Failure, InvalidRequest, MessageTooLarge, UnsupportedVersion
from mq.protocol.limits import MAX_BODY_BYTES, MAX_CONTROL_BYTES

Buffer = bytes | bytearray | memoryview
T = TypeVar("T")

VERSION = 2
_MAGIC = b"mq"
_HEADER = struct.Struct("<2sBBIHxxI")
HEADER_BYTES = _HEADER.size

ROUTER = 0xFFFF
COORDINATOR = 0xFFFE
"""Two routes name a process; any other is the number of a shard."""


class Kind(IntEnum):
    ERROR = 0
    PRODUCE = 1
    FETCH = 2
    CONTROL = 3
    COORDINATOR_PRODUCE = 4
    """A produce request from the coordinator, fenced by its epoch."""

    SENDFILE_FETCH = 5
    """A fetch from the Kafka listener, which only its own rings carry."""


_KINDS = {kind.value: kind for kind in Kind}
_WITH_BATCHES = (Kind.PRODUCE, Kind.COORDINATOR_PRODUCE)


class Header(NamedTuple):
    kind: Kind
    request_id: int
    route: int
    body_bytes: int

    def encode(self) -> bytes:
        return _HEADER.pack(_MAGIC, VERSION, *self)

    def reply(self, body_bytes: int) -> bytes:
        return _HEADER.pack(_MAGIC, VERSION, self.kind, self.request_id, self.route, body_bytes)

    def refusal(self, error: Error) -> tuple[bytes, bytes]:
        """The header and body of a reply that fails the whole request."""
        body = msgspec.json.encode(Failure.of(error))
        return Header(Kind.ERROR, self.request_id, self.route, len(body)).encode(), body

    def check_size(self) -> None:
        """Refuse a request whose body is above the limit for its kind."""
        limit = MAX_BODY_BYTES if self.kind in _WITH_BATCHES else MAX_CONTROL_BYTES
        if self.body_bytes > limit:
            raise MessageTooLarge(
                f"A request of {self.body_bytes:,} bytes is above the limit of {limit:,}. "
                "Send less at a time."
            )


UNREADABLE = Header(Kind.ERROR, request_id=0, route=ROUTER, body_bytes=0)
"""Stands for a request whose header cannot be read. Clients never use request id 0."""


def decode_header(frame: Buffer) -> Header:
    if len(frame) != HEADER_BYTES or frame[:2] != _MAGIC:
        raise InvalidRequest("The message does not begin with an mq header. Use an mq client.")
    _, version, kind, request_id, route, body_bytes = _HEADER.unpack(frame)
    if version != VERSION:
        raise UnsupportedVersion(
            f"The message is in wire version {version}, and this release speaks {VERSION}. "
            "Upgrade the older side."
        )
    if kind not in _KINDS:
        raise InvalidRequest(f"There is no message kind {kind}. Upgrade the older side.")
    return Header(_KINDS[kind], request_id, route, body_bytes)


def decode_json(body: Buffer, decoder: "msgspec.json.Decoder[T]") -> T:
    try:
        return decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The message is malformed: {str(error)[:200]!r}") from None


_FAILURE = msgspec.json.Decoder(Failure)


def decode_error(body: Buffer) -> Error:
    return decode_json(body, _FAILURE).error()


def unpack(layout: struct.Struct, body: Buffer, position: int = 0) -> tuple[int, ...]:
    """Read integers from a body that may have been cut short."""
    try:
        return layout.unpack_from(body, position)
    except struct.error:
        raise _cut_short(body) from None


def take(body: memoryview, position: int, size: int) -> memoryview:
    """A part of a body that may have been cut short."""
    if position + size > len(body):
        raise _cut_short(body)
    return body[position : position + size]


def _cut_short(body: Buffer) -> InvalidRequest:
    return InvalidRequest(f"The message ends at byte {len(body):,}, inside one of its fields.")
