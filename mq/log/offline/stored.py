"""A log as its folder holds it, however damaged. Nothing here changes a file."""

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec import structs

from mq.log import formats, layout
from mq.log.errors import LogDamaged
from mq.log.formats import Checkpoint, RecoveryPoint, SegmentSummary
from mq.log.gaps import Gaps
from mq.log.io.disk import Disk, file_size
from mq.log.leader_epochs import EpochStart, LeaderEpochCache, epochs_below
from mq.log.offline.scanner import CorruptRange, ScanRange, SegmentScanner, ValidBatch
from mq.log.offline.tail import TailCheck
from mq.log.producer_state import ProducerStates
from mq.log.segment import Segment, empty_summary
from mq.log.transaction_index import TransactionIndex
from mq.protocol.metadata import ReplicaLabel


def read_label(disk: Disk, folder: Path) -> ReplicaLabel | None:
    """`None` if it is missing or damaged."""
    with suppress(LogDamaged):
        return formats.LABEL.load(disk, folder / layout.LABEL)
    return None


class StoredLog:
    def __init__(self, disk: Disk, folder: Path, only: str | None = None) -> None:
        """With `only`, the name of a segment file, the other segments are left out."""
        self.disk = disk
        self.folder = folder
        self.only = only
        self.label = read_label(disk, folder)
        self._names = disk.names(folder)
        self._has_unlisted_gaps = layout.UNLISTED_GAPS in self._names
        self.has_gaps = self._has_unlisted_gaps or any(
            name.endswith(layout.GAPS) for name in self._names
        )
        self.was_repaired = layout.REPAIRED in self._names
        self.lost_journal = layout.LOST_JOURNAL in self._names
        self.is_guessed = False
        """Whether the checkpoint is lost, so that `checkpoint` is made up from the batches."""

        try:
            self.checkpoint = formats.CHECKPOINT.load(disk, folder / layout.CHECKPOINT)
        except LogDamaged:
            self.is_guessed = True
            self.has_gaps |= any(generation for _, generation in self._segment_files(only))
            self.checkpoint = self._guess_checkpoint()
        self.saved_offset = self.checkpoint.segments[-1].next_offset
        """Producer state and the lists of aborts were saved up to here."""

        self._last_saved_base = self.checkpoint.segments[-1].base_offset
        self.epochs = self.checkpoint.epochs + self._later_epochs()
        self.tail_damage: LogDamaged | None = None
        """The first bad batch after the known recovery point, if it cannot be a torn tail."""

        if not (self.is_guessed or self.checkpoint.cutting):
            self._extend_over_acknowledged()
        self._all = [Segment(folder, summary) for summary in self.checkpoint.segments]
        self.segments = [each for each in self._all if only in (None, each.path.name)]
        """What was synced. `tail` has the rest."""

    @property
    def is_extended(self) -> bool:
        """Whether later syncs are known, so that `checkpoint` reaches further than its file."""
        return self.checkpoint.segments[-1].next_offset > self.saved_offset

    @property
    def is_cut_short(self) -> bool:
        return any(file_size(self.disk, each.path) < each.size_bytes for each in self.segments)

    def pieces(self, segment: Segment) -> Iterator[ValidBatch | CorruptRange]:
        """The synced part of a segment."""
        offsets = segment.base_offset, segment.next_offset
        if self.disk.exists(segment.path):
            expected = ScanRange(0, segment.size_bytes, *offsets, self.epochs, self.gaps(segment))
            yield from self._scan(segment.path, expected)
        elif range(*offsets):
            yield CorruptRange(0, segment.size_bytes, range(*offsets), "the file is missing")

    def tail(self) -> Iterator[tuple[Path, ValidBatch | CorruptRange]]:
        """What follows the recovery point. A start keeps the batches and cuts a corrupt range."""
        last = self._all[-1]
        path, position, offset = last.path, last.size_bytes, last.next_offset
        while not self.checkpoint.cutting and (size := file_size(self.disk, path)):
            is_wanted = self.only in (None, path.name)
            gaps = None if self._may_jump_anywhere else last.read_later_gaps(self.disk)
            expected = ScanRange(position, size, offset, None, self.epochs, gaps)
            for piece in self._scan(path, expected):
                if isinstance(piece, CorruptRange):
                    piece = piece._replace(size_bytes=size - piece.position)
                if is_wanted:
                    yield path, piece
                if isinstance(piece, CorruptRange):
                    break
                offset = piece.header.next_offset
            successor = layout.segment_file(self.folder, offset, layout.BATCHES)
            if successor == path:
                return
            last = Segment.empty(self.folder, offset)
            path, position = successor, 0

    def snapshot(self, segment: Segment) -> ProducerStates | None:
        """Producer state as of the segment's start, unless that is lost."""
        if self.checkpoint.cutting and not segment.size_bytes:
            return self.checkpoint.producers
        is_unlisted = self.is_guessed or segment.base_offset > self._last_saved_base
        if is_unlisted and not segment.has_snapshot:
            return None
        with suppress(LogDamaged):
            return segment.load_snapshot(self.disk)
        return None

    def aborted(self, segment: Segment) -> TransactionIndex | None:
        """The transactions that the segment's markers abort, unless that list is lost."""
        return None if self.is_guessed else segment.read_aborted(self.disk)

    def gaps(self, segment: Segment) -> Gaps | None:
        """Where the segment's offsets jump. `None` if nothing tells that for certain."""
        if self._may_jump_anywhere:
            return None
        if self.is_guessed:
            return Gaps()
        saved = segment.read_gaps(self.disk) or self._rebuild_gaps(segment)
        if saved is None or segment.next_offset <= self.saved_offset:
            return saved
        return Gaps(saved.encode() + segment.read_later_gaps(self.disk).encode())

    @property
    def _may_jump_anywhere(self) -> bool:
        return self._has_unlisted_gaps or (self.is_guessed and self.has_gaps)

    def _rebuild_gaps(self, segment: Segment) -> Gaps | None:
        """From the batches, provided that they give the list which the checkpoint describes."""
        gaps, offset, summary = Gaps(), segment.base_offset, segment.summary
        expected = ScanRange(0, segment.size_bytes, offset, segment.next_offset, self.epochs, None)
        has_bytes = file_size(self.disk, segment.path) > 0
        for piece in self._scan(segment.path, expected) if has_bytes else ():
            if isinstance(piece, ValidBatch):
                if piece.header.base_offset > offset and gaps.entries < summary.gap_entries:
                    gaps.add(offset, piece.header.base_offset)
                offset = piece.header.next_offset
        return gaps if gaps.crc == summary.gap_crc else None

    def _scan(self, path: Path, expected: ScanRange) -> Iterator[ValidBatch | CorruptRange]:
        with closing(self.disk.open(path)) as file:
            yield from SegmentScanner(file, expected)

    def _later_epochs(self) -> LeaderEpochCache:
        """Those that began after the checkpoint, of which each has a file."""
        starts = filter(None, map(layout.parse_epoch_file, self._names))
        by_offset = {start.offset: start for start in starts if start.offset >= self.saved_offset}
        return tuple(by_offset[offset] for offset in sorted(by_offset))

    def _extend_over_acknowledged(self) -> None:
        """Extend the checkpoint over all that may have been acknowledged, and must not be cut."""
        last = Segment(self.folder, self.checkpoint.segments[-1])
        beyond = formats.recovery_point_beyond(self.disk, self.folder, self.checkpoint)
        point = beyond or last.end_point()
        jumps = self._may_jump_anywhere
        tail = TailCheck(self.disk, last, point, self.epochs, self.label, may_jump_anywhere=jumps)
        if damage := tail.damage():
            self.tail_damage, point = damage
        if point.offset > self.saved_offset:
            self.checkpoint = self._extend_checkpoint(point)

    def _extend_checkpoint(self, point: RecoveryPoint) -> Checkpoint:
        """With the later segments and epochs. Its producers stay as of `saved_offset`."""
        *full, last = self.checkpoint.segments
        last = structs.replace(last, last_append_ms=None)  # Its later batches are younger.
        bases = {base for base, generation in self._segment_files() if not generation}
        for base in sorted(bases | {point.base_offset}):
            if last.base_offset < base <= point.base_offset:
                size = max(last.size_bytes, file_size(self.disk, Segment(self.folder, last).path))
                full.append(structs.replace(last, next_offset=base, size_bytes=size))
                last = empty_summary(base, has_snapshot=False)
        last = structs.replace(last, next_offset=point.offset, size_bytes=point.size_bytes)
        epochs = epochs_below(self.epochs, point.offset)
        return structs.replace(self.checkpoint, segments=(*full, last), epochs=epochs)

    def _guess_checkpoint(self) -> Checkpoint:
        """Every byte counts as synced. Of two files that overlap, compaction may not have finished
        the later generation, while the earlier stays whole until it has."""
        summaries: list[SegmentSummary] = []
        epochs: list[EpochStart] = []
        for base, generation in self._segment_files(self.only):
            path = layout.segment_file(self.folder, base, layout.BATCHES, generation)
            if summaries and base < max(summaries[-1].next_offset, summaries[-1].base_offset + 1):
                continue
            size, end = file_size(self.disk, path), base
            expected = ScanRange(0, size, base, None, None, None if self.has_gaps else Gaps())
            for piece in self._scan(path, expected) if size else ():
                if isinstance(piece, ValidBatch):
                    header, end = piece.header, piece.header.next_offset
                    if not epochs or header.leader_epoch > epochs[-1].epoch:
                        epochs.append(EpochStart(header.leader_epoch, header.base_offset))
            if summaries:
                summaries[-1] = structs.replace(summaries[-1], next_offset=base)
            has_snapshot = path.with_suffix(layout.PRODUCERS).name in self._names
            summary = empty_summary(base, generation, has_snapshot=has_snapshot)
            summaries.append(structs.replace(summary, next_offset=end, size_bytes=size))
        summaries = summaries or [empty_summary(0, has_snapshot=False)]
        if (start := summaries[0].base_offset) < summaries[-1].next_offset:
            epochs[:1] = [EpochStart(epochs[0].epoch if epochs else 0, start)]
        return Checkpoint(tuple(summaries), start, tuple(epochs), {})

    def _segment_files(self, only: str | None = None) -> list[tuple[int, int]]:
        """Base offsets and generations. An empty segment may have nothing but its snapshot."""
        parsed = [(layout.parse_segment_file(name), name) for name in self._names]
        files = {
            suffix: sorted(
                (int(stem[:20]), int(stem[21:] or 0))
                for stem, name in parsed
                if stem and name.endswith(suffix) and only in (None, name)
            )
            for suffix in (layout.BATCHES, layout.PRODUCERS)
        }
        with_batches, last = files[layout.BATCHES], files[layout.PRODUCERS][-1:]
        is_later = last and (not with_batches or last[0][0] > with_batches[-1][0])
        return with_batches + last if is_later else with_batches
