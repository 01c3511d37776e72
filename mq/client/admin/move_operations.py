"""The calls of `Admin` that drain nodes and move replicas in bulk, as operations."""

from collections import defaultdict
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from mq.client.net import calls
from mq.client.net.metadata import Destination
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import ListOffsets, Offsets, Request
from mq.protocol.errors import TimedOut, Unavailable
from mq.protocol.metadata import PartitionId
from mq.protocol.moves import (
    CancelPlan,
    DescribeMoves,
    Goal,
    Move,
    MoveStatus,
    PlanProgress,
    PlanState,
    StartPlan,
)

Reply = TypeVar("Reply")

_PLANNING_SECONDS = 15.0
"""Beyond the usual patience. Planning for 90 new nodes and 50,000 partitions takes 6 s."""

_POLL_SECONDS = 0.2
_SIZE_SECONDS = 2.0
"""A leader that has not told its sizes by then leaves them unknown."""

_SIZES_PER_REQUEST = 10_000


def ask(session: Session, request: Request[Reply]) -> Operation[Reply]:
    return (yield from calls.ask_coordinator(session, request, session.now + session.timeout))


def start(
    session: Session, goal: Goal, throttle: int | None, dry_run: bool
) -> Operation[list[Move]]:
    request = StartPlan(session.random.randrange(1, 1 << 53), goal, throttle, dry_run)
    deadline = session.now + session.timeout
    moves = yield from calls.ask_coordinator(session, request, deadline, _PLANNING_SECONDS)
    sizes = yield from _sizes(session, [move for move in moves if _copies(move)])
    return [_with_size(move, sizes.get((move.topic, move.partition))) for move in moves]


def cancel(session: Session) -> Operation[PlanProgress | None]:
    plan = (yield from ask(session, DescribeMoves())).plan
    if plan is None or plan.state is not PlanState.RUNNING:
        return None
    yield from ask(session, CancelPlan(plan.id))
    ended = (yield from ask(session, DescribeMoves())).plan
    return ended if ended and ended.id == plan.id else None


def wait(session: Session, seconds: float) -> Operation[MoveStatus]:
    deadline = session.now + seconds
    while not (status := (yield from ask(session, DescribeMoves()))).at_rest:
        if session.now >= deadline:
            reasons = " ".join(status.obstacles[:1]) or "See `mq cluster moves`."
            raise TimedOut(f"Replicas are still moving after {seconds:g} s. {reasons}")
        yield from calls.sleep(session, min(session.now + _POLL_SECONDS, deadline))
    return status


def _copies(move: Move) -> int:
    return len(set(move.target).difference(move.replicas))


def _with_size(move: Move, size_bytes: int | None) -> Move:
    if size_bytes is None and _copies(move):
        return move
    return replace(move, copy_bytes=(size_bytes or 0) * _copies(move))


def _sizes(session: Session, moves: list[Move]) -> Operation[dict[tuple[str, int], int]]:
    """By topic and partition, those that their leaders tell in time."""
    metadata, deadline = session.metadata, session.now + session.timeout
    by_shard: defaultdict[Destination, dict[PartitionId, Move]] = defaultdict(dict)
    with suppress(Unavailable):
        yield from calls.look_up(session, list({move.topic for move in moves}), deadline)
    for move in moves:
        topic = metadata.topics.get(move.topic)
        is_known = topic is not None and move.partition < len(topic.partitions)
        if topic and is_known and (leader := metadata.leader(topic, move.partition)):
            by_shard[leader.shard][PartitionId(topic.id, move.partition)] = move
    sizes = {}
    for shard, led in by_shard.items():
        ids = tuple(led)
        for first in range(0, len(ids), _SIZES_PER_REQUEST):
            request = ListOffsets(ids[first : first + _SIZES_PER_REQUEST])
            until = min(deadline, session.now + _SIZE_SECONDS)
            with suppress(Unavailable):
                reply = yield from calls.ask(session, shard, request, until, lambda: True)
                for each, found in zip(request.partitions, reply, strict=False):
                    if isinstance(found, Offsets):
                        sizes[led[each].topic, each.number] = found.size_bytes
    return sizes
