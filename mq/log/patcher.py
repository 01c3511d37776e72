"""Patches as the loop sees them. Each job takes its turn among those that change the folder."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from mq.log import patching
from mq.log.appender import Appender
from mq.log.compaction.cleaner import Cleaner
from mq.log.compaction.passes import Replacement
from mq.log.errors import LogDamaged, ReadStale, explain
from mq.log.gaps import Gaps
from mq.log.index import Index
from mq.log.io.context import IoContext
from mq.log.io.threads import IoPool, JobResult
from mq.log.offline.scanner import ScanRange
from mq.log.patching import SegmentDamage
from mq.log.segment import Segment
from mq.log.state import LogState
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId

T = TypeVar("T")

Done = Callable[[T | Error | ReadStale], None]
"""`ReadStale` says that the segment has left the log, so that the flaw must be sought again."""


class Patcher:
    """For a log that does not open. It can only get back the very bytes that it had."""

    def __init__(self, io: IoContext, id: PartitionId, folder: Path) -> None:
        self._io = io
        self._id = id
        self._folder = folder

    def find(self, error: LogDamaged, done: Done[SegmentDamage | None]) -> None:
        disk = self._io.disk
        self._run(
            None, partial(patching.find_damage_in_folder, disk, self._folder, error.path), done
        )

    def overwrite(self, damage: SegmentDamage, batches: Sequence[bytes], done: Done[bool]) -> None:
        self._run(damage.segment, partial(patching.overwrite, self._io.disk, damage, batches), done)

    def _run(self, segment: Segment | None, job: Callable[[], T], done: Done[T]) -> None:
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
    """Serves one `LogState` of an open log."""

    def __init__(
        self,
        io: IoContext,
        id: PartitionId,
        state: LogState,
        appender: Appender,
        cleaner: Cleaner,
    ) -> None:
        super().__init__(io, id, state.folder)
        self._state = state
        self._appender = appender
        self._cleaner = cleaner

    def find(self, error: LogDamaged, done: Done[SegmentDamage | None]) -> None:
        """Compaction stands still from now until `release`."""
        assert error.offset is not None
        state, self._cleaner.is_held = self._state, True
        segment = next((each for each in state.segments if each.path == error.path), None)
        if segment is None:
            self._run(None, lambda: None, done)
            return
        index, gaps = segment.index, None
        if index is not None:  # The loop may go on adding to these.
            index, gaps = Index(segment.base_offset, index.encode()), Gaps(index.gaps.encode())
        offsets = segment.base_offset, segment.next_offset
        known = ScanRange(0, segment.size_bytes, *offsets, state.epochs, gaps)
        compacted = self._cleaner.may_have_compacted
        disk = self._io.disk
        job = partial(patching.find_damage, disk, segment, known, index, error.offset, compacted)
        self._run(segment, job, done)

    def release(self) -> None:
        self._cleaner.release()

    def prepare_rewrite(self, damage: SegmentDamage) -> bool:
        """False while a pass of compaction has yet to end.

        A peer that has compacted less brings back superseded records. So the log counts as not
        compacted from the flaw on, which keeps their tombstones on every replica.
        """
        if self._cleaner.is_busy:
            return False
        state = self._state
        state.cleaning = state.cleaning.below(damage.span.offsets.start)
        state.changed = True
        return True

    def rewrite(self, damage: SegmentDamage, batches: Sequence[bytes], done: Done[bool]) -> None:
        old, io = damage.segment, self._io
        if old is self._state.active and not old.stale and not self._appender.is_cutting:
            self._appender.roll()

        def write() -> Segment:
            if old is self._state.active or (old.index and old.index.gaps.crc != damage.gaps.crc):
                raise ReadStale  # It is being cut, or has grown since the flaw was found.
            try:
                return patching.rewrite(io.disk, damage, batches)
            except (OSError, Error):
                io.trash.throw(patching.next_generation(old))
                raise

        def swap(new: Segment | Error | ReadStale) -> None:
            if isinstance(new, Segment):
                self._cleaner.swap(Replacement([old], new))
            done(True if isinstance(new, Segment) else new)

        self._run(old, write, swap)
