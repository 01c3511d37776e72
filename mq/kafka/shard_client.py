"""Native requests to this node's shards, each through its ring pair."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import msgspec

from mq.kafka.connections.connection import Connection
from mq.process.ring_port import Envelope, RingPort, envelope_prefix
from mq.process.supervision import RingPair
from mq.protocol import wire
from mq.protocol.control import Request
from mq.protocol.errors import Error
from mq.protocol.wire import Buffer, Header, Kind
from mq.transport.futures import Future
from mq.transport.loop import Loop
from mq.transport.rpc import PendingRequest, RequestTracker

Reply = TypeVar("Reply")
OnReply = Callable[[memoryview | Error], object]
"""The body is valid during the call only."""

_Request = PendingRequest[Connection, memoryview]


class ShardClient:
    """Its requests have no deadline: a shard that dies or hangs takes this process with it."""

    def __init__(self, loop: Loop, rings: Sequence[RingPair]) -> None:
        self._ports = [
            RingPort(loop, pair.replies, pair.requests, self._receive, partial(self._resume, shard))
            for shard, pair in enumerate(rings)
        ]
        self._held: list[list[Callable[[], None]]] = [[] for _ in rings]
        """For each ring with a backlog, what releases the connections whose requests are in it."""

        self._tracker: RequestTracker[_Request] = RequestTracker()

    def send(
        self,
        connection: Connection,
        shard: int,
        kind: Kind,
        parts: Sequence[Buffer],
        on_reply: OnReply | None,
    ) -> None:
        """A part is a slice of the call's body, or never changes.

        If the ring is full the connection is held, so only those who use this shard wait for it.
        """
        request: _Request | None = (
            PendingRequest(connection, on_reply, math.inf) if on_reply else None
        )
        header = Header(kind, self._tracker.add(request), shard, sum(map(len, parts)))
        writer = self._ports[shard].writer
        writer.send(envelope_prefix(connection.client, header.encode()), *parts)
        if writer.backlog_bytes:
            self._held[shard].append(connection.hold())
        elif self._held[shard]:  # This send took the backlog along, so the port will say nothing.
            self._resume(shard)

    async def ask(self, connection: Connection, shard: int, request: Request[Reply]) -> Reply:
        reply: Future[bytes] = Future()

        def settle(body: memoryview | Error) -> None:
            reply.settle(body if isinstance(body, Error) else body.tobytes())

        self.send(connection, shard, Kind.CONTROL, [msgspec.json.encode(request)], settle)
        return request.decode_reply(await reply)

    def drain(self) -> None:
        for port in self._ports:
            port.drain()

    def _resume(self, shard: int) -> None:
        held, self._held[shard] = self._held[shard], []
        for release in held:
            release()

    def _receive(self, reply: Envelope) -> None:
        header = wire.decode_header(reply.header)
        if request := self._tracker.pending.pop(header.request_id, None):
            try:
                is_error = header.kind is Kind.ERROR
                request.on_reply(wire.decode_error(reply.body) if is_error else reply.body)
            except Exception as error:
                request.peer.fail(error)
