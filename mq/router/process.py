"""Moves requests from clients to the process that their header names, and replies back.

It reads headers, never records.
"""

import resource

from mq.process.child import SupervisorLink
from mq.process.ring_port import Envelope, RingPort, envelope_prefix
from mq.process.supervision import COORDINATOR_ENDPOINT, RouterSpec, Update
from mq.protocol import wire
from mq.protocol.apis import Route, decode_request
from mq.protocol.errors import Busy, Error, InvalidRequest, NotCoordinator, NotLeader
from mq.protocol.stats import GetRouterStats
from mq.protocol.wire import Header, Kind
from mq.router.clients import Clients
from mq.router.metadata import RouterMetadata
from mq.router.stats import Stats
from mq.transport import sockets
from mq.transport.keys import read_cluster_key
from mq.transport.loop import Loop, ZmqPort
from mq.transport.sockets import Context, Frames

_BACKLOG_BYTES = 16 << 20
"""What may wait for room in one shard's ring. A ROUTER socket cannot pause a single client, so
beyond this requests are turned away."""

_SMALL_REQUEST_BYTES = 16 << 10
_SMALL_BACKLOG_BYTES = 2 * _BACKLOG_BYTES + (4 << 20)
"""Fetches and light producers still get in when heavy ones are turned away."""

_OWN_FILES = 56
_FILES_PER_SHARD = 8
"""Clients' connections get the rest of the limit on open files."""

_FAREWELL_MS = 100


class Router:
    def __init__(self, spec: RouterSpec) -> None:
        loop = self._loop = Loop()
        self._node_id = spec.node_id
        self._context = Context(spec.io_threads)
        key = read_cluster_key(spec.key_file)
        self._directory = RouterMetadata(spec.node_id, secured=key is not None)
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        places = most_files - _OWN_FILES - _FILES_PER_SHARD * len(spec.rings)
        self._clients = Clients(
            loop,
            self._context,
            spec.listener_fd,
            self._receive,
            key,
            self._directory.view,
            places,
            lambda: sum(shard.writer.backlog_bytes for shard in self._shards),
        )
        self._shards = [
            RingPort(loop, pair.replies, pair.requests, self._pass_on_reply) for pair in spec.rings
        ]
        self._stats = Stats(spec, self._directory, self._shards, self._clients)
        coordinator = sockets.dealer(self._context, send_queue=1024, receive_queue=1024)
        coordinator.connect(COORDINATOR_ENDPOINT)
        self._coordinator = ZmqPort(loop, coordinator, self._pass_on_coordinator_reply)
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

    def _receive(self, frames: Frames) -> None:
        connection, header_frame, body = bytes(frames[0]), frames[1], frames[2:]
        header = wire.UNREADABLE
        try:
            header = wire.decode_header(header_frame)
            client = self._clients.name_sender(connection)
            header.check_size()
            if (size := sum(map(len, body))) != header.body_bytes:
                raise InvalidRequest(
                    f"The header promises {header.body_bytes:,} bytes, but {size:,} follow."
                )
            if header.route < len(self._shards):
                self._to_shard(header, envelope_prefix(client, bytes(header_frame)), body)
            elif header.route == wire.ROUTER:
                reply = self._answer(client, _control_body(header, body))
                self._clients.reply(client, header.reply(len(reply)), memoryview(reply))
            elif header.route == wire.COORDINATOR:
                if not self._coordinator.send(client, header_frame, _control_body(header, body)):
                    raise NotCoordinator(f"The coordinator of node {self._node_id} is not ready.")
            else:
                raise NotLeader(f"Node {self._node_id} has no shard {header.route}.")
        except Error as error:
            self._clients.refuse(connection, header, error)

    def _answer(self, client: bytes, body: bytes) -> bytes:
        request = decode_request(Route.ROUTER, body)
        self._directory.guard.authorize(client, request)
        if isinstance(request, GetRouterStats):
            return self._stats.answer(self._supervisor.kafka_counts)
        return self._directory.answer(request, client)

    def _to_shard(self, header: Header, opening: bytes, body: Frames) -> None:
        ring = self._shards[header.route].writer
        is_small = header.body_bytes <= _SMALL_REQUEST_BYTES
        if ring.backlog_bytes >= (_SMALL_BACKLOG_BYTES if is_small else _BACKLOG_BYTES):
            raise Busy(f"Shard {header.route} of node {self._node_id} has more than it can take.")
        if ring.backlog_bytes:  # Frames that wait would hold more than the bytes that are counted.
            body = [b"".join(body)]
        ring.send(opening, *body)

    def _pass_on_reply(self, reply: Envelope) -> None:
        self._clients.reply(*reply)

    def _pass_on_coordinator_reply(self, frames: Frames) -> None:
        client, header, body = frames
        self._clients.reply(bytes(client), bytes(header), memoryview(body))


def _control_body(header: Header, body: Frames) -> bytes:
    if header.kind is not Kind.CONTROL:
        raise InvalidRequest(f"A request of kind {header.kind.name} must be routed to a shard.")
    return b"".join(body)
