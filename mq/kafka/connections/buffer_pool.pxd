cimport cython
from libc.stdint cimport uint8_t

cdef enum:
    # Every connection may have this much without asking, so small requests never wait.
    SMALL_BYTES = 8 << 10


@cython.final
cdef class RequestBuffer:
    cdef uint8_t* start
    cdef Py_ssize_t capacity
    cdef bint is_pooled
    cdef double allocated_at


@cython.final
cdef class BufferPool:
    cdef readonly Py_ssize_t allocated_bytes
    cdef Py_ssize_t _limit_bytes, _spare_bytes, _detached_count
    cdef double _contended_seconds
    cdef dict _owned, _waiting, _spare

    cdef RequestBuffer grow(self, object owner, RequestBuffer full, Py_ssize_t size)
    cdef RequestBuffer detach(self, object owner)
    cdef int release_detached(self, RequestBuffer buffer) except -1
    cdef int release(self, object owner, bint reusable) except -1
    cdef int stop_waiting(self, object owner) except -1
    cdef int _wake_first(self) except -1
    cdef int _keep(self, RequestBuffer buffer) except -1
    cdef RequestBuffer _take(self, Py_ssize_t capacity)


cdef RequestBuffer small_buffer(Py_ssize_t size)
