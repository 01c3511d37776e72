"""Shares the listener's one thread, so that expensive requests delay the others only a little.

A `Pacer` serves one request with many entries a little at a time: whatever works through the
entries counts a step for each, and most requests have too few ever to pause. The view may change in
a pause, so a step does not rely on what an earlier one saw there.
"""

import heapq
import time
from collections.abc import AsyncIterator, Generator, Iterable
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from mq.transport.futures import Future
from mq.transport.loop import Loop

if TYPE_CHECKING:
    from mq.kafka.connections.connection import Connection

T = TypeVar("T")
Steps = Generator[None, None, T]
"""Work that yields once for each entry, and returns its result."""

STEPS_PER_PAUSE = 256
_RESUME_SECONDS = 0.005

_SHARED_PAUSES = 32
"""Up to this many pauses, the request that has paused least goes first. Larger ones finish one
after another, since each holds all its entries in memory until it does."""


class PausedRequests:
    """The requests that have paused. Together they get a few milliseconds of each turn."""

    def __init__(self, loop: Loop) -> None:
        self.order = count()
        self._loop = loop
        self._waiting: list[tuple[int, int, int, Future[None]]] = []

    def add(self, pauses: int, arrival: int) -> Future[None]:
        over: Future[None] = Future()
        heapq.heappush(
            self._waiting, (min(pauses, _SHARED_PAUSES), arrival, next(self.order), over)
        )
        self._loop.soon(self._resume)
        return over

    def _resume(self) -> None:
        ends_at = time.monotonic() + _RESUME_SECONDS
        while self._waiting:
            heapq.heappop(self._waiting)[-1].settle(None)
            if time.monotonic() >= ends_at:
                self._loop.soon(self._resume)
                return


class Pacer:
    """One request's. A pause raises `ConnectionError` if nobody is left to answer."""

    def __init__(self, connection: "Connection", *, outlives_connection: bool = False) -> None:
        self._connection = connection
        self._outlives_connection = outlives_connection
        self._steps = 0
        self._pauses = 0
        self._arrival = 0

    async def pause(self) -> None:
        pauses = self._connection.pauses
        if not self._pauses:
            self._arrival = next(pauses.order)
        self._steps, self._pauses = 0, self._pauses + 1
        await pauses.add(self._pauses, self._arrival)
        if self._connection.closed and not self._outlives_connection:
            raise ConnectionAbortedError

    async def over(self, entries: Iterable[T], steps_each: int = 1) -> AsyncIterator[T]:
        for entry in entries:
            self._steps += steps_each
            if self._steps >= STEPS_PER_PAUSE:
                await self.pause()
            yield entry

    async def run(self, steps: Steps[T]) -> T:
        while True:
            try:
                next(steps)
            except StopIteration as end:
                result: T = end.value
                return result
            self._steps += 1
            if self._steps >= STEPS_PER_PAUSE:
                await self.pause()


def at_once(steps: Steps[T]) -> T:
    """For work that is known to be short."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
