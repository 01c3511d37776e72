"""Works out the replicas that partitions must have to reach a goal, or why it is out of reach.

It changes nothing, and the same state gives the same plan, so a dry run tells the truth.
"""

from collections.abc import Generator, Iterable, Iterator
from random import Random

from mq.coordinator.cluster import topics
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.moves.layout import Layout, level_leaders, level_replicas
from mq.coordinator.moves.move import find_node
from mq.protocol.errors import Error, InvalidConfig, UnknownTopic
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.moves import Goal, Rebalance, RemoveNodes, SetReplicas

Targets = dict[PartitionId, tuple[int, ...]]


def plan(draft: Draft, goal: Goal) -> Generator[None, None, Targets]:
    """Yields at each small step, so that its caller can keep the lease through a large plan."""
    leaving = goal.nodes if isinstance(goal, RemoveNodes) else ()
    takers = [n.id for n in draft.nodes.values() if n.takes_replicas and n.id not in leaving]
    layout = Layout(draft.state, takers)
    match goal:
        case Rebalance():
            yield from _rebalance(draft, layout)
        case RemoveNodes():
            yield from _remove(draft, layout, goal)
        case SetReplicas():
            yield from _set_replicas(draft, layout, goal)
    targets = {}
    for partition, target in zip(layout.partitions, layout.targets, strict=True):
        if target != partition.replicas or partition.id in draft.state.moving:
            targets[partition.id] = target
        yield
    return targets


def _rebalance(draft: Draft, layout: Layout) -> Iterator[None]:
    for node in draft.nodes.values():
        if not node.alive:
            raise Error(
                f"Node {node.id} is down, and a rebalance needs every node. "
                f"Start it, or run `mq cluster remove {node.id}`."
            )
        if node.drained:
            raise Error(
                f"Node {node.id} is drained, and a rebalance needs every node. "
                f"Run `mq cluster undrain {node.id}`."
            )
    view, internal_replicas = draft.state.view, topics.default_replica_count(draft)
    for partition in _shuffled(view.partitions.values()):
        target = draft.destination(partition.id)
        if view.topics[partition.id.topic_id].internal:
            # Left short, it would grow by itself afterwards, and upset the counts.
            target = _filled(draft, layout, partition, target, internal_replicas)
        layout.add(partition, target)
        yield
    for number in range(len(layout.targets)):
        while layout.may_spread_further(number) and _spread(layout, number):
            yield
    yield from level_replicas(layout, only_new=False)
    yield from level_leaders(layout)


def _spread(layout: Layout, number: int) -> bool:
    """Move a replica from its most crowded rack to a much emptier one, if that has a node free."""
    target, rack_of = layout.targets[number], layout.rack_of
    copies, taker = layout.copies_by_rack(target), layout.best_taker(target)
    donor = max(target, key=lambda n: (copies[rack_of[n]], layout.replica_counts[n]))
    if taker is None or copies[rack_of[donor]] - copies[rack_of[taker]] <= 1:
        return False
    layout.swap(number, donor, taker)
    return True


def _remove(draft: Draft, layout: Layout, goal: RemoveNodes) -> Iterator[None]:
    view, leaving = draft.state.view, {find_node(draft, node_id).id for node_id in goal.nodes}
    if not leaving:
        return
    staying = len(draft.nodes) - len(leaving)
    if not any(node.alive and node.id not in leaving for node in draft.nodes.values()):
        raise InvalidConfig("No live node would be left. Add or start another first.")
    held = {each.id: each for node_id in leaving for each in draft.partitions_on(node_id)}
    for partition in _shuffled(held.values()):
        topic, target = view.topics[partition.id.topic_id], draft.destination(partition.id)
        _check_has_source(draft, partition)
        if len(target) > staying and not topic.internal:
            lower = f"`mq topic alter {topic.name} -r {staying}`"
            if (topic.config.min_insync_replicas or 1) > staying:
                lower = f"lower its min.insync.replicas and run {lower}"
            raise InvalidConfig(
                f"Topic {topic.name} has {len(target)} replicas, and the cluster would be down to "
                f"{staying} of its nodes. Add a node first, or {lower}."
            )
        number = layout.add(partition, target)
        for node_id in sorted(leaving.intersection(target), key=target.index):
            kept = tuple(each for each in layout.targets[number] if each not in leaving)
            if len(kept) >= staying:  # An internal topic shrinks with the cluster.
                layout.set(number, kept)
                break
            layout.swap(number, node_id, _find_taker(draft, layout, partition, kept))
        yield
    yield from level_replicas(layout, only_new=True)
    yield from level_leaders(layout)
    leaders = [layout.leader_counts[node_id] for node_id in layout.takers]
    if leaders and max(leaders) - min(leaders) > 1:
        for each in _shuffled(view.partitions.values()):
            is_settled = len(each.isr) == len(each.replicas) and each.id not in draft.state.moving
            if is_settled and each.id not in held:
                layout.add(each, each.replicas)
            yield
        yield from level_leaders(layout)


def _set_replicas(draft: Draft, layout: Layout, goal: SetReplicas) -> Iterator[None]:
    view, wanted = draft.state.view, goal.replicas
    if goal.topic not in view.topic_ids:
        raise UnknownTopic(f"There is no topic {goal.topic[:80]!r}. See `mq topic list`.")
    topic = topics.find_user_topic(draft, view.topic_ids[goal.topic])
    topics.check_replica_count(draft, wanted)
    topics.check_min_isr(topic.config, wanted)
    topics.keep_replica_count(draft, topic)
    partitions = view.partitions_of(topic)
    topics.check_room(draft, 0, sum(wanted - len(each.replicas) for each in partitions))
    for partition in _shuffled(partitions):
        target = draft.destination(partition.id)
        if len(target) != wanted:
            _check_has_source(draft, partition)
        number = layout.add(partition, target)
        target = _filled(draft, layout, partition, target, wanted)
        while len(target) > wanted:
            dropped = _most_dispensable(draft, layout, partition, target)
            target = tuple(node_id for node_id in target if node_id != dropped)
        layout.set(number, target)
        yield
    yield from level_replicas(layout, only_new=True)


def _most_dispensable(
    draft: Draft, layout: Layout, partition: Partition, target: tuple[int, ...]
) -> int:
    copies = layout.copies_by_rack(target)
    return max(
        target,
        key=lambda node_id: (
            node_id not in partition.isr,
            draft.nodes[node_id].drained,
            node_id != target[0],
            copies[layout.rack_of[node_id]],
            layout.replica_counts[node_id],
        ),
    )


def _filled(
    draft: Draft, layout: Layout, partition: Partition, target: tuple[int, ...], count: int
) -> tuple[int, ...]:
    while len(target) < count:
        target = (*target, _find_taker(draft, layout, partition, target))
    return target


def _find_taker(draft: Draft, layout: Layout, partition: Partition, kept: tuple[int, ...]) -> int:
    if (taker := layout.best_taker(kept)) is None:
        raise Error(
            f"No node can take a replica of {draft.state.view.name_of(partition.id)}: those "
            "without one are down or drained. See `mq cluster status`."
        )
    return taker


def _check_has_source(draft: Draft, partition: Partition) -> None:
    if partition.leader is None:
        raise Error(
            f"Partition {draft.state.view.name_of(partition.id)} has no leader to copy from. "
            "Follow `mq cluster health` to get one, or delete its topic."
        )


def _shuffled(partitions: Iterable[Partition]) -> list[Partition]:
    """So that each topic has its share in what moves."""
    ordered = sorted(partitions, key=lambda partition: partition.id)
    Random(0).shuffle(ordered)
    return ordered
