"""The event loop of a broker process: descriptors, timers, and what waits for the end of a turn.

One thread runs it, and nothing here may be called from another. `loop.pyi` documents each call.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from libc.math cimport ceil
from posix.time cimport CLOCK_MONOTONIC

from mq.transport.turn_timer cimport TurnTimer, seconds_on

import select
from collections.abc import Callable
from heapq import heapify, heappop, heappush

from mq.transport.futures import Future

cdef extern from "<sys/epoll.h>" nogil:
    enum: EPOLLIN, EPOLLOUT, EPOLLONESHOT

    ctypedef union epoll_data_t:
        int fd

    struct epoll_event:
        epoll_data_t data

    int epoll_wait(int epoll, epoll_event* events, int most, int timeout_ms)

cdef enum:
    EVENTS_PER_TURN = 1024
    FEWEST_TIMERS_TO_PRUNE = 1024

Callback = Callable[[], object]


@cython.final
cdef class Timer:
    cpdef cancel(self):
        self.callback = None


cdef Timer _new_timer(callback, interval):
    cdef Timer timer = Timer.__new__(Timer)
    timer.callback, timer.interval = callback, interval
    return timer


cdef class Loop:
    def __init__(self, clock=None):
        self._clock = clock
        self._epoll = select.epoll()
        self._epoll_fd = self._epoll.fileno()
        self._callbacks, self._soon, self._at_end = {}, {}, {}
        self._timers = []
        self._prune_at = FEWEST_TIMERS_TO_PRUNE
        self.turn_timer = TurnTimer()
        self.now = self._read_clock()

    def watch(self, fd, callback):
        self._callbacks[fd] = callback
        self._epoll.register(fd, EPOLLIN)

    cpdef watch_for(self, int fd, bint readable, bint writable):
        cdef unsigned int events = EPOLLIN * readable | EPOLLOUT * writable
        # A hang-up is reported unasked, and would be in every turn.
        self._epoll.modify(fd, events or EPOLLONESHOT)

    def unwatch(self, fd):
        self._soon.pop(self._callbacks.pop(fd), None)
        self._epoll.unregister(fd)

    cpdef Timer after(self, double seconds, callback):
        return self._schedule(_new_timer(callback, None), self._read_clock() + seconds)

    def every(self, double seconds, callback):
        return self._schedule(_new_timer(callback, seconds), self._read_clock() + seconds)

    def sleep(self, seconds):
        over = Future()
        self.after(seconds, lambda: over.settle(None))
        return over

    cpdef soon(self, callback):
        self._soon[callback] = None

    cpdef at_end(self, callback):
        self._at_end[callback] = None

    def turn(self, double timeout=60.0):
        self.finish_turn()
        self.turns += 1
        if self._timers:
            timeout = min(timeout, <double>self._timers[0][0] - self._read_clock())
        cdef dict ready = self._soon
        self._soon = {}
        self._poll(0 if ready else max(timeout, 0), ready)
        for callback in ready:
            callback()
        # Timers go last: after a pause, what arrived meanwhile is read before anything expires.
        self._run_timers()
        self.finish_turn()

    cpdef finish_turn(self):
        cdef dict due
        while self._at_end:
            due, self._at_end = self._at_end, {}
            for callback in due:
                callback()

    cdef double _read_clock(self) except? -1:
        if self._clock is None:
            return seconds_on(CLOCK_MONOTONIC)
        return self._clock()

    cdef int _poll(self, double timeout, dict ready) except -1:
        """Adds the callbacks of the descriptors that are ready."""
        cdef epoll_event[EVENTS_PER_TURN] events
        cdef int count, error, number
        cdef int timeout_ms = <int>ceil(min(timeout, 3600.0) * 1000)
        cdef double woken_at
        cdef TurnTimer turn_timer = <TurnTimer>self.turn_timer
        turn_timer.stop()
        with nogil:
            count = epoll_wait(self._epoll_fd, events, EVENTS_PER_TURN, timeout_ms)
            error = errno
            woken_at = seconds_on(CLOCK_MONOTONIC)
        self.now = self._read_clock()
        turn_timer.start(woken_at)
        if count < 0:
            if error != EINTR:
                raise OSError(error, "epoll_wait failed")
            PyErr_CheckSignals()
        for number in range(count):
            ready[self._callbacks[events[number].data.fd]] = None
        return 0

    cdef int _run_timers(self) except -1:
        cdef double now = self._read_clock()
        cdef Timer timer
        while self._timers and <double>self._timers[0][0] < now:
            timer = heappop(self._timers)[2]
            if timer.callback is not None:
                if timer.interval is not None:
                    self._schedule(timer, now + timer.interval)
                timer.callback()
        return 0

    cdef Timer _schedule(self, Timer timer, double due):
        if len(self._timers) >= self._prune_at:  # Most are cancelled long before they are due.
            self._timers = [each for each in self._timers if (<Timer>each[2]).callback is not None]
            heapify(self._timers)
            self._prune_at = 2 * len(self._timers) + FEWEST_TIMERS_TO_PRUNE
        self._timers_set += 1
        heappush(self._timers, (due, self._timers_set, timer))
        return timer
