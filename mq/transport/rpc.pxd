cimport cython
from libc.stdint cimport uint32_t


@cython.final
cdef class RequestTracker:
    cdef readonly dict pending
    cdef uint32_t last_id

    cpdef add(self, request)
    cpdef complete(self, request_id, reply)
