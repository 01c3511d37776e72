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

cimport cython
from libc.math cimport INFINITY

from mq.client.net.requests cimport Flow
from mq.protocol.wire cimport HEADER_SIZE, Header
from mq.ring.reader cimport RingReader
from mq.ring.writer cimport RingWriter

import hmac
import logging
import os
import socket
import weakref
from array import array

from mq.client.net import calls
from mq.client.net.metadata import Destination
from mq.client.net.requests import no_reply_error
from mq.protocol.errors import Error, InvalidConfig, InvalidRequest, Unavailable
from mq.protocol.limits import MAX_REPLY_BYTES
from mq.protocol.shm import (
    TICKET_SECONDS,
    TOKEN_BYTES,
    GetShmTicket,
    NoShmTicket,
    namespace_id,
    socket_name,
)
from mq.protocol.wire import Kind, decode_header
from mq.records import scratch
from mq.ring import RingConnection

PERIOD_SECONDS = 10.0

cdef enum:
    BUSY_BYTES = 1 << 20
    QUIET_BYTES = BUSY_BYTES >> 2  # A period in which a flow has moved less than this is quiet.

    # The windows keep far below both, unless the shard has stalled and requests are being given up.
    MAX_IN_RINGS = 256
    MAX_BACKLOG_BYTES = 32 << 20

cdef enum State:
    TCP, CONNECTING, SHM

_RINGS = 2

_sockets = weakref.WeakSet()


@cython.final
cdef class ShmConnection:
    """The rings to one shard, and the Unix socket that brings them and wakes each side.

    Nothing here blocks or raises once it is made: what goes wrong is kept as `failure`.
    """

    cdef readonly object failure
    cdef object proof, receive, socket, rings
    cdef RingReader reader
    cdef RingWriter writer

    def __init__(self, ticket, receive):
        """Begin the handshake, or raise `OSError`. `receive` gets each reply to keep."""
        self.proof, self.receive = ticket.proof, receive
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)  # A green socket would not heed SOCK_NONBLOCK.
        _sockets.add(self.socket)
        try:
            self.socket.connect(socket_name(ticket.socket_id))
            self.socket.send(ticket.secret, socket.MSG_NOSIGNAL)
        except OSError:
            self.socket.close()
            raise

    @property
    def is_open(self):
        return self.rings is not None

    def fileno(self):
        """Readable when `on_readable` is due."""
        return self.socket.fileno()

    cpdef send(self, frames):
        try:
            self.writer.send(*frames)
        except Error as error:
            self.failure = error

    cpdef on_readable(self):
        try:
            if self.rings is None:
                self.rings = self._accept_rings()
                self.reader, self.writer = self.rings.reader, self.rings.writer
            is_connected = self.rings.hear()
            self._read_replies()
            if not is_connected:
                self.rings.discard()
                raise Unavailable("The shard has hung up.")
        except Error as error:
            self.failure = error
        except OSError as error:
            self.failure = Unavailable(f"{error.strerror}.")

    def close(self):
        """The shard then frees the rings."""
        if self.rings is not None:
            self.rings.hang_up()
        self.socket.close()
        self.rings = self.reader = self.writer = None

    cdef _read_replies(self):
        """This ends, because there are no more replies than requests."""
        while True:
            while (reply := self.reader.take()) is not None:
                self.receive(reply)
            if self.reader.sleep():
                return

    def _accept_rings(self):
        memories = array("i")
        room = socket.CMSG_LEN(_RINGS * memories.itemsize)
        proof, passed, _, _ = self.socket.recvmsg(TOKEN_BYTES, room, socket.MSG_CMSG_CLOEXEC)
        for _, _, descriptors in passed:
            memories.frombytes(descriptors)
        try:
            if not hmac.compare_digest(proof, self.proof):
                raise Unavailable("The shard did not honour its ticket.")
            if len(memories) != _RINGS:
                raise InvalidRequest("The rings did not arrive. Raise the limit on open files.")
            requests, replies = memories
            largest = HEADER_SIZE + MAX_REPLY_BYTES
            return RingConnection(self.socket, replies, requests, largest, scratch)
        finally:
            for memory in memories:
                os.close(memory)


def _after_fork():
    """While a child held the socket, the shard would not notice that the parent had died."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_after_fork)


@cython.final
cdef class _Path:
    """The way that one flow takes."""

    cdef Session session
    cdef Flow flow
    cdef State state
    cdef str last_transport  # that of its latest request, which `Session.transports` reports
    cdef ShmConnection connection
    cdef list held
    cdef set in_rings  # the ids of the requests whose replies will come through the rings
    cdef double period_ends_at
    cdef double retry_at  # With "auto", when it may next ask for a ticket.

    def __init__(self, Session session, Flow flow):
        self.session, self.flow, self.state = session, flow, TCP
        self.held, self.in_rings = [], set()
        self.period_ends_at = self.retry_at = -INFINITY

    cdef bint wants_rings(self) except -1:
        cdef double now = self.session.requests.now
        if now >= self.period_ends_at:
            self.begin_period()
        if self.session.transport != "auto":
            return self.session.transport == "shm"
        return now >= self.retry_at and self.flow.moved_bytes >= BUSY_BYTES

    cdef begin_period(self):
        self.period_ends_at = self.session.requests.now + PERIOD_SECONDS
        self.flow.moved_bytes = 0

    def receive(self, reply):
        header, body = reply[:HEADER_SIZE], reply[HEADER_SIZE:]
        self.in_rings.discard((<Header?>decode_header(header)).request_id)
        self.session.requests.received(self.flow.address, [header, body])


@cython.final
cdef class ShmTransport:
    def __init__(self, Session session not None, Epoll epoll not None):
        """Sockets are added to `epoll`. When one is readable, call `on_readable`."""
        self.session, self.epoll = session, epoll
        self.paths, self.by_fd = {}, {}

    cdef bint takes(self, SendRequest request) except -1:
        """Send or hold a request of a flow, or return False if it is to go by TCP."""
        cdef _Path path = self.paths.get(request.flow)
        if path is None:
            path = self.paths[request.flow] = _Path(self.session, request.flow)
        if path.state == TCP:
            if not path.wants_rings():
                if path.last_transport != "tcp":
                    self._report_transport(path, "tcp")
                return False
            path.state = CONNECTING
            self.session.spawn(self._use_rings(path))
        if path.state == CONNECTING:
            path.held.append(request)
            return True
        if path.last_transport != "shm":
            self._report_transport(path, "shm")
        cdef ShmConnection connection = path.connection
        if (
            len(path.in_rings) >= MAX_IN_RINGS
            or connection.writer.backlog_bytes > MAX_BACKLOG_BYTES
        ):
            self.session.unsent(request.request_id, self.session.now)
            return True
        path.in_rings.add(request.request_id)
        connection.send(request.frames)
        if connection.failure is not None:
            self.session.again()
        return True

    cdef int on_readable(self, fd, double now) except -1:
        self.session.requests.now = now
        (<ShmConnection?>self.by_fd[fd]).on_readable()
        self.session.again()
        return 0

    def disconnected(self, address):
        """The node that answers there next may offer rings that this one refused."""
        cdef _Path path
        for path in self.paths.values():
            if path.flow.address == address:
                path.retry_at = -INFINITY
                self._report_transport(path, None)

    def close(self):
        while self.by_fd:
            self.by_fd.popitem()[1].close()

    def _report_transport(self, _Path path, transport):
        path.last_transport = transport
        in_use = [(<_Path>other).last_transport for other in self.paths.values()]
        self.session.transports = frozenset(filter(None, in_use))

    def _use_rings(self, _Path path):
        """Take the path from CONNECTING through SHM, and back to TCP."""
        session, address = self.session, path.flow.address
        try:
            connection = yield from self._connect(path)
        except Error as error:
            session.log(logging.DEBUG, "No shared memory with %s: %s", address, error)
            self._disconnect(path)
            self._release_held(path, error if session.transport == "shm" else None)
            return
        path.state = SHM
        self._release_held(path, None)
        path.begin_period()
        while not connection.failure and address in session.requests.connected:
            if session.transport == "shm":
                yield INFINITY
            elif session.now < path.period_ends_at:
                yield path.period_ends_at
            elif path.flow.moved_bytes >= QUIET_BYTES:
                path.begin_period()
            elif path.in_rings and path.flow.kind is Kind.PRODUCE:
                yield INFINITY
            else:
                break
        if connection.failure:
            session.log(logging.DEBUG, "The rings to %s are lost: %s", address, connection.failure)
            session.metadata.request_update()
        self._disconnect(path)
        path.begin_period()

    def _connect(self, _Path path):
        session = self.session
        deadline = session.now + TICKET_SECONDS
        try:
            ticket = yield from self._get_ticket(path, deadline)
            connection = path.connection = ShmConnection(ticket, path.receive)
        except (ConnectionError, BlockingIOError) as error:  # The shard has just died, or is busy.
            raise Unavailable(_no_rings(path, f"{error.strerror}.")) from None
        except OSError as error:
            raise InvalidConfig(_no_rings(path, f"{error}.")) from None
        self.by_fd[connection.fileno()] = connection
        self.epoll.register(connection.fileno())
        while not connection.is_open:
            if failure := connection.failure:
                raise type(failure)(_no_rings(path, str(failure)))
            if session.now >= deadline:
                raise Unavailable(_no_rings(path, "The shard does not answer."))
            yield deadline
        path.retry_at = -INFINITY
        return connection

    def _get_ticket(self, _Path path, deadline):
        session, flow = self.session, path.flow
        path.retry_at = session.now + PERIOD_SECONDS
        request = GetShmTicket(namespace_id(), "produce" if flow.kind is Kind.PRODUCE else "fetch")
        shard = Destination(flow.address, 0, flow.route)
        try:
            ticket = yield from calls.ask(session, shard, request, deadline, lambda: True)
        except Error as error:
            raise type(error)(str(error)) from None  # The held requests were not written.
        if isinstance(ticket, NoShmTicket):
            if ticket.lasting:
                path.retry_at = INFINITY
            raise InvalidConfig(_no_rings(path, ticket.reason))
        return ticket

    def _release_held(self, _Path path, error):
        """Fail the held requests, or have them sent again ahead of any newer ones."""
        requests = self.session.requests
        held, path.held = path.held, []
        if error is None:
            requests.effects[:0] = [each for each in held if requests.is_pending(each.request_id)]
        else:
            for request in held:
                requests.fail(request.request_id, error)
        self.session.again()

    def _disconnect(self, _Path path):
        connection, path.connection, path.state = path.connection, None, TCP
        if connection is not None:
            self.epoll.unregister(connection.fileno())
            del self.by_fd[connection.fileno()]
            connection.close()
        for request_id in sorted(path.in_rings):
            self.session.requests.fail(request_id, no_reply_error(path.flow.address))
        path.in_rings.clear()
        self.session.again()


def _no_rings(_Path path, reason):
    return (
        f"Cannot use shared memory with the node at {path.flow.address}. {reason} "
        "Set `transport` or $MQ_TRANSPORT to 'auto', which falls back to TCP."
    )
