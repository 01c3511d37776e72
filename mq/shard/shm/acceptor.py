"""Gives rings to clients on this machine: tickets, the handshake, and the limits on both.

`mq.protocol.shm` describes the handshake. Any local process can connect, but without a
ticket it gets nothing but one of `MAX_HANDSHAKES` places, for a short time.
"""

import logging
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import msgspec

from mq.auth.principals import client_id, key_of
from mq.protocol.errors import Error
from mq.protocol.limits import MAX_BODY_BYTES, MAX_CONTROL_BYTES
from mq.protocol.shm import (
    TICKET_SECONDS,
    TOKEN_BYTES,
    GetShmTicket,
    NoShmTicket,
    Purpose,
    ShmTicket,
    namespace_id,
    socket_name,
)
from mq.protocol.wire import HEADER_BYTES, Kind
from mq.records import scratch
from mq.replica.effects import IssueTicket, Reply
from mq.replica.host import ReplicaHost
from mq.ring import RingConnection, create_sealed_ring
from mq.shard.ports.table import PortTable
from mq.shard.shm.port import ShmPort
from mq.transport.loop import Loop

logger = logging.getLogger(__name__)

_WIDE_RING_BYTES = 6 << 20
"""For the direction in which records go. It holds about a window of requests or of replies, so
that the shard seldom waits for a client whose thread waits for the GIL."""

_NARROW_RING_BYTES = 256 << 10
CLIENT_BYTES = _WIDE_RING_BYTES + _NARROW_RING_BYTES

MAX_TICKETS = 1024
MAX_HANDSHAKES = 64
_ACCEPTS_PER_TURN = 8
_TICK_SECONDS = 0.5

_SO_PASSRIGHTS = 83
"""Since Linux 6.16 a socket can refuse descriptors. Closing one that a client sent could block."""


class _RingLayout(NamedTuple):
    kind: Kind
    request_ring_bytes: int
    reply_ring_bytes: int
    max_body_bytes: int


_LAYOUTS: dict[Purpose, _RingLayout] = {
    "produce": _RingLayout(Kind.PRODUCE, _WIDE_RING_BYTES, _NARROW_RING_BYTES, MAX_BODY_BYTES),
    "fetch": _RingLayout(Kind.FETCH, _NARROW_RING_BYTES, _WIDE_RING_BYTES, MAX_CONTROL_BYTES),
}


class IssuedTicket(NamedTuple):
    key: str
    purpose: Purpose
    secret: bytes
    proof: bytes
    expires_at: float


class Tickets:
    """The tickets that a shard has issued: whose each is, and until when it is good."""

    def __init__(self) -> None:
        self._by_secret: dict[bytes, IssuedTicket] = {}
        self._by_client: dict[tuple[bytes, Purpose], IssuedTicket] = {}

    def issue(self, client: bytes, purpose: Purpose, now: float) -> IssuedTicket:
        """It replaces the client's last one, so asking again and again pushes out no other's."""
        self._withdraw((client, purpose))
        if len(self._by_client) >= MAX_TICKETS:
            self._withdraw(next(iter(self._by_client)))
        secret, proof = secrets.token_bytes(TOKEN_BYTES), secrets.token_bytes(TOKEN_BYTES)
        ticket = IssuedTicket(key_of(client), purpose, secret, proof, now + TICKET_SECONDS)
        self._by_secret[secret] = self._by_client[client, purpose] = ticket
        return ticket

    def redeem(self, secret: bytes, now: float) -> IssuedTicket | None:
        ticket = self._by_secret.pop(secret, None)
        return ticket if ticket and now < ticket.expires_at else None

    def _withdraw(self, holder: tuple[bytes, Purpose]) -> None:
        if ticket := self._by_client.pop(holder, None):
            self._by_secret.pop(ticket.secret, None)


class ShmAcceptor:
    def __init__(
        self, loop: Loop, limit_bytes: int, max_clients: int, ports: PortTable, host: ReplicaHost
    ) -> None:
        self._loop = loop
        self._ports = ports
        self._host = host
        self._max_clients = min(limit_bytes // CLIENT_BYTES, max_clients)
        self._tickets = Tickets()
        self._name = secrets.token_bytes(TOKEN_BYTES)
        self._handshakes: dict[socket.socket, float] = {}  # when each expires, oldest first
        self._clients: dict[ShmPort, str] = {}  # each one's key
        self._is_accepting = self._has_warned = False
        self._why_closed = self._open() if self._max_clients else "Its `shm_limit` allows none."

    def issue(self, effect: IssueTicket) -> Reply:
        caller, request = effect
        body = msgspec.json.encode(self._ticket_for(caller.client, request))
        return Reply(caller.client, caller.header.reply(len(body)), body)

    def drop_revoked(self) -> None:
        """Call when keys have changed. Their clients go to the router, which tells them why."""
        for port, key in list(self._clients.items()):
            if not self._host.authorizer.admits(key):
                port.close()

    def _open(self) -> str | None:
        """Start to listen, or say why not. A sandbox may hide /proc, or forbid the socket."""
        try:
            self._place = namespace_id()
            self._listener = _listen(socket_name(self._name))
        except OSError as error:
            logger.warning("Clients on this machine will use TCP: %s.", error)
            return "It could not open a socket for that: see its log."
        self._tick()
        self._loop.every(_TICK_SECONDS, self._tick)
        return None

    def _ticket_for(self, client: bytes, request: GetShmTicket) -> ShmTicket | NoShmTicket:
        if self._why_closed:
            return NoShmTicket(self._why_closed, lasting=True)
        if request.place != self._place:
            return NoShmTicket("It runs on another machine or network namespace.", lasting=True)
        if len(self._clients) >= self._max_clients:
            reason = "Other clients have all that its `shm_limit` allows, or its limit on files."
            return NoShmTicket(reason, lasting=False)
        ticket = self._tickets.issue(client, request.purpose, time.monotonic())
        return ShmTicket(self._name, ticket.secret, ticket.proof)

    def _tick(self) -> None:
        now = time.monotonic()
        self._has_warned = False
        if not self._is_accepting:
            self._is_accepting = True
            self._loop.watch(self._listener.fileno(), self._accept)
        for peer in [peer for peer, expires_at in self._handshakes.items() if expires_at <= now]:
            self._end_handshake(peer).close()
        for port in list(self._clients):
            port.check_progress(now)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                peer, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                self._warn_once("Cannot accept a client on this machine: %s.", error.strerror)
                self._is_accepting = False  # Until the next tick, or the loop would spin.
                self._loop.unwatch(self._listener.fileno())
                return
            peer.setblocking(False)
            if len(self._handshakes) >= MAX_HANDSHAKES:
                self._end_handshake(next(iter(self._handshakes))).close()
            self._handshakes[peer] = time.monotonic() + TICKET_SECONDS
            self._loop.watch(peer.fileno(), partial(self._check_ticket, peer))

    def _end_handshake(self, peer: socket.socket) -> socket.socket:
        del self._handshakes[peer]
        self._loop.unwatch(peer.fileno())
        return peer

    def _check_ticket(self, peer: socket.socket) -> None:
        if peer not in self._handshakes:
            return  # It was pushed out earlier in this turn.
        self._end_handshake(peer)
        try:
            ticket = self._tickets.redeem(peer.recv(TOKEN_BYTES + 1), time.monotonic())
            has_room = len(self._clients) < self._max_clients
            if ticket and has_room and self._host.authorizer.admits(ticket.key):
                self._admit(peer, ticket)
                return
        except ConnectionError:
            pass
        except OSError as error:
            self._warn_once("Cannot give rings to a client on this machine: %s.", error.strerror)
        peer.close()

    def _admit(self, peer: socket.socket, ticket: IssuedTicket) -> None:
        layout = _LAYOUTS[ticket.purpose]
        with ExitStack() as own_copies:
            requests = create_sealed_ring(layout.request_ring_bytes)
            own_copies.callback(os.close, requests)
            replies = create_sealed_ring(layout.reply_ring_bytes)
            own_copies.callback(os.close, replies)
            # This end is opened first, from memory that nobody else has seen.
            largest = HEADER_BYTES + layout.max_body_bytes
            rings = RingConnection(peer, requests, replies, largest, scratch)
            socket.send_fds(peer, [ticket.proof], [requests, replies])
        name = client_id(b"", ticket.key)
        port = ShmPort(
            self._loop, peer, rings, layout.kind, name, self._ports, self._host, self._closed
        )
        self._clients[port] = ticket.key

    def _closed(self, port: ShmPort, fault: Error | None) -> None:
        del self._clients[port]
        if fault:
            self._warn_once("Dropped a client on this machine: %s", fault)

    def _warn_once(self, message: str, cause: object) -> None:
        if not self._has_warned:
            logger.warning(message, cause)
        self._has_warned = True


def _listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    with suppress(OSError):
        listener.setsockopt(socket.SOL_SOCKET, _SO_PASSRIGHTS, 0)
    listener.bind(name)
    listener.listen(MAX_TICKETS)
    return listener
