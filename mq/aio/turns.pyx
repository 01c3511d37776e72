"""A session's turns on an event loop: when its descriptor is readable, and at its deadline.

driver.py starts and ends them, and turns.pyi documents the calls.
"""

cimport cython
from cpython.time cimport monotonic
from libc.math cimport INFINITY
from posix.signal cimport sigset_t

from mq.client.net.epoll cimport MOST_READY
from mq.client.runtime.signals cimport allow_interruptions, hold_interruptions

import os
from asyncio import get_running_loop
from contextvars import copy_context

from mq.protocol.errors import ClientClosed

CLOSED = "This client is closed. Make a new one."


@cython.final
cdef class LoopClients:
    """The running clients of one loop. It hears their sockets, and ends their time slices, in one
    callback for all: the loop's own handling of a callback costs as much as a turn."""

    def __init__(self, loop):
        self.loop, self.epoll, self.by_fd, self.soon = loop, Epoll(), {}, []
        loop.add_reader(self.epoll.fd, self._serve)

    def add(self, LoopTurns client):
        self.epoll.register(client._connections.epoll.fd)
        self.by_fd[client._connections.epoll.fd] = client

    def remove(self, LoopTurns client):
        self.epoll.unregister(client._connections.epoll.fd)
        del self.by_fd[client._connections.epoll.fd]
        if not self.by_fd:
            del clients_by_loop[self.loop]
            self.loop.remove_reader(self.epoll.fd)
            self.epoll.close()

    def call_soon(self, callback):
        if not self.soon:
            self.loop.call_soon(self._call_all)
        self.soon.append(callback)

    def _call_all(self):
        callbacks, self.soon = self.soon, []
        for callback in callbacks:
            callback()

    def _serve(self):
        cdef int[MOST_READY] fds
        cdef int number
        cdef LoopTurns client
        for number in range(self.epoll.ready_now(fds)):
            if (client := self.by_fd.get(fds[number])) is not None:
                client.context.run(client._serve)


cdef dict clients_by_loop = {}
os.register_at_fork(after_in_child=clients_by_loop.clear)  # A child must not touch their sets.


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

    def _join_loop(self, loop, Connections connections not None):
        if loop not in clients_by_loop:
            clients_by_loop[loop] = LoopClients(loop)
        self._connections, self.context = connections, copy_context()
        self.clients = clients_by_loop[loop]
        self.clients.add(self)
        self._loop = loop

    def _leave_loop(self):
        self.clients.remove(self)
        if self.timer is not None:
            self.timer.cancel()

    def _begin_time_slice(self):
        # After the loop was blocked, tasks run before timers: partitions may be lost by now.
        self.check()
        if self.session.deadline <= monotonic():
            self.pump()
        return self.clients

    cpdef _serve(self):
        self.turn_session()
        try:
            self.run_callbacks()
        finally:
            self.await_more()

    def _on_timer(self):
        self.timer, self.timer_at = None, INFINITY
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
        if self.timer is not None:
            self.timer.cancel()
        cdef double delay = deadline - monotonic()
        self.timer_at = deadline
        self.timer = (
            loop.call_later(delay, self._on_timer) if delay > 0 else loop.call_soon(self._on_timer)
        )
        return 0


def resolve(future):
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(None)
