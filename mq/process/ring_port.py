"""One end of a ring pair on a process's loop."""

from collections.abc import Callable

from mq.process import envelope
from mq.process.envelope import Envelope
from mq.ring import RingFiles, RingReader, RingWriter
from mq.transport.loop import Loop

_MESSAGES_PER_TURN = 64
_BYTES_PER_TURN = 1 << 20
"""Replies go out when a turn ends, so a long one would leave their clients idle."""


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
        self._reader = RingReader(incoming, envelope.MAX_MESSAGE_BYTES)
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
            self._receive(envelope.decode_envelope(message))
            reader.release()
        if not reader.sleep():
            self._loop.soon(self.drain)

    def _flush(self) -> None:
        self.writer.flush()
        if not self.writer.backlog_bytes:
            self._on_room()
