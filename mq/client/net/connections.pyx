"""A session's I/O: a ZeroMQ socket to each node and any rings, behind one descriptor to wait on.

Only the thread that is driving the session calls into this.
"""

cimport cython
from cpython.time cimport monotonic

from mq.client.net.epoll cimport MOST_READY
from mq.client.net.requests cimport SendRequest
from mq.transport.channel cimport Channel

import sys

import zmq

from mq.client.net.handshakes import GreetingProbe, HandshakeFailures
from mq.transport import curve, sockets

cdef enum:
    ROUNDS_PER_PUMP = 8

_QUEUE_MESSAGES = 256
"""The limits on bytes in flight bound the memory. This only has to be above the number of
requests that they allow for one node."""

_WATCHED_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CONNECT_RETRIED
    | HandshakeFailures.EVENTS
)


@cython.final
cdef class _NodeConnection:
    cdef object address, dealer
    cdef object monitor  # ZeroMQ reports the dealer's handshakes and disconnections on it.
    cdef Channel channel, events
    cdef object failures, probe
    cdef Session session

    def __init__(self, Session session, address, dealer, monitor):
        self.session, self.address = session, address
        self.dealer, self.channel = dealer, Channel(dealer)
        self.monitor, self.events = monitor, Channel(monitor)
        self.failures = HandshakeFailures(address, session.key)

    cdef int read_replies(self, double now) except -1:
        """Read until nothing is left, which arms the descriptor. No more comes than was asked."""
        while (frames := self.channel.receive()) is not None:
            self.session.received(self.address, frames, now)
            self.session.again()
        return 0


@cython.final
cdef class Connections:
    def __init__(self, Session session not None, context):
        self.session, self.context = session, context
        self.epoll = Epoll()
        self.shm = ShmTransport(session, self.epoll)
        self.by_address, self.by_fd = {}, {}

    def fileno(self):
        return self.epoll.fd

    cdef int pump(self) except -1:
        """Tell the session what has arrived, advance it, and carry out its effects."""
        cdef double now
        cdef list effects
        self._read_ready(monotonic())
        for _ in range(ROUNDS_PER_PUMP):
            now = monotonic()
            effects = self.session.advance(now)
            if effects:
                self._carry_out(effects, now)
            if self.session.deadline > now:
                break
        return 0

    cdef int _read_ready(self, double now) except -1:
        cdef int[MOST_READY] fds
        cdef int number
        cdef object fd
        cdef _NodeConnection node
        for number in range(self.epoll.ready_now(fds)):
            fd = fds[number]
            if (watched := self.by_fd.get(fd)) is None:
                self.shm.on_readable(fd, now)
                continue
            node, socket = <tuple>watched
            node.read_replies(now)
            if socket is node.monitor:
                self._read_events(node)
            elif socket is not node.dealer:
                self._read_probe(node)
        return 0

    cdef int _carry_out(self, list effects, double now) except -1:
        cdef SendRequest request
        cdef _NodeConnection node
        cdef list used = []
        for effect in effects:
            if type(effect) is not SendRequest:
                self._open(effect.address)
                continue
            request = effect
            if request.flow is not None and self.shm.takes(request):
                continue
            node = self.by_address[request.address]
            if node not in used:
                used.append(node)
            if not node.channel.send(request.frames):
                self.session.unsent(request.request_id, now)
        for node in used:
            # ZeroMQ's descriptor is edge-triggered, and a send can swallow the edge.
            node.read_replies(now)
        return 0

    def close(self):
        cdef _NodeConnection node
        self.shm.close()
        self.epoll.close()
        for node in self.by_address.values():
            node.dealer.disable_monitor()
            node.events.close()
            node.channel.close()
            if node.probe:
                node.probe.socket.close()

    def _open(self, address):
        cdef _NodeConnection node = self.by_address.get(address)
        if node is not None:  # It has refused the handshake.
            sockets.reconnect(node.dealer, address)
            return
        dealer = sockets.dealer(
            self.context, send_queue=_QUEUE_MESSAGES, receive_queue=_QUEUE_MESSAGES
        )
        curve.present(dealer, self.session.key)
        monitor = dealer.get_monitor_socket(_WATCHED_EVENTS)
        monitor.linger = 0
        node = self.by_address[address] = _NodeConnection(self.session, address, dealer, monitor)
        for socket in dealer, monitor:
            self._watch(node, socket)
        sockets.connect(dealer, address)
        self._read_events(node)

    def _watch(self, _NodeConnection node, socket):
        self.by_fd[socket.fileno()] = node, socket
        self.epoll.register(socket.fileno())

    def _read_events(self, _NodeConnection node):
        while frames := node.events.receive():
            event = int.from_bytes(frames[0][:2], sys.byteorder)
            if event == zmq.EVENT_CONNECT_RETRIED:
                if node.address not in self.session.requests.connected:
                    sockets.correct_ip_version(node.dealer, node.address)
                continue
            if event == zmq.EVENT_DISCONNECTED:
                self.session.disconnected(node.address, monotonic())
                self.shm.disconnected(node.address)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                node.read_replies(monotonic())  # A socket learns of its peer only when it is used.
                node.failures.clear()
                self.session.connected(node.address, monotonic())
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                self._refuse(node, node.failures.not_allowed())
            elif node.probe is None and node.address not in self.session.requests.refusals:
                node.probe = GreetingProbe(self.context, node.address)
                self._watch(node, node.probe.socket)
                self._read_probe(node)
            self.session.again()

    def _read_probe(self, _NodeConnection node):
        if node.probe is None or (mechanism := node.probe.read()) is None:
            return
        del self.by_fd[node.probe.socket.fileno()]
        self.epoll.unregister(node.probe.socket.fileno())
        node.probe.socket.close()
        node.probe = None
        if node.address in self.session.requests.connected:
            return
        if refusal := node.failures.judge(mechanism, monotonic()):
            self._refuse(node, refusal)

    def _refuse(self, _NodeConnection node, refusal):
        self.session.refused(node.address, refusal, monotonic())
        self.session.again()
