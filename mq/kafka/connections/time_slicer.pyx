"""Bounds the time for which one turn of the loop begins requests.

A turn that ran every ready connection could last so long that the supervisor took the process for
hung. So once a turn's time is up, connections queue and are served in order.
"""

cimport cython
from posix.time cimport CLOCK_MONOTONIC

from mq.transport.turn_timer cimport seconds_on


@cython.final
cdef class TimeSlicer:
    def __init__(self, Loop loop not None, double slice_seconds):
        self._loop = loop
        self._slice_seconds = slice_seconds
        self._turn = loop.turns
        self._queue = {}

    cpdef bint admit(self, object proceed) except -1:
        if proceed is self._called:
            self._called = None
            return True
        if not self._queue and self._has_time():
            return True
        self._queue[proceed] = None
        self._loop.soon(self._serve_queue)
        return False

    cdef bint _has_time(self) noexcept:
        cdef double now = seconds_on(CLOCK_MONOTONIC)
        if self._turn != self._loop.turns:
            self._turn, self._ends_at = self._loop.turns, now + self._slice_seconds
        return now < self._ends_at

    def _serve_queue(self):
        for proceed in list(self._queue):
            if not self._has_time():
                self._loop.soon(self._serve_queue)
                break
            del self._queue[proceed]
            self._called = proceed
            proceed()
        self._called = None
