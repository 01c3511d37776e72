"""Gives more replicas to the topics that got the default number while the cluster was small."""

from collections import Counter

from mq.coordinator.cluster import placement, topics
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.moves import move
from mq.protocol.errors import Busy, Error
from mq.protocol.metadata import Partition
from mq.protocol.moves import DEFAULT_THROTTLE

_MOVES_PER_DRAFT = 1000


def add_replicas(draft: Draft, is_dropping: move.IsDropping) -> bool:
    """Draft a further replica for some that lack one. Raises if all of those have to wait.

    They are moves, so a minimum ISR rises only once the newcomers have joined.
    """
    view, wanted = draft.state.view, topics.default_replica_count(draft)
    slots = placement.SlotAllocator(draft.state)
    added: Counter[int] = Counter()
    obstacle: Error | None = None
    following = (topic for topic in view.topics.values() if topic.internal or topic.fills_up)
    for topic in sorted(following, key=lambda topic: not topic.internal):
        for partition in view.partitions_of(topic):
            target = draft.destination(partition.id)
            if len(target) >= wanted or added.total() >= _MOVES_PER_DRAFT:
                continue
            try:
                if (node_id := _choose(draft, partition, added, is_dropping)) is not None:
                    throttle = None if topic.internal else DEFAULT_THROTTLE
                    move.begin(draft, partition, (*target, node_id), throttle, slots)
                    added[node_id] += 1
            except Error as error:
                obstacle = error
    if obstacle and not added:
        raise obstacle
    return bool(added)


def _choose(
    draft: Draft, partition: Partition, added: Counter[int], is_dropping: move.IsDropping
) -> int | None:
    """The emptiest node of the racks with the fewest copies."""
    target, loads = draft.destination(partition.id), draft.state.loads
    spare = [node for node in draft.nodes.values() if node.takes_replicas and node.id not in target]
    if not spare:
        return None
    if draft.notes(partition.id).planned:
        raise Busy("The running plan moves it first.")
    racks = [draft.nodes[node_id].rack for node_id in target]
    node = min(
        spare, key=lambda n: (racks.count(n.rack), len(loads[n.id].partitions) + added[n.id], n.id)
    )
    topics.check_room(draft, 0, added.total() + 1)
    if node.id not in partition.replicas and (error := move.refusal(node, is_dropping)):
        raise error
    return node.id
