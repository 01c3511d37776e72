"""Takes a node's leaderships away for maintenance, and gives them back. No replica moves."""

from logging import INFO

from msgspec.structs import replace

from mq.coordinator.cluster.draft import Draft
from mq.coordinator.moves.move import find_node
from mq.protocol.errors import Error
from mq.protocol.moves import DrainNode, Handover, UndrainNode


def drain(draft: Draft, request: DrainNode) -> tuple[Handover, ...]:
    node = find_node(draft, request.node)
    draft.nodes[node.id] = replace(node, drained=True)
    if not request.force:
        _check_can_be_spared(draft, node.id)
    if not node.drained:
        draft.log(INFO, f"Node {node.id} is drained")
    return _hand_over(draft, node.id)


def undrain(draft: Draft, request: UndrainNode) -> tuple[Handover, ...]:
    node = find_node(draft, request.node)
    draft.nodes[node.id] = replace(node, drained=False)
    if node.drained:
        draft.log(INFO, f"Node {node.id} is no longer drained")
    return _hand_over(draft, node.id)


def _check_can_be_spared(draft: Draft, node_id: int) -> None:
    """Whoever drains a node is about to stop it, and may stop the other drained ones too."""
    writable = {node.id for node in draft.nodes.values() if not (node.drained or node.disk_full)}
    short = [
        partition
        for partition in draft.partitions_on(node_id)
        if node_id in partition.isr
        and len(writable.intersection(partition.isr)) < partition.min_isr
    ]
    if not short:
        return
    first = short[0]
    others = [each for each in first.replicas if each != node_id]
    if drained := [each for each in others if draft.nodes[each].drained]:
        advice = f"Run `mq cluster undrain {drained[0]}` first"
    elif full := [each for each in others if draft.nodes[each].disk_full]:
        advice = f"Free disk space on node {full[0]} first"
    elif len(others) < first.min_isr:
        advice = "Give its topic more replicas"
    else:
        advice = "Wait for `mq cluster health --wait`"
    more = f" and {len(short) - 1:,} more" if len(short) > 1 else ""
    raise Error(
        f"Without node {node_id}, partition {draft.state.view.name_of(first.id)}{more} would be "
        f"below the minimum ISR, and take no writes. {advice}, or accept that with --force."
    )


def _hand_over(draft: Draft, node_id: int) -> tuple[Handover, ...]:
    handovers = []
    for before in draft.partitions_on(node_id):
        draft.elect_better_leader(before.id)
        leader, successor = before.leader, draft.partition(before.id).leader
        if leader is not None and successor is not None and leader != successor:
            topic = draft.topic(before.id.topic_id).name
            handovers.append(Handover(topic, before.id.number, leader, successor))
    return tuple(sorted(handovers, key=lambda each: (each.topic, each.partition)))
