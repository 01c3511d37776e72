"""The port of the Kafka listener: rings like the router's, and a socket that carries descriptors.

The shard keeps the reads of a file set open until the listener releases it. So the files are not
shrunk, their pages are not dropped before they are sent, and the slow last close of a deleted file
falls to one of the shard's I/O threads.
"""

import socket
import threading
from contextlib import suppress
from itertools import count

from mq.log import LogRead
from mq.process.supervision import SendfilePair
from mq.protocol.sendfile import FILE_SET, MAX_SHARED_FILES
from mq.protocol.wire import Header
from mq.replica.effects import Caller
from mq.replica.host import TICK_SECONDS, ReplicaHost
from mq.shard.ports.router import RouterPort
from mq.shard.ports.table import PortTable
from mq.transport.loop import Loop

_MAX_FILE_SETS = 128
"""Few enough for all their releases to fit in the socket's buffer."""


class SharedFiles:
    """A `FileSharer`. The loop and the I/O threads `share`; only the loop keeps and closes."""

    def __init__(self, descriptor: int, room: int = MAX_SHARED_FILES) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self._lock = threading.Lock()
        self._numbers = count()
        self._out = 0
        self._reads: dict[int, list[LogRead]] = {}
        self.room = room

    def share(self, descriptors: list[int]) -> int | None:
        with self._lock:
            if len(descriptors) > self.room or self._out >= _MAX_FILE_SETS:
                return None
            file_set = next(self._numbers)
            try:
                socket.send_fds(self._socket, [FILE_SET.pack(file_set)], descriptors)
            except OSError:  # The kernel has limits of its own, or the listener has stopped.
                return None
            self.room -= len(descriptors)
            self._out += 1
            return file_set

    def keep(self, file_set: int, reads: list[LogRead]) -> None:
        self._reads[file_set] = reads

    def close_released(self) -> None:
        """Nothing waits for a release, so the shard looks when it is awake anyway."""
        with suppress(BlockingIOError, ConnectionError):
            while self._reads and (packet := self._socket.recv(FILE_SET.size)):
                reads = self._reads.pop(*FILE_SET.unpack(packet))
                for read in reads:
                    read.close()
                with self._lock:
                    self.room += len(reads)
                    self._out -= 1


class KafkaPort(RouterPort):
    def __init__(
        self, loop: Loop, rings: SendfilePair, ports: PortTable, host: ReplicaHost, max_shared: int
    ) -> None:
        super().__init__(loop, rings, ports, host, self._sendfile_fetch)
        self._host = host
        self._files = SharedFiles(rings.files_fd, max_shared)
        loop.every(TICK_SECONDS, self._files.close_released)

    def _sendfile_fetch(self, client: bytes, header: Header, body: memoryview) -> None:
        self._files.close_released()
        self._host.sendfile_fetch(Caller(client, header), body, self._files)
