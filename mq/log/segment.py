"""A log's segments in memory: `Segment` is one file, and `LogState` is all of them.

`LogState` also holds what follows from their batches: producer state, the leader epoch cache and
the append times. Appends and recovery both add a batch through `LogState.record`, which is in
`append.pyx` with all else that runs for every batch.
"""

import errno
import zlib
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import attrgetter
from pathlib import Path

from mq.log import formats, gaps, layout
from mq.log.append import BaseLogState, BaseSegment
from mq.log.append_times import OLD_MS, AppendTimeIndex, TimeFiles
from mq.log.clock import Now
from mq.log.errors import LogDamaged
from mq.log.formats import AbortedSummary, Checkpoint, RecoveryPoint, SegmentSummary
from mq.log.gaps import Gaps
from mq.log.index import ENTRY_BYTES, NO_TIMESTAMP, Index, IndexEntry
from mq.log.io.disk import Disk, File, fill_around_errors, read_file, read_range
from mq.log.leader_epochs import EpochStart, LeaderEpochCache, epoch_at
from mq.log.producer_state import CompletedTransaction, ProducerStates
from mq.log.producer_table import ProducerTable
from mq.log.transaction_index import TransactionIndex
from mq.protocol.errors import CorruptRecord
from mq.protocol.fetch import Age
from mq.records import HEADER_BYTES, BatchHeader, headers, read_header, scan

_WALK_BYTES = 1 << 20

_BASE_OFFSET = attrgetter("base_offset")


def empty_summary(base_offset: int, generation: int = 0, *, has_snapshot: bool) -> SegmentSummary:
    return SegmentSummary(
        base_offset, base_offset, 0, 0, NO_TIMESTAMP, None, None, 0, 0, has_snapshot, generation
    )


class Segment(BaseSegment):
    """One segment file. It begins where the one before ends, even if its first batch is later.

    While it is in a log only the loop changes it. I/O threads call the methods that take a `disk`
    or a `file`, and check `stale` afterwards.
    """

    def __init__(self, folder: Path, summary: SegmentSummary) -> None:
        """A segment as a checkpoint describes it: all of it is synced."""
        self.folder = folder
        self.generation = summary.generation
        self.base_offset = summary.base_offset
        self.path = layout.segment_file(folder, self.base_offset, layout.BATCHES, self.generation)
        self.next_offset = summary.next_offset
        self.size_bytes = summary.size_bytes
        self.largest_batch_bytes = summary.largest_batch_bytes
        self.max_timestamp = summary.max_timestamp
        self.first_append_ms = summary.first_append_ms
        self.last_append_ms = summary.last_append_ms
        self.has_snapshot = summary.has_snapshot
        self.aborts_from = summary.aborted.first_offset if summary.aborted else None
        """The lowest offset in any transaction that its markers abort."""

        self.summary = summary
        """As of the last call to `summarize`."""

        self.index = None if summary.size_bytes else Index(summary.base_offset)
        self.saved_entries = summary.index_entries
        self.unsaved_snapshot: ProducerStates | None = None
        self.synced_bytes = self.written_back_bytes = summary.size_bytes
        self.written_bytes = self.allocated_bytes = summary.size_bytes
        """How much of it is in its file, and how much the file has space for. The rest of an
        active segment is in its log's tail."""

        self.cold_bytes = summary.size_bytes
        """The length of the prefix that has left the hot tail."""

        self.has_unsynced_gaps = False
        """Whether its next sync must take in the file of its gaps."""

        self.stale = False
        """Set before the file is cut or deleted, so a reader that looks afterwards can tell."""

    @classmethod
    def empty(
        cls, folder: Path, offset: int, generation: int = 0, snapshot: ProducerStates | None = None
    ) -> "Segment":
        """One that begins at `offset`, with the producer state as of there. It has no file yet."""
        segment = cls(folder, empty_summary(offset, generation, has_snapshot=bool(snapshot)))
        segment.unsaved_snapshot = snapshot or None
        return segment

    def add_aborted(self, transaction: CompletedTransaction) -> None:
        assert self.index is not None
        self.index.aborted.add(transaction)
        if self.aborts_from is None or transaction.first_offset < self.aborts_from:
            self.aborts_from = transaction.first_offset

    def summarize_aborted(self, aborted: TransactionIndex) -> AbortedSummary | None:
        if self.aborts_from is None or not aborted.entries:
            return None
        return AbortedSummary(aborted.entries, aborted.crc, self.aborts_from)

    def summarize(self) -> SegmentSummary:
        self.summary = SegmentSummary(
            self.base_offset,
            self.next_offset,
            self.size_bytes,
            self.largest_batch_bytes,
            self.max_timestamp,
            self.first_append_ms,
            self.last_append_ms,
            self.index.entries if self.index else self.summary.index_entries,
            self.index.crc if self.index else self.summary.index_crc,
            self.has_snapshot,
            self.generation,
            self.summarize_aborted(self.index.aborted) if self.index else self.summary.aborted,
            self.index.gaps.entries if self.index else self.summary.gap_entries,
            self.index.gaps.crc if self.index else self.summary.gap_crc,
        )
        return self.summary

    def end_point(self) -> RecoveryPoint:
        return RecoveryPoint(self.next_offset, self.base_offset, self.size_bytes)

    def next_generation_path(self) -> Path:
        generation = self.generation + 1
        return layout.segment_file(self.folder, self.base_offset, layout.BATCHES, generation)

    def sibling(self, suffix: str) -> Path:
        return self.path.with_suffix(suffix)

    def open(self, disk: Disk) -> File:
        try:
            return disk.open(self.path)
        except FileNotFoundError:
            raise LogDamaged.at(self.path, "the file is missing", self.base_offset) from None

    def load_snapshot(self, disk: Disk) -> ProducerStates:
        """Producer state as of the base offset."""
        if (unsaved := self.unsaved_snapshot) is not None:
            return unsaved
        if not self.has_snapshot:
            return {}
        return formats.SNAPSHOT.load(disk, self.sibling(layout.PRODUCERS))

    def load_index(self, disk: Disk, file: File) -> tuple[Index, int]:
        """The index that the summary describes, and how many of its entries the disk has."""
        summary = self.summary
        index, aborted = self.read_index(disk), self.read_aborted(disk)
        listed = self.read_gaps(disk)
        if index is not None and aborted is not None and listed is not None:
            index.aborted, index.gaps = aborted, listed
            return index, index.entries
        rebuilt = Segment.empty(self.folder, self.base_offset)
        producers = ProducerTable(self.load_snapshot(disk)) if summary.aborted else None
        start = IndexEntry(self.base_offset, 0, NO_TIMESTAMP)
        for header, _ in self.walk_all(file, start, summary.size_bytes, listed):
            rebuilt.add(header, header.next_offset, None)
            ended = producers.record(header, header.base_offset, None) if producers else None
            if ended and header.aborts:
                rebuilt.add_aborted(ended)
        assert rebuilt.index is not None
        if rebuilt.index.gaps.crc != summary.gap_crc:
            raise LogDamaged.at(self.path, "a batch's offset is damaged, and its list of gaps too")
        return rebuilt.index, 0

    def load_gaps(self, disk: Disk, file: File) -> Gaps:
        if index := self.index:
            return index.gaps
        return self.read_gaps(disk) or self.load_index(disk, file)[0].gaps

    def read_index(self, disk: Disk) -> Index | None:
        """This and the next two are `None` unless the file holds what the summary describes."""
        size, crc = self.summary.index_entries * ENTRY_BYTES, self.summary.index_crc
        stored = self._read_entries(disk, layout.INDEX, size, crc)
        return None if stored is None else Index(self.base_offset, stored)

    def read_aborted(self, disk: Disk) -> TransactionIndex | None:
        if (listed := self.summary.aborted) is None:
            return TransactionIndex()
        stored = self._read_entries(disk, layout.ABORTED, listed.entries * ENTRY_BYTES, listed.crc)
        return None if stored is None else TransactionIndex(stored)

    def read_gaps(self, disk: Disk) -> Gaps | None:
        size, crc = self.summary.gap_entries * gaps.ENTRY_BYTES, self.summary.gap_crc
        stored = self._read_entries(disk, layout.GAPS, size, crc)
        return None if stored is None else Gaps(stored)

    def read_later_gaps(self, disk: Disk) -> Gaps:
        """Those that were listed after the checkpoint. Each counts only if its batch agrees."""
        with suppress(FileNotFoundError):
            stored = read_file(disk, self.sibling(layout.GAPS))
            later = Gaps(stored[self.summary.gap_entries * gaps.ENTRY_BYTES :])
            # A power cut can leave zeros for the last entries, which would mislead a search.
            return Gaps.of(takewhile(lambda gap: gap[0] < gap[1], later))
        return Gaps()

    @property
    def has_unsaved_entries(self) -> bool:
        assert self.index is not None
        lists = self.index.aborted, self.index.gaps
        return self.saved_entries < self.index.entries or any(
            each.saved_entries < each.entries for each in lists
        )

    def _read_entries(self, disk: Disk, suffix: str, size: int, crc: int) -> bytes | None:
        stored = b""
        try:
            stored = read_file(disk, self.sibling(suffix))[:size] if size else b""
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
        return stored if len(stored) == size and zlib.crc32(stored) == crc else None

    def walk_from_start(
        self, disk: Disk, file: File, end: int, epochs: LeaderEpochCache | None = None
    ) -> Iterator[tuple[BatchHeader, memoryview]]:
        start = IndexEntry(self.base_offset, 0, NO_TIMESTAMP)
        return self.walk_all(file, start, end, self.load_gaps(disk, file), epochs)

    def walk_all(
        self,
        file: File,
        start: IndexEntry,
        end: int,
        gaps: Gaps | None,
        epochs: LeaderEpochCache | None = None,
    ) -> Iterator[tuple[BatchHeader, memoryview]]:
        """Like `walk`, where anything short of `end` is damage.

        So is an epoch not in `epochs`, and a page that the device cannot read.
        """
        offset, position, _ = start
        epoch, epoch_end = None, offset
        for header, batch in walk(file, offset, position, end, gaps, _read_despite_errors):
            if epochs is not None:
                if header.base_offset >= epoch_end:
                    epoch, epoch_end = epoch_at(epochs, header.base_offset, self.next_offset)
                if header.leader_epoch != epoch:
                    break
            yield header, batch
            offset = header.next_offset
            position += header.size
        if position < end:
            raise self.damaged(offset, position)

    def damaged(self, offset: int, position: int) -> LogDamaged:
        return LogDamaged.at(self.path, f"the batch at byte {position} is damaged", offset)


class LogState(BaseLogState):
    """Recovery builds it on an I/O thread. From then on only the loop may touch it.

    A truncation replaces it with a new one. A `saved_...` field is what the last checkpoint says.
    """

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self.folder = folder
        self.segments = [Segment(folder, summary) for summary in checkpoint.segments]
        self.active = self.segments[-1]
        self.size_bytes = sum(segment.size_bytes for segment in self.segments)
        self.epochs = checkpoint.epochs
        self.newest_epoch = self.epochs[-1].epoch if self.epochs else -1
        self.journal_tag = checkpoint.journal_tag
        self.producers = ProducerTable(checkpoint.producers)
        self.ending = deque(checkpoint.ending)
        self.with_aborts = [s for s in self.segments if s.aborts_from is not None]
        self.was_repaired = False
        self.cleaning = checkpoint.cleaning
        self.saved_cleaned_offset = checkpoint.cleaning.offset
        self.deleted_below = self.saved_deleted_below = checkpoint.deleted_below
        self.saved_high_watermark = checkpoint.high_watermark
        self.saved_end_offset = self.active.next_offset
        self.expired_below = checkpoint.expired_below
        self.append_times = AppendTimeIndex(checkpoint.times)
        for segment in self.segments:
            self.date(segment)
        self.got_old_batches = False
        """Whether a leader's old batches have been copied since retention last looked."""

        self.changed = False
        self.unsaved = {self.active: None}
        """The segments that may differ from their summary or their small files, as a set."""

        self.unsaved_epochs: list[EpochStart] = []
        """Those that began after the last checkpoint. Each has a file until the next."""

        self.expired: list[Segment] = []
        """Out of the log; their files go once a checkpoint without them is durable."""

        self.segments_synced_offset = self.active.next_offset
        """The recovery point: the segments' own files have every batch below it durably."""

        self.sync_segments: Callable[[], None] = lambda: None
        self.is_abandoned = self.is_discarded = False
        """Whether its segments will not be synced again, and whether nobody needs them to be. An
        open log sets these three, for the journal."""

    @property
    def base_offset(self) -> int:
        return self.segments[0].base_offset

    @property
    def last_epoch(self) -> int | None:
        return self.epochs[-1].epoch if self.epochs else None

    def segment_number(self, offset: int) -> int:
        return bisect_right(self.segments, offset, key=_BASE_OFFSET) - 1

    def _begin_epoch(self, epoch: int, offset: int) -> None:
        self.newest_epoch = epoch
        self.epochs += (EpochStart(epoch, offset),)
        self.unsaved_epochs.append(self.epochs[-1])

    def _end_transaction(self, ended: CompletedTransaction, aborts: bool) -> None:
        self.ending.append(ended)
        if aborts:
            if self.active.aborts_from is None:
                self.with_aborts.append(self.active)
            self.active.add_aborted(ended)

    def date(self, segment: Segment) -> None:
        """Bring the append times up to the segment's end. Maintenance does, so no batch pays."""
        if segment.size_bytes and segment.last_append_ms is not None:
            self.append_times.add(segment.next_offset, segment.last_append_ms)

    def date_copied(self, start: int, ages: Sequence[Age], now: Now) -> bool:
        """Give the batches from `start` on, which have just been appended, their leader's ages.

        Return whether they are old, as in a copy, and not just a moment behind.
        """
        end = self.active.next_offset
        offsets = [age.offset for age in ages]
        if end == start or offsets[-1] < end:
            return False
        for offset, age_ms in ages[: bisect_left(offsets, end) + 1]:
            self.append_times.add_copied(min(offset, end), now.reading_ms(age_ms))
        for segment in self.segments[self.segment_number(start) :]:
            last_ms = now.reading_ms(ages[bisect_left(offsets, segment.next_offset)].ms)
            if segment.base_offset >= start:
                first = ages[bisect_right(offsets, segment.base_offset)]
                segment.first_append_ms = now.reading_ms(first.ms)
            segment.first_append_ms = min(segment.first_append_ms or last_ms, last_ms)
            segment.last_append_ms = last_ms
        self.got_old_batches = ages[0].ms >= OLD_MS
        return self.got_old_batches

    def time_files(self, disk: Disk) -> TimeFiles:
        """The append times as they are now, for an I/O thread to read."""
        return TimeFiles(disk, self.folder, self.append_times.snapshot())

    def expire_below(self, offset: int) -> None:
        if offset > self.expired_below:
            self.expired_below, self.changed = offset, True

    def roll(self) -> None:
        """Begin a new segment. Its file comes with its first batch."""
        assert self.active.size_bytes
        snapshot = self.producers.snapshot()
        self.active = Segment.empty(self.folder, self.active.next_offset, snapshot=snapshot)
        self.segments.append(self.active)
        self.unsaved[self.active] = None
        self.changed = True

    def expire(self, count: int) -> list[Segment]:
        """Take the oldest segments out of the log."""
        assert count < len(self.segments)
        expired, self.segments = self.segments[:count], self.segments[count:]
        self._drop(expired)
        return expired

    def replace(self, old: list[Segment], new: Segment) -> None:
        """Put a compacted or trimmed segment in the place of full ones."""
        first = self.segment_number(old[0].base_offset)
        assert self.segments[first : first + len(old)] == old
        assert new.next_offset == self.segments[first + len(old)].base_offset
        self.segments[first : first + len(old)] = [new]
        self.size_bytes += new.size_bytes
        self.unsaved[new] = None
        if new.aborts_from is not None:
            insort(self.with_aborts, new, key=_BASE_OFFSET)
        self._drop(old)

    def _drop(self, segments: list[Segment]) -> None:
        for segment in segments:
            self.size_bytes -= segment.size_bytes
            self.unsaved.pop(segment, None)
            if segment.aborts_from is not None:
                self.with_aborts.remove(segment)
        self.expired += segments
        self.changed = True


def segments_that_may_abort(with_aborts: Sequence[Segment], start: int, end: int) -> list[Segment]:
    """Those of the segments whose markers may abort a batch between two offsets."""
    found = []
    for segment in reversed(with_aborts):
        if segment.next_offset <= start:
            break
        if segment.aborts_from is not None and segment.aborts_from < end:
            found.append(segment)
    return found[::-1]


def follows(header: BatchHeader, offset: int, gaps: Gaps | None) -> bool:
    """Whether a batch may come after one that ends at `offset`. No CRC covers its base offset.

    Without a list of gaps, any jump forward passes.
    """
    if gaps is None:
        return header.base_offset >= offset
    return header.base_offset == gaps.after(offset)


def _read_despite_errors(file: File, position: int, length: int) -> memoryview:
    return fill_around_errors(file, memoryview(bytearray(length)), position)


def walk(
    file: File,
    offset: int,
    position: int,
    end: int,
    gaps: Gaps | None,
    read: Callable[[File, int, int], memoryview] = read_range,
) -> Iterator[tuple[BatchHeader, memoryview]]:
    """The batches between two positions, up to the first that is damaged or out of order."""
    while end - position >= HEADER_BYTES:
        data = read(file, position, min(_WALK_BYTES, end - position))
        try:
            first_bytes = read_header(data).size
        except CorruptRecord:
            return
        if len(data) < first_bytes <= end - position:
            data = read(file, position, first_bytes)
        data = data[: scan(data).length]
        if not data:
            return
        for header in headers(data):
            if not follows(header, offset, gaps):
                return
            yield header, data[: header.size]
            data = data[header.size :]
            offset = header.next_offset
            position += header.size
