"""Rewrites a damaged log without the damaged bytes.

Offsets, leader epochs and the log's end stay as they were, so that other replicas still agree with
it: a corrupt range becomes a gap, as after compaction. Damaged segments are written anew under
their next generation, and count only once the new checkpoint names them. Before that, a crash
leaves the damaged log, and the repair can be run again.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec import structs

from mq.log import formats, layout
from mq.log.formats import SegmentSummary
from mq.log.gaps import Gaps
from mq.log.io.disk import Disk, read_around_errors, replace_file, write_file
from mq.log.leader_epochs import epoch_at
from mq.log.offline.markers import LostMarker
from mq.log.offline.scanner import WINDOW_BYTES, ValidBatch
from mq.log.offline.stored import StoredLog
from mq.log.offline.verification import VerifyReport
from mq.log.producer_state import CompletedTransaction
from mq.log.producer_table import ProducerTable
from mq.log.segment import Segment
from mq.records import (
    BatchBuilder,
    build_marker,
    drop_all_records,
    read_header,
    set_producer,
    stamp,
)

_Bytes = memoryview | bytearray


def repair(log: StoredLog, report: VerifyReport) -> Path:
    """Returns the folder in which the damaged files are kept."""
    assert log.only is None
    assert report.damage
    disk, folder = log.disk, log.folder
    damaged = {Path(finding.file) for finding in report.damage}
    kept_in = _keep_aside(disk, folder, {folder / layout.CHECKPOINT, *damaged})
    write_file(disk, folder / layout.REPAIRED, b"")
    disk.sync_folder(folder)

    rewriter = _Rewriter(log, report.lost_markers)
    summaries = []
    for segment, successor in itertools.zip_longest(log.segments, log.segments[1:]):
        is_damaged = segment.path in damaged
        lacks_state = any(each and log.snapshot(each) is None for each in (segment, successor))
        is_unsaved = log.is_guessed or segment.next_offset > log.saved_offset
        if is_damaged or lacks_state or is_unsaved or segment.sibling(layout.GAPS) in damaged:
            summaries.append(rewriter.redo(segment, is_damaged))
        else:
            summaries.append(segment.summary)
    tag = formats.new_journal_tag()
    checkpoint = structs.replace(log.checkpoint, segments=tuple(summaries), journal_tag=tag)
    if log.is_guessed or log.is_extended:
        producers, ending = rewriter.producers.snapshot(), (*checkpoint.ending, *rewriter.ending)
        checkpoint = structs.replace(checkpoint, producers=producers, ending=ending)
    if log.is_guessed and disk.exists(folder / layout.SYNCED):
        disk.remove(folder / layout.SYNCED)
    disk.sync_folder(folder)
    replace_file(disk, folder / layout.CHECKPOINT, formats.CHECKPOINT.encode(checkpoint))

    if log.lost_journal:
        disk.remove(folder / layout.LOST_JOURNAL)
        disk.sync_folder(folder)
    replaced = [segment for segment in log.segments if segment.path in damaged]
    for segment, suffix in itertools.product(replaced, layout.SEGMENT_FILES):
        with suppress(FileNotFoundError):
            disk.remove(segment.sibling(suffix))
    return kept_in


class _Rewriter:
    def __init__(self, log: StoredLog, markers: list[LostMarker]) -> None:
        self._log = log
        self._markers = markers
        self.producers = ProducerTable({})
        """As of the end of the last segment done, for a next one whose own snapshot is lost."""

        self.ending: list[CompletedTransaction] = []
        """Those that ended after the checkpoint was saved."""

    def redo(self, old: Segment, is_damaged: bool) -> SegmentSummary:
        """Write a segment's small files again, and its batches too if some are damaged."""
        log, disk = self._log, self._log.disk
        if (saved := log.snapshot(old)) is not None:
            self.producers = ProducerTable(saved)
        snapshot = self.producers.snapshot()
        new = Segment.empty(old.folder, old.base_offset, old.generation + is_damaged, snapshot)
        batches = self._replay(old, new)
        if is_damaged:
            unsynced = _read_from(disk, old.path, old.size_bytes) if old is log.segments[-1] else ()
            _write(disk, new.path, itertools.chain(batches, unsynced))
        elif sum(map(len, batches)):
            with closing(disk.open(old.path)) as file:
                file.sync()  # Without a checkpoint, nothing says that it ever was.
        assert new.index is not None
        assert new.next_offset == old.next_offset
        new.first_append_ms, new.last_append_ms = old.first_append_ms, old.last_append_ms
        small = {layout.INDEX: new.index.encode(), layout.ABORTED: new.index.aborted.encode()}
        later = Gaps.of(gap for gap in old.read_later_gaps(disk) if gap[0] >= old.next_offset)
        small[layout.GAPS] = new.index.gaps.encode() + later.encode()
        small[layout.PRODUCERS] = formats.SNAPSHOT.encode(snapshot) if snapshot else b""
        for suffix, data in small.items():
            if data:
                replace_file(disk, new.sibling(suffix), data)
        return new.summarize()

    def _replay(self, old: Segment, new: Segment) -> Iterator[_Bytes]:
        """The batches of the new segment, which takes note of each as it is handed out."""
        for piece in self._log.pieces(old):
            batches = [piece.batch] if isinstance(piece, ValidBatch) else self._fill(piece.offsets)
            for batch in batches:
                header = read_header(batch)
                ended = self.producers.record(header, header.base_offset, None)
                if ended and header.aborts:
                    new.add_aborted(ended)
                if ended and ended.marker_offset >= self._log.saved_offset:
                    self.ending.append(ended)
                new.add(header, header.next_offset, None)
                yield batch

    def _fill(self, offsets: range) -> list[_Bytes]:
        """For lost offsets: their markers, and an empty batch where they end or an epoch begins.

        Each takes one offset, since a follower's log may end anywhere among them.
        """
        epochs = self._log.epochs
        kept_offsets = [*(start.offset for start in epochs), *offsets[-1:]]
        batches = {offset: empty_batch() for offset in kept_offsets if offset in offsets}
        batches |= {each.offset: _marker(each) for each in self._markers if each.offset in offsets}
        for offset, batch in batches.items():
            stamp(batch, offset, epoch_at(epochs, offset, 0).epoch or 0)
        return [batches[offset] for offset in sorted(batches)]


def empty_batch() -> bytearray:
    builder = BatchBuilder(1024)
    builder.append(None)
    batch = builder.finish()
    set_producer(batch, -1, -1, -1)
    return drop_all_records(batch)


def _marker(lost: LostMarker) -> bytearray:
    id, epoch = lost.producer_id, lost.producer_epoch + 1
    return bytearray(build_marker(id, epoch, commit=lost.commit, coordinator_epoch=0, timestamp=0))


def _keep_aside(disk: Disk, folder: Path, paths: set[Path]) -> Path:
    """Copies, not links: a node erases a file that it no longer needs by shrinking it."""
    names = (f"{folder.name}{layout.BEFORE_REPAIR}{number}" for number in itertools.count(1))
    kept_in = next(path for path in map(folder.with_name, names) if not disk.exists(path))
    disk.make_folder(kept_in)
    for path in filter(disk.exists, sorted(paths)):
        _write(disk, kept_in / path.name, _read_from(disk, path, 0))
    disk.sync_folder(kept_in)
    disk.sync_folder(kept_in.parent)
    return kept_in


def _read_from(disk: Disk, path: Path, position: int) -> Iterator[memoryview]:
    if disk.exists(path):
        with closing(disk.open(path)) as file:
            for start in range(position, file.size(), WINDOW_BYTES):
                yield read_around_errors(file, start, WINDOW_BYTES)


def _write(disk: Disk, path: Path, parts: Iterable[_Bytes]) -> None:
    with closing(disk.open(path, create=True)) as file:
        size = 0
        for part in parts:
            file.write(memoryview(part), size)
            size += len(part)
        file.truncate(size)
        file.sync()
