"""A plan's life in the store: its start, its throttle, and its end or cancellation."""

from collections.abc import Generator, Iterable
from logging import INFO

from msgspec.structs import replace

from mq.coordinator.cluster import nodes
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.state import MovePlan
from mq.coordinator.moves import move, planner
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.protocol.moves import CancelPlan, Move, PlanState, RemoveNodes, StartPlan, ThrottleMoves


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


def finish(draft: Draft, is_dropping: move.IsDropping) -> None:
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
        if notes.target == notes.planned:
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
