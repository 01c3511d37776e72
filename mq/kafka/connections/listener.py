"""Accepts connections, and keeps what they cost together within the limits."""

import errno
import gc
import logging
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from mq.kafka.connections.buffer_pool import BufferPool
from mq.kafka.connections.connection import Connection
from mq.kafka.connections.stream import ByteStream
from mq.kafka.connections.time_slicer import TimeSlicer
from mq.kafka.limits import Limits
from mq.kafka.pacing import PausedRequests
from mq.protocol.errors import Error
from mq.transport.loop import Loop
from mq.transport.refusal_log import RefusalLog

if TYPE_CHECKING:
    from mq.kafka.apis import Api

logger = logging.getLogger(__name__)

_ACCEPTS_PER_TURN = 64
_SLICE_SECONDS = 0.05
_BYTES_PER_COLLECTION = 8 << 20
_BUG_LOG_SECONDS = 10.0
_CROWDED_SECONDS = 10.0
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class KafkaListener:
    def __init__(
        self,
        loop: Loop,
        listening: socket.socket,
        find_api: Callable[[int, int], "Api"],
        open_stream: Callable[[socket.socket], ByteStream],
        limits: Limits,
    ) -> None:
        self.loop = loop
        self.limits = limits
        self.find_api = find_api
        self.buffers = BufferPool(limits)
        self.slicer = TimeSlicer(loop, _SLICE_SECONDS)
        self.pauses = PausedRequests(loop)
        self.connections: dict[Connection, None] = {}
        self._uncollected_bytes = 0
        self._listening = listening
        self._open_stream = open_stream
        self._without_request: dict[Connection, None] = {}
        """Those that have yet to send a request, the oldest first."""

        self._unsent: dict[Connection, int] = {}
        """The bytes in memory of those whose sockets are full, the longest so first."""

        self._unsent_bytes = 0
        self._refusals = RefusalLog()
        self._bug_logged_at = self._crowded_until = -math.inf
        # The coordinator outlives this process, and must not take a new client for an old one.
        self._names = count(int.from_bytes(os.urandom(7)))
        self._is_open = False
        self._is_accepting = False
        listening.setblocking(False)
        loop.every(limits.contended_seconds / 8, self._reclaim)
        loop.every(min(limits.stall_seconds, limits.sendfile_seconds) / 10, self._expire)

    @property
    def is_crowded(self) -> bool:
        """Whether it has lately had no place for a connection."""
        return time.monotonic() < self._crowded_until

    def open(self) -> None:
        """Clients wait in the socket's backlog until there is something to tell them."""
        if not self._is_open:
            self._is_open = self._is_accepting = True
            self.loop.watch(self._listening.fileno(), self._accept)

    def close(self) -> None:
        """Send the replies that are ready, as far as the sockets take them."""
        for connection in list(self.connections):
            with suppress(OSError, Error):
                connection.flush()
            connection.close()

    def note_first_request(self, connection: Connection) -> None:
        del self._without_request[connection]

    def note_large_request(self, size_bytes: int) -> None:
        """An error's traceback can keep a decoded request in a cycle. The garbage collector counts
        objects and not their bytes, so by itself it would let gigabytes of those gather."""
        self._uncollected_bytes += size_bytes
        if self._uncollected_bytes >= _BYTES_PER_COLLECTION:
            self._uncollected_bytes = 0
            gc.collect(1)

    def note_unsent(self, connection: Connection, size_bytes: int) -> None:
        self._unsent_bytes += size_bytes - self._unsent.get(connection, 0)
        if not size_bytes:
            self._unsent.pop(connection, None)
            return
        self._unsent[connection] = size_bytes
        while self._unsent_bytes > self.limits.reply_memory_bytes:
            next(iter(self._unsent)).close("It left a reply unread when memory was short.")

    def forget(self, connection: Connection, reason: str | None) -> None:
        del self.connections[connection]
        self._without_request.pop(connection, None)
        self.note_unsent(connection, 0)
        if reason:
            self._refusals.add(f"The connection from {connection.host} is closed. {reason}")

    def log_bug(self, error: Exception) -> None:
        if (now := time.monotonic()) - self._bug_logged_at > _BUG_LOG_SECONDS:
            self._bug_logged_at = now
            logger.error("A request failed, and its connection is closed.", exc_info=error)

    def _accept(self) -> None:
        for accepted in range(_ACCEPTS_PER_TURN):
            try:
                peer, (host, *_) = self._listening.accept()
            except BlockingIOError:
                return
            except OSError as error:
                # Linux says that descriptors are used up before it looks whether anybody waits.
                if error.errno in _EXHAUSTED and not accepted and not self._make_room():
                    self._refusals.add(f"No connection can be accepted: {error.strerror}.")
                    self._set_accepting(False)
                return
            else:
                self._admit(peer, host.removeprefix("::ffff:"))

    def _admit(self, peer: socket.socket, host: str) -> None:
        if len(self.connections) >= self.limits.connections and not self._make_room():
            self._refusals.add(
                f"{host} came when {len(self.connections):,} connections were open, which is the "
                "limit."
            )
            peer.close()
            return
        try:
            peer.setblocking(False)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            name = next(self._names).to_bytes(8)
            connection = Connection(self, self._open_stream(peer), host, name)
        except OSError:
            peer.close()  # It has left already.
        else:
            self.connections[connection] = self._without_request[connection] = None

    def _make_room(self) -> bool:
        if oldest := next(iter(self._without_request), None):
            oldest.close("It had sent no request, and another needed its place.")
        else:
            self._crowded_until = time.monotonic() + _CROWDED_SECONDS
        return oldest is not None

    def _set_accepting(self, accepting: bool) -> None:
        self._is_accepting = accepting
        self.loop.watch_for(self._listening.fileno(), accepting, False)

    def _reclaim(self) -> None:
        self.buffers.reclaim(time.monotonic())
        if self._is_open and not self._is_accepting:
            self._set_accepting(True)

    def _expire(self) -> None:
        now = time.monotonic()
        for connection in list(self.connections):
            connection.expire(now)
