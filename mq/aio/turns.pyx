"""A session's turns on an event loop: when its descriptor is readable, and at its deadline.

driver.py starts and ends them, and turns.pyi documents the calls.
"""

from cpython.time cimport monotonic
from libc.math cimport INFINITY
from posix.signal cimport sigset_t

from mq.client.runtime.signals cimport allow_interruptions, hold_interruptions

from asyncio import get_running_loop

from mq.protocol.errors import ClientClosed

CLOSED = "This client is closed. Make a new one."


cdef class LoopTurns:
    """The base of `Driver`."""

    def __init__(self, Session session not None):
        self.session, self.timer_at = session, INFINITY

    cpdef check(self):
        if self._ended is not None:
            raise ClientClosed(self._ended)
        loop = get_running_loop()
        if self._loop is None:
            self._start(loop)
        elif self._loop is not loop:
            raise ClientClosed(
                f"This {self._name} belongs to the event loop that first used it. "
                "Make one in each loop, or use asyncio.run_coroutine_threadsafe."
            )
        return loop

    cpdef pump(self):
        self.turn_session()
        self.await_more()

    cpdef wake(self):
        self.wake_at(-INFINITY)

    cpdef run_callbacks(self):
        callbacks = self.session.callbacks
        while callbacks:
            callbacks.popleft()()

    def _begin_time_slice(self):
        # After the loop was blocked, tasks run before timers: partitions may be lost by now.
        loop = self.check()
        if self.session.deadline <= monotonic():
            self.pump()
        return loop

    cpdef _serve(self):
        self.turn_session()
        try:
            self.run_callbacks()
        finally:
            self.await_more()

    def _on_timer(self):
        self._timer, self.timer_at = None, INFINITY
        self._serve()

    cdef int turn_session(self) except -1:
        cdef sigset_t mask
        if self._ended is not None or self._connections is None:
            return 0
        try:
            hold_interruptions(&mask)
            try:
                self._connections.pump()
            finally:
                allow_interruptions(&mask)
        except BaseException as error:
            self._end(f"This client was cut short by {error!r}. Make a new one.")
            raise
        if self._last_task is not None and self._last_task.done:
            self._end(CLOSED)
        return 0

    cdef int await_more(self) except -1:
        return self.wake_at(-INFINITY if self.session.callbacks else self.session.deadline)

    cdef int wake_at(self, double deadline) except -1:
        loop = self._loop
        if deadline >= self.timer_at or loop is None or loop.is_closed() or self._ended:
            return 0
        if self._timer is not None:
            self._timer.cancel()
        cdef double delay = deadline - monotonic()
        self.timer_at = deadline
        self._timer = (
            loop.call_later(delay, self._on_timer) if delay > 0 else loop.call_soon(self._on_timer)
        )
        return 0


def resolve(future):
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(None)
