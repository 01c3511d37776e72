"""When a log's work runs: in order, a few at a time, or at a set time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from mq.log.io.threads import IoPool, IoThreads, JobResult
from mq.protocol.metadata import PartitionId

T = TypeVar("T")


class FolderJobs:
    """The jobs that change a partition's folder. Each partition's run one by one, in order."""

    def __init__(self, threads: IoThreads) -> None:
        self._threads = threads
        self._queues: dict[PartitionId, deque[Callable[[], None]]] = {}

    def add(
        self,
        id: PartitionId,
        job: Callable[[], T],
        done: Callable[[JobResult[T]], object],
        pool: IoPool,
    ) -> None:
        queue = self._queues.setdefault(id, deque())

        def finish(finished: JobResult[T]) -> None:
            done(finished)
            queue.popleft()
            if queue:
                queue[0]()
            else:
                del self._queues[id]

        queue.append(lambda: self._threads.submit(job, finish, pool))
        if len(queue) == 1:
            queue[0]()


class LoopSemaphore:
    """Lets a few logs in at a time, so that those waiting hold no files and fill no lane."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: deque[Callable[[], bool]] = deque()

    def acquire(self, start: Callable[[], bool]) -> None:
        """Call `start` when a place is free. If it returns true, it must `release` later."""
        self._waiting.append(start)
        self._admit()

    def release(self) -> None:
        self._free += 1
        self._admit()

    def _admit(self) -> None:
        while self._free and self._waiting:
            self._free -= 1
            if not self._waiting.popleft()():
                self._free += 1


TimerCallback = Callable[[int], None]


class WallClockTimers:
    """Visits by wall-clock time. A tick costs nothing for those that are not due."""

    def __init__(self) -> None:
        self._due_ms: dict[TimerCallback, int] = {}
        self._heap: list[tuple[int, int, TimerCallback]] = []
        self._order = itertools.count()
        self.now_ms = 0
        """As of the last tick."""

    def set(self, callback: TimerCallback, due_ms: int = 0) -> None:
        """Visit at that time, unless an earlier visit is set; by default at the next tick."""
        if callback in self._due_ms and self._due_ms[callback] <= due_ms:
            return
        self._due_ms[callback] = due_ms
        heapq.heappush(self._heap, (due_ms, next(self._order), callback))
        if len(self._heap) > 2 * len(self._due_ms) + 64:
            self._drop_superseded()

    def cancel(self, callback: TimerCallback) -> None:
        self._due_ms.pop(callback, None)

    def fire(self, now_ms: int) -> None:
        if now_ms < self.now_ms:  # The clock was set back: a sync must not wait for it.
            self._due_ms = dict.fromkeys(self._due_ms, now_ms)
            self._drop_superseded()
        self.now_ms = now_ms
        due = []
        while self._heap and self._heap[0][0] <= now_ms:
            due_ms, _, callback = heapq.heappop(self._heap)
            if self._due_ms.get(callback) == due_ms:
                del self._due_ms[callback]
                due.append(callback)
        for callback in due:
            callback(now_ms)

    def _drop_superseded(self) -> None:
        self._heap = [(due, next(self._order), callback) for callback, due in self._due_ms.items()]
        heapq.heapify(self._heap)
