"""The shared-memory transport: when a flow's requests go through rings, and the rings themselves.

A flow is the produce requests, or the fetches, between this client and one shard. Each has a state:

    State       Its requests       Next state
    TCP         go by TCP          CONNECTING with the transport "shm", or with "auto" once the flow
                                   has moved `BUSY_BYTES` within a period
    CONNECTING  are held back      SHM once the shard has sent its rings. TCP if that fails: the
                                   held requests then go by TCP, or with "shm" they fail
    SHM         go through rings   TCP if the rings or the node's connection are lost, or with
                                   "auto" after a quiet period

No change of state reorders batches. CONNECTING begins with a request for a ticket, which queues
behind the requests already sent by TCP. A quiet flow leaves SHM only when no batch awaits a reply
in the rings. A fetch can just be sent again.
"""

import hmac
import logging
import math
import os
import socket
import weakref
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from mq.client.net import calls
from mq.client.net.epoll import Epoll
from mq.client.net.metadata import Destination
from mq.client.net.requests import Flow, SendRequest, no_reply_error
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import Error, InvalidConfig, InvalidRequest, Unavailable
from mq.protocol.limits import MAX_REPLY_BYTES
from mq.protocol.shm import (
    TICKET_SECONDS,
    TOKEN_BYTES,
    GetShmTicket,
    NoShmTicket,
    ShmTicket,
    namespace_id,
    socket_name,
)
from mq.protocol.wire import HEADER_BYTES, Buffer, Kind, decode_header
from mq.records import scratch
from mq.ring import RingConnection
from mq.transport.address import Address

PERIOD_SECONDS = 10.0
BUSY_BYTES = 1 << 20

_QUIET_BYTES = BUSY_BYTES // 4
"""A period in which a flow has moved less than this is quiet."""

_MAX_IN_RINGS = 256
_MAX_BACKLOG_BYTES = 32 << 20
"""The windows keep far below both, unless the shard has stalled and requests are being given up."""

_RINGS = 2

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class ShmConnection:
    """The rings to one shard, and the Unix socket that brings them and wakes each side.

    Nothing here blocks or raises once it is made: what goes wrong is kept as `failure`.
    """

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
            self._socket.connect(socket_name(ticket.socket_id))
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
        """Readable when `on_readable` is due."""
        return self._socket.fileno()

    def send(self, frames: Sequence[Buffer]) -> None:
        assert self._rings is not None
        try:
            self._rings.writer.send(*frames)
        except Error as error:
            self.failure = error

    def on_readable(self) -> None:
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
        """This ends, because there are no more replies than requests."""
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


class _State(Enum):
    TCP = auto()
    CONNECTING = auto()
    SHM = auto()


@dataclass(eq=False, slots=True)
class _Path:
    """The way that one flow takes."""

    flow: Flow
    state: _State = _State.TCP
    last_transport: str | None = None
    """That of its latest request, which `Session.transports` reports."""

    connection: ShmConnection | None = None
    held: list[SendRequest] = field(default_factory=list)
    in_rings: set[int] = field(default_factory=set)
    """The ids of the requests whose replies will come through the rings."""

    period_ends_at: float = -math.inf
    retry_at: float = -math.inf
    """With "auto", when it may next ask for a ticket."""


class ShmTransport:
    def __init__(self, session: Session, epoll: Epoll) -> None:
        """Sockets are added to `epoll`. When one is readable, call `on_readable`."""
        self.on_tcp_until: dict[Flow, float] = {}
        """Until then the flow's requests need not be offered to `takes`, unless it is busy."""

        self._session = session
        self._epoll = epoll
        self._paths: dict[Flow, _Path] = {}
        self._by_fd: dict[int, ShmConnection] = {}

    def takes(self, flow: Flow, request: SendRequest) -> bool:
        """Send or hold the request, or return False if it is to go by TCP."""
        if (path := self._paths.get(flow)) is None:
            path = self._paths[flow] = _Path(flow)
        if path.state is _State.TCP:
            if not self._wants_rings(path):
                self._report_transport(path, "tcp")
                self.on_tcp_until[flow] = path.period_ends_at
                return False
            path.state = _State.CONNECTING
            self.on_tcp_until.pop(flow, None)
            self._session.spawn(self._use_rings(path))
        if path.state is _State.CONNECTING:
            path.held.append(request)
            return True
        if path.last_transport != "shm":
            self._report_transport(path, "shm")
        connection = path.connection
        assert connection is not None
        if len(path.in_rings) >= _MAX_IN_RINGS or connection.backlog_bytes > _MAX_BACKLOG_BYTES:
            self._session.unsent(request.request_id, self._session.now)
            return True
        path.in_rings.add(request.request_id)
        connection.send(request.frames)
        if connection.failure:
            self._session.again()
        return True

    def on_readable(self, fd: int, now: float) -> None:
        self._session.requests.now = now
        self._by_fd[fd].on_readable()
        self._session.again()

    def disconnected(self, address: Address) -> None:
        """The node that answers there next may offer rings that this one refused."""
        for path in self._paths.values():
            if path.flow.address == address:
                path.retry_at = -math.inf
                self.on_tcp_until.pop(path.flow, None)
                self._report_transport(path, None)

    def close(self) -> None:
        while self._by_fd:
            self._by_fd.popitem()[1].close()

    def _wants_rings(self, path: _Path) -> bool:
        session = self._session
        if session.now >= path.period_ends_at:
            self._begin_period(path)
        if session.transport != "auto":
            return session.transport == "shm"
        return (
            session.now >= path.retry_at and session.requests.moved_bytes[path.flow] >= BUSY_BYTES
        )

    def _begin_period(self, path: _Path) -> None:
        path.period_ends_at = self._session.now + PERIOD_SECONDS
        self._session.requests.moved_bytes[path.flow] = 0

    def _report_transport(self, path: _Path, transport: str | None) -> None:
        if path.last_transport != transport:
            path.last_transport = transport
            in_use = (other.last_transport for other in self._paths.values())
            self._session.transports = frozenset(filter(None, in_use))

    def _use_rings(self, path: _Path) -> Operation[None]:
        """Take the path from CONNECTING through SHM, and back to TCP."""
        session, address = self._session, path.flow.address
        try:
            connection = yield from self._connect(path)
        except Error as error:
            session.log(logging.DEBUG, "No shared memory with %s: %s", address, error)
            self._disconnect(path)
            self._release_held(path, error if session.transport == "shm" else None)
            return
        path.state = _State.SHM
        self._release_held(path, None)
        self._begin_period(path)
        while not connection.failure and address in session.requests.connected:
            if session.transport == "shm":
                yield math.inf
            elif session.now < path.period_ends_at:
                yield path.period_ends_at
            elif session.requests.moved_bytes[path.flow] >= _QUIET_BYTES:
                self._begin_period(path)
            elif path.in_rings and path.flow.kind is Kind.PRODUCE:
                yield math.inf
            else:
                break
        if connection.failure:
            session.log(logging.DEBUG, "The rings to %s are lost: %s", address, connection.failure)
            session.metadata.request_update()
        self._disconnect(path)
        self._begin_period(path)

    def _connect(self, path: _Path) -> Operation[ShmConnection]:
        session = self._session
        deadline = session.now + TICKET_SECONDS
        try:
            ticket = yield from self._get_ticket(path, deadline)
            connection = path.connection = ShmConnection(ticket, partial(self._receive, path))
        except (ConnectionError, BlockingIOError) as error:  # The shard has just died, or is busy.
            raise Unavailable(_no_rings(path, f"{error.strerror}.")) from None
        except OSError as error:
            raise InvalidConfig(_no_rings(path, f"{error}.")) from None
        self._by_fd[connection.fileno()] = connection
        self._epoll.register(connection.fileno())
        while not connection.is_open:
            if failure := connection.failure:
                raise type(failure)(_no_rings(path, str(failure)))
            if session.now >= deadline:
                raise Unavailable(_no_rings(path, "The shard does not answer."))
            yield deadline
        path.retry_at = -math.inf
        return connection

    def _get_ticket(self, path: _Path, deadline: float) -> Operation[ShmTicket]:
        session, (address, route, kind) = self._session, path.flow
        path.retry_at = session.now + PERIOD_SECONDS
        request = GetShmTicket(namespace_id(), "produce" if kind is Kind.PRODUCE else "fetch")
        shard = Destination(address, 0, route)
        try:
            ticket = yield from calls.ask(session, shard, request, deadline, lambda: True)
        except Error as error:
            raise type(error)(str(error)) from None  # The held requests were not written.
        if isinstance(ticket, NoShmTicket):
            if ticket.lasting:
                path.retry_at = math.inf
            raise InvalidConfig(_no_rings(path, ticket.reason))
        return ticket

    def _release_held(self, path: _Path, error: Error | None) -> None:
        """Fail the held requests, or have them sent again ahead of any newer ones."""
        requests = self._session.requests
        held, path.held = path.held, []
        if error is None:
            requests.effects[:0] = [each for each in held if requests.is_pending(each.request_id)]
        else:
            for request in held:
                requests.fail(request.request_id, error)
        self._session.again()

    def _receive(self, path: _Path, reply: memoryview) -> None:
        header, body = reply[:HEADER_BYTES], reply[HEADER_BYTES:]
        path.in_rings.discard(decode_header(header).request_id)
        self._session.requests.received(path.flow.address, [header, body])

    def _disconnect(self, path: _Path) -> None:
        connection, path.connection, path.state = path.connection, None, _State.TCP
        if connection is not None:
            self._epoll.unregister(connection.fileno())
            del self._by_fd[connection.fileno()]
            connection.close()
        for request_id in sorted(path.in_rings):
            self._session.requests.fail(request_id, no_reply_error(path.flow.address))
        path.in_rings.clear()
        self._session.again()


def _no_rings(path: _Path, reason: str) -> str:
    return (
        f"Cannot use shared memory with the node at {path.flow.address}. {reason} "
        "Set `transport` or $MQ_TRANSPORT to 'auto', which falls back to TCP."
    )
