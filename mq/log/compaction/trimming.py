"""Frees the space in a first segment that is much too large or too old to wait for.

Segments are rolled small enough for retention to delete them whole. One that is not comes from a
burst, a copy, or a time when the topic kept more. What it must keep is copied to a new segment,
which begins at a later offset. All of it blocks, and it changes no file that the log uses.
"""

from collections.abc import Generator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mq.log.compaction.passes import STEP_BYTES, Replacement, SegmentWriter
from mq.log.errors import LogDamaged
from mq.log.index import NO_TIMESTAMP, IndexEntry
from mq.log.io.disk import Disk
from mq.log.leader_epochs import LeaderEpochCache
from mq.log.producer_state import ProducerTable
from mq.log.segment import Segment, empty_summary


class TrimPlan(NamedTuple):
    """The batches of a full segment that end at or below `offset`, or within `size_bytes`."""

    segment: Segment
    offset: int
    size_bytes: int


class TrimPass:
    def __init__(self, disk: Disk, plan: TrimPlan, epochs: LeaderEpochCache) -> None:
        self._disk = disk
        self._plan = plan
        self._epochs = epochs
        self.draft: Path | None = None
        """The file being written, which whoever gives up throws away."""

    def steps(self) -> Generator[Replacement | TrimPlan | None, None, None]:
        """As those of compaction. The last gives the excess that was dealt with."""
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
            start = IndexEntry(offset, 0, NO_TIMESTAMP)
            gaps = old.load_gaps(disk, source)
            batches = old.walk_all(source, start, old.size_bytes, gaps, self._epochs)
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
            snapshot = producers.snapshot()
            summary = empty_summary(offset, old.generation + 1, has_snapshot=bool(snapshot))
            new = Segment(old.folder, summary)
            new.unsaved_snapshot = snapshot or None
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
