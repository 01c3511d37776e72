"""The rules for who leads a partition, each a pure function (KIP-966)."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from mq.coordinator.cluster import isr
from mq.protocol.metadata import Cut, Node, Partition
from mq.protocol.replication import LogEnd

_REMEMBERED_CUTS = 16

LogEnds = Mapping[int, LogEnd]
"""By node."""


def complete_replica(partition: Partition, live: Collection[int]) -> int | None:
    """A live replica that is known to hold every committed record."""
    for candidates in (partition.isr, partition.eligible):
        for node_id in partition.replicas:
            if node_id in candidates and node_id in live:
                return node_id
    return None


def still_holds(end: LogEnd, reported_in_epoch: int, partition: Partition, node: Node) -> bool:
    """A log may have changed under any later leader, and in any restart."""
    return end.leader_epoch == partition.leader_epoch and reported_in_epoch == node.epoch


def awaited(partition: Partition, ends: LogEnds) -> tuple[int, ...]:
    """Who must be heard before logs are compared: any one of them may alone have kept a record."""
    unheard = tuple(node_id for node_id in partition.last_full_isr if node_id not in ends)
    return partition.eligible or unheard


def reach(end: LogEnd) -> tuple[bool, bool, int, int]:
    """Orders logs. Length counts only within an epoch: an older, longer tail was not committed."""
    return not end.damaged, end.last_epoch is not None, end.last_epoch or 0, end.end_offset


def furthest(
    candidates: Collection[int], ends: LogEnds, live: Collection[int], emptied: Collection[int]
) -> int:
    """Of those that have reported. Among equals, first comes one that kept its disk, then one
    that would bring back the fewest deleted records, then one that is alive."""

    def rank(node_id: int) -> tuple[tuple[int, ...], bool, int, bool]:
        end = ends[node_id]
        return reach(end), node_id not in emptied, end.deleted_below, node_id in live

    return max((node_id for node_id in candidates if node_id in ends), key=rank)


def led_by(partition: Partition, leader: int) -> Partition:
    """Under a leader that holds every committed record."""
    if leader not in partition.isr:
        partition = isr.with_isr(partition, (leader,))
    return replace(partition, leader=leader, leader_epoch=partition.leader_epoch + 1)


def with_cut(partition: Partition, end: LogEnd, revision: int) -> Partition:
    """Committed offsets may lie beyond this log, which leads next. A repair keeps a log's end."""
    if end.damaged:
        return partition
    lower = (cut for cut in partition.cuts if cut.offset < end.end_offset)
    return replace(partition, cuts=(*lower, Cut(revision, end.end_offset))[-_REMEMBERED_CUTS:])


def led_despite_loss(partition: Partition, leader: int) -> Partition:
    """The leader's log is the truth from now on, and what others hold counts for nothing."""
    return led_by(replace(partition, isr=(), eligible=(), last_full_isr=(leader,)), leader)


def unfitness(node: Node) -> tuple[bool, bool]:
    """Orders nodes as leaders. A drained one can at least take writes."""
    return node.disk_full, node.drained


def better_leader(partition: Partition, nodes: Mapping[int, Node]) -> int | None:
    """The in-sync replica that should take over: the preferred one, or any on a fitter node."""
    leader, preferred = partition.leader, partition.replicas[0]
    if leader is None:
        return None
    if any(unfitness(nodes[leader])):
        in_sync = (node_id for node_id in partition.replicas if node_id in partition.isr)
        fittest = min((leader, *in_sync), key=lambda node_id: unfitness(nodes[node_id]))
        return None if fittest == leader else fittest
    may_return = leader != preferred and preferred in partition.isr
    return preferred if may_return and not any(unfitness(nodes[preferred])) else None
