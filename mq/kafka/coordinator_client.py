"""Native requests to this node's coordinator, and to the active one wherever that is."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from mq.auth.authorizer import Authorizer
from mq.kafka.connections.connection import Connection
from mq.process.supervision import COORDINATOR_ENDPOINT
from mq.protocol import wire
from mq.protocol.control import Request
from mq.protocol.errors import Busy, Error, NotCoordinator, TimedOut
from mq.protocol.wire import Header, Kind
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.futures import Future
from mq.transport.keys import Key
from mq.transport.loop import Loop
from mq.transport.rpc import PendingRequest, RequestTracker
from mq.transport.sockets import Context, Frames
from mq.transport.zmq_port import ZmqPort

Reply = TypeVar("Reply")

_TIMEOUT_SECONDS = 30.0
_RETRY_SECONDS = 0.1
MAX_PENDING_REQUESTS = 16_384
"""More than there can be connections, all of which may be members that heartbeat at once."""

MAX_PENDING_BYTES = 64 << 20
"""A handler outlives its connection, so the limit on those does not bound what waits here."""


class CoordinatorClient:
    def __init__(self, loop: Loop, node_id: int, authorizer: Authorizer, key: Key | None) -> None:
        self._loop = loop
        self._node_id = node_id
        self._authorizer = authorizer
        self._view = authorizer.view
        self._key = key
        self._context = Context()
        local = self._dealer()
        local.connect(COORDINATOR_ENDPOINT)
        self._local = ZmqPort(loop, local, lambda frames: self._receive(frames[1:]))
        self._remote: ZmqPort | None = None
        """To the router of the active coordinator's node. It is opened when first needed."""

        self._term: tuple[int, int] | None = None
        """The coordinator's epoch, and its node's if that is another. It is each request's peer."""

        self._tracker: RequestTracker[PendingRequest[object, bytes]] = RequestTracker()
        self._pending_bytes = 0

    def on_view_change(self) -> None:
        """Call when the view has changed. A coordinator that has died answers nothing."""
        view = self._view
        node = view.nodes.get(view.coordinator)
        term = view.coordinator_epoch, node.epoch if node and node.id != self._node_id else 0
        if term == self._term:
            return
        ended, self._term = self._term, term
        if self._remote:
            self._remote.close()
            self._remote = None
        self._tracker.fail_peer(ended, NotCoordinator("Another coordinator has taken over."))

    async def ask(
        self, connection: Connection, request: Request[Reply], seconds: float = _TIMEOUT_SECONDS
    ) -> Reply:
        """Ask this node's coordinator, as the connection's client."""
        if self._view.coordinator != self._node_id:
            raise NotCoordinator(f"The coordinator is node {self._view.coordinator}.")
        reply = self._send(
            lambda *frames: self._local.send(connection.client, *frames), request, seconds
        )
        return request.decode_reply(await reply)

    async def ask_active(
        self, connection: Connection, request: Request[Reply], seconds: float = _TIMEOUT_SECONDS
    ) -> Reply:
        """Ask from any node, and again after a takeover.

        Another node is asked with the cluster's key. So the client's rights are checked here, and
        nothing is left out of the reply for it: this is for changes.
        """
        deadline = time.monotonic() + seconds
        while True:
            self._authorizer.authorize(connection.client, request)
            left = deadline - time.monotonic()
            try:
                if self._view.coordinator == self._node_id:
                    return await self.ask(connection, request, left)
                return request.decode_reply(await self._send(self._send_remote, request, left))
            except (NotCoordinator, Busy) as error:
                if time.monotonic() + _RETRY_SECONDS >= deadline or connection.closed:
                    raise TimedOut(f"No coordinator has taken the request. {error}") from None
            await self._loop.sleep(_RETRY_SECONDS)

    def _send(
        self, send: Callable[[bytes, bytes], bool], request: Request[Any], seconds: float
    ) -> Future[bytes]:
        body = msgspec.json.encode(request)
        size, tracker, reply = len(body), self._tracker, Future[bytes]()
        Header(Kind.CONTROL, 0, wire.COORDINATOR, size).check_size()
        if len(tracker.pending) >= MAX_PENDING_REQUESTS or self._pending_bytes > MAX_PENDING_BYTES:
            raise Busy("The coordinator has too many requests open. Try again shortly.")

        def settle(result: bytes | Error) -> None:
            timer.cancel()
            self._pending_bytes -= size
            reply.settle(result)

        # With thousands pending, a timer for each is cheaper than a search for the next deadline.
        request_id = tracker.add(PendingRequest(self._term, settle, math.inf))
        late = TimedOut(f"The coordinator has not answered within {seconds:.3g} s.")
        timer = self._loop.after(seconds, lambda: tracker.complete(request_id, late))
        self._pending_bytes += size
        if not send(Header(Kind.CONTROL, request_id, wire.COORDINATOR, size).encode(), body):
            unready = f"The coordinator of node {self._view.coordinator} is not ready."
            tracker.complete(request_id, NotCoordinator(unready))
        return reply

    def _send_remote(self, header: bytes, body: bytes) -> bool:
        if not (node := self._view.nodes.get(self._view.coordinator)):
            return False
        address = Address.parse(node.address)
        if self._remote:
            sockets.correct_ip_version(self._remote.socket, address)
        else:
            socket = self._dealer()
            socket.immediate = False  # The first request waits for the connection.
            curve.present(socket, self._key)
            sockets.connect(socket, address)
            self._remote = ZmqPort(self._loop, socket, self._receive)
        return self._remote.send(header, body)

    def _dealer(self) -> sockets.Socket:
        size = MAX_PENDING_REQUESTS
        return sockets.dealer(self._context, send_queue=size, receive_queue=size)

    def _receive(self, frames: Frames) -> None:
        body = b"".join(frames[1:])
        try:
            header = wire.decode_header(frames[0])
            error = wire.decode_error(body) if header.kind is Kind.ERROR else None
        except Error:
            return  # No node sent this, so it counts as silence.
        self._tracker.complete(header.request_id, error or body)
