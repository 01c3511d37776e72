"""Shares the loop between connections, so that dear requests delay the others only a little.

A turn that ran every ready connection could last so long that the supervisor took the process for
hung. So once a turn's time is up, connections queue, and are served in that order.
"""

import time

from mq.transport.loop import Callback, Loop

_TURN_SECONDS = 0.05


class TimeSlicer:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._turn = loop.turns
        self._ends_at = 0.0
        self._queue: dict[Callback, None] = {}
        self._called: Callback | None = None

    def admit(self, proceed: Callback) -> bool:
        """Whether a request may begin now. If not, `proceed` is called when one may."""
        if proceed == self._called:
            self._called = None
            return True
        if not self._queue and self._has_time():
            return True
        self._queue[proceed] = None
        self._loop.soon(self._serve_queue)
        return False

    def _has_time(self) -> bool:
        now = time.monotonic()
        if self._turn != self._loop.turns:
            self._turn, self._ends_at = self._loop.turns, now + _TURN_SECONDS
        return now < self._ends_at

    def _serve_queue(self) -> None:
        for proceed in list(self._queue):
            if not self._has_time():
                self._loop.soon(self._serve_queue)
                break
            del self._queue[proceed]
            self._called = proceed
            proceed()
        self._called = None
