"""One end of a pair of rings between two processes of a node, and the messages in them.

Each request or reply lies in an envelope, which names the client that it belongs to:

    | size of the client's id u8 | the id | wire header | body |
"""

from collections.abc import Callable
from typing import NamedTuple

from mq.protocol.limits import MAX_REPLY_BYTES
from mq.protocol.wire import HEADER_BYTES
from mq.ring import RingFiles, RingReader, RingWriter
from mq.transport.loop import Loop

MAX_MESSAGE_BYTES = MAX_REPLY_BYTES
"""The largest reply leaves room for what goes before it."""

_MESSAGES_PER_TURN = 64
_BYTES_PER_TURN = 1 << 20
"""Replies go out when a turn ends, so a long one would leave their clients idle."""


class Envelope(NamedTuple):
    client: bytes
    header: bytes
    body: memoryview


def envelope_prefix(client: bytes, header: bytes) -> bytes:
    """What goes before the body."""
    return bytes((len(client),)) + client + header


def envelope_prefix_bytes(client: bytes) -> int:
    return 1 + len(client) + HEADER_BYTES


def decode_envelope(message: memoryview) -> Envelope:
    header_at = 1 + message[0]
    body_at = header_at + HEADER_BYTES
    client, header = message[1:header_at], message[header_at:body_at]
    return Envelope(client.tobytes(), header.tobytes(), message[body_at:])


class RingPort:
    """Calls `receive` for each message, whose body is valid during the call only, and `on_room`
    when the writer's backlog has gone into the ring."""

    def __init__(
        self,
        loop: Loop,
        incoming: RingFiles,
        outgoing: RingFiles,
        receive: Callable[[Envelope], object],
        on_room: Callable[[], object] = lambda: None,
    ) -> None:
        self._on_room = on_room
        self._loop = loop
        self._receive = receive
        self._reader = RingReader(incoming, MAX_MESSAGE_BYTES)
        self.writer = RingWriter(outgoing)
        loop.watch(self._reader.fileno(), self.drain)
        loop.watch(self.writer.fileno(), self._flush)
        loop.soon(self.drain)

    def drain(self) -> None:
        reader = self._reader
        reader.wake()
        taken_bytes = 0
        for _ in range(_MESSAGES_PER_TURN):
            if taken_bytes >= _BYTES_PER_TURN or (message := reader.peek()) is None:
                break
            taken_bytes += len(message)
            self._receive(decode_envelope(message))
            reader.release()
        if not reader.sleep():
            self._loop.soon(self.drain)

    def _flush(self) -> None:
        self.writer.flush()
        if not self.writer.backlog_bytes:
            self._on_room()
