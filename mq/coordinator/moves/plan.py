"""A plan of many moves: a rebalance, a removal of nodes, or a change of a topic's replica count.

`start` stores every target in one revision, and the plan is RUNNING. The scheduler then begins a
few moves for each node at a time. The plan is DONE when all have ended, or CANCELLED by `cancel`.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Generator, Iterable
from itertools import islice
from logging import INFO

from msgspec.structs import replace

from mq.coordinator.cluster import nodes, placement
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.state import (
    ClusterState,
    MetadataEntry,
    MovePlan,
    MoveState,
    PartitionNotes,
)
from mq.coordinator.effects import Turn
from mq.coordinator.moves import move, planner
from mq.coordinator.moves.move import IsDropping
from mq.protocol.errors import Error
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.moves import CancelPlan, Move, PlanState, RemoveNodes, StartPlan, ThrottleMoves

COPIES_PER_NODE = 4
"""A node receives this many new replicas at a time, and sends as many. They share the throttle."""

_LOOK_AHEAD = 32
"""The moves tried for one node in one pass. Those that cannot begin go to the back."""

_COPYLESS_PER_PASS = 500
_RETRY_SECONDS = 0.1


def start(draft: Draft, request: StartPlan) -> Generator[None, None, tuple[Move, ...]]:
    """Yields as the planner does."""
    latest, running, goal = draft.plan, draft.state.running_plan, request.goal
    if (latest and latest.id == request.id) or (running and running.goal == goal):
        return (yield from _describe(draft, draft.state.planned))
    if running:
        raise Error(
            f"The {running.goal} is under way, and one plan runs at a time. "
            "Follow it with `mq cluster moves --wait`, or end it with `mq cluster cancel`."
        )
    if isinstance(goal, RemoveNodes):
        gone = {each.node_id for each in draft.state.removals.values()}.difference(draft.nodes)
        goal = RemoveNodes(tuple(sorted(set(goal.nodes) - gone)))
    targets = yield from planner.plan(draft, goal)
    for partition_id, target in targets.items():
        draft.put_notes(replace(draft.notes(partition_id), planned=target))
        _throttle(draft, partition_id, request.throttle)
        yield
    draft.plan = MovePlan(request.id, request.goal, len(targets), request.throttle)
    _mark_leaving(draft, draft.plan, removing=True)
    draft.log(INFO, f"The {request.goal} begins (moves: {len(targets):,})")
    return (yield from _describe(draft, targets))


def _finish(draft: Draft, is_dropping: IsDropping) -> None:
    """End the running plan if all its moves have ended. A live node first deletes its copies."""
    plan = draft.state.running_plan
    if plan is None or draft.state.planned:
        return
    leaving = [node for node in draft.nodes.values() if node.removing]
    if any(node.alive and is_dropping(node.id) for node in leaving):
        return
    for node in leaving:
        nodes.remove(draft, node.id)
    draft.plan = replace(plan, state=PlanState.DONE)
    draft.log(INFO, f"The {plan.goal} is done")


def cancel(draft: Draft, request: CancelPlan) -> Generator[None, None, None]:
    plan = draft.state.running_plan
    if plan is None or plan.id != request.id:
        return
    for partition_id in draft.state.planned:
        notes = draft.notes(partition_id)
        draft.put_notes(replace(notes, planned=()))
        if notes.move_state is MoveState.MOVING:
            move.cancel(draft, draft.partition(partition_id))
        yield
    draft.plan = replace(plan, state=PlanState.CANCELLED, cancelled=len(draft.state.planned))
    _mark_leaving(draft, plan, removing=False)
    draft.log(INFO, f"The {plan.goal} is cancelled")


def throttle(draft: Draft, request: ThrottleMoves) -> None:
    if plan := draft.state.running_plan:
        draft.plan = replace(plan, throttle=request.throttle)
    for partition_id in draft.state.moving:
        _throttle(draft, partition_id, request.throttle)


def _throttle(draft: Draft, partition_id: PartitionId, bytes_per_second: int | None) -> None:
    if (moving := draft.partition(partition_id)).newcomers:
        draft.update(replace(moving, throttle=bytes_per_second))


def _mark_leaving(draft: Draft, plan: MovePlan, *, removing: bool) -> None:
    if isinstance(plan.goal, RemoveNodes):
        for node_id in draft.nodes.keys() & plan.goal.nodes:
            draft.nodes[node_id] = replace(draft.nodes[node_id], removing=removing)


def _describe(
    draft: Draft, planned: Iterable[PartitionId]
) -> Generator[None, None, tuple[Move, ...]]:
    moves = []
    for each in planned:
        topic, target = draft.topic(each.topic_id).name, draft.notes(each).planned
        moves.append(Move(topic, each.number, draft.partition(each).origin, target))
        yield
    return tuple(sorted(moves, key=lambda move: (move.topic, move.partition)))


class MoveScheduler:
    """Begins the running plan's moves, and ends the plan.

    All that it knows follows from the store, so a successor goes on where it stopped.
    """

    def __init__(self, turn: Turn, state: ClusterState, is_dropping: IsDropping) -> None:
        self.due = -math.inf
        """When to call `decide`."""

        self._turn = turn
        self._state = state
        self._is_dropping = is_dropping
        self._queues: defaultdict[tuple[int, ...], OrderedDict[PartitionId, None]]
        self._queues = defaultdict(OrderedDict)
        """The moves that wait, by the first node that they add, if any. Some may be obsolete."""

        self._enqueue(state.notes.values())

    def follow(self, entry: MetadataEntry) -> None:
        """Call once the state has taken it in."""
        if self._state.running_plan:
            self._enqueue(entry.notes)
            self.due = -math.inf
        else:
            self._queues.clear()

    def decide(self, draft: Draft) -> None:
        plan = self._state.running_plan
        if plan is None:
            self.due = math.inf
            return
        self.due = self._turn.now + _RETRY_SECONDS
        traffic, slots = _Traffic(self._state), placement.SlotAllocator(self._state)
        for first_added, queue in list(self._queues.items()):
            if not self._can_take(first_added, traffic):
                continue
            for each in list(islice(queue, _LOOK_AHEAD if first_added else _COPYLESS_PER_PASS)):
                del queue[each]
                if (notes := draft.notes(each)).move_state is not MoveState.WAITING:
                    continue
                partition = draft.partition(each)
                added = move.added_by(notes.planned, partition)
                if self._can_begin(partition, added, traffic):
                    move.begin(draft, partition, notes.planned, plan.throttle, slots)
                    traffic.add(partition, added)
                else:
                    queue[each] = None
            if not queue:
                del self._queues[first_added]
        _finish(draft, self._is_dropping)

    def _enqueue(self, written: Iterable[PartitionNotes]) -> None:
        for notes in (each for each in written if each.move_state is MoveState.WAITING):
            added = move.added_by(notes.planned, self._state.view.partitions[notes.id])
            self._queues[added[:1]][notes.id] = None

    def _can_begin(self, partition: Partition, added: tuple[int, ...], traffic: "_Traffic") -> bool:
        if not added:
            return True
        has_room = traffic.sent[partition.leader] < COPIES_PER_NODE
        return has_room and self._can_take(added, traffic)

    def _can_take(self, node_ids: tuple[int, ...], traffic: "_Traffic") -> bool:
        return all(
            traffic.received[node_id] < COPIES_PER_NODE
            and not move.refusal(self._state.view.nodes[node_id], self._is_dropping)
            for node_id in node_ids
        )


class _Traffic:
    """By node, the copies under way. One to a dead node is in nobody's way."""

    def __init__(self, state: ClusterState) -> None:
        self.sent: Counter[int | None] = Counter()
        self.received: Counter[int] = Counter()
        for partition_id in state.moving:
            partition = state.view.partitions[partition_id]
            self.add(partition, [n for n in partition.catching_up if state.view.nodes[n].alive])

    def add(self, partition: Partition, newcomers: Iterable[int]) -> None:
        for node_id in newcomers:
            self.sent[partition.leader] += 1
            self.received[node_id] += 1
