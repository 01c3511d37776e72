"""A running shard's journal: its files, and its one write in flight.

Whatever is queued during a write shares the next. Whenever the journal cannot take a write, the
logs sync their own segments instead, so nothing waits for it and no failure of it is final.

    A file is   until                                                      and then it is
    prepared    its header is durable, with the next lap                   free
    free        the journal needs one                                      current
                it has not been needed for a while, or the disk is full    removed
    current     it is large or old, or a write to it fails                 draining
    draining    the segments of its logs are synced as far as it goes      prepared
                the same, but one of those logs has failed                 left for the next start
"""

import logging
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mq.log import formats, layout
from mq.log.errors import SHORTAGES, explain
from mq.log.io.disk import Disk, File
from mq.log.io.limits import StorageLimits
from mq.log.io.space import DiskSpace
from mq.log.io.threads import IoPool, IoThreads, JobResult
from mq.log.journal.frames import BLOCK_BYTES, MAX_PADDING_BYTES, Frame, decline
from mq.log.segment import LogState

if TYPE_CHECKING:
    from mq.log.log import Log

_MAX_FILES = 4
_HURRIED_SYNCS = 64
_HURRY_SHARE = 0.9
_LEAST_PADDING_BYTES = 16 << 10
_UNUSED_MS = 30_000
_REST_MS = 5000
"""After a failure the journal takes no writes for this long."""

_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _JournalFile:
    path: Path
    file: File | None = None
    lap: int = 0
    size_bytes: int = BLOCK_BYTES
    position: int = BLOCK_BYTES
    frames: int = 0
    since_ms: int = 0
    """When it became free, or current."""

    ends: dict[LogState, int] = field(default_factory=dict)
    """The offset up to which it has each log's batches."""

    log_count: int = 0
    """How many logs it had when it began to drain."""

    asked: set[LogState] = field(default_factory=set)
    """Those that it has told to sync their segments."""

    must_stay: bool = False


class Journal:
    """Only the loop may touch it."""

    def __init__(
        self, disk: Disk, threads: IoThreads, root: Path, limits: StorageLimits, space: DiskSpace
    ) -> None:
        self._disk = disk
        self._threads = threads
        self._folder = root / layout.JOURNAL
        self._limits = limits
        self._space = space
        self._frame = Frame()
        self._current: _JournalFile | None = None
        self._free: list[_JournalFile] = []
        self._draining: list[_JournalFile] = []
        self._preparing = 0
        self._is_sealed = True
        """Whether the last frame is an empty one. That shows the one before to have been synced,
        so that no later loss of its sectors can pass for a torn write."""

        self._now_ms = self._failed_ms = 0
        self.queue: list[Log] = []
        """The logs that wait for the next frame."""

        self.is_writing = False

    def write(self) -> None:
        """Start a write of what is queued, unless one is in flight."""
        if self.is_writing or not self.queue:
            return
        if self._current and self._is_over(self._current):
            if not self._is_sealed:
                self._write_frame([])
                return
            self._retire()
        if self._current is None and self._free and not self._space.full:
            self._current = max(self._free, key=lambda each: each.size_bytes)
            self._free.remove(self._current)
            self._current.since_ms = self._now_ms
        if self._current:
            self._write_frame(self.queue)
        else:
            decline(self.queue)
        if not (self._free or self._preparing):
            self._add_file()

    def tick(self, now_ms: int) -> None:
        self._now_ms = now_ms
        if self._current and not self.is_writing and not self.queue:
            if not self._is_sealed:
                self._write_frame([])
            elif self._is_over(self._current):
                self._retire()
        self._recycle()
        for unused in self._free.copy():
            is_unused = not self._current and abs(now_ms - unused.since_ms) >= _UNUSED_MS
            if is_unused or self._space.full:
                self._free.remove(unused)
                self._remove(unused)

    def close(self) -> None:
        """Call when no job is left, and drain the threads again. What no log needs is removed."""
        if self._current:
            self._retire()
        for each in self._free + self._draining:
            if _unsynced_logs(each, 1):
                each.must_stay = True
            self._remove(each)
        self._free, self._draining = [], []

    def _is_over(self, current: _JournalFile) -> bool:
        return self._used_share(current) >= 1 or self._space.full

    def _used_share(self, current: _JournalFile) -> float:
        age_ms, limits = abs(self._now_ms - current.since_ms), self._limits
        return max(age_ms / limits.journal_file_ms, current.position / limits.journal_file_bytes)

    def _write_frame(self, queue: "list[Log]") -> None:
        current, frame, is_seal = self._current, self._frame, not queue
        assert current
        assert current.file
        frame.build(queue, current.lap, current.frames, current.ends)
        if frame.is_empty and not is_seal:
            return
        position, padding_bytes = current.position, 0
        current.position += frame.size
        current.frames += 1
        if current.position > current.size_bytes:
            # A write that makes a file longer waits for the file system's own journal too.
            padding_bytes = min(max(current.size_bytes, _LEAST_PADDING_BYTES), MAX_PADDING_BYTES)
            self._space.note_written(current.position + padding_bytes - current.size_bytes)
            current.size_bytes = current.position + padding_bytes
        self.is_writing, self._is_sealed = True, is_seal
        data = frame.padded(padding_bytes)
        self._threads.write_synced(current.file, data, position, self._written)

    def _written(self, error: OSError | None) -> None:
        self.is_writing = False
        if error:
            assert self._current
            self._current.size_bytes = BLOCK_BYTES  # For all that is known.
            self._note_failure(error)
            self._retire()
            self._frame.fail()
        else:
            self._frame.succeed()
        if self._draining and self._current:
            self._recycle()

    def _retire(self) -> None:
        assert self._current
        self._current.log_count = len(self._current.ends)
        self._draining.append(self._current)
        self._current, self._is_sealed = None, True

    def _recycle(self) -> None:
        """Have the oldest file's logs sync their segments, and use it again once they have.

        Those syncs compete with frames for the device and the processors. So they go one by one,
        spread over most of the current file's life, unless the journal is running out of files.
        """
        while self._draining:
            oldest = self._draining[0]
            used = self._used_share(self._current) if self._current else 1
            hurries = len(self._draining) > 1 or self._space.full or used >= _HURRY_SHARE
            if unsynced := _unsynced_logs(oldest, _HURRIED_SYNCS if hurries else 1):
                if not hurries and len(oldest.ends) <= oldest.log_count * (1 - used / _HURRY_SHARE):
                    return
                for state in unsynced:
                    if state not in oldest.asked:
                        oldest.asked.add(state)
                        state.sync_segments()
                return
            del self._draining[0]
            oldest.asked.clear()
            if oldest.must_stay or self._space.full:
                self._remove(oldest)
            else:
                self._prepare(oldest)

    def _add_file(self) -> None:
        is_resting = self._failed_ms and abs(self._now_ms - self._failed_ms) < _REST_MS
        has_room = bool(self._current) + len(self._draining) < _MAX_FILES and not self._space.full
        if has_room and not is_resting:
            self._prepare(_JournalFile(self._folder / layout.journal_file_name(os.urandom(8))))

    def _prepare(self, journal_file: _JournalFile) -> None:
        journal_file.lap += 1
        journal_file.position, journal_file.frames = BLOCK_BYTES, 0
        self._preparing += 1
        job, done = partial(self._write_header, journal_file), partial(self._prepared, journal_file)
        self._threads.submit(job, done, IoPool.JOURNAL)

    def _write_header(self, journal_file: _JournalFile) -> None:
        """On an I/O thread. The header is within one sector, so a crash leaves the old or new."""
        is_new = journal_file.file is None
        if journal_file.file is None:
            self._disk.make_folder(self._folder)
            journal_file.file = self._disk.create_synced(journal_file.path)
        block = mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE)
        block.write(formats.JOURNAL.encode(formats.JournalHeader(journal_file.lap)))
        journal_file.file.write(memoryview(block), 0)
        journal_file.file.sync()
        if is_new:
            self._disk.sync_folder(self._folder)
            self._disk.sync_folder(self._folder.parent)

    def _prepared(self, journal_file: _JournalFile, finished: JobResult[None]) -> None:
        self._preparing -= 1
        try:
            finished.result()
        except OSError as error:
            self._note_failure(error)
            self._remove(journal_file)
        else:
            journal_file.since_ms = self._now_ms
            self._free.append(journal_file)

    def _note_failure(self, cause: OSError) -> None:
        self._failed_ms = self._now_ms or 1
        while self._free:
            self._remove(self._free.pop())
        if not isinstance(explain(cause, self._folder), SHORTAGES):
            _logger.warning(
                "Cannot write the journal in %s (%s), so each partition is synced by itself. "
                "Check the disk.",
                self._folder,
                cause,
            )

    def _remove(self, journal_file: _JournalFile) -> None:
        """Close it, and remove it unless it must stay. A replay would find nothing new in it."""
        steps: list[Callable[[], None]] = [journal_file.file.close] if journal_file.file else []
        if not journal_file.must_stay:
            steps.append(partial(self._disk.remove, journal_file.path))

        def run() -> None:
            for step in steps:
                with suppress(OSError):
                    step()

        self._threads.submit(run, lambda _: None, IoPool.JOURNAL)


def _unsynced_logs(journal_file: _JournalFile, most: int) -> list[LogState]:
    """Some of the logs whose segments may lack what the file has. It forgets those that do not."""
    found: list[tuple[LogState, int]] = []
    while journal_file.ends and len(found) < most:
        state, end_offset = journal_file.ends.popitem()
        if state.segments_synced_offset >= end_offset or state.is_discarded:
            continue
        if state.is_abandoned:
            journal_file.must_stay = True
        else:
            found.append((state, end_offset))
    journal_file.ends.update(reversed(found))
    return [state for state, _ in found]
