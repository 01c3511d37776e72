cimport cython

from mq.client.net.requests cimport Requests


cdef class Completion:
    cdef public bint done


@cython.final
cdef class Task(Completion):
    cdef public bint cancelled
    cdef object operation, on_done, value, error

    cpdef result(self)
    cdef double step(self) except? -1
    cdef int end(self, error) except -1


@cython.final
cdef class Session:
    cdef readonly frozenset servers
    cdef readonly double timeout
    cdef public object random, key, transport, transports
    cdef readonly Requests requests
    cdef readonly object metadata, callbacks
    cdef readonly list parts
    cdef readonly double deadline
    cdef object tasks

    cpdef Task spawn(self, operation, on_done=*)
    cpdef void again(self) noexcept
    cpdef received(self, address, frames, double now)
    cpdef list advance(self, double now)
