"""Puts into words what is wrong with a log, and what a repair would cost."""

from collections.abc import Iterator, Sequence

from mq.cli.commands.log.targets import LogTarget
from mq.cli.output import approximate_bytes, counted, joined
from mq.log import layout
from mq.log.offline import LogFinding, Severity, StoredLog, VerifyReport

_MEANINGS = {
    Severity.DAMAGED: "DAMAGED",
    Severity.TORN_TAIL: "torn tail, not known to be synced, which the next start cuts off",
    Severity.LATE_EXPIRY: "loses no record, but some will expire with later ones",
    Severity.REBUILDABLE: "harmless, as the node makes it again",
}
_LISTED = 10


def verdict(result: VerifyReport) -> str:
    """The worst severity, or `ok`."""
    found = {finding.harm for finding in result.findings}
    return next((each.value for each in Severity if each in found), "ok")


def describe(target: LogTarget, log: StoredLog, result: VerifyReport) -> Iterator[str]:
    held = _offsets(range(result.start_offset, result.end_offset))
    sizes = f"{counted(result.records, 'record')}, {approximate_bytes(result.size_bytes)}"
    earlier = ", repaired earlier" if log.was_repaired else ""
    yield f"{target.name}: {verdict(result).replace('_', ' ')} ({held}; {sizes}{earlier})"
    yield from (f"  {_MEANINGS[each.harm]}: {explain(each)}" for each in result.findings)


def explain(finding: LogFinding) -> str:
    if finding.position is None:
        return f"{finding.file}: {finding.problem}"
    lost = _offsets(finding.offsets) if finding.offsets else f"from offset {finding.first_offset}"
    size = counted(finding.size_bytes or 0, "byte")
    return f"{finding.file} at byte {finding.position} ({size}, {lost}): {finding.problem}"


def repair_cost(log: StoredLog, result: VerifyReport) -> Iterator[str]:
    """All that a repair gives up."""
    ranges = [finding.offsets for finding in result.damage if finding.offsets]
    if ranges:
        records = counted(sum(map(len, ranges)) - len(result.lost_markers), "record")
        # Gaps and markers take offsets too, and nothing tells how many lay among these.
        is_exact = not (log.has_gaps or result.has_transactions)
        which = ", ".join(map(_offsets, ranges))
        yield f"It drops {'' if is_exact else 'up to '}{records}: {which}."
    else:
        yield "It drops no batch that is known to have been synced."
    if log.lost_journal:
        yield (
            f"If the damaged journal had records from offset {result.end_offset} on, they are "
            "lost, and their offsets will be used again."
        )
    if log.is_guessed:
        yield (
            "The checkpoint is made again from the batches. If the log once went past offset "
            f"{result.end_offset}, those records are lost, and their offsets will be used again. "
            "Records that were deleted by offset come back if a file still holds them."
        )
    first = log.segments[0]
    if first.has_snapshot and log.snapshot(first) is None:
        yield (
            f"Producer state from before offset {first.base_offset} is lost "
            f"({first.sibling(layout.PRODUCERS).name}), so a new replica will not know of it."
        )
    for marker in result.lost_markers:
        outcome = "commit" if marker.commit else "abort"
        doubt = "" if marker.is_certain else " Its outcome is lost, so it may have been a commit."
        yield (
            f"The transaction of producer {marker.producer_id} from offset {marker.first_offset} "
            f"lost its marker, and gets a new {outcome} marker at offset {marker.offset}.{doubt}"
        )
    if result.harmed_transactions:
        starts = _some([offset for _, offset in result.harmed_transactions])
        yield f"The transactions that began at offsets {starts} were open, and may be left in part."
    if ranges and result.has_transactions:
        yield "A transaction that loses records here keeps those in other partitions."
    if result.harmed_producers:
        yield (
            "A retry of a dropped batch is acknowledged, and not stored again. "
            f"Producers that may still retry: {_some(result.harmed_producers)}."
        )
    if ranges and log.label and len(log.label.replicas) > 1:
        yield (
            "A replica that has the dropped records keeps them, and one that copies this log "
            "lacks them, so readers may see them or not, depending on the leader."
        )
    if ranges and log.label and log.label.topic.config.compacts:
        yield "A key whose latest record is dropped goes back to an older value, or to none."
    if ranges and log.label and log.label.topic.internal:
        yield "This topic is mq's own: groups may read records again, or transactions be aborted."


def repair_advice(log: StoredLog) -> str | None:
    if log.label is None or len(log.label.replicas) < 2:
        return None
    return (
        f"Nodes {joined(log.label.replicas)} hold this partition, and copying a healthy replica "
        "loses nothing. If `mq topic describe` shows another in the ISR, leave the repair: move "
        f"{log.folder} out of the data folder and start the node."
    )


def _offsets(offsets: range) -> str:
    if len(offsets) > 1:
        return f"offsets {offsets[0]} to {offsets[-1]}"
    return f"offset {offsets[0]}" if offsets else f"empty at offset {offsets.start}"


def _some(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _LISTED:,} more" if len(numbers) > _LISTED else ""
    return ", ".join(map(str, numbers[:_LISTED])) + more
