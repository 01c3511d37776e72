"""Recycling the page cache, because fresh pages are dear.

Written bytes pass, in chunks, through three queues that all of a shard's logs share:

    waiting ── start writeback ──► writing ── wait for it ──► cached ── drop the pages
                                   └────────── the hot tail ────────┘
"""

from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from mq.log.disk import Disk, File
from mq.log.limits import StorageLimits
from mq.log.segment import Segment
from mq.log.workers import Lane, Outcome, Workers

CHUNK_BYTES = 2 << 20

_WRITING_BYTES = 32 << 20
"""Enough to keep the device busy, and little for an fsync to wait behind."""

_JOB_BYTES = 8 << 20
"""Congestion eases only when a job ends, so jobs are short."""


class _Chunk(NamedTuple):
    segment: Segment
    position: int
    length: int
    fail: Callable[[OSError], None]


_Step = tuple[Callable[[File, int, int], None], _Chunk]


class _Queue:
    def __init__(self) -> None:
        self._chunks: deque[_Chunk] = deque()
        self.size_bytes = 0

    def push(self, chunk: _Chunk) -> None:
        self._chunks.append(chunk)
        self.size_bytes += chunk.length

    def pop(self) -> _Chunk:
        chunk = self._chunks.popleft()
        self.size_bytes -= chunk.length
        return chunk


class WriteBehind:
    def __init__(self, disk: Disk, workers: Workers, limits: StorageLimits) -> None:
        self._disk = disk
        self._workers = workers
        self._limits = limits
        self._waiting, self._writing, self._cached = _Queue(), _Queue(), _Queue()
        self._job_bytes = 0

    @property
    def congested(self) -> bool:
        return self._waiting.size_bytes + self._job_bytes > self._limits.max_backlog_bytes

    def add(self, segment: Segment, end: int, fail: Callable[[OSError], None]) -> None:
        """Take over a segment's bytes up to `end`."""
        while (position := segment.written_back_bytes) < end:
            length = min(end - position, CHUNK_BYTES - position % CHUNK_BYTES)
            self._waiting.push(_Chunk(segment, position, length, fail))
            segment.written_back_bytes += length
        self._start_job()

    def drop_behind_reader(self, segment: Segment, start: int, end: int) -> None:
        """Drop the cold chunks that a reader has just finished."""
        start -= start % CHUNK_BYTES
        if end < segment.size_bytes or end > segment.cold_bytes:
            end = min(end, segment.cold_bytes)
            end -= end % CHUNK_BYTES
        if start < end:
            steps: list[_Step] = [(_drop, _Chunk(segment, start, end - start, lambda _: None))]
            self._workers.submit(partial(self._run, steps), _report, Lane.UPKEEP)

    def _start_job(self) -> None:
        if self._job_bytes or not self._waiting.size_bytes:
            return
        steps: list[_Step] = []
        while self._waiting.size_bytes and self._job_bytes < _JOB_BYTES:
            self._writing.push(chunk := self._waiting.pop())
            self._job_bytes += chunk.length
            steps.append((_start, chunk))
        hot_tail_bytes = self._limits.hot_tail_bytes
        while self._writing.size_bytes > min(_WRITING_BYTES, hot_tail_bytes):
            self._cached.push(chunk := self._writing.pop())
            steps.append((_wait, chunk))
        while self._writing.size_bytes + self._cached.size_bytes > hot_tail_bytes:
            chunk = self._cached.pop()
            chunk.segment.cold_bytes = chunk.position + chunk.length
            steps.append((_drop, chunk))
        self._workers.submit(partial(self._run, steps), self._job_ended, Lane.WRITE_BEHIND)

    def _run(self, steps: list[_Step]) -> list[tuple[_Chunk, OSError]]:
        # Linux reports a failed writeback once to each open file. Waiting on the writer's own
        # would take the report away from its next fsync.
        failures = []
        for action, chunk in steps:
            if chunk.segment.stale:
                continue
            try:
                with suppress(FileNotFoundError), closing(self._disk.open(chunk.segment.path)) as f:
                    action(f, chunk.position, chunk.length)
            except OSError as error:
                failures.append((chunk, error))
        return failures

    def _job_ended(self, outcome: Outcome[list[tuple[_Chunk, OSError]]]) -> None:
        self._job_bytes = 0
        self._start_job()
        _report(outcome)


def _report(outcome: Outcome[list[tuple[_Chunk, OSError]]]) -> None:
    for chunk, error in outcome.result():
        chunk.fail(error)


def _start(file: File, position: int, length: int) -> None:
    file.write_back(position, length, wait=False)


def _wait(file: File, position: int, length: int) -> None:
    file.write_back(position, length, wait=True)


def _drop(file: File, position: int, length: int) -> None:
    file.drop_cached(position, length)
