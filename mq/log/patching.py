"""Putting another replica's batches in the place of damaged ones.

Batches of one offset and leader epoch are the same on every replica, until compaction thins them.

| The peer's batches | What happens | After a crash |
|---|---|---|
| Are those that were here | They overwrite the damaged bytes | No sound byte has changed |
| Were compacted otherwise | The segment is copied with them | The checkpoint names one file |

A patcher belongs to the loop. It runs the functions of this module on an I/O thread, each in its
turn among the jobs that change the folder.
"""

import errno
import itertools
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from msgspec import structs

from mq.log import layout
from mq.log.compaction.cleaner import Cleaner
from mq.log.compaction.passes import Replacement
from mq.log.errors import LogDamaged, ReadStale, explain
from mq.log.gaps import Gaps
from mq.log.index import Index, IndexEntry
from mq.log.io.context import IoContext
from mq.log.io.disk import Disk, File, fill_around_errors, read_around_errors
from mq.log.io.threads import IoPool, JobResult
from mq.log.leader_epochs import LeaderEpochCache, epoch_at
from mq.log.offline.repair import empty_batch
from mq.log.offline.scanner import WINDOW_BYTES, CorruptRange, ScanRange, SegmentScanner, ValidBatch
from mq.log.offline.stored import StoredLog
from mq.log.segment import LogState, Segment, follows
from mq.log.transaction_index import TransactionIndex
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.records import OffsetMap, drop_obsolete_records, read_header, stamp

if TYPE_CHECKING:
    from mq.log.log import Log

MAX_PATCH_BYTES = 64 << 20
"""A patch is held in memory. A replica that has lost more in one piece is copied afresh."""

_ENTRY = struct.Struct("<qqq")
_AT_CRC = 17
_AFTER_CRC = 21

T = TypeVar("T")

_Done = Callable[[T | Error | ReadStale], None]
"""`ReadStale` says that the segment has left the log, so that the damage must be sought again."""


class SegmentDamage(NamedTuple):
    """Damaged bytes, and what the log knows of the batches that they held."""

    segment: Segment
    corrupt: CorruptRange
    span: CorruptRange
    """That range, and any others up to where the index confirms a batch's place."""

    gaps: Gaps
    epochs: LeaderEpochCache
    may_be_compacted: bool


class Patcher:
    """For a log that does not open. It can only get back the very bytes that it had."""

    def __init__(self, io: IoContext, id: PartitionId, folder: Path) -> None:
        self._io = io
        self._id = id
        self._folder = folder

    def find(self, error: LogDamaged, done: _Done[SegmentDamage | None]) -> None:
        disk = self._io.disk
        self._run(None, partial(find_damage_in_folder, disk, self._folder, error.path), done)

    def overwrite(self, damage: SegmentDamage, batches: Sequence[bytes], done: _Done[bool]) -> None:
        self._run(damage.segment, partial(overwrite, self._io.disk, damage, batches), done)

    def _run(self, segment: Segment | None, job: Callable[[], T], done: _Done[T]) -> None:
        def run() -> T:
            if segment and segment.stale:
                raise ReadStale
            return job()

        def finish(finished: JobResult[T]) -> None:
            result: T | Error | ReadStale
            try:
                result = finished.result()
            except ReadStale as stale:
                result = stale
            except (OSError, Error) as error:
                result = ReadStale() if segment and segment.stale else explain(error, self._folder)
            done(result)

        self._io.folder_jobs.add(self._id, run, finish, IoPool.RECOVERY)


class OpenPatcher(Patcher):
    """For an open log, until it is truncated. Its caller's duties, in order:

    1. `find` the damage, which holds the cleaner.
    2. `overwrite` it with a peer's batches. If those were compacted otherwise, `prepare_rewrite`,
       wait until `Log.cleaned_offset` is not above the damage, and `rewrite`.
    3. `release` the cleaner, once the log has no damage left.
    """

    def __init__(self, io: IoContext, log: "Log", state: LogState, cleaner: Cleaner) -> None:
        super().__init__(io, log.id, state.folder)
        self._log = log
        self._state = state
        self._cleaner = cleaner

    def find(self, error: LogDamaged, done: _Done[SegmentDamage | None]) -> None:
        """Compaction stands still from now until `release`."""
        assert error.offset is not None
        self._cleaner.hold()
        state = self._state
        segment = next((each for each in state.segments if each.path == error.path), None)
        if segment is None:
            self._run(None, lambda: None, done)
            return
        self._log.write_tail()
        index, gaps = segment.index, None
        if index is not None:  # The loop may go on adding to these.
            index, gaps = Index(segment.base_offset, index.encode()), Gaps(index.gaps.encode())
        offsets = segment.base_offset, segment.next_offset
        known = ScanRange(0, segment.size_bytes, *offsets, state.epochs, gaps)
        compacted = self._cleaner.may_have_compacted
        disk = self._io.disk
        job = partial(find_damage, disk, segment, known, index, error.offset, compacted)
        self._run(segment, job, done)

    def release(self) -> None:
        self._cleaner.release()

    def prepare_rewrite(self, damage: SegmentDamage) -> bool:
        """False while a pass of compaction has yet to end.

        A peer that has compacted less brings back superseded records. So the log counts as not
        compacted from the damage on, which keeps their tombstones on every replica.
        """
        if self._cleaner.is_busy:
            return False
        state = self._state
        state.cleaning = state.cleaning.below(damage.span.offsets.start)
        state.changed = True
        return True

    def rewrite(self, damage: SegmentDamage, batches: Sequence[bytes], done: _Done[bool]) -> None:
        old, io = damage.segment, self._io
        if old is self._state.active and not old.stale:
            self._log.roll()

        def write() -> Segment:
            if old is self._state.active or (old.index and old.index.gaps.crc != damage.gaps.crc):
                raise ReadStale  # It is being cut, or has grown since the damage was found.
            try:
                return rewrite(io.disk, damage, batches)
            except (OSError, Error):
                io.trash.throw(old.next_generation_path())
                raise

        def swap(new: Segment | Error | ReadStale) -> None:
            if isinstance(new, Segment):
                self._cleaner.swap(Replacement([old], new))
            done(True if isinstance(new, Segment) else new)

        self._run(old, write, swap)


def find_damage(
    disk: Disk,
    segment: Segment,
    known: ScanRange,
    index: Index | None,
    offset: int,
    compacted: bool,
) -> SegmentDamage | None:
    """The first at or soon after the index entry before `offset`. `known` is the whole segment."""
    index = index or segment.read_index(disk) or Index(segment.base_offset)
    with closing(segment.open(disk)) as file:
        gaps = known.gaps or segment.load_gaps(disk, file)
        start = index.before_offset(offset)
        window = memoryview(bytearray(max(0, min(WINDOW_BYTES, file.size() - start.position))))
        if len(fill_around_errors(file, window, start.position)) < len(window):
            raise OSError(errno.EIO, os.strerror(errno.EIO))  # A scan could take hours.
        expected = known._replace(position=start.position, offset=start.offset, gaps=gaps)
        ranges: list[CorruptRange] = []
        for piece in SegmentScanner(file, expected):
            if isinstance(piece, CorruptRange):
                ranges.append(piece)
            elif ranges:
                entry = index.before_position(piece.position)
                if entry.position == piece.position and follows(piece.header, entry.offset, gaps):
                    break
            elif (
                piece.header.base_offset > offset and piece.position > start.position + WINDOW_BYTES
            ):
                break
    if not ranges:
        return None
    first, last = ranges[0], ranges[-1]
    offsets = range(first.offsets.start, last.offsets.stop)
    span = first._replace(size_bytes=last.end - first.position, offsets=offsets)
    compacted = bool(compacted or segment.generation or gaps.entries)
    return SegmentDamage(segment, first, span, gaps, known.epochs or (), compacted)


def find_damage_in_folder(disk: Disk, folder: Path, path: Path | None) -> SegmentDamage | None:
    """For a log that does not open: the first damage in one of its files."""
    log = StoredLog(disk, folder)
    for segment in log.segments:
        if segment.path == path and not log.is_guessed and (gaps := log.gaps(segment)):
            compacts = log.label is None or log.label.topic.config.compacts
            compacted = bool(compacts or log.checkpoint.cleaning.offset or log.has_gaps)
            for piece in log.pieces(segment):
                if isinstance(piece, CorruptRange):
                    return SegmentDamage(segment, piece, piece, gaps, log.epochs, compacted)
    return None


def overwrite(disk: Disk, damage: SegmentDamage, batches: Sequence[bytes]) -> bool:
    """False, with nothing written, unless these are the batches that were there."""
    corrupt, offset = damage.corrupt, damage.corrupt.offsets.start
    for batch in batches:
        if not follows(header := read_header(batch), offset, damage.gaps):
            return False
        offset = header.next_offset
    if offset != corrupt.offsets.stop or sum(map(len, batches)) != corrupt.size_bytes:
        return False
    is_missing = not disk.exists(damage.segment.path)
    if damage.may_be_compacted and (is_missing or not _were_there(disk, damage, batches)):
        return False
    with closing(disk.open(damage.segment.path, create=is_missing)) as file:
        _write_over(file, b"".join(batches), corrupt.position, damage.segment.size_bytes)
        file.sync()
    if is_missing:
        disk.sync_folder(damage.segment.folder)
    return True


def _write_over(file: File, data: bytes, position: int, size_bytes: int) -> None:
    """A page that the device cannot read can only be written whole.

    Any sound batch that reaches into one has passed its CRC with zeros there.
    """
    try:
        file.write(data, position)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        start, end = position - position % mmap.PAGESIZE, position + len(data)
        before = read_around_errors(file, start, position - start)
        after = read_around_errors(file, end, min(-end % mmap.PAGESIZE, size_bytes - end))
        file.write(b"".join((before, data, after)), start)


def _were_there(disk: Disk, damage: SegmentDamage, batches: Sequence[bytes]) -> bool:
    """Compaction can change a batch and keep its size. So its CRC must agree, or all after that."""
    position = damage.corrupt.position
    with closing(damage.segment.open(disk)) as file:
        for batch in batches:
            ours = read_around_errors(file, position, len(batch))
            parts = slice(_AT_CRC, _AFTER_CRC), slice(_AFTER_CRC, None)
            if not any(ours[part] == batch[part] for part in parts):
                return False
            position += len(batch)
    return True


def rewrite(disk: Disk, damage: SegmentDamage, batches: Sequence[bytes]) -> Segment:
    """A synced copy of a full segment, with a peer's committed records for those of the span.

    Their transactions are settled, as compaction leaves them: this log may have no marker any
    more. The other bytes are copied as they are, so any other damage stays in sight.
    """
    old, span = damage.segment, damage.span
    nothing_later = OffsetMap(0, 1, os.urandom(16))
    patch = [bytes(drop_obsolete_records(memoryview(batch), nothing_later, 0)) for batch in batches]
    if not patch or read_header(patch[-1]).next_offset < span.offsets.stop:
        last = span.offsets[-1]
        stamp(filler := empty_batch(), last, epoch_at(damage.epochs, last, 0).epoch or 0)
        patch.append(bytes(filler))
    with closing(old.open(disk)) as source:
        new = _describe(damage, old.index or old.load_index(disk, source)[0], patch)
        new.unsaved_snapshot = old.load_snapshot(disk) or None
        with closing(disk.open(new.path, create=True)) as target:
            _copy(source, range(span.position), target, 0)
            target.write(data := b"".join(patch), span.position)
            rest = range(span.end, old.size_bytes)
            _copy(source, rest, target, span.position + len(data))
            target.truncate(new.size_bytes)
            target.sync()
            target.drop_cached(0, new.size_bytes)
    disk.sync_folder(new.folder)
    return new


def _describe(damage: SegmentDamage, index: Index, patch: list[bytes]) -> Segment:
    """The rewritten segment, with the old one's index and lists adjusted around the patch."""
    old, span = damage.segment, damage.span
    found = [read_header(batch) for batch in patch]
    latest = max(header.max_timestamp for header in found)
    shift = sum(map(len, patch)) - span.size_bytes
    entries = [*map(IndexEntry._make, _ENTRY.iter_unpack(index.encode()))]
    later = [
        IndexEntry(offset, position + shift, max(timestamp, latest))
        for offset, position, timestamp in entries
        if position > span.end
    ]
    # An entry's timestamp may be too high, but never too low.
    bound = later[0].timestamp if later else max(old.max_timestamp, latest)
    entries = [entry for entry in entries if entry.position <= span.position]
    offset, position = damage.gaps.before(span.offsets.start), span.position
    gaps = damage.gaps.below(offset)
    for header in found:
        if offset < header.base_offset:
            gaps.add(offset, header.base_offset)
        offset, position = header.next_offset, position + header.size
        if position < old.size_bytes + shift:
            entries.append(IndexEntry(offset, position, bound))
    for start, stop in damage.gaps:
        if start >= offset:
            gaps.add(start, stop)
    summary = structs.replace(
        old.summary,
        next_offset=old.next_offset,
        size_bytes=old.size_bytes + shift,
        largest_batch_bytes=max(old.largest_batch_bytes, *map(len, patch)),
        max_timestamp=max(old.max_timestamp, latest),
        first_append_ms=old.first_append_ms,
        last_append_ms=old.last_append_ms,
        generation=old.generation + 1,
    )
    new = Segment(old.folder, summary)
    stored = b"".join(_ENTRY.pack(*entry) for entry in entries + later)
    new.index, new.saved_entries = Index(old.base_offset, stored), 0
    new.index.gaps, new.index.aborted = gaps, TransactionIndex(index.aborted.encode())
    gaps.saved_entries = new.index.aborted.saved_entries = 0
    new.aborts_from = old.aborts_from
    return new


def _copy(source: File, part: range, target: File, position: int) -> None:
    for start in part[::WINDOW_BYTES]:
        data = read_around_errors(source, start, min(WINDOW_BYTES, part.stop - start))
        target.write(data, position + start - part.start)


def salvage(disk: Disk, folder: Path, offsets: range) -> bytes:
    """Sound batches from the first of these offsets on, out of a log that is not open."""
    log, found = StoredLog(disk, folder), bytearray()
    if log.was_repaired:
        return b""
    pieces: Iterator[ValidBatch | CorruptRange] = itertools.chain(
        *(log.pieces(each) for each in log.segments if each.next_offset > offsets.start),
        (piece for _, piece in log.tail()),
    )
    follows_damage, confirmed_bytes = False, 0
    for piece in pieces:
        if isinstance(piece, CorruptRange):
            if found:  # Only the next batch confirms the offset of one that follows damage.
                return bytes(found[:confirmed_bytes])
            follows_damage = True
            continue
        if piece.header.next_offset > offsets.stop or len(found) > WINDOW_BYTES:
            break
        if found or piece.header.base_offset == offsets.start:
            found += piece.batch
            confirmed_bytes = 0 if follows_damage else len(found)
        follows_damage = False
    return bytes(found)


def is_patchable(error: Exception) -> bool:
    """Whether it is about batches. The other files are each replica's own."""
    if not isinstance(error, LogDamaged) or error.path is None:
        return False
    return error.offset is not None and error.path.suffix == layout.BATCHES
