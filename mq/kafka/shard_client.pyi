from collections.abc import Sequence
from typing import TypeVar, final

from mq.kafka.connections.connection import Connection
from mq.process.supervision import RingPair
from mq.protocol.control import Request
from mq.protocol.wire import Buffer, Kind
from mq.transport.loop import Loop

_Reply = TypeVar("_Reply")

@final
class ShardClient:
    """If a ring is full the connection is held, so only those who use that shard wait for it."""

    def __init__(self, loop: Loop, rings: Sequence[RingPair]) -> None: ...
    def send(self, connection: Connection, shard: int, kind: Kind, parts: Sequence[Buffer]) -> None:
        """A message that has no reply. Its parts must not change."""
    async def ask(self, connection: Connection, shard: int, request: Request[_Reply]) -> _Reply: ...
    def drain(self) -> None:
        """Take in the replies that have come."""
