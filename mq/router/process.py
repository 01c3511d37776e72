"""Moves requests from clients to the process that their header names, and replies back.

It reads headers, never records.
"""

import msgspec

from mq.cluster import envelope, needs
from mq.cluster.child import SupervisorLink
from mq.cluster.envelope import Envelope
from mq.cluster.ring_port import RingPort
from mq.cluster.supervision import COORDINATOR_ENDPOINT, RouterSpec, Update
from mq.protocol import wire
from mq.protocol.control import GetMetadata
from mq.protocol.errors import Busy, Error, InvalidRequest, NotCoordinator, NotLeader
from mq.protocol.stats import GetRouterStats
from mq.protocol.wire import Header, Kind
from mq.ring import RingWriter
from mq.router.clients import Clients
from mq.router.directory import Directory
from mq.router.stats import Stats
from mq.transport import sockets
from mq.transport.keys import read_cluster_key
from mq.transport.loop import Loop, Port
from mq.transport.sockets import Context, Socket

_BACKLOG_BYTES = 16 << 20
"""What may wait for room in one shard's ring. A ROUTER socket cannot pause a single client, so
beyond this requests are turned away."""

_SMALL_REQUEST_BYTES = 16 << 10
_SMALL_BACKLOG_BYTES = 2 * _BACKLOG_BYTES + (4 << 20)
"""Fetches and light producers still get in when heavy ones are turned away."""

_FAREWELL_MS = 100
_OWN_REQUEST = msgspec.json.Decoder(GetMetadata | GetRouterStats)


class Router:
    def __init__(self, spec: RouterSpec) -> None:
        loop = self._loop = Loop()
        self._node_id = spec.node_id
        self._context = Context(spec.io_threads)
        key = read_cluster_key(spec.key_file)
        self._directory = Directory(spec.node_id, secured=key is not None)
        self._clients = Clients(
            loop, self._context, spec.listener_fd, self._receive, key, self._directory.view
        )
        self._shards = [
            RingPort(loop, pair.replies, pair.requests, self._pass_on_reply) for pair in spec.rings
        ]
        self._stats = Stats(spec, self._directory, self._shards, self._clients.refusals)
        coordinator = sockets.dealer(self._context, send_queue=1024, receive_queue=1024)
        coordinator.connect(COORDINATOR_ENDPOINT)
        self._coordinator = Port(loop, coordinator, self._pass_on_coordinator_reply)
        self._header_frame = memoryview(bytearray(wire.HEADER_BYTES + 1))
        self._supervisor = SupervisorLink(loop, spec, self._update)

    def run(self) -> None:
        while self._supervisor.running:
            self._loop.turn()
        for shard in self._shards:
            shard.drain()
        self._context.destroy(linger=_FAREWELL_MS)

    def _update(self, update: Update) -> None:
        self._directory.apply(update.change)
        if self._clients.identities:
            self._clients.identities.open()
        self._stats.node_epoch = update.node_epoch
        self._supervisor.settled(update.change.revision)

    def _receive(self, socket: Socket) -> None:
        identities = self._clients.identities
        first = socket.recv(copy=False) if identities else None
        client = connection = socket.recv() if first is None else first.bytes
        header = wire.UNREADABLE
        try:
            header = wire.decode_header(self._header_frame[: socket.recv_into(self._header_frame)])
            if identities and first is not None:
                client = identities.client_of(first)
            header.check_size()
            if header.route < len(self._shards):
                self._to_shard(socket, client, header, self._shards[header.route].writer)
            elif header.route == wire.ROUTER:
                body = self._answer(client, _receive_control(socket, header))
                self._clients.reply(client, header.reply(len(body)), memoryview(body))
            elif header.route == wire.COORDINATOR:
                body = _receive_control(socket, header)
                if not self._coordinator.send(client, header.encode(), body):
                    raise NotCoordinator(f"The coordinator of node {self._node_id} is not ready.")
            else:
                raise NotLeader(f"Node {self._node_id} has no shard {header.route}.")
        except Error as error:
            sockets.discard_rest(socket)
            self._clients.refuse(connection, header, error)

    def _answer(self, client: bytes, body: bytes) -> bytes:
        request = wire.decode_json(body, _OWN_REQUEST)
        needs.authorize(self._directory.guard.rights_of(client), request)
        if isinstance(request, GetRouterStats):
            return self._stats.answer()
        return self._directory.answer(request, client)

    def _to_shard(self, socket: Socket, client: bytes, header: Header, ring: RingWriter) -> None:
        opening = envelope.opening(client, header.encode())
        size = len(opening) + header.body_bytes
        if (slot := ring.reserve(size)) is not None:
            slot[: len(opening)] = opening
            try:
                _receive_body(socket, slot[len(opening) :])
            except InvalidRequest:
                ring.abort()
                raise
            ring.commit(size)
            return
        limit = _SMALL_BACKLOG_BYTES if size <= _SMALL_REQUEST_BYTES else _BACKLOG_BYTES
        if ring.backlog_bytes >= limit:
            raise Busy(f"Shard {header.route} of node {self._node_id} has more than it can take.")
        body = bytearray(header.body_bytes)
        _receive_body(socket, memoryview(body))
        ring.send(opening, body)

    def _pass_on_reply(self, reply: Envelope) -> None:
        self._clients.reply(*reply)

    def _pass_on_coordinator_reply(self, socket: Socket) -> None:
        client, header, body = socket.recv_multipart()
        self._clients.reply(client, header, memoryview(body))


def _receive_control(socket: Socket, header: Header) -> bytes:
    if header.kind is not Kind.CONTROL:
        raise InvalidRequest(f"A request of kind {header.kind.name} must be routed to a shard.")
    body = bytearray(header.body_bytes)
    _receive_body(socket, memoryview(body))
    return bytes(body)


def _receive_body(socket: Socket, buffer: memoryview) -> None:
    size = sockets.receive_rest(socket, buffer)
    if size != len(buffer):
        raise InvalidRequest(f"The header promises {len(buffer):,} bytes, but {size:,} follow.")
