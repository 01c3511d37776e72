"""One client's whole state, without I/O: events and the time go in, effects come out.

A *turn* is one round of the driver's duties, which are, in order:

1. Report what has happened: `connected`, `disconnected`, `refused` and `received`.
2. Call `advance`. It steps each operation, then each part, and returns the effects.
3. Carry out the effects, and report a request that could not be sent as `unsent`.
4. Have the `callbacks` run, in order and outside any lock.
5. Take the next turn at `deadline` at the latest. After the last one, call `abort`.

session.pyi documents each call.
"""

cimport cython
from cpython.ref cimport Py_DECREF, PyObject
from libc.math cimport INFINITY

import logging
from collections import deque
from collections.abc import Generator
from functools import partial
from types import GenericAlias
from typing import Literal, TypeVar

from mq.client.net.metadata import MetadataCache
from mq.protocol.errors import Error

cdef extern from "Python.h":
    ctypedef enum PySendResult:
        PYGEN_RETURN
        PYGEN_ERROR
    PySendResult PyIter_Send(object, object, PyObject**) except PYGEN_ERROR

log = logging.getLogger("mq")

Transport = Literal["auto", "tcp", "shm"]
Operation = Generator[float, None, TypeVar("T")]


cdef class Completion:
    """Something that a turn will make `done`, so that a caller can watch for it."""


@cython.final
cdef class Task(Completion):
    @classmethod
    def __class_getitem__(cls, result_type):
        return GenericAlias(cls, result_type)

    cpdef result(self):
        assert self.done
        if self.error is not None:
            raise self.error
        return self.value

    cdef double step(self) except? -1:
        cdef PyObject* given
        cdef bint has_returned
        if self.cancelled:
            self.operation.close()
            self.done = True
            return INFINITY
        try:
            has_returned = PyIter_Send(self.operation, None, &given) == PYGEN_RETURN
        except Error as error:
            self.end(error.with_traceback(None))
            return INFINITY
        value = <object>given
        Py_DECREF(value)
        if not has_returned:
            return value
        self.value = value
        self.end(None)
        return INFINITY

    cdef int end(self, error) except -1:
        self.error, self.done = error, True
        if self.on_done is not None:
            self.on_done()
        return 0


@cython.final
cdef class Session:
    """Any thread may fill it with operations (`spawn`). Turns drain them, on one thread at a time.

    Turns fill `callbacks`, which the driver's callback thread, or the event loop, drains.
    """

    def __init__(self, servers, double timeout, random):
        self.servers, self.timeout, self.random = frozenset(servers), timeout, random
        self.transport, self.transports = "tcp", frozenset()
        self.requests = Requests()
        self.metadata = MetadataCache(self.requests, servers, random)
        self.parts, self.callbacks, self.tasks = [], deque(), deque()
        self.deadline = -INFINITY

    @property
    def now(self):
        return self.requests.now

    cpdef Task spawn(self, operation, on_done=None):
        cdef Task task = Task.__new__(Task)
        task.operation, task.on_done = operation, on_done
        self.tasks.append(task)
        self.again()
        return task

    def log(self, level, message, *values):
        self.callbacks.append(partial(log.log, level, message, *values))

    cpdef void again(self) noexcept:
        self.deadline = -INFINITY

    def connected(self, address, double now):
        self.requests.now = now
        self.requests.connected.add(address)
        self.requests.refusals.forget(address)
        self.metadata.connected(address)

    def disconnected(self, address, double now):
        self.requests.now = now
        if address in self.requests.connected:
            self.requests.disconnected(address)
            self.metadata.request_update()

    def refused(self, address, error, double now):
        self.requests.now = now
        self.requests.refusals.add(address, error, now)
        self.metadata.request_update()

    cpdef received(self, address, frames, double now):
        self.requests.now = now
        self.requests.received(address, frames)

    def unsent(self, request_id, double now):
        self.requests.now = now
        self.requests.unsent(request_id)
        self.again()

    cpdef list advance(self, double now):
        cdef Requests requests = self.requests
        cdef double due, deadline = INFINITY
        cdef Task task
        metadata, tasks = self.metadata, self.tasks
        requests.now = now
        self.deadline = INFINITY
        if now >= requests.check_at and requests.check():
            metadata.request_update()
        for _ in range(len(tasks)):
            task = tasks[0]
            due = task.step()
            deadline = min(deadline, due)
            if task.done:
                tasks.popleft()
            else:
                tasks.rotate(-1)
        for part in self.parts:
            due = part.advance()
            deadline = min(deadline, due)
        if now >= <double>metadata.poll_at:
            metadata.poll()
        due = metadata.poll_at
        self.deadline = min(self.deadline, deadline, requests.check_at, due)
        effects, requests.effects = requests.effects, []
        return effects

    def abort(self, error):
        cdef Task task
        while self.tasks:
            task = self.tasks.popleft()
            if not task.done:
                task.end(error)
        for part in self.parts:
            part.abort(error)
