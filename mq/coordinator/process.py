"""The coordinator's process: its sockets, its clock and its store, around the core."""

import logging
import math
import time
from random import Random
from typing import NamedTuple

import msgspec

from mq.auth.authorizer import Rights
from mq.auth.visibility import visible_part
from mq.coordinator.cluster import principals
from mq.coordinator.core import Coordinator, Request, Role, not_coordinator
from mq.coordinator.effects import (
    Effect,
    LogLine,
    Notify,
    Reply,
    Result,
    RouterRequest,
    StoreRead,
    StoreResult,
    StoreSwap,
)
from mq.coordinator.router_connections import RouterConnections
from mq.coordinator.store import Store, open_store
from mq.coordinator.store.contract import StoreDamaged
from mq.coordinator.store.location import parse_location
from mq.coordinator.store.metadata_log import LeaseHolder
from mq.coordinator.store.thread import StoreThread
from mq.process.child import SupervisorLink, start_child
from mq.process.supervision import COORDINATOR_ENDPOINT, CoordinatorSpec, Fatal
from mq.protocol import membership, wire
from mq.protocol.acls import AccessQuery
from mq.protocol.apis import Route, decode_request
from mq.protocol.errors import Error, InvalidRequest
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.keys import read_cluster_key
from mq.transport.listening import ListeningPort
from mq.transport.loop import Loop
from mq.transport.zmq_port import ZmqPort

RELEASE_SECONDS = 1.0
"""How long a stop waits for the store. A lease that is not released soon lapses anyway."""

WARNING_INTERVAL = 10.0

log = logging.getLogger(__name__)


class _Caller(NamedTuple):
    envelope: list[bytes]
    header: wire.Header
    rights: Rights | None = None
    """Known once the request is admitted."""


class CoordinatorProcess:
    def __init__(
        self, spec: CoordinatorSpec, loop: Loop, link: SupervisorLink, store: Store
    ) -> None:
        self._loop = loop
        self._link = link
        self._store = store
        self._store_thread = StoreThread(loop, store, self._on_store_result)
        key = read_cluster_key(spec.key_file)
        self._core = Coordinator(
            LeaseHolder(spec.node_id, spec.folder_id, spec.address, key.public if key else None),
            cluster_id=spec.cluster_id,
            highest_revision=spec.highest_revision,
            term_id=spec.term_id,
            store_name=store.name,
            random=Random(),
            wall_clock_ms=lambda: time.time_ns() // 1_000_000,
        )
        context = sockets.Context()
        for_nodes = sockets.router(context, send_queue=256, receive_queue=64)
        curve.admit_nodes(loop, for_nodes, key, "coordinator")
        self._nodes = ListeningPort(loop, for_nodes, spec.listener_fd, self._on_node_message)
        for_clients = sockets.router(context, send_queue=32_768, receive_queue=64)
        for_clients.bind(COORDINATOR_ENDPOINT)
        self._clients = ZmqPort(loop, for_clients, self._hold_request)
        self._routers = RouterConnections(loop, context, key, self._on_router_reply)
        self._held_requests: list[list[bytes]] = []
        self._warned_at = -math.inf

    def run(self) -> None:
        while self._link.running:
            self._turn()
        self._carry_out(self._core.stop(time.monotonic()))
        deadline = time.monotonic() + RELEASE_SECONDS
        while self._core.role is not Role.STOPPED and time.monotonic() < deadline:
            self._turn()
        if self._store_thread.is_idle:
            self._store.close()

    def _turn(self) -> None:
        """Nodes are heard first, and clients after them."""
        self._loop.turn(max(0.0, self._core.due - time.monotonic()))
        requests, self._held_requests = self._held_requests, []
        for frames in requests:
            self._on_request(frames)
        if (now := time.monotonic()) >= self._core.due:
            self._carry_out(self._core.tick(now))

    def _on_store_result(self, result: StoreResult) -> None:
        self._carry_out(self._core.store_answered(result, time.monotonic()))

    def _on_router_reply(self, request_id: int, reply: bytes | Error) -> None:
        self._carry_out(self._core.router_answered(request_id, reply, time.monotonic()))

    def _on_node_message(self, frames: sockets.Frames) -> None:
        now = time.monotonic()
        try:
            message = _read_node_message(bytes(frames[-1]))
        except Error as error:
            if now - self._warned_at > WARNING_INTERVAL:
                self._warned_at = now
                log.warning("Ignoring a message on the port for nodes. %s", error)
        else:
            self._carry_out(self._core.receive(bytes(frames[0]), message, now))

    def _hold_request(self, frames: sockets.Frames) -> None:
        self._held_requests.append([bytes(frame) for frame in frames])

    def _on_request(self, frames: list[bytes]) -> None:
        envelope, header = frames[:2], wire.UNREADABLE
        try:
            header = wire.decode_header(frames[2] if len(frames) > 2 else b"")
            request = _read_request(header, b"".join(frames[3:]))
            if (authorizer := self._core.authorizer) is None:
                raise not_coordinator()
            rights = authorizer.authorize(envelope[1], request)
            request = authorizer.with_id_space(request, rights)
        except Error as error:
            self._reply(_Caller(envelope, header), error)
            return
        caller = _Caller(envelope, header, rights)
        if isinstance(request, AccessQuery):
            self._reply(caller, principals.describe(authorizer.view, request, rights.principal))
        else:
            self._carry_out(self._core.request(caller, request, time.monotonic(), rights.sees))

    def _reply(self, caller: _Caller, result: Result) -> None:
        if isinstance(result, Error):
            self._clients.send(*caller.envelope, *caller.header.refusal(result))
        else:
            assert caller.rights is not None
            body = msgspec.json.encode(visible_part(result, caller.rights))
            self._clients.send(*caller.envelope, caller.header.reply(len(body)), body)

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Notify():
                    frame = membership.encode(effect.notice)
                    for peer in effect.peers:
                        self._nodes.send(peer, frame)
                case StoreRead() | StoreSwap():
                    self._store_thread.call(effect)
                case Reply():
                    self._reply(effect.caller, effect.result)
                case RouterRequest():
                    self._routers.send(effect)
                case LogLine():
                    log.log(effect.level, "%s", effect.text)
                case _:
                    self._link.send(effect)


def _read_node_message(frame: bytes) -> membership.ToCoordinator:
    message = membership.decode_to_coordinator(frame)
    if isinstance(message, membership.Register):
        # Every other node will connect to these, and they appear in logs.
        addresses = message.address, message.coordinator_address, *message.shard_addresses
        for address in (*addresses, *filter(None, [message.kafka_address])):
            if address != address.strip():
                raise InvalidRequest(f"{address!r} is not an address.")
            Address.parse(address)
    return message


def _read_request(header: wire.Header, body: bytes) -> Request | AccessQuery:
    header.check_size()
    if header.kind is not wire.Kind.CONTROL:
        raise InvalidRequest("The coordinator takes only control requests. Route this to a shard.")
    if len(body) != header.body_bytes:
        raise InvalidRequest(
            f"The header announces a body of {header.body_bytes:,} bytes, but {len(body):,} came."
        )
    request: Request | AccessQuery = decode_request(Route.COORDINATOR, body)
    return request


def main() -> None:
    spec = start_child(CoordinatorSpec, lambda _: "coordinator")
    loop = Loop()
    link = SupervisorLink(loop, spec, on_update=lambda _: None)
    try:
        store = open_store(parse_location(spec.store), spec.store_credentials)
    except Error as error:
        link.send(Fatal(str(error)))
    else:
        try:
            CoordinatorProcess(spec, loop, link, store).run()
        except StoreDamaged as error:
            link.send(Fatal(str(error)))
    while link.running:
        loop.turn()
