"""A session's sockets and rings, all behind one descriptor to wait on."""

import sys
import time
from dataclasses import dataclass

import zmq

from mq.client.net.epoll import Epoll
from mq.client.net.handshakes import GreetingProbe, HandshakeFailures
from mq.client.net.requests import Connect
from mq.client.net.shm import ShmTransport
from mq.client.runtime.session import Session
from mq.protocol.errors import Unauthorized
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.channel import Channel
from mq.transport.sockets import Socket

_QUEUE_MESSAGES = 256
"""The windows bound the bytes; this only has to be above what they allow for one node."""

_ROUNDS = 8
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
    failures: HandshakeFailures
    probe: GreetingProbe | None = None

    def __post_init__(self) -> None:
        self.channel, self.events = Channel(self.dealer), Channel(self.monitor)


class Connections:
    def __init__(self, session: Session, context: sockets.Context) -> None:
        self._session = session
        self._context = context
        self._epoll = Epoll()
        self._same_host = ShmTransport(session, self._epoll)
        self._by_address: dict[Address, _NodeConnection] = {}
        self._by_fd: dict[int, tuple[_NodeConnection, Socket]] = {}

    def fileno(self) -> int:
        """Readable when `pump` has something to read."""
        return self._epoll.fileno()

    def pump(self) -> None:
        """Tell the session what has arrived, advance it, and carry out its effects."""
        session = self._session
        for fd in self._epoll.ready_now():
            if fd not in self._by_fd:
                self._same_host.hear(fd, time.monotonic())
                continue
            link, socket = self._by_fd[fd]
            self._read_replies(link)
            if socket is link.monitor:
                self._read_events(link)
            elif socket is not link.dealer:
                self._read_probe(link)
        for _ in range(_ROUNDS):
            now = time.monotonic()
            used: set[_NodeConnection] = set()
            for effect in session.advance(now):
                if isinstance(effect, Connect):
                    self._open(effect.address)
                    continue
                if self._same_host.takes(effect):
                    continue
                link = self._by_address[effect.address]
                used.add(link)
                if not link.channel.send(effect.frames):
                    session.unsent(effect.request_id, now)
            for link in used:
                # ZeroMQ's descriptor is edge-triggered, and a send can swallow the edge.
                self._read_replies(link)
            if session.deadline > now:
                return

    def close(self) -> None:
        """Close the sockets, which never waits. The context is the caller's to end."""
        self._same_host.close()
        self._epoll.close()
        for link in self._by_address.values():
            link.dealer.disable_monitor()
            link.events.close()
            link.channel.close()
            if link.probe:
                link.probe.socket.close()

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
        link = self._by_address[address] = _NodeConnection(
            address, dealer, monitor, HandshakeFailures(address, key)
        )
        for socket in dealer, monitor:
            self._watch(link, socket)
        sockets.connect(dealer, address)
        self._read_events(link)

    def _watch(self, link: _NodeConnection, socket: Socket) -> None:
        self._by_fd[socket.fileno()] = link, socket
        self._epoll.register(socket.fileno())

    def _read_replies(self, link: _NodeConnection) -> None:
        """Read until nothing is left, which arms the descriptor. Requests bound the replies."""
        while frames := link.channel.receive():
            self._session.received(link.address, frames, time.monotonic())
            self._session.again()

    def _read_events(self, link: _NodeConnection) -> None:
        while frames := link.events.receive():
            event = int.from_bytes(frames[0][:2], sys.byteorder)
            if event == zmq.EVENT_CONNECT_RETRIED:
                if link.address not in self._session.requests.connected:
                    sockets.correct_ip_version(link.dealer, link.address)
                continue
            if event == zmq.EVENT_DISCONNECTED:
                self._session.disconnected(link.address, time.monotonic())
                self._same_host.disconnected(link.address)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._read_replies(link)  # The socket learns of its new peer only when it is used.
                link.failures.clear()
                self._session.connected(link.address, time.monotonic())
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                self._refuse(link, link.failures.not_allowed())
            elif link.probe is None and link.address not in self._session.requests.refusals:
                link.probe = GreetingProbe(self._context, link.address)
                self._watch(link, link.probe.socket)
                self._read_probe(link)
            self._session.again()

    def _read_probe(self, link: _NodeConnection) -> None:
        if link.probe is None or (mechanism := link.probe.read()) is None:
            return
        del self._by_fd[link.probe.socket.fileno()]
        self._epoll.unregister(link.probe.socket.fileno())
        link.probe.socket.close()
        link.probe = None
        if link.address in self._session.requests.connected:
            return
        if refusal := link.failures.judge(mechanism, time.monotonic()):
            self._refuse(link, refusal)

    def _refuse(self, link: _NodeConnection, refusal: Unauthorized) -> None:
        self._session.refused(link.address, refusal, time.monotonic())
        self._session.again()
