"""The calls of `Admin` that change where leaders and replicas are."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from mq.client import arguments
from mq.client.admin.cluster import partition_id
from mq.client.admin.steps import CHECKED, ask
from mq.client.arguments import Duration, topic_name, whole
from mq.client.net import calls
from mq.client.net.metadata import Destination
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import ListOffsets, MoveReplicas, Offsets
from mq.protocol.errors import InvalidConfig, TimedOut, Unavailable
from mq.protocol.metadata import PartitionId
from mq.protocol.moves import (
    DEFAULT_THROTTLE,
    CancelPlan,
    DescribeMoves,
    DrainNode,
    Goal,
    Handover,
    Move,
    MoveStatus,
    PlanProgress,
    PlanState,
    Rebalance,
    RemoveNodes,
    SetReplicas,
    StartPlan,
    ThrottleMoves,
    UndrainNode,
)

_PLANNING_SECONDS = 15.0
"""Added to a request's usual timeout. Planning for 90 new nodes and 50,000 partitions takes 6 s."""

_POLL_SECONDS = 0.2
_SIZE_SECONDS = 2.0
"""If a leader has not replied by then, the sizes of its partitions stay unknown."""

_SIZES_PER_REQUEST = 10_000


def move_replicas(
    session: Session,
    topic: str,
    partition: int,
    replicas: Iterable[int],
    *,
    throttle: int | str | None = DEFAULT_THROTTLE,
) -> Operation[None]:
    """Begin to move a partition to these nodes, the preferred leader first.

    New replicas catch up and join before old ones are dropped; `describe_moves` shows how far
    that has come. `throttle` is as for `rebalance`.
    """
    nodes = tuple(whole("A node id", node, 0) for node in replicas)
    topic, partition = topic_name(topic), whole("partition", partition, 0)
    rate = arguments.throttle(throttle)
    yield CHECKED
    deadline = session.now + session.timeout
    found = yield from calls.find_topic(session, topic, deadline)
    request = MoveReplicas(partition_id(found, partition), nodes, rate)
    yield from calls.ask_coordinator(session, request, deadline)


def drain_node(
    session: Session, node: int, *, force: bool = False, dry_run: bool = False
) -> Operation[list[Handover]]:
    """Hand a node's leaderships over, and keep new ones and new replicas off it.

    It stays drained through restarts. Unless `force` is set, this is refused if stopping the
    node would leave a partition below its minimum ISR.
    """
    request = DrainNode(whole("node", node, 0), bool(force), bool(dry_run))
    yield CHECKED
    return list((yield from ask(session, request)))


def undrain_node(
    session: Session, node: int, *, dry_run: bool = False
) -> Operation[list[Handover]]:
    """Let a node lead again: at once where it is in sync, and elsewhere when it is."""
    request = UndrainNode(whole("node", node, 0), bool(dry_run))
    yield CHECKED
    return list((yield from ask(session, request)))


def rebalance(
    session: Session, *, throttle: int | str | None = DEFAULT_THROTTLE, dry_run: bool = False
) -> Operation[list[Move]]:
    """Begin to even out replicas and leaders over the nodes, and return the moves.

    `throttle` is the bytes a second that each node may send, and receive, for new replicas: a
    number, a size such as "50MiB", or `None` for no limit. If this plan is running already,
    it keeps its throttle, and what it has left is returned.
    """
    return _start_plan(session, Rebalance(), throttle, dry_run)


def remove_nodes(
    session: Session,
    nodes: int | Iterable[int],
    *,
    throttle: int | str | None = DEFAULT_THROTTLE,
    dry_run: bool = False,
) -> Operation[list[Move]]:
    """Begin to move every replica off these nodes, live or dead, and then forget them.

    The rest is as for `rebalance`.
    """
    listed = nodes if isinstance(nodes, Iterable) else [nodes]
    ids = sorted({whole("A node id", node, 0) for node in listed})
    if not ids:
        raise InvalidConfig("`nodes` is empty. Name a node to remove.")
    goal = RemoveNodes(tuple(ids))
    return _start_plan(session, goal, throttle, dry_run)


def set_replicas(
    session: Session,
    topic: str,
    replicas: int,
    *,
    throttle: int | str | None = DEFAULT_THROTTLE,
    dry_run: bool = False,
) -> Operation[list[Move]]:
    """Begin to give each partition of a topic this many replicas. Otherwise as `rebalance`."""
    goal = SetReplicas(topic_name(topic), whole("replicas", replicas, 1))
    return _start_plan(session, goal, throttle, dry_run)


def describe_moves(session: Session) -> Operation[MoveStatus]:
    """How far the latest plan has come, the moves under way, and what holds them up."""
    yield CHECKED
    return (yield from ask(session, DescribeMoves()))


def wait_for_moves(session: Session, timeout: Duration | None = None) -> Operation[MoveStatus]:
    """Return once no plan runs and no replica moves, or raise `TimedOut` while they go on."""
    seconds = arguments.wait_seconds(timeout)
    yield CHECKED
    deadline = session.now + seconds
    while not (status := (yield from ask(session, DescribeMoves()))).at_rest:
        if session.now >= deadline:
            reasons = " ".join(status.obstacles[:1]) or "See `mq cluster moves`."
            raise TimedOut(f"Replicas are still moving after {seconds:g} s. {reasons}")
        yield from calls.sleep(session, min(session.now + _POLL_SECONDS, deadline))
    return status


def throttle_moves(session: Session, throttle: int | str | None) -> Operation[None]:
    """Change the throttle of the running plan, and of every move under way."""
    request = ThrottleMoves(arguments.throttle(throttle))
    yield CHECKED
    yield from ask(session, request)


def cancel_plan(session: Session) -> Operation[PlanProgress | None]:
    """End the running plan, if there is one, and return how far it came.

    Moves under way are undone, and finished ones stay.
    """
    yield CHECKED
    plan = (yield from ask(session, DescribeMoves())).plan
    if plan is None or plan.state is not PlanState.RUNNING:
        return None
    yield from ask(session, CancelPlan(plan.id))
    ended = (yield from ask(session, DescribeMoves())).plan
    return ended if ended and ended.id == plan.id else None


def _start_plan(
    session: Session, goal: Goal, throttle: int | str | None, dry_run: bool
) -> Operation[list[Move]]:
    """The last checks, and the steps, of each call that starts a plan."""
    rate, dry_run = arguments.throttle(throttle), bool(dry_run)
    yield CHECKED
    request = StartPlan(session.random.randrange(1, 1 << 53), goal, rate, dry_run)
    deadline = session.now + session.timeout
    moves = yield from calls.ask_coordinator(session, request, deadline, _PLANNING_SECONDS)
    sizes = yield from _sizes(session, [move for move in moves if _new_replicas(move)])
    return [_with_size(move, sizes.get((move.topic, move.partition))) for move in moves]


def _new_replicas(move: Move) -> int:
    return len(set(move.target).difference(move.replicas))


def _with_size(move: Move, size_bytes: int | None) -> Move:
    if size_bytes is None and _new_replicas(move):
        return move
    return replace(move, copy_bytes=(size_bytes or 0) * _new_replicas(move))


def _sizes(session: Session, moves: list[Move]) -> Operation[dict[tuple[str, int], int]]:
    """The sizes of the partitions whose leaders reply in time, by topic and partition."""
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
