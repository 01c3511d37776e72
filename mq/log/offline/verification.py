"""`mq log verify`: checks every file of a log, and says what a repair would cost."""

from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from mq.log import layout
from mq.log.append_times import TimeFiles
from mq.log.errors import LOST_JOURNAL_PROBLEM
from mq.log.offline.markers import LostMarker, LostMarkerFinder
from mq.log.offline.scanner import CorruptRange, ValidBatch
from mq.log.offline.stored import StoredLog
from mq.log.segment import Segment
from mq.records import RecordCursor


class Severity(StrEnum):
    DAMAGED = "damaged"
    """Something that was synced has changed, and the node cannot make it again."""

    TORN_TAIL = "torn_tail"
    """A write after the last sync is incomplete. The next start cuts it off."""

    LATE_EXPIRY = "late_expiry"
    """Some records' times are lost, so those expire with later records."""

    REBUILDABLE = "rebuildable"
    """The node makes the file again by itself."""


class LogFinding(Struct, frozen=True):
    harm: Severity
    file: str
    problem: str
    position: int | None = None
    size_bytes: int | None = None
    first_offset: int | None = None
    last_offset: int | None = None
    """`None` beside a first offset: nothing says how many offsets the bytes held."""

    @property
    def offsets(self) -> range:
        if self.first_offset is None or self.last_offset is None:
            return range(0)
        return range(self.first_offset, self.last_offset + 1)


class VerifyReport(Struct):
    start_offset: int
    end_offset: int
    synced_offset: int | None
    """`None` if the checkpoint is lost."""

    batches: int = 0
    records: int = 0
    size_bytes: int = 0
    """These three count what is sound."""

    has_transactions: bool = False
    findings: list[LogFinding] = []
    lost_markers: list[LostMarker] = []
    harmed_transactions: list[tuple[int, int]] = []
    """The producer and first offset of each that may have had records in the damaged bytes."""

    harmed_producers: list[int] = []
    """Those with a damaged batch so recent that a retry of it would count as stored."""

    @property
    def damage(self) -> list[LogFinding]:
        return [finding for finding in self.findings if finding.harm is Severity.DAMAGED]


def verify(log: StoredLog) -> VerifyReport:
    """Reads every byte once. Memory grows with the findings, and not with the log."""
    listed = log.segments or [Segment(log.folder, log.checkpoint.segments[-1])]
    start = listed[0].base_offset if log.segments else listed[0].next_offset
    start = min(max(start, log.checkpoint.deleted_below), listed[-1].next_offset)
    synced = None if log.is_guessed else log.checkpoint.segments[-1].next_offset
    report = VerifyReport(start, listed[-1].next_offset, synced)
    markers = LostMarkerFinder(log.saved_offset)
    if log.only is None:
        report.findings += _check_folder(log)
    for segment in log.segments:
        _check_segment(log, segment, report, markers)
    for path, piece in log.tail():
        if isinstance(piece, ValidBatch):
            _count(piece, report)
            report.end_offset = piece.header.next_offset
        else:
            report.findings.append(finding_of(Severity.TORN_TAIL, path, piece))
    report.lost_markers = sorted(markers.lost.values(), key=lambda marker: marker.offset)
    report.harmed_transactions = list(markers.harmed)
    # The repair of an extended log replays its producers, which forgets the dropped batches.
    lost = [] if log.is_extended else [finding.offsets for finding in report.damage]
    report.harmed_producers = [
        id
        for id, state in log.checkpoint.producers.items()
        if any(batch.offset in offsets for offsets in lost for batch in state.batches)
    ]
    return report


def lost_journal_finding(log: StoredLog) -> LogFinding:
    return LogFinding(Severity.DAMAGED, str(log.folder / layout.LOST_JOURNAL), LOST_JOURNAL_PROBLEM)


def _check_folder(log: StoredLog) -> list[LogFinding]:
    findings = []
    if log.label is None:
        findings.append(_unreadable(log, Severity.REBUILDABLE, log.folder / layout.LABEL))
    if log.lost_journal:
        findings.append(lost_journal_finding(log))
    if log.is_guessed:
        findings.append(_unreadable(log, Severity.DAMAGED, log.folder / layout.CHECKPOINT))
    bad_times = TimeFiles(log.disk, log.folder, log.checkpoint.times).damaged_files()
    return findings + [_unreadable(log, Severity.LATE_EXPIRY, path) for path in bad_times]


def _check_segment(
    log: StoredLog, segment: Segment, report: VerifyReport, markers: LostMarkerFinder
) -> None:
    def unreadable(harm: Severity, suffix: str) -> None:
        report.findings.append(_unreadable(log, harm, segment.sibling(suffix)))

    snapshot, aborted = log.snapshot(segment), log.aborted(segment)
    if snapshot is not None:
        markers.compare(snapshot)
    elif segment.has_snapshot:
        unreadable(Severity.DAMAGED, layout.PRODUCERS)
    if segment.read_index(log.disk) is None:
        unreadable(Severity.REBUILDABLE, layout.INDEX)
    if aborted is None and not log.is_guessed:
        unreadable(Severity.REBUILDABLE, layout.ABORTED)
    if segment.read_gaps(log.disk) is None:  # The node can list them again only from sound batches.
        unreadable(Severity.REBUILDABLE if log.gaps(segment) else Severity.DAMAGED, layout.GAPS)
    markers.enter(aborted)
    for piece in log.pieces(segment):
        if isinstance(piece, ValidBatch):
            _count(piece, report)
            markers.batch(piece.header)
        else:
            markers.skip(piece.offsets)
            report.findings.append(finding_of(Severity.DAMAGED, segment.path, piece))
        reached = piece.header.next_offset if isinstance(piece, ValidBatch) else piece.offsets.stop
        if reached == log.saved_offset and not log.is_guessed:
            markers.compare(log.checkpoint.producers)


def _count(valid: ValidBatch, report: VerifyReport) -> None:
    report.batches += 1
    report.has_transactions |= valid.header.transactional
    if not valid.header.control:
        report.records += _undeleted(valid, report.start_offset)
    report.size_bytes += valid.header.size


def _undeleted(valid: ValidBatch, start_offset: int) -> int:
    if valid.header.base_offset >= start_offset:
        return valid.header.count
    if valid.header.next_offset <= start_offset:
        return 0
    return sum(1 for _ in RecordCursor(valid.batch, "", 0, start_offset))


def finding_of(harm: Severity, path: Path, corrupt: CorruptRange) -> LogFinding:
    last = corrupt.offsets[-1] if corrupt.offsets and harm is Severity.DAMAGED else None
    where = corrupt.position, corrupt.size_bytes, corrupt.offsets.start, last
    return LogFinding(harm, str(path), corrupt.problem, *where)


def _unreadable(log: StoredLog, harm: Severity, path: Path) -> LogFinding:
    problem = "it fails its checksum" if log.disk.exists(path) else "it is missing"
    return LogFinding(harm, str(path), problem)
