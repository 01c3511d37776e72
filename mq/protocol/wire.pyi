import struct
from enum import IntEnum
from typing import TypeAlias, TypeVar, final

import msgspec

from mq.protocol.errors import Error

Buffer: TypeAlias = bytes | bytearray | memoryview
_T = TypeVar("_T")

VERSION: int
HEADER_BYTES: int

ROUTER: int
COORDINATOR: int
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

@final
class Header:
    def __init__(self, kind: Kind, request_id: int, route: int, body_bytes: int) -> None: ...
    @property
    def kind(self) -> Kind: ...
    @property
    def request_id(self) -> int: ...
    @property
    def route(self) -> int: ...
    @property
    def body_bytes(self) -> int: ...
    def encode(self) -> bytes: ...
    def reply(self, body_bytes: int) -> bytes: ...
    def refusal(self, error: Error) -> tuple[bytes, bytes]:
        """The header and body of a reply that fails the whole request."""
    def check_size(self) -> None:
        """Refuse a request whose body is above the limit for its kind."""

UNREADABLE: Header
"""Stands for a request whose header cannot be read. Clients never use request id 0."""

def decode_header(frame: Buffer) -> Header: ...
def decode_json(body: Buffer, decoder: msgspec.json.Decoder[_T]) -> _T: ...
def decode_error(body: Buffer) -> Error: ...
def unpack(layout: struct.Struct, body: Buffer, position: int = 0) -> tuple[int, ...]:
    """Read integers from a body that may have been cut short."""

def take(body: memoryview, position: int, size: int) -> memoryview:
    """A part of a body that may have been cut short."""
