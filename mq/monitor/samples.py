"""Taking a sample of a node: the stats of its router and of each shard, as operations."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from mq.client.net import calls
from mq.client.net.metadata import Destination
from mq.client.runtime.session import Operation, Session
from mq.protocol import wire
from mq.protocol.control import Request
from mq.protocol.errors import Error
from mq.protocol.stats import GetRouterStats, GetShardStats, RouterStats, ShardStats
from mq.transport.address import Address

T = TypeVar("T")


class NodeSample(NamedTuple):
    router: RouterStats
    shards: dict[int, ShardStats]
    """By number. One that did not answer in time is left out."""

    @property
    def silent_shards(self) -> list[int]:
        return [number for number in range(len(self.router.rings)) if number not in self.shards]

    @property
    def short_of_files(self) -> bool:
        return self.router.short_of_files or any(s.short_of_files for s in self.shards.values())


def sample_node(session: Session, address: Address, deadline: float) -> Operation[NodeSample]:
    """Raises if the router does not answer."""
    router = yield from ask_once(session, address, wire.ROUTER, GetRouterStats(), deadline)
    numbers = range(len(router.rings))
    replies = yield from together(
        session, (ask_once(session, address, n, GetShardStats(), deadline) for n in numbers)
    )
    return NodeSample(router, {n: r for n, r in enumerate(replies) if not isinstance(r, Error)})


def ask_once(
    session: Session, address: Address, route: int, request: Request[T], deadline: float
) -> Operation[T]:
    """Ask whichever process is there now. This needs no metadata."""
    return calls.ask(session, Destination(address, 0, route), request, deadline, lambda: True)


def together(session: Session, operations: Iterable[Operation[T]]) -> Operation[list[T | Error]]:
    """Run operations side by side, until each has its result or its error."""
    tasks = [session.spawn(_caught(operation), session.again) for operation in operations]
    try:
        while not all(task.done for task in tasks):
            yield session.now + session.timeout
        return [task.result() for task in tasks]
    finally:
        for task in tasks:
            task.cancelled = True


def _caught(operation: Operation[T]) -> Operation[T | Error]:
    try:
        return (yield from operation)
    except Error as error:
        return error
