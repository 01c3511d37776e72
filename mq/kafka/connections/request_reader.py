"""Cuts one connection's bytes into requests, each read straight into the buffer it is served from.

    | length i32 | API key i16 | version i16 | the rest, of length - 4 bytes |
    └───────────────── prefix ───────────────┘

The prefix says whether a request may begin, before any memory is given to it. The read that ends
one request takes the next one's prefix with it, so a busy connection costs one read a request.

    State      Waits for                          Next state
    PREFIX     the bytes of the prefix            ADMISSION once it is whole
    ADMISSION  the connection to let it begin     BODY at `read_rest`
    BODY       the rest of the request            PREFIX once that is whole. NO_MEMORY if the pool
                                                  has no room for it
    NO_MEMORY  its turn in the pool's queue       BODY at `read_rest`, or at `pause`
"""

import struct
from enum import Enum, auto
from typing import NamedTuple

from mq.kafka.connections.buffer_pool import SMALL_BYTES, BufferOwner, BufferPool
from mq.kafka.connections.stream import ByteStream
from mq.kafka.limits import MAX_REQUEST_BYTES
from mq.protocol.errors import InvalidRequest

_PREFIX = struct.Struct(">ihh")
_SHORTEST_REQUEST_BYTES = 10
_NOTHING = memoryview(b"")


class ReadState(Enum):
    PREFIX = auto()
    ADMISSION = auto()
    BODY = auto()
    NO_MEMORY = auto()


class RequestPrefix(NamedTuple):
    length: int
    key: int
    version: int


class RequestReader:
    """Reads raise `EOFError` once the peer has closed, and whatever the stream raises."""

    def __init__(self, stream: ByteStream, buffers: BufferPool, owner: BufferOwner) -> None:
        self.state = ReadState.PREFIX
        self.prefix: RequestPrefix
        """The latest that was read whole."""

        self.received_bytes = 0
        self._stream = stream
        self._buffers = buffers
        self._owner = owner
        self._start = memoryview(bytearray(_PREFIX.size))
        self._start_bytes = 0
        self._buffer = _NOTHING
        self._filled_bytes = 0

    @property
    def has_begun(self) -> bool:
        """Whether a part of a request has come."""
        return self._start_bytes > 0

    def read_prefix(self) -> RequestPrefix:
        while self._start_bytes < _PREFIX.size:
            if self._start_bytes >= 4:
                _check_length(self._start)
            self._start_bytes += self._receive(self._start[self._start_bytes :])
        _check_length(self._start)
        self.prefix = RequestPrefix._make(_PREFIX.unpack(self._start))
        self.state = ReadState.ADMISSION
        return self.prefix

    def read_rest(self) -> memoryview | None:
        """The request after its prefix, valid until `release`. `None` while it waits for room."""
        self.state = ReadState.BODY
        size = self.prefix.length - 4
        wanted = size + _PREFIX.size
        while (filled := self._filled_bytes) < size:
            if filled == len(self._buffer) and not self._grow(wanted):
                self.state = ReadState.NO_MEMORY
                return None
            self._filled_bytes += self._receive(self._buffer[filled:wanted])
        self._start_bytes = filled - size
        self._start[: filled - size] = self._buffer[size:filled]
        self.state = ReadState.PREFIX
        return self._buffer[:size]

    def pause(self) -> None:
        """It will not be read for a while, so nobody may queue behind it for room."""
        if self.state is ReadState.NO_MEMORY:
            self.state = ReadState.BODY
            self._buffers.stop_waiting(self._owner)

    def release(self) -> None:
        """The last request is served. If the next is being read already, that goes on."""
        if self.state is ReadState.PREFIX or self.state is ReadState.ADMISSION:
            self._buffer, self._filled_bytes = _NOTHING, 0
            self._buffers.release(self._owner)

    def close(self, *, in_use: bool) -> None:
        """A buffer that is in use stays valid for whoever has it, and is never reused."""
        self._buffer, self._filled_bytes = _NOTHING, 0
        self._buffers.release(self._owner, reusable=not in_use)

    def _grow(self, wanted: int) -> bool:
        if wanted <= SMALL_BYTES:
            self._buffer = memoryview(bytearray(wanted))
            return True
        larger = self._buffers.grow(self._owner, self._buffer, wanted)
        self._buffer = larger or self._buffer
        return larger is not None

    def _receive(self, room: memoryview) -> int:
        if not (count := self._stream.recv_into(room)):
            raise EOFError
        self.received_bytes += count
        return count


def _check_length(start: memoryview) -> None:
    length = int.from_bytes(start[:4], signed=True)
    if _SHORTEST_REQUEST_BYTES <= length <= MAX_REQUEST_BYTES:
        return
    if bytes(start[:2]) == b"\x16\x03":
        raise InvalidRequest("It began a TLS handshake. Set security.protocol to PLAINTEXT.")
    if bytes(start[:3]).isalpha():
        raise InvalidRequest("It sent text, such as HTTP. This port speaks Kafka's protocol.")
    if start[0] == 0xFF and start[1] == 0:
        raise InvalidRequest("It seems to be an mq client. Give it the node's own address.")
    raise InvalidRequest(
        f"It announced a request of {length:,} bytes. "
        f"One has {_SHORTEST_REQUEST_BYTES} to {MAX_REQUEST_BYTES:,}."
    )
