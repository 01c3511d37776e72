"""The rules for who is in a partition's ISR and eligible set, each a pure function.

Members of either set hold every committed record. The eligible set is KIP-966's.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from mq.protocol.metadata import Node, Partition
from mq.protocol.replication import ProposeIsr
from mq.protocol.settings import TopicConfig


def min_isr_for(config: TopicConfig, replica_count: int) -> int:
    return config.min_insync_replicas or min(2, replica_count)


def eligible_after(partition: Partition, isr: tuple[int, ...]) -> tuple[int, ...]:
    """Below the minimum nothing commits, so whoever held everything goes on doing so."""
    if len(isr) >= partition.min_isr:
        return ()
    return _except(partition.isr + partition.eligible, isr)


def last_full_isr_after(partition: Partition, isr: tuple[int, ...]) -> tuple[int, ...]:
    if len(isr) >= partition.min_isr:
        return ()
    return partition.last_full_isr or partition.isr


def with_isr(partition: Partition, isr: tuple[int, ...]) -> Partition:
    """A leader that is not in the new ISR ceases to lead."""
    deposed = partition.leader is not None and partition.leader not in isr
    return replace(
        partition,
        isr=isr,
        eligible=eligible_after(partition, isr),
        last_full_isr=last_full_isr_after(partition, isr),
        leader=None if deposed else partition.leader,
        leader_epoch=partition.leader_epoch + deposed,
    )


def with_min_isr(partition: Partition, min_isr: int) -> Partition:
    """Eligibility was earned under the old minimum, and proves nothing under another."""
    if min_isr == partition.min_isr:
        return partition
    changed = replace(partition, min_isr=min_isr, eligible=())
    return replace(changed, last_full_isr=last_full_isr_after(changed, changed.isr))


def without(partition: Partition, node_ids: Collection[int]) -> Partition:
    """These nodes are away, with their logs as they were."""
    isr = _except(partition.isr, node_ids)
    return partition if isr == partition.isr else with_isr(partition, isr)


def disqualified(partition: Partition, node_id: int) -> Partition:
    """The node may have lost records, so it may not lead until it has caught up."""
    partition = without(partition, (node_id,))
    return replace(partition, eligible=_except(partition.eligible, (node_id,)))


def in_next_epoch(partition: Partition) -> Partition:
    return replace(partition, leader_epoch=partition.leader_epoch + 1)


def after_clean_return(partition: Partition, node_id: int) -> Partition:
    """A restarted leader has forgotten its followers' progress, so it begins a new epoch."""
    return in_next_epoch(partition) if partition.leader == node_id else partition


def after_unclean_return(partition: Partition, node_id: int) -> Partition:
    """The node may have lost the tail of its log."""
    return disqualified(partition, node_id)


def after_fault(partition: Partition, node_id: int) -> Partition:
    """The new epoch voids the progress that the leader has on record for the replica."""
    return in_next_epoch(disqualified(partition, node_id))


def is_current(proposal: ProposeIsr, partition: Partition) -> bool:
    """The compare of the ISR's compare-and-swap (KIP-497)."""
    return proposal.version == partition.version


def may_join(node: Node, caught_up_in_epoch: int | None) -> bool:
    """Progress from before a restart says nothing about the log after it (KIP-903)."""
    return node.alive and node.epoch == caught_up_in_epoch


def is_acceptable(
    proposal: ProposeIsr, proposer: int, partition: Partition, nodes: Mapping[int, Node]
) -> bool:
    members = set(proposal.isr)
    return (
        proposer == partition.leader
        and proposer in members
        and len(members) == len(proposal.isr)
        and members.issubset(partition.replicas)
        and all(
            may_join(nodes[node_id], proposal.joining.get(node_id))
            for node_id in members.difference(partition.isr)
        )
    )


def after_proposal(partition: Partition, proposal: ProposeIsr) -> Partition:
    if proposal.early_acks is not None:
        partition = replace(partition, early_acks=proposal.early_acks)
    return with_isr(partition, proposal.isr)


def may_end_move(partition: Partition, target: tuple[int, ...]) -> bool:
    return set(target).issubset(partition.isr)


def after_move(partition: Partition, target: tuple[int, ...], min_isr: int) -> Partition:
    """Drop the other replicas from everything at once. All of `target` is in the ISR."""
    dropped = len(target) < len(partition.replicas)
    return replace(
        partition,
        replicas=target,
        slots=tuple(partition.slot_of(node_id) for node_id in target),
        leader=partition.leader if partition.leader in target else target[0],
        leader_epoch=partition.leader_epoch + dropped,
        isr=target,
        min_isr=min_isr,
        eligible=(),
        last_full_isr=(),
        newcomers=(),
        throttle=None,
    )


def may_drop_newcomers(partition: Partition) -> bool:
    """Whether nothing rests on them: they have never counted, or enough others are in sync."""
    counted = partition.isr + partition.eligible + partition.last_full_isr
    others = _except(partition.isr, partition.newcomers)
    return len(others) >= partition.min_isr or set(counted).isdisjoint(partition.newcomers)


def without_newcomers(partition: Partition) -> Partition:
    """Undo a move, dropping what it added from everything at once."""
    in_sync = _except(partition.isr, partition.newcomers)
    return replace(
        partition,
        replicas=partition.origin,
        slots=tuple(partition.slot_of(node_id) for node_id in partition.origin),
        leader=in_sync[0] if partition.leader in partition.newcomers else partition.leader,
        leader_epoch=partition.leader_epoch + bool(partition.newcomers),
        isr=in_sync,
        newcomers=(),
        throttle=None,
    )


def _except(node_ids: tuple[int, ...], excluded: Collection[int]) -> tuple[int, ...]:
    return tuple([node_id for node_id in node_ids if node_id not in excluded])
