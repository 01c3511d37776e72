"""A ring each way between two processes that need not trust each other.

They share two memfds and nothing else. Those are sealed, so neither side can shrink one under the
other, and a page takes memory only once it is used. A connected Unix socket is the doorbell of both
rings, and tells each side when the other has gone. An eventfd would not do: its flags are shared,
so one side could make the other block on it.
"""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from socket import SHUT_RDWR, socket

from mq.protocol.errors import InvalidRequest
from mq.ring.files import SocketRing
from mq.ring.memory import format_ring, memory_bytes
from mq.ring.reader import RingReader
from mq.ring.writer import RingWriter

# Linux's numbers, which a Python built for old systems, as conda's is, has no names for.
_F_GET_SEALS = 1034
_SEALS = 1 | 2 | 4  # F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW


def create_sealed_ring(capacity_bytes: int) -> int:
    """The memfd of an empty ring."""
    memory = os.memfd_create("mq-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(memory, memory_bytes(capacity_bytes))
        format_ring(memory)
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, _SEALS)
    except OSError:
        os.close(memory)
        raise
    return memory


class RingConnection:
    """Whenever the socket is readable: `hear`, then `take` from the reader until it can `sleep`."""

    def __init__(
        self,
        peer: socket,
        incoming: int,
        outgoing: int,
        max_message_bytes: int,
        allocate: Callable[[int], memoryview],
    ) -> None:
        """`peer` is a non-blocking packet socket. The memfds remain the caller's to close."""
        for memory in incoming, outgoing:
            if fcntl.fcntl(memory, _F_GET_SEALS) & _SEALS != _SEALS:
                raise InvalidRequest("a ring's size is not sealed")
        self._peer = peer
        self.reader = RingReader(SocketRing(incoming, peer, peer), max_message_bytes, allocate)
        self.writer = RingWriter(SocketRing(outgoing, peer, peer))

    def hear(self) -> bool:
        """Answer the bell and move the backlog on. False once the other side has hung up."""
        try:
            if not self._peer.recv(1):
                return False
        except BlockingIOError:
            pass
        except OSError:
            return False
        self.reader.wake()
        self.writer.flush()
        return True

    def hang_up(self) -> None:
        """This reaches the other side even if a forked process has a copy of the socket."""
        with suppress(OSError):
            self._peer.shutdown(SHUT_RDWR)
        self._peer.close()

    def discard(self) -> None:
        """Free the rings' pages, whoever still maps them. To the other side they are damaged."""
        for end in self.reader, self.writer:
            with suppress(OSError):  # The pages then go with their last mapping.
                end.discard()
