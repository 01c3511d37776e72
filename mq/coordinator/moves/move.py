"""One partition's move to other replicas.

    State    Event                                  Next state  Function
    IDLE     A plan gives it other replicas         WAITING     plan.start
    WAITING  Its nodes have room for another copy   MOVING      begin, called by MoveScheduler
    IDLE     An operator or a new node asks for it  MOVING      begin
    MOVING   All target replicas are in the ISR     IDLE        end_if_ready
    WAITING  The plan is cancelled                  IDLE        plan.cancel
    MOVING   The plan is cancelled                  IDLE        cancel

`begin` adds the new replicas, the *newcomers*, beside the old. `end_if_ready` drops the old ones in
one revision, and only then do nodes delete files. If the minimum ISR already rests on a newcomer,
`cancel` begins a move back instead. A WAITING partition may still be finishing an earlier move.
"""

from collections.abc import Callable

from msgspec.structs import replace

from mq.coordinator.cluster import elections, isr, placement, topics
from mq.coordinator.cluster.draft import Draft
from mq.protocol.control import MoveReplicas
from mq.protocol.errors import Busy, Error, InvalidConfig
from mq.protocol.metadata import Node, Partition

IsDropping = Callable[[int], bool]
"""Whether a node may still have, or be removing, the files of a dropped replica."""


def start_requested(draft: Draft, request: MoveReplicas, is_dropping: IsDropping) -> None:
    """Check a move that was asked for by itself, and begin it at once."""
    partition, target = topics.find_partition(draft, request.partition), request.replicas
    if not target or len(set(target)) < len(target):
        raise InvalidConfig("A partition needs one replica or more. Name each node once.")
    for node_id in target:
        if find_node(draft, node_id).removing:
            raise InvalidConfig(f"Node {node_id} is being removed. Choose another.")
    topic = draft.topic(partition.id.topic_id)
    topics.check_min_isr(topic.config, len(target))
    if len(target) < len(draft.destination(partition.id)):
        topics.keep_replica_count(draft, topic)
    added = added_by(target, partition)
    topics.check_room(draft, 0, len(added))
    for node_id in added:
        if error := refusal(draft.nodes[node_id], is_dropping):
            raise error
    if (notes := draft.notes(partition.id)).planned:
        draft.put_notes(replace(notes, planned=target))
    begin(draft, partition, target, request.throttle, placement.SlotAllocator(draft.state))


def refusal(node: Node, is_dropping: IsDropping) -> Error | None:
    """Why the node cannot take a replica of an existing partition now.

    It may have held one before. Until it has acted on that drop, one shard could open the folder
    while another removes it, or the old copy bring back keys whose tombstones have gone.
    """
    if node.drained:
        return InvalidConfig(
            f"Node {node.id} is drained, and takes no new replica. "
            f"Run `mq cluster undrain {node.id}`."
        )
    if not node.alive:
        return Busy(f"Node {node.id} is down, and takes no new replica. Start it.")
    if is_dropping(node.id):
        return Busy(f"Node {node.id} has yet to apply an earlier move. Try again shortly.")
    return None


def begin(
    draft: Draft,
    partition: Partition,
    target: tuple[int, ...],
    throttle: int | None,
    slots: placement.SlotAllocator,
) -> None:
    """Takes the place of any move under way. No node that it adds may have a `refusal`."""
    added = added_by(target, partition)
    added_slots = tuple(slots.take(node_id, preferred=node_id == target[0]) for node_id in added)
    newcomers = partition.newcomers + added
    draft.update(
        replace(
            partition,
            replicas=partition.replicas + added,
            slots=partition.slots + added_slots,
            newcomers=newcomers,
            throttle=throttle if newcomers else None,
        )
    )
    notes = draft.notes(partition.id)
    if notes.target or notes.planned or target != partition.replicas:
        draft.put_notes(replace(notes, target=target))


def end_if_ready(draft: Draft, partition: Partition, target: tuple[int, ...]) -> None:
    """`partitions.settle` calls it for each moving partition that a draft has touched."""
    if isr.may_end_move(partition, target) and not _compare_first(draft, partition, target):
        min_isr = isr.min_isr_for(draft.topic(partition.id.topic_id).config, len(target))
        draft.update(isr.after_move(partition, target, min_isr))
        draft.elect_better_leader(partition.id)
        notes = draft.notes(partition.id)
        planned = () if notes.planned == target else notes.planned
        draft.put_notes(replace(notes, target=(), planned=planned))


def _compare_first(draft: Draft, partition: Partition, target: tuple[int, ...]) -> bool:
    """A replica that has acknowledged ahead of the others follows one of them before it is dropped.

    That shows whether any record is lost. Else every such move would count as a possible loss.
    """
    leader = partition.leader
    if leader is None or set(partition.early_acks).intersection(partition.isr) <= set(target):
        return False
    if leader in partition.early_acks and leader not in target:
        successor = min(target, key=lambda node_id: elections.unfitness(draft.nodes[node_id]))
        if elections.unfitness(draft.nodes[successor]) > elections.unfitness(draft.nodes[leader]):
            return False  # It would hand the leadership straight back.
        draft.put(elections.led_by(partition, successor))
    return True


def cancel(draft: Draft, partition: Partition) -> None:
    """Go back to the replicas from before the move: at once, or when they can stand alone."""
    origin, notes = partition.origin, draft.notes(partition.id)
    if len(origin) < partition.min_isr:
        return  # The minimum was raised meanwhile, and only the move's end can meet it.
    if isr.may_drop_newcomers(partition):
        partition = isr.without_newcomers(partition)
    draft.update(partition)
    min_isr = isr.min_isr_for(draft.topic(partition.id.topic_id).config, len(origin))
    is_as_before = partition.replicas == origin and partition.min_isr == min_isr
    draft.put_notes(replace(notes, target=() if is_as_before else origin))


def added_by(target: tuple[int, ...], partition: Partition) -> tuple[int, ...]:
    return tuple([node_id for node_id in target if node_id not in partition.replicas])


def find_node(draft: Draft, node_id: int) -> Node:
    if node := draft.nodes.get(node_id):
        return node
    raise InvalidConfig(f"There is no node {node_id}. `mq cluster status` lists them.")
