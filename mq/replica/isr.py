"""The rules for who belongs in the ISR, from what a leader knows of each follower."""

import math
import sys
from collections.abc import Iterable, Mapping

from mq.protocol.metadata import Node, Partition
from mq.protocol.replication import ProposeIsr
from mq.replica.commit import FollowerProgress


def awaited(state: Partition, proposal: ProposeIsr | None) -> tuple[int, ...]:
    """The replicas that must have a record before it is committed.

    An open proposal may be stored at any moment, or never, so both of its outcomes count (KIP-497).
    """
    return state.isr if proposal is None else state.isr + proposal.isr


def meets_minimum(state: Partition) -> bool:
    """Whether anything may be committed.

    Below the minimum the high watermark stands still, which is what keeps the replicas that left
    fit to lead (KIP-966).
    """
    return len(state.isr) >= state.min_isr


def cleaned_by_followers(state: Partition, followers: Mapping[int, FollowerProgress]) -> int:
    """How far every follower has compacted. One that has not said counts as not at all.

    The ISR is not enough: a replica that is away would come back with keys whose tombstones, or
    aborted records whose markers, it can no longer get.
    """
    others = (followers[node_id] for node_id in state.replicas if node_id in followers)
    return min((progress.cleaned_offset for progress in others), default=sys.maxsize)


def deleted_by_all(
    own_offset: int, node_ids: Iterable[int], followers: Mapping[int, FollowerProgress]
) -> int:
    """How far these replicas have durably deleted: none of them could bring a record back."""
    others = (followers[node_id] for node_id in node_ids if node_id in followers)
    return min((own_offset, *(progress.deleted_below for progress in others)))


def has_caught_up(progress: FollowerProgress, high_watermark: int, epoch_start: int) -> bool:
    """Whether a follower holds every committed record.

    A new leader's high watermark can trail its predecessor's, but the start of its epoch cannot.
    """
    return progress.offset >= max(high_watermark, epoch_start)


def joining_epoch(progress: FollowerProgress, node: Node) -> int | None:
    """The node epoch under which a follower may join, if it has fetched since its last restart.

    What it fetched before a restart may have been lost with the page cache (KIP-903).
    """
    return progress.node_epoch if node.alive and progress.node_epoch == node.epoch else None


def still_unconfirmed(
    state: Partition, followers: Mapping[int, FollowerProgress]
) -> tuple[int, ...]:
    """The `early_acks`, without the former leaders whose whole log this leader has."""
    confirmed = {node_id for node_id, progress in followers.items() if progress.node_epoch}
    return tuple(node_id for node_id in state.early_acks if node_id not in confirmed)


def with_room(node_ids: Iterable[int], nodes: Mapping[int, Node]) -> int:
    return sum(not nodes[node_id].disk_full for node_id in node_ids)


def propose(
    state: Partition,
    followers: Mapping[int, FollowerProgress],
    nodes: Mapping[int, Node],
    *,
    high_watermark: int,
    epoch_start: int,
    deleted_below: int,
    lagging_since: float,
) -> ProposeIsr | None:
    """The ISR that the followers' progress calls for, if it is not the stored one.

    While the others meet the minimum, no write waits for a follower whose disk is full.
    """
    others_suffice = with_room(state.isr, nodes) >= state.min_isr
    leaving = set()
    joining = {}
    for node_id, progress in followers.items():
        if others_suffice and nodes[node_id].disk_full:
            if progress.lags(math.inf):
                leaving.add(node_id)
        elif progress.lags(lagging_since):
            leaving.add(node_id)
        elif node_id not in state.isr and has_caught_up(progress, high_watermark, epoch_start):
            node_epoch = joining_epoch(progress, nodes[node_id])
            if node_epoch is not None and progress.deleted_below >= deleted_below:
                joining[node_id] = node_epoch
    isr = (*(node_id for node_id in state.isr if node_id not in leaving), *joining)
    return None if isr == state.isr else ProposeIsr(state.id, state.version, isr, joining)
