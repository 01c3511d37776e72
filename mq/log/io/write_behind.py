"""Recycling the page cache, because fresh pages are dear.

Written bytes pass, in chunks, through three queues that all of a shard's logs share:

    waiting ── start writeback ──► writing ── wait for it ──► cached ── drop the pages
                                   └────────── the hot tail ────────┘

The tail grows for a reader that lags within it, since one that falls out reads from a device
that the writers keep busy, and lags all the more.
"""

from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from mq.log.errors import is_out_of_files
from mq.log.io.disk import Disk
from mq.log.io.limits import StorageLimits
from mq.log.io.threads import IoPool, IoThreads, JobResult
from mq.log.segment import Segment

CHUNK_BYTES = 2 << 20

_WRITING_BYTES = 32 << 20
"""Enough to keep the device busy, and little for an fsync to wait behind."""

_FLUSH_BYTES = 24 << 20
"""A device with a large cache, such as a virtual disk, takes no writes while it empties it.
Left to the fsync at a roll, that stopped writers for 1.1 s. At 16 or 32 MiB a time it was about
30 or 50 ms, for a tenth of the throughput at most."""

_JOB_BYTES = 8 << 20
"""Congestion eases only when a job ends, so jobs are short."""

_MAX_READS_AHEAD = 2
"""At a time, so that most threads are left for the reads that a client waits for."""

_MAX_GROWTH = 8
"""How many times its usual length the hot tail can grow."""

_SHRINKAGE = 8
"""A tail that has grown loses one byte for this many that are written."""


class _WriteChunk(NamedTuple):
    segment: Segment
    position: int
    length: int
    fail: Callable[[OSError], None]


_Step = tuple[Callable[[Disk, _WriteChunk], None], _WriteChunk]
_Failures = list[tuple[_WriteChunk, OSError]]


class _Queue:
    def __init__(self) -> None:
        self._chunks: deque[_WriteChunk] = deque()
        self.size_bytes = 0

    def push(self, chunk: _WriteChunk) -> None:
        self._chunks.append(chunk)
        self.size_bytes += chunk.length

    def pop(self) -> _WriteChunk:
        chunk = self._chunks.popleft()
        self.size_bytes -= chunk.length
        return chunk


class WriteBehind:
    """The loop fills the queues and drains them into jobs, which an I/O thread runs in `_run`."""

    def __init__(self, disk: Disk, threads: IoThreads, limits: StorageLimits) -> None:
        self._disk = disk
        self._threads = threads
        self._limits = limits
        self._waiting, self._writing, self._cached = _Queue(), _Queue(), _Queue()
        self._job_bytes = self._unflushed_bytes = self._reads_ahead = 0
        self._flushing = self.congested = False
        self._added_bytes = self._wanted_bytes = 0
        self._added_at: dict[tuple[Segment, int], int] = {}
        """For each chunk in the queues, by its number: `_added_bytes` as it came."""

    def add(self, segment: Segment, end: int, fail: Callable[[OSError], None]) -> None:
        """Take over a segment's bytes up to `end`."""
        while (position := segment.written_back_bytes) < end:
            length = min(end - position, CHUNK_BYTES - position % CHUNK_BYTES)
            self._waiting.push(_WriteChunk(segment, position, length, fail))
            segment.written_back_bytes += length
            self._added_at[segment, position // CHUNK_BYTES] = self._added_bytes
            self._added_bytes += length
            self._wanted_bytes -= length // _SHRINKAGE
        self._start_job()

    def note_read(self, segment: Segment, start: int, end: int) -> None:
        """Keep twice as much as a reader in the tail lags by, and nothing for one behind it."""
        if start < segment.cold_bytes:
            self._drop_behind_reader(segment, start, end)
        elif (added_at := self._added_at.get((segment, start // CHUNK_BYTES))) is not None:
            lag_bytes = self._added_bytes - added_at
            most_bytes = _MAX_GROWTH * self._limits.hot_tail_bytes
            self._wanted_bytes = max(self._wanted_bytes, min(2 * lag_bytes, most_bytes))

    def read_ahead(self, segment: Segment, start: int, length: int) -> None:
        """Bring cold bytes into memory for a reader that will want them next. It checks them."""
        length = min(length, segment.cold_bytes - start)
        if length > 0 and self._reads_ahead < _MAX_READS_AHEAD:
            self._reads_ahead += 1
            steps: list[_Step] = [(_load, _WriteChunk(segment, start, length, lambda _: None))]
            self._threads.submit(partial(self._run, steps), self._read_ahead_ended, IoPool.READ)

    def _read_ahead_ended(self, finished: JobResult[_Failures]) -> None:
        self._reads_ahead -= 1
        _report(finished)

    def _drop_behind_reader(self, segment: Segment, start: int, end: int) -> None:
        """Drop the cold chunks that a reader has just finished."""
        start -= start % CHUNK_BYTES
        if end < segment.size_bytes or end > segment.cold_bytes:
            end = min(end, segment.cold_bytes)
            end -= end % CHUNK_BYTES
        if start < end:
            steps: list[_Step] = [(_drop, _WriteChunk(segment, start, end - start, lambda _: None))]
            self._threads.submit(partial(self._run, steps), _report, IoPool.UPKEEP)

    def _start_job(self) -> None:
        self.congested = self._waiting.size_bytes + self._job_bytes > self._limits.max_backlog_bytes
        if self._job_bytes or not self._waiting.size_bytes:
            return
        steps: list[_Step] = []
        while self._waiting.size_bytes and self._job_bytes < _JOB_BYTES:
            self._writing.push(chunk := self._waiting.pop())
            self._job_bytes += chunk.length
            steps.append((_start, chunk))
        hot_tail_bytes = max(self._limits.hot_tail_bytes, self._wanted_bytes)
        while self._writing.size_bytes > min(_WRITING_BYTES, hot_tail_bytes):
            self._cached.push(chunk := self._writing.pop())
            steps.append((_wait, chunk))
            self._unflushed_bytes += chunk.length
            if self._unflushed_bytes >= _FLUSH_BYTES and not self._flushing:
                self._start_flush(chunk)
        while self._writing.size_bytes + self._cached.size_bytes > hot_tail_bytes:
            chunk = self._cached.pop()
            chunk.segment.cold_bytes = chunk.position + chunk.length
            del self._added_at[chunk.segment, chunk.position // CHUNK_BYTES]
            steps.append((_drop, chunk))
        self._threads.submit(partial(self._run, steps), self._job_ended, IoPool.WRITE_BEHIND)

    def _start_flush(self, chunk: _WriteChunk) -> None:
        """In a pool of its own, so that writes queue up behind it and the device never idles."""
        self._flushing, self._unflushed_bytes = True, 0
        job = partial(self._run, [(_flush_device, chunk)])
        self._threads.submit(job, self._flush_ended, IoPool.DEVICE_FLUSH)

    def _flush_ended(self, finished: JobResult[_Failures]) -> None:
        self._flushing = False
        _report(finished)

    def _run(self, steps: list[_Step]) -> _Failures:
        failures = []
        for action, chunk in steps:
            try:
                if not chunk.segment.stale:
                    with suppress(FileNotFoundError):
                        action(self._disk, chunk)
            except OSError as error:
                if not is_out_of_files(error):  # The kernel writes the pages back in its own time.
                    failures.append((chunk, error))
        return failures

    def _job_ended(self, finished: JobResult[_Failures]) -> None:
        self._job_bytes = 0
        self._start_job()
        _report(finished)


def _report(finished: JobResult[_Failures]) -> None:
    for chunk, error in finished.result():
        chunk.fail(error)


def _start(disk: Disk, chunk: _WriteChunk) -> None:
    with closing(disk.open(chunk.segment.path)) as file:
        file.write_back(chunk.position, chunk.length, wait=False)


def _wait(disk: Disk, chunk: _WriteChunk) -> None:
    # Linux reports a failed writeback once to each open file. Waiting on the writer's own
    # would take the report away from its next fsync.
    with closing(disk.open(chunk.segment.path)) as file:
        file.write_back(chunk.position, chunk.length, wait=True)


def _drop(disk: Disk, chunk: _WriteChunk) -> None:
    with closing(disk.open(chunk.segment.path)) as file:
        file.drop_cached(chunk.position, chunk.length)


def _load(disk: Disk, chunk: _WriteChunk) -> None:
    """Pinning copies nothing, and takes a quarter of the CPU that `POSIX_FADV_WILLNEED` does."""
    with closing(disk.open(chunk.segment.path)) as file:
        if pin := disk.pin(file, chunk.position, chunk.length):
            pin.close()


def _flush_device(disk: Disk, chunk: _WriteChunk) -> None:
    """Syncing the folder empties the device's cache without waiting for any file's pages."""
    disk.sync_folder(chunk.segment.folder)
