"""The cleaner's two kinds of pass. An I/O thread runs one in steps, and it changes no file that
the log uses: it writes new segments, which the cleaner swaps in.

A `CompactionPass` notes the latest offset of each key in the dirty range, as far as its table holds
them. Then it copies the segments up to there, oldest first, without the superseded records.
"""

import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mq.log import gaps
from mq.log.errors import LogDamaged
from mq.log.io.disk import Disk, File
from mq.log.leader_epochs import LeaderEpochCache
from mq.log.producer_state import (
    ProducerStates,
    remembered_offsets,
    without_transactions,
)
from mq.log.producer_table import ProducerTable
from mq.log.segment import Segment, segments_that_may_abort
from mq.log.transaction_index import AbortedBatches
from mq.protocol.errors import CorruptRecord, MessageTooLarge
from mq.records import BatchHeader, OffsetMap, drop_all_records, drop_obsolete_records, read_header

STEP_BYTES = 2 << 20
"""Read between two pauses. The partition's checkpoints and cuts wait for a step to end."""

_WRITE_BYTES = 4 << 20
"""Written and synced at a time, so that other writers never queue behind much."""


class CompactionPlan(NamedTuple):
    segments: list[Segment]
    """Full ones that follow each other, all below the last stable offset."""

    dirty: range
    """The offsets whose keys are noted. It is empty if only tombstones are due."""

    delete_horizon: int
    """Tombstones and markers below this offset go."""

    max_keys: int
    merge_below_bytes: int
    """A new file takes in the next segment too while it is smaller than this..."""

    merge_within_ms: int | None
    """...and would span no more time than this, since retention waits for its last batch."""

    successor: Segment
    """The first segment that may not be compacted yet."""

    with_aborts: list[Segment]
    epochs: LeaderEpochCache


class Replacement(NamedTuple):
    """A synced file that can stand for some segments, unless retention has taken one of them."""

    old: list[Segment]
    new: Segment


class CompactionResult(NamedTuple):
    """What a finished pass has achieved."""

    offset: int
    first_tombstone: int | None
    delete_horizon: int


class CompactionPass:
    def __init__(self, disk: Disk, plan: CompactionPlan) -> None:
        self._disk = disk
        self._plan = plan
        self._unpaused_bytes = 0
        self._kept_offsets = {start.offset for start in plan.epochs}
        """The batches that stay even without records, so that a copy of the log has the same leader
        epoch cache, and knows each producer's epoch and last sequences."""

        self.draft: Path | None = None
        """The file being written, which whoever gives up the pass throws away."""

    def steps(self) -> Generator[Replacement | CompactionResult | None, None, None]:
        """The work, in short steps. A `Replacement` is dealt with before the next step."""
        cleaned = yield from self._clean()
        yield cleaned

    def _clean(self) -> Generator[Replacement | None, None, CompactionResult]:
        """The table is a local, so that its memory is gone as soon as the work is."""
        plan = self._plan
        max_keys = min(plan.max_keys, len(plan.dirty))
        latest = OffsetMap(plan.dirty.start, max_keys, os.urandom(16))
        waiting = deque(plan.segments)
        if plan.dirty:
            yield from self._note_keys(latest)
            waiting = deque(s for s in waiting if s.base_offset < latest.next_offset)
        self._kept_offsets.update(remembered_offsets(self._snapshot(plan.successor)))
        while waiting := deque(segment for segment in waiting if not segment.stale):
            # Whatever is replaced turns stale, and the rest of a refused replacement comes again.
            replacement = yield from self._rewrite(waiting, latest)
            if replacement:
                yield replacement
            else:
                waiting.popleft()
        return CompactionResult(latest.next_offset, latest.first_tombstone, plan.delete_horizon)

    def _note_keys(self, latest: OffsetMap) -> Iterator[None]:
        for segment in self._plan.segments:
            if segment.next_offset <= latest.next_offset:
                continue
            aborted = self._aborted_in(segment)
            for header, batch in self._read(segment):
                if header.next_offset > latest.next_offset:
                    try:
                        if not latest.note(drop_all_records(batch) if header in aborted else batch):
                            return
                    except (CorruptRecord, MessageTooLarge) as error:
                        raise LogDamaged.at(segment.path, str(error), header.base_offset) from None
                if self._should_pause(header):
                    yield

    def _rewrite(
        self, waiting: deque[Segment], latest: OffsetMap
    ) -> Generator[None, None, Replacement | None]:
        """Copy the first segments to one file. `None` if that is one segment, unchanged."""
        first = waiting[0]
        snapshot = self._snapshot(first)
        # The markers of transactions that were open here are going to be removed.
        settled = without_transactions(snapshot)
        new = Segment.empty(first.folder, first.base_offset, first.generation + 1, settled)
        self.draft = new.path
        old: list[Segment] = []
        with closing(self._disk.open(new.path, create=True)) as file:
            output = SegmentWriter(new, file)
            for segment in waiting:
                if old and not self._may_merge(first, segment, new):
                    break
                old.append(segment)
                yield from self._copy(segment, latest, output)
            output.finish()
        if len(old) == 1 and not output.differs and settled == snapshot:
            self._disk.remove(new.path)
            self.draft = None
            return None
        new.first_append_ms, new.last_append_ms = first.first_append_ms, old[-1].last_append_ms
        self._disk.sync_folder(new.folder)
        self.draft = None
        return Replacement(old, new)

    def _may_merge(self, first: Segment, last: Segment, new: Segment) -> bool:
        assert new.index is not None
        plan = self._plan
        span_ms = (last.last_append_ms or 0) - (first.first_append_ms or 0)
        is_recent = plan.merge_within_ms is None or span_ms <= plan.merge_within_ms
        has_room = new.index.gaps.entries < gaps.MAX_ENTRIES
        return new.size_bytes < plan.merge_below_bytes and is_recent and has_room

    def _copy(self, segment: Segment, latest: OffsetMap, output: "SegmentWriter") -> Iterator[None]:
        aborted = self._aborted_in(segment)
        for header, batch in self._read(segment):
            try:
                kept: memoryview | bytearray
                if header in aborted:
                    kept = drop_all_records(batch)
                else:
                    kept = drop_obsolete_records(batch, latest, self._plan.delete_horizon)
            except (CorruptRecord, MessageTooLarge) as error:
                raise LogDamaged.at(segment.path, str(error), header.base_offset) from None
            output.differs |= kept is not batch
            output.add(kept, keeps_header=header.base_offset in self._kept_offsets)
            if self._should_pause(header):
                yield

    def _read(self, segment: Segment) -> Iterator[tuple[BatchHeader, memoryview]]:
        """A segment's batches, each checked as for a reader. They stop if retention takes it."""
        size, epochs = segment.size_bytes, self._plan.epochs
        position = dropped = 0
        try:
            with closing(segment.open(self._disk)) as file:
                for header, batch in segment.walk_from_start(self._disk, file, size, epochs):
                    yield header, batch
                    position += header.size
                    if position == size or position - dropped >= STEP_BYTES:
                        # What is still part of the hot tail stays for the live readers.
                        if (cold := min(position, segment.cold_bytes)) > dropped:
                            file.drop_cached(0, cold)
                        dropped = position
        except (OSError, LogDamaged):
            if not segment.stale:
                raise

    def _aborted_in(self, segment: Segment) -> AbortedBatches:
        indexes, start, end = [], segment.base_offset, segment.next_offset
        for holder in segments_that_may_abort(self._plan.with_aborts, start, end):
            try:
                if (index := holder.index) is None:
                    with closing(holder.open(self._disk)) as file:
                        index, _ = holder.load_index(self._disk, file)
                indexes.append(index.aborted)
            except (OSError, LogDamaged):
                if not segment.stale:
                    raise
        return AbortedBatches(indexes, start, end)

    def _snapshot(self, segment: Segment) -> ProducerStates:
        try:
            return segment.load_snapshot(self._disk)
        except LogDamaged:
            if not segment.stale:
                raise
            return {}

    def _should_pause(self, header: BatchHeader) -> bool:
        self._unpaused_bytes += header.size
        if self._unpaused_bytes < STEP_BYTES:
            return False
        self._unpaused_bytes = 0
        return True


class TrimPlan(NamedTuple):
    """Drop the batches of a full segment that end at or below `offset`, or within `size_bytes`."""

    segment: Segment
    offset: int
    size_bytes: int


class TrimPass:
    """Frees the space in a first segment that is much too large or too old to wait for.

    Segments are rolled small enough for retention to delete them whole. One that is not comes from
    a burst, a copy, or a time when the topic kept more. What it must keep is copied to a new
    segment, which begins at a later offset.
    """

    def __init__(self, disk: Disk, plan: TrimPlan, epochs: LeaderEpochCache) -> None:
        self._disk = disk
        self._plan = plan
        self._epochs = epochs
        self.draft: Path | None = None
        """The file being written, which whoever gives up throws away."""

    def steps(self) -> Generator[Replacement | TrimPlan | None, None, None]:
        """As those of compaction. The last gives the plan that was carried out."""
        try:
            yield from self._copy_the_rest()
        except (OSError, LogDamaged):
            if not self._plan.segment.stale:
                raise
        yield self._plan

    def _copy_the_rest(self) -> Generator[Replacement | None, None, None]:
        disk, (old, drop_below, drop_bytes) = self._disk, self._plan
        producers = ProducerTable(old.load_snapshot(disk))
        offset, position, paused_at = old.base_offset, 0, 0
        with closing(old.open(disk)) as source:
            batches = old.walk_from_start(disk, source, old.size_bytes, self._epochs)
            for first in batches:
                header = first[0]
                if header.next_offset > drop_below and position + header.size > drop_bytes:
                    break
                producers.record(header, header.base_offset, old.last_append_ms)
                offset, position = header.next_offset, position + header.size
                if position - paused_at >= STEP_BYTES:
                    paused_at = position
                    yield None
            if not 0 < position < old.size_bytes:
                return
            new = Segment.empty(old.folder, offset, old.generation + 1, producers.snapshot())
            self.draft = new.path
            with closing(disk.open(new.path, create=True)) as file:
                output = SegmentWriter(new, file)
                for header, batch in chain([first], batches):
                    ended = producers.record(header, header.base_offset, None)
                    if ended and header.aborts:
                        new.add_aborted(ended)
                    output.add(batch, keeps_header=True)
                    position += header.size
                    if position - paused_at >= STEP_BYTES:
                        paused_at = position
                        yield None
                output.finish()
        new.first_append_ms, new.last_append_ms = old.first_append_ms, old.last_append_ms
        disk.sync_folder(new.folder)
        self.draft = None
        yield Replacement([old], new)


class SegmentWriter:
    """A new segment's file. It never ends in a gap: its last batch stays, if only as a header."""

    def __init__(self, segment: Segment, file: File) -> None:
        self._segment = segment
        self._file = file
        self._unwritten = bytearray()
        self._left_out: memoryview | bytearray | None = None
        self.differs = False

    def add(self, batch: memoryview | bytearray, *, keeps_header: bool) -> None:
        header = read_header(batch)
        self.differs |= self._left_out is not None
        if not (header.count or keeps_header):
            self._left_out = batch
            return
        self._left_out = None
        self._segment.add(header, header.next_offset, None)
        self._unwritten += batch
        if len(self._unwritten) >= _WRITE_BYTES:
            self._write()

    def finish(self) -> None:
        if (last := self._left_out) is not None:
            self._left_out = None
            self.add(last, keeps_header=True)
        self._write()

    def _write(self) -> None:
        segment = self._segment
        self._file.write(memoryview(self._unwritten), segment.synced_bytes)
        self._file.truncate(segment.size_bytes)
        self._file.sync()
        self._file.drop_cached(0, segment.size_bytes)
        segment.synced_bytes = segment.written_back_bytes = segment.cold_bytes = segment.size_bytes
        self._unwritten = bytearray()
