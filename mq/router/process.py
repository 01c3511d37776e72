"""Moves requests from clients to the process that their header names, and replies back.

It reads headers, never records, and bounds what waits here in either direction. One thread runs all
of it; ZeroMQ's own threads move the bytes.
"""

import resource
import weakref
from collections import Counter

import msgspec

from mq.auth.authorizer import Authorizer
from mq.auth.principals import connection_of
from mq.process.child import SupervisorLink
from mq.process.ring_port import RingPort, envelope_prefix
from mq.process.supervision import COORDINATOR_ENDPOINT, RouterSpec, Update
from mq.process.usage import own_usage, usage_of
from mq.protocol import wire
from mq.protocol.apis import Route, decode_request
from mq.protocol.errors import Busy, Error, InvalidRequest, NotCoordinator, NotLeader
from mq.protocol.stats import GetRouterStats, RingFill, RouterStats
from mq.protocol.wire import Header, Kind
from mq.ring.memory import RingMemory
from mq.router.authentication import ClientAuthenticator
from mq.router.metadata import RouterMetadata
from mq.router.stats import ClusterCounter
from mq.transport import sockets
from mq.transport.channel import LARGE_FRAME_BYTES, release_sent
from mq.transport.keys import read_cluster_key
from mq.transport.listening import ListeningPort
from mq.transport.loop import Loop
from mq.transport.sockets import Context, Frames
from mq.transport.zmq_port import ZmqPort

_QUEUED_REQUESTS = 8
_QUEUED_REPLIES = 512
_UNSENT_BYTES = 32 << 20
"""ZeroMQ counts messages, which bounds a client's small replies. Large ones are counted here, and
past this many unsent bytes the client is told `Busy` in their place."""

_ALL_UNSENT_BYTES = 64 << 20
_MOST_UNSENT_BYTES = 192 << 20
"""For all clients together. Past the first limit each client gets one large reply at a time. Past
the second none gets any, until those that do not read have been dropped."""

_MOST_UNREAD_BYTES = 256 << 20
"""This counts small replies too, which cannot be refused once their requests are carried out."""

_RELEASE_SECONDS = 1.0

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
        self._spec = spec
        self._node_id = spec.node_id
        self._node_epoch: int | None = None
        self._context = Context(spec.io_threads)
        key = read_cluster_key(spec.key_file)
        self._metadata = RouterMetadata(spec.node_id)
        view = self._metadata.view
        self._authorizer = Authorizer(view, secured=key is not None)
        self._counter = ClusterCounter(view)
        self._refusals: Counter[str] = Counter()
        self._all_unsent_bytes = 0
        self._unsent: Counter[bytes] = Counter()
        """By connection, the bytes of the large replies that ZeroMQ still holds."""

        socket = sockets.router(
            self._context, send_queue=_QUEUED_REPLIES, receive_queue=_QUEUED_REQUESTS
        )
        self._authenticator = ClientAuthenticator(loop, socket, key, view) if key else None
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._clients = ListeningPort(
            loop,
            socket,
            spec.listener_fd,
            self._receive,
            _MOST_UNREAD_BYTES,
            most_files - _OWN_FILES - _FILES_PER_SHARD * len(spec.rings),
            lambda: sum(shard.writer.backlog_bytes for shard in self._shards),
        )
        loop.every(_RELEASE_SECONDS, release_sent)
        self._shards = [
            RingPort(loop, pair.replies, pair.requests, lambda reply: self._reply(*reply))
            for pair in spec.rings
        ]
        self._ring_memory = [
            (RingMemory(pair.requests.memory), RingMemory(pair.replies.memory))
            for pair in spec.rings
        ]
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
        self._counter.before_apply(update.change)
        self._metadata.apply(update.change)
        if self._authenticator:
            self._authenticator.open()
        self._node_epoch = update.node_epoch
        self._supervisor.settled(update.change.revision)

    # Requests.

    def _receive(self, frames: Frames) -> None:
        connection, header_frame, body = bytes(frames[0]), frames[1], frames[2:]
        client, header = connection, wire.UNREADABLE
        try:
            header = wire.decode_header(header_frame)
            if self._authenticator:
                key, fd = self._clients.user_id(), self._clients.source_fd()
                client = self._authenticator.client_of(connection, key, fd)
            header.check_size()
            if (size := sum(map(len, body))) != header.body_bytes:
                raise InvalidRequest(
                    f"The header promises {header.body_bytes:,} bytes, but {size:,} follow."
                )
            if header.route < len(self._shards):
                self._to_shard(header, envelope_prefix(client, bytes(header_frame)), body)
            elif header.route == wire.ROUTER:
                reply = self._serve(client, _control_body(header, body))
                self._reply(client, header.reply(len(reply)), memoryview(reply))
            elif header.route == wire.COORDINATOR:
                if not self._coordinator.send(client, header_frame, _control_body(header, body)):
                    raise NotCoordinator(f"The coordinator of node {self._node_id} is not ready.")
            else:
                raise NotLeader(f"Node {self._node_id} has no shard {header.route}.")
        except Error as error:
            self._refuse(connection, header, error)

    def _to_shard(self, header: Header, prefix: bytes, body: Frames) -> None:
        ring = self._shards[header.route].writer
        is_small = header.body_bytes <= _SMALL_REQUEST_BYTES
        if ring.backlog_bytes >= (_SMALL_BACKLOG_BYTES if is_small else _BACKLOG_BYTES):
            raise Busy(f"Shard {header.route} of node {self._node_id} has more than it can take.")
        if ring.backlog_bytes:  # Frames that wait would hold more than the bytes that are counted.
            body = [b"".join(body)]
        ring.send(prefix, *body)

    def _serve(self, client: bytes, body: bytes) -> bytes:
        """The control requests that are routed to the router itself."""
        request = decode_request(Route.ROUTER, body)
        rights = self._authorizer.authorize(client, request)
        if isinstance(request, GetRouterStats):
            return msgspec.json.encode(self._stats())
        secured = self._authorizer.secured
        return msgspec.json.encode(self._metadata.describe(request, rights if secured else None))

    def _stats(self) -> RouterStats:
        """Its cost does not grow with the number of partitions."""
        view, kafka_pid = self._metadata.view, self._spec.kafka_pid
        node = view.nodes.get(self._node_id)
        return RouterStats(
            self._node_id,
            self._node_epoch,
            alive=node is not None and node.alive,
            revision=view.revision,
            usage=own_usage(),
            rings=tuple(
                RingFill(requests.fill(), replies.fill(), shard.writer.backlog_bytes)
                for (requests, replies), shard in zip(self._ring_memory, self._shards, strict=True)
            ),
            errors=dict(self._refusals),
            cluster=self._counter.counts(),
            kafka_usage=usage_of(kafka_pid) if kafka_pid else None,
            kafka_counts=self._supervisor.kafka_counts,
            short_of_files=self._clients.is_crowded,
        )

    # Replies.

    def _pass_on_coordinator_reply(self, frames: Frames) -> None:
        client, header, body = frames
        self._reply(bytes(client), bytes(header), memoryview(body))

    def _reply(self, client: bytes, header: bytes, body: memoryview) -> None:
        """Send a copy of the body. To a client that has left, or reads nothing, it is dropped."""
        connection = connection_of(client) if self._authenticator else client
        if len(body) < LARGE_FRAME_BYTES:
            self._clients.send(connection, header, body)
            return
        release_sent()
        share = _UNSENT_BYTES if self._all_unsent_bytes < _ALL_UNSENT_BYTES else 1
        if self._unsent[connection] >= share:
            busy = Busy("The client has not read its earlier replies.")
        elif self._all_unsent_bytes >= _MOST_UNSENT_BYTES:
            busy = Busy("The node's clients have not read their earlier replies.")
        else:
            copy = memoryview(body.tobytes())
            self._count_unsent(connection, len(body))
            weakref.finalize(copy, self._count_unsent, connection, -len(body))
            self._clients.send(connection, header, copy)
            return
        self._refuse(connection, wire.decode_header(header), busy)

    def _refuse(self, connection: bytes, request: Header, error: Error) -> None:
        self._refusals[type(error).__name__] += 1
        self._clients.send(connection, *request.refusal(error))

    def _count_unsent(self, connection: bytes, size: int) -> None:
        self._all_unsent_bytes += size
        self._unsent[connection] += size
        if not self._unsent[connection]:
            del self._unsent[connection]


def _control_body(header: Header, body: Frames) -> bytes:
    if header.kind is not Kind.CONTROL:
        raise InvalidRequest(f"A request of kind {header.kind.name} must be routed to a shard.")
    return b"".join(body)
