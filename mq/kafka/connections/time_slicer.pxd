cimport cython
from libc.stdint cimport int64_t

from mq.transport.loop cimport Loop


@cython.final
cdef class TimeSlicer:
    cdef Loop _loop
    cdef double _slice_seconds, _ends_at
    cdef int64_t _turn
    cdef dict _queue
    cdef object _called

    cpdef bint admit(self, object proceed) except -1
    cdef bint _has_time(self) noexcept
