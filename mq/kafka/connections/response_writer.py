"""What one connection has yet to send: buffers and ranges of files, in order."""

import time
from collections import deque
from collections.abc import Iterable

from mq.kafka.call import Done, FileRange, Part
from mq.kafka.connections.stream import ByteStream
from mq.protocol.errors import StorageFailed
from mq.protocol.wire import Buffer

_BUFFERS_PER_SEND = 512


class ResponseWriter:
    def __init__(self, stream: ByteStream) -> None:
        self.parts: deque[Part] = deque()
        self.memory_bytes = 0
        self.sent_bytes = 0
        self._stream = stream
        self._added_bytes = 0
        self._waiting: deque[tuple[int, Done, float]] = deque()
        """Each is called once `sent_bytes` has reached its number. Last is when it was added."""

    def has_files_from_before(self, moment: float) -> bool:
        """Whether a reply that keeps files open was added before then, and is still unsent."""
        return bool(self._waiting) and self._waiting[0][2] < moment

    def add(self, parts: Iterable[Part], done: Done | None) -> None:
        for part in parts:
            if isinstance(part, FileRange):
                size = part.size
            else:
                size = len(part)
                self.memory_bytes += size
            if size:
                self.parts.append(part)
                self._added_bytes += size
        if done:
            self._waiting.append((self._added_bytes, done, time.monotonic()))

    def flush(self) -> None:
        """Send what the socket takes."""
        try:
            while self.parts:
                if isinstance(first := self.parts[0], FileRange):
                    self._send_file(first)
                else:
                    self._send_buffers()
        except BlockingIOError:
            pass
        while self._waiting and self._waiting[0][0] <= self.sent_bytes:
            self._waiting.popleft()[1]()

    def abandon(self) -> list[Done]:
        """Drops everything, and returns what is still to be called."""
        waiting = [done for _, done, _ in self._waiting]
        self._waiting.clear()
        self.parts.clear()
        self.memory_bytes = 0
        return waiting

    def _send_file(self, part: FileRange) -> None:
        if not (sent := self._stream.send_file(*part)):
            raise StorageFailed("A log was cut back while it was being sent.")
        self.sent_bytes += sent
        if sent < part.size:
            self.parts[0] = FileRange(part.fd, part.offset + sent, part.size - sent)
        else:
            self.parts.popleft()

    def _send_buffers(self) -> None:
        buffers: list[Buffer] = []
        for part in self.parts:
            if isinstance(part, FileRange) or len(buffers) == _BUFFERS_PER_SEND:
                break
            buffers.append(part)
        sent = self._stream.send(buffers, len(buffers) < len(self.parts))
        self.sent_bytes += sent
        self.memory_bytes -= sent
        for buffer in buffers:
            if sent < len(buffer):
                self.parts[0] = memoryview(buffer)[sent:]
                break
            sent -= len(buffer)
            self.parts.popleft()
