"""Callbacks that run once, after a delay."""

import heapq
import time
from collections.abc import Callable
from itertools import count

from mq.kafka.tasks import Future

_LONGEST_SLEEP_SECONDS = 60.0
_FEWEST_TO_PRUNE = 1024


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class Timers:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = count()
        self._prune_at = _FEWEST_TO_PRUNE

    def after(self, seconds: float, callback: Callable[[], object]) -> Timer:
        if len(self._heap) >= self._prune_at:  # Most are cancelled long before they are due.
            self._heap = [entry for entry in self._heap if entry[2].callback]
            heapq.heapify(self._heap)
            self._prune_at = 2 * len(self._heap) + _FEWEST_TO_PRUNE
        timer = Timer(callback)
        heapq.heappush(self._heap, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def sleep(self, seconds: float) -> Future[None]:
        """With 0, until the loop has turned."""
        over: Future[None] = Future()
        self.after(seconds, lambda: over.set_result(None))
        return over

    def seconds_to_next(self) -> float:
        return self._heap[0][0] - time.monotonic() if self._heap else _LONGEST_SLEEP_SECONDS

    def run_due(self) -> None:
        now = time.monotonic()
        while self._heap and self._heap[0][0] < now:
            if callback := heapq.heappop(self._heap)[2].callback:
                callback()
