"""Native requests to this node's shards, each through its ring pair."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import TypeVar

import msgspec

from mq.kafka.connections.connection import Connection
from mq.kafka.tasks import Future
from mq.process.ring_port import Envelope, RingPort, envelope_prefix
from mq.process.supervision import RingPair
from mq.protocol import wire
from mq.protocol.control import Request
from mq.protocol.errors import Error
from mq.protocol.wire import Buffer, Header, Kind
from mq.transport.loop import Loop

Reply = TypeVar("Reply")
OnReply = Callable[[memoryview | Error], object]
"""The body is valid during the call only."""


def request_ids() -> Iterator[int]:
    """They fit a header, and none is 0."""
    return (number % 0xFFFF_FFFF + 1 for number in count())


class ShardClient:
    def __init__(self, loop: Loop, rings: Sequence[RingPair]) -> None:
        self._ports = [
            RingPort(loop, pair.replies, pair.requests, self._receive, partial(self._resume, shard))
            for shard, pair in enumerate(rings)
        ]
        self._held: list[list[Callable[[], None]]] = [[] for _ in rings]
        """For each ring with a backlog, what releases the connections whose requests are in it."""

        self._ids = request_ids()
        self._asked: dict[int, tuple[Connection, OnReply]] = {}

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
        header = Header(kind, next(self._ids), shard, sum(map(len, parts)))
        if on_reply:
            self._asked[header.request_id] = connection, on_reply
        writer = self._ports[shard].writer
        writer.send(envelope_prefix(connection.client, header.encode()), *parts)
        if writer.backlog_bytes:
            self._held[shard].append(connection.hold())
        elif self._held[shard]:  # This send took the backlog along, so the port will say nothing.
            self._resume(shard)

    async def ask(self, connection: Connection, shard: int, request: Request[Reply]) -> Reply:
        """It needs no timeout: a shard that dies or hangs takes this process with it."""
        answer: Future[bytes] = Future()

        def settle(body: memoryview | Error) -> None:
            if isinstance(body, Error):
                answer.set_error(body)
            else:
                answer.set_result(body.tobytes())

        self.send(connection, shard, Kind.CONTROL, [msgspec.json.encode(request)], settle)
        return request.decode_reply(await answer)

    def drain(self) -> None:
        for port in self._ports:
            port.drain()

    def _resume(self, shard: int) -> None:
        held, self._held[shard] = self._held[shard], []
        for release in held:
            release()

    def _receive(self, reply: Envelope) -> None:
        header = wire.decode_header(reply.header)
        if asked := self._asked.pop(header.request_id, None):
            connection, on_reply = asked
            try:
                on_reply(wire.decode_error(reply.body) if header.kind is Kind.ERROR else reply.body)
            except Exception as error:
                connection.fail(error)
