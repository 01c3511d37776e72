"""Timers by the wall clock, which is the clock of retention."""

import heapq
import itertools
from collections.abc import Callable

TimerCallback = Callable[[int], None]


class WallClockTimers:
    """Only the loop may touch them. A tick costs nothing for those that are not due."""

    def __init__(self) -> None:
        self._due_ms: dict[TimerCallback, int] = {}
        self._heap: list[tuple[int, int, TimerCallback]] = []
        self._order = itertools.count()
        self.now_ms = 0
        """As of the last tick."""

    def set(self, callback: TimerCallback, due_ms: int = 0) -> None:
        """Call it at that time, unless it is set for earlier. By default, at the next tick."""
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
