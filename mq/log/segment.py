"""One segment file: what is known of it in memory, and how to walk through its batches."""

import errno
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from mq.log import formats, gaps, layout
from mq.log.errors import LogDamaged
from mq.log.formats import AbortedSummary, SegmentSummary
from mq.log.gaps import Gaps
from mq.log.index import ENTRY_BYTES, NO_TIMESTAMP, Index, IndexEntry
from mq.log.io.disk import Disk, File, fill_around_errors, read_file, read_range
from mq.log.leader_epochs import LeaderEpochCache, epoch_at
from mq.log.producer_state import CompletedTransaction, ProducerStates, ProducerTable
from mq.log.transaction_index import TransactionIndex
from mq.protocol.errors import CorruptRecord
from mq.records import HEADER_BYTES, BatchHeader, headers, read_header, scan

_WALK_BYTES = 1 << 20


def empty_summary(base_offset: int, generation: int = 0, *, has_snapshot: bool) -> SegmentSummary:
    return SegmentSummary(
        base_offset, base_offset, 0, 0, NO_TIMESTAMP, None, None, 0, 0, has_snapshot, generation
    )


class Segment:
    """Its base offset is where the one before ends, even if its first batch begins later."""

    def __init__(self, folder: Path, summary: SegmentSummary) -> None:
        """A segment as a checkpoint describes it: all of it is synced."""
        self.folder = folder
        self.path = layout.segment_file(
            folder, summary.base_offset, layout.BATCHES, summary.generation
        )
        self.generation = summary.generation
        self.base_offset = summary.base_offset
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
        """Always there for the active segment, and until the entries are saved."""

        self.saved_entries = summary.index_entries
        self.unsaved_snapshot: ProducerStates | None = None
        self.synced_bytes = summary.size_bytes
        self.written_back_bytes = summary.size_bytes
        self.cold_bytes = summary.size_bytes
        """The length of the prefix that has left the hot tail."""

        self.has_unsynced_gaps = False
        """Whether its next sync must take in the file of its gaps."""

        self.stale = False
        """Set before the file is cut or deleted, so a reader that looks afterwards can tell."""

    def add(self, header: BatchHeader, next_offset: int, now_ms: int | None) -> None:
        assert self.index is not None
        if self.size_bytes == 0:
            self.first_append_ms = now_ms
        else:
            self.index.add(self.next_offset, self.size_bytes, self.max_timestamp)
        if (base_offset := next_offset - header.last_offset_delta - 1) > self.next_offset:
            self.index.gaps.add(self.next_offset, base_offset)
        self.last_append_ms = now_ms
        self.next_offset = next_offset
        self.size_bytes += header.size
        if header.size > self.largest_batch_bytes:
            self.largest_batch_bytes = header.size
        if header.max_timestamp > self.max_timestamp:
            self.max_timestamp = header.max_timestamp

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
        index, aborted, listed = (
            self.read_index(disk),
            self.read_aborted(disk),
            self.read_gaps(disk),
        )
        if index is not None and aborted is not None and listed is not None:
            index.aborted, index.gaps = aborted, listed
            return index, index.entries
        rebuilt = Segment(self.folder, empty_summary(self.base_offset, has_snapshot=False))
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


def segments_that_may_abort(with_aborts: Sequence[Segment], start: int, end: int) -> list[Segment]:
    """Those of the segments whose markers may abort a batch between two offsets."""
    found = []
    for segment in reversed(with_aborts):
        if segment.next_offset <= start:
            break
        if segment.aborts_from is not None and segment.aborts_from < end:
            found.append(segment)
    return found[::-1]


def check_copied(batches: memoryview, offset: int, epoch: int) -> list[BatchHeader]:
    """The headers of batches that can follow `offset` and `epoch`."""
    good_bytes = scan(batches).length
    if good_bytes < len(batches):
        raise CorruptRecord(f"The batches copied from offset {offset} on fail their checksum.")
    copied = headers(batches)
    for header in copied:
        if header.base_offset < offset or header.leader_epoch < epoch:
            raise CorruptRecord(
                f"A copied batch at offset {header.base_offset}, epoch {header.leader_epoch}, "
                f"cannot follow one that ends at offset {offset}, epoch {epoch}."
            )
        offset, epoch = header.next_offset, header.leader_epoch
    return copied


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
