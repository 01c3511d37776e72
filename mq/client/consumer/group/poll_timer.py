"""Watches a member's caller from the background: is it stuck on a record, or has it stalled?"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.runtime.session import Session

_STUCK_SECONDS = 1.0
_CHECK_SECONDS = 0.25


class PollTimer:
    def __init__(
        self, session: Session, unfinished: UnfinishedRecords, max_poll_interval: float
    ) -> None:
        self.is_stuck = False
        """The same record has been in hand for a while, or has failed."""

        self.has_stalled = False
        self._session = session
        self._unfinished = unfinished
        self._max_poll_interval = max_poll_interval
        self._waits = 0
        self._progress = unfinished.progress
        self._moved_at = self._present_at = session.now

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """While the caller waits for the consumer, it cannot stall."""
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._present_at = self._session.now

    def moved(self) -> None:
        self.is_stuck = False
        self._moved_at, self._progress = self._session.now, self._unfinished.progress

    def failed(self) -> None:
        self.moved()
        self.is_stuck = True

    def advance(self) -> float:
        now = self._session.now
        if self._progress != self._unfinished.progress:
            self.moved()
        if self._waits:
            self.has_stalled = False
            return math.inf
        self.is_stuck = self.is_stuck or now >= self._moved_at + _STUCK_SECONDS
        stall_at = max(self._moved_at, self._present_at) + self._max_poll_interval
        self.has_stalled = now >= stall_at
        return min(stall_at, now + min(_CHECK_SECONDS, self._max_poll_interval / 4))
