"""A session's I/O: a ZeroMQ socket to each node and any rings, behind one descriptor to wait on.

Only the thread that is driving the session calls into this.
"""

import sys
import time
from dataclasses import dataclass

import zmq

from mq.client.net.epoll import Epoll
from mq.client.net.handshakes import GreetingProbe, HandshakeFailures
from mq.client.net.requests import Connect
from mq.client.net.shm import BUSY_BYTES, ShmTransport
from mq.client.runtime.session import Session
from mq.protocol.errors import Unauthorized
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.channel import Channel
from mq.transport.sockets import Socket

_QUEUE_MESSAGES = 256
"""The limits on bytes in flight bound the memory. This only has to be above the number of
requests that they allow for one node."""

_ROUNDS_PER_PUMP = 8
_WATCHED_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CONNECT_RETRIED
    | HandshakeFailures.EVENTS
)


@dataclass(eq=False)
class _NodeConnection:
    address: Address
    dealer: Socket
    monitor: Socket
    """ZeroMQ reports the dealer's handshakes and disconnections on it."""

    failures: HandshakeFailures
    probe: GreetingProbe | None = None

    def __post_init__(self) -> None:
        self.channel, self.events = Channel(self.dealer), Channel(self.monitor)


class Connections:
    def __init__(self, session: Session, context: sockets.Context) -> None:
        self._session = session
        self._context = context
        self._epoll = Epoll()
        self._shm = ShmTransport(session, self._epoll)
        self._by_address: dict[Address, _NodeConnection] = {}
        self._by_fd: dict[int, tuple[_NodeConnection, Socket]] = {}

    def fileno(self) -> int:
        """Readable when `pump` has something to read."""
        return self._epoll.fileno()

    def pump(self) -> None:
        """Tell the session what has arrived, advance it, and carry out its effects."""
        session, shm = self._session, self._shm
        for fd in self._epoll.ready_now():
            if fd not in self._by_fd:
                shm.on_readable(fd, time.monotonic())
                continue
            node, socket = self._by_fd[fd]
            self._read_replies(node)
            if socket is node.monitor:
                self._read_events(node)
            elif socket is not node.dealer:
                self._read_probe(node)
        for _ in range(_ROUNDS_PER_PUMP):
            now = time.monotonic()
            used: set[_NodeConnection] = set()
            for effect in session.advance(now):
                if isinstance(effect, Connect):
                    self._open(effect.address)
                    continue
                if flow := effect.flow:
                    is_busy = session.requests.moved_bytes[flow] >= BUSY_BYTES
                    may_switch = is_busy or now >= shm.on_tcp_until.get(flow, now)
                    if may_switch and shm.takes(flow, effect):
                        continue
                node = self._by_address[effect.address]
                used.add(node)
                if not node.channel.send(effect.frames):
                    session.unsent(effect.request_id, now)
            for node in used:
                # ZeroMQ's descriptor is edge-triggered, and a send can swallow the edge.
                self._read_replies(node)
            if session.deadline > now:
                return

    def close(self) -> None:
        """Close the sockets, which never waits. The context is the caller's to end."""
        self._shm.close()
        self._epoll.close()
        for node in self._by_address.values():
            node.dealer.disable_monitor()
            node.events.close()
            node.channel.close()
            if node.probe:
                node.probe.socket.close()

    def _open(self, address: Address) -> None:
        if refused := self._by_address.get(address):
            sockets.reconnect(refused.dealer, address)
            return
        dealer = sockets.dealer(
            self._context, send_queue=_QUEUE_MESSAGES, receive_queue=_QUEUE_MESSAGES
        )
        key = self._session.key
        curve.present(dealer, key)
        monitor = dealer.get_monitor_socket(_WATCHED_EVENTS)
        monitor.linger = 0
        node = self._by_address[address] = _NodeConnection(
            address, dealer, monitor, HandshakeFailures(address, key)
        )
        for socket in dealer, monitor:
            self._watch(node, socket)
        sockets.connect(dealer, address)
        self._read_events(node)

    def _watch(self, node: _NodeConnection, socket: Socket) -> None:
        self._by_fd[socket.fileno()] = node, socket
        self._epoll.register(socket.fileno())

    def _read_replies(self, node: _NodeConnection) -> None:
        """Read until nothing is left, which arms the descriptor. No more comes than was asked."""
        while frames := node.channel.receive():
            self._session.received(node.address, frames, time.monotonic())
            self._session.again()

    def _read_events(self, node: _NodeConnection) -> None:
        while frames := node.events.receive():
            event = int.from_bytes(frames[0][:2], sys.byteorder)
            if event == zmq.EVENT_CONNECT_RETRIED:
                if node.address not in self._session.requests.connected:
                    sockets.correct_ip_version(node.dealer, node.address)
                continue
            if event == zmq.EVENT_DISCONNECTED:
                self._session.disconnected(node.address, time.monotonic())
                self._shm.disconnected(node.address)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._read_replies(node)  # The socket learns of its new peer only when it is used.
                node.failures.clear()
                self._session.connected(node.address, time.monotonic())
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                self._refuse(node, node.failures.not_allowed())
            elif node.probe is None and node.address not in self._session.requests.refusals:
                node.probe = GreetingProbe(self._context, node.address)
                self._watch(node, node.probe.socket)
                self._read_probe(node)
            self._session.again()

    def _read_probe(self, node: _NodeConnection) -> None:
        if node.probe is None or (mechanism := node.probe.read()) is None:
            return
        del self._by_fd[node.probe.socket.fileno()]
        self._epoll.unregister(node.probe.socket.fileno())
        node.probe.socket.close()
        node.probe = None
        if node.address in self._session.requests.connected:
            return
        if refusal := node.failures.judge(mechanism, time.monotonic()):
            self._refuse(node, refusal)

    def _refuse(self, node: _NodeConnection, refusal: Unauthorized) -> None:
        self._session.refused(node.address, refusal, time.monotonic())
        self._session.again()
