"""A client's rings to one shard, from the handshake to the hang-up."""

import hmac
import os
import socket
import weakref
from array import array
from collections.abc import Callable, Sequence

from mq.protocol.errors import Error, InvalidRequest, Unavailable
from mq.protocol.limits import MAX_REPLY_BYTES
from mq.protocol.shm import TOKEN_BYTES, ShmTicket, socket_name
from mq.protocol.wire import HEADER_BYTES, Buffer
from mq.records import scratch
from mq.ring import RingConnection

_RINGS = 2

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class ShmConnection:
    """Nothing here blocks or raises once it is made: what goes wrong is kept as `failure`."""

    def __init__(self, ticket: ShmTicket, receive: Callable[[memoryview], object]) -> None:
        """Begin the handshake, or raise `OSError`. `receive` gets each reply to keep."""
        self.failure: Error | None = None
        self._proof = ticket.proof
        self._receive = receive
        self._rings: RingConnection | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)  # A green socket would not heed SOCK_NONBLOCK.
        _sockets.add(self._socket)
        try:
            self._socket.connect(socket_name(ticket.door))
            self._socket.send(ticket.secret, socket.MSG_NOSIGNAL)
        except OSError:
            self._socket.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._rings is not None

    @property
    def backlog_bytes(self) -> int:
        assert self._rings is not None
        return self._rings.writer.backlog_bytes

    def fileno(self) -> int:
        """Readable when `hear` is due."""
        return self._socket.fileno()

    def send(self, frames: Sequence[Buffer]) -> None:
        assert self._rings is not None
        try:
            self._rings.writer.send(*frames)
        except Error as error:
            self.failure = error

    def hear(self) -> None:
        try:
            if self._rings is None:
                self._rings = self._accept_rings()
            is_connected = self._rings.hear()
            self._read_replies(self._rings)
            if not is_connected:
                self._rings.discard()
                raise Unavailable("The shard has hung up.")
        except Error as error:
            self.failure = error
        except OSError as error:
            self.failure = Unavailable(f"{error.strerror}.")

    def close(self) -> None:
        """The shard then frees the rings."""
        if self._rings is not None:
            self._rings.hang_up()
        self._socket.close()
        self._rings = None

    def _read_replies(self, rings: RingConnection) -> None:
        """Requests bound the replies."""
        while True:
            while (reply := rings.reader.take()) is not None:
                self._receive(reply)
            if rings.reader.sleep():
                return

    def _accept_rings(self) -> RingConnection:
        memories = array("i")
        room = socket.CMSG_LEN(_RINGS * memories.itemsize)
        proof, passed, _, _ = self._socket.recvmsg(TOKEN_BYTES, room, socket.MSG_CMSG_CLOEXEC)
        for _, _, descriptors in passed:
            memories.frombytes(descriptors)
        try:
            if not hmac.compare_digest(proof, self._proof):
                raise Unavailable("The shard did not honour its ticket.")
            if len(memories) != _RINGS:
                raise InvalidRequest("The rings did not arrive. Raise the limit on open files.")
            requests, replies = memories
            largest = HEADER_BYTES + MAX_REPLY_BYTES
            return RingConnection(self._socket, replies, requests, largest, scratch)
        finally:
            for memory in memories:
                os.close(memory)


def _after_fork() -> None:
    """While a child held the socket, the shard would not notice that the parent had died."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_after_fork)
