"""Which copies of a partition may lead it, when nothing remembers who was in its ISR.

The highest epoch and offset is not enough. A deposed leader can hold the only batch of a late
epoch, while its successor has since committed an older tail without writing anything new. So a copy
must also hold every record that may have been committed: those below any copy's high watermark,
and those that as many copies share as an acknowledgement takes.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mq.coordinator.offline.inventory import LogExtent
from mq.log.leader_epochs import end_of_epoch
from mq.protocol.metadata import Deletion


class Candidates(NamedTuple):
    nodes: tuple[int, ...]
    """The furthest first. Each holds all that the choice saves."""

    dropped: dict[int, range]
    """By node, the offsets that may have been acknowledged and that the candidates lack."""


def choose(copies: Mapping[int, LogExtent], unknown: int, min_isr: int) -> Candidates:
    """`unknown` counts the replicas that may have held more than can be seen now."""
    shared = {a: {b: _shared(copies[a], copies[b]) for b in copies} for a in copies}
    witnesses = min(max(1, min_isr - unknown), len(copies))
    certain = {node: copy.high_watermark for node, copy in copies.items()}
    possible = {
        node: max(certain[node], sorted(shared[node].values())[-witnesses]) for node in copies
    }

    def holds(node: int, claims: Mapping[int, int]) -> bool:
        return all(shared[node][other] >= offset for other, offset in claims.items())

    def rank(node: int) -> tuple[bool, bool, int, int]:
        epochs, end = copies[node].epochs, copies[node].end_offset
        return holds(node, possible), holds(node, certain), epochs[-1].epoch if epochs else -1, end

    ranked = sorted(copies, key=rank, reverse=True)
    with_best = shared[ranked[0]]
    saved = {node: min(possible[node], with_best[node]) for node in copies}
    whole = [n for n in ranked if with_best[n] == copies[n].end_offset and holds(n, saved)]
    # One that missed a deletion of records would bring them back.
    deleted_below = max(copies[n].deleted_below for n in whole)
    return Candidates(
        tuple(n for n in whole if copies[n].deleted_below == deleted_below),
        {n: lost for n in copies if (lost := range(saved[n], possible[n]))},
    )


def deletion(copies: Mapping[int, LogExtent], chosen: int) -> Deletion | None:
    """The furthest that any copy has saved, as far as the chosen one has the same records."""
    kept = copies[chosen]
    offset = max(min(copy.deleted_below, _shared(copy, kept)) for copy in copies.values())
    return Deletion(offset, kept.epochs[-1].epoch) if offset and kept.epochs else None


def _shared(one: LogExtent, other: LogExtent) -> int:
    """Two logs are the same up to where the last epoch that both have ends in the shorter."""
    if one is other:
        return one.end_offset
    common = {start.epoch for start in one.epochs} & {start.epoch for start in other.epochs}
    if not common:
        return 0
    ends = (end_of_epoch(log.epochs, max(common), log.end_offset) for log in (one, other))
    return min(end.end_offset for end in ends)
