cimport cython
from libc.stdint cimport int64_t

from mq.transport.rpc cimport RequestTracker


@cython.final
cdef class Flow:
    cdef readonly object address, route, kind
    cdef int64_t moved_bytes  # sent and received. `shm.pyx` reads and resets this.


@cython.final
cdef class SendRequest:
    cdef readonly object address, request_id
    cdef readonly list frames
    cdef readonly Flow flow


@cython.final
cdef class Requests:
    cdef public double now
    cdef readonly double check_at
    cdef readonly list effects
    cdef readonly set opened, connected
    cdef readonly object refusals
    cdef RequestTracker tracker
    cdef dict flows  # by address, route and kind
    cdef dict last_answered  # by address, the request that had the latest reply

    cpdef bint ready(self, address) except -1
    cpdef send(self, address, kind, route, body, on_reply, double timeout, double expected=*)
    cpdef received(self, address, frames)
    cdef Flow _flow(self, address, route, kind)
    cdef bint check(self) except -1


@cython.final
cdef class Backoff:
    cdef double seconds

    cpdef double next(self) noexcept
    cpdef void reset(self) noexcept
