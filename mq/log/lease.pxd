from libc.stdint cimport int64_t

from mq.log.index cimport Index


cdef class SegmentRef:
    cdef readonly object io, segment, file
    cdef readonly int64_t size_bytes, next_offset
    cdef readonly tuple epochs
    cdef object on_rebuilt, handle, loaded
    cdef bint is_open, ran_out
    cdef Index index

    cpdef object open(self)
    cpdef Index load_index(self, bint wait=*)
    cpdef object run(self, work)
    cpdef close(self)
