"""A router's process. `relay.pyx` moves the shards' requests and replies; this serves the rest."""

import resource

import msgspec

from mq.auth.authorizer import Authorizer
from mq.process.child import SupervisorLink
from mq.process.supervision import COORDINATOR_ENDPOINT, RouterSpec, Update
from mq.process.usage import own_usage, usage_of
from mq.protocol import wire
from mq.protocol.apis import Route, decode_request
from mq.protocol.errors import InvalidRequest, NotCoordinator, NotLeader
from mq.protocol.stats import GetRouterStats, RingFill, RouterStats
from mq.protocol.wire import Header, Kind
from mq.ring.memory import RingMemory
from mq.router.authentication import ClientAuthenticator
from mq.router.metadata import RouterMetadata
from mq.router.relay import Relay
from mq.router.stats import ClusterCounter
from mq.transport import sockets
from mq.transport.channel import release_sent
from mq.transport.keys import read_cluster_key
from mq.transport.listening import ListeningPort
from mq.transport.loop import Loop
from mq.transport.sockets import Context, Frames
from mq.transport.zmq_port import ZmqPort

_QUEUED_REQUESTS = 8
_QUEUED_REPLIES = 512

_MOST_UNREAD_BYTES = 256 << 20
"""Unlike the relay's limits this counts small replies, which cannot be refused once their requests
are carried out."""

_RELEASE_SECONDS = 1.0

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
        socket = sockets.router(
            self._context, send_queue=_QUEUED_REPLIES, receive_queue=_QUEUED_REQUESTS
        )
        self._authenticator = ClientAuthenticator(loop, socket, key, view) if key else None
        self._relay = Relay(loop, spec.node_id, spec.rings, self._authenticator, self._route)
        self._shards = self._relay.shards
        most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._clients = ListeningPort(
            loop,
            socket,
            spec.listener_fd,
            self._relay,
            _MOST_UNREAD_BYTES,
            most_files - _OWN_FILES - _FILES_PER_SHARD * len(spec.rings),
            lambda: sum(shard.writer.backlog_bytes for shard in self._shards),
        )
        self._relay.reply_through(self._clients)
        loop.every(_RELEASE_SECONDS, release_sent)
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
            self._relay.forget_identities()
            self._authenticator.open()
        self._node_epoch = update.node_epoch
        self._supervisor.settled(update.change.revision)

    def _route(self, client: bytes, header: Header, body: Frames) -> None:
        if header.route == wire.ROUTER:
            self._relay.reply(client, header, self._serve(client, _control_body(header, body)))
        elif header.route == wire.COORDINATOR:
            if not self._coordinator.send(client, header.encode(), _control_body(header, body)):
                raise NotCoordinator(f"The coordinator of node {self._node_id} is not ready.")
        else:
            raise NotLeader(f"Node {self._node_id} has no shard {header.route}.")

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
        kafka = self._supervisor.kafka_report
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
            errors=dict(self._relay.refusals),
            cluster=self._counter.counts(),
            kafka_usage=usage_of(kafka_pid, kafka.turns if kafka else None) if kafka_pid else None,
            kafka_counts=kafka.counts if kafka else None,
            short_of_files=self._clients.is_crowded,
        )

    def _pass_on_coordinator_reply(self, frames: Frames) -> None:
        client, header, body = frames
        self._relay.reply(bytes(client), wire.decode_header(header), bytes(body))


def _control_body(header: Header, body: Frames) -> bytes:
    if header.kind is not Kind.CONTROL:
        raise InvalidRequest(f"A request of kind {header.kind.name} must be routed to a shard.")
    return b"".join(body)
