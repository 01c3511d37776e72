"""Tells how far the moves have come, and why any stands still."""

from itertools import islice

from mq.coordinator.cluster.partitions import ShardReports
from mq.coordinator.cluster.state import ClusterState
from mq.coordinator.moves.move import added_by
from mq.protocol.metadata import Partition
from mq.protocol.moves import MoveProgress, MoveStatus, PlanProgress
from mq.protocol.replication import CopyProgress

MAX_LISTED_MOVES = 5000
_MAX_OBSTACLES = 10


def describe(state: ClusterState, reports: ShardReports) -> MoveStatus:
    view, plan = state.view, state.plan
    moving = (view.partitions[each] for each in islice(state.moving, MAX_LISTED_MOVES))
    moves = tuple(_describe_move(state, each, reports.copies.get(each.id)) for each in moving)
    obstacles = dict.fromkeys(move.obstacle for move in moves)
    for node_id in _awaited_nodes(state):
        if not view.nodes[node_id].alive:
            obstacles[_down(node_id)] = None
        elif view.nodes[node_id].drained:
            advice = f"Run `mq cluster undrain {node_id}`."
            obstacles[f"Node {node_id} is drained, and moves wait for it. {advice}"] = None
    progress = None
    if plan:
        done = plan.moves - plan.cancelled - len(state.planned)
        progress = PlanProgress(
            plan.id, str(plan.goal), plan.state, plan.moves, done, plan.throttle
        )
    return MoveStatus(progress, moves, tuple(islice(filter(None, obstacles), _MAX_OBSTACLES)))


def _awaited_nodes(state: ClusterState) -> list[int]:
    """Those that the plan has yet to begin copying to. In the end only stuck moves are left."""
    awaited: set[int] = set()
    for each in islice(state.planned, MAX_LISTED_MOVES):
        awaited.update(added_by(state.notes[each].planned, state.view.partitions[each]))
    return sorted(awaited)


def _describe_move(
    state: ClusterState, partition: Partition, copy: CopyProgress | None
) -> MoveProgress:
    notes = state.notes[partition.id]
    return MoveProgress(
        state.view.topics[partition.id.topic_id].name,
        partition.id.number,
        partition.origin,
        notes.target,
        planned=bool(notes.planned),
        copy_bytes=copy.copy_bytes if copy else None,
        copied_bytes=copy.copied_bytes if copy else None,
        obstacle=_obstacle(state, partition, notes.target, copy),
    )


def _obstacle(
    state: ClusterState, partition: Partition, target: tuple[int, ...], copy: CopyProgress | None
) -> str | None:
    name = state.view.name_of(partition.id)
    for node_id in target:
        if not state.view.nodes[node_id].alive:
            return _down(node_id)
        if state.view.nodes[node_id].disk_full and node_id not in partition.isr:
            return (
                f"The disk of node {node_id} is full, and moves wait for it. Free space there, or "
                "run `mq cluster cancel`."
            )
    if partition.leader is None:
        return f"{name} has no leader to copy from. See `mq cluster health`."
    if behind := set(target).difference(partition.isr, partition.newcomers):
        return f"Moves wait for node {min(behind)} to be in sync. See `mq cluster health`."
    if copy is None or not copy.outpaced:
        return None
    if copy.throttled:
        return (
            f"{name} is written faster than the throttle lets it be copied. "
            "Raise that with `mq cluster throttle RATE`."
        )
    return (
        f"The copy of {name} gains no ground, though no throttle holds it back. "
        "See the logs of its new replicas' nodes."
    )


def _down(node_id: int) -> str:
    return (
        f"Node {node_id} is down, and moves wait for it. Start it, or run `mq cluster cancel` "
        "and remove it."
    )
