from libc.stdint cimport int64_t, uint8_t

from mq.log.append cimport BaseLog
from mq.protocol.sections cimport SectionOpening, WirePosition


cdef class FetchPosition:
    cdef WirePosition wire
    cdef readonly object partition
    cdef int64_t max_bytes  # of one read, or 0 for no limit

    cdef object as_tuple(self)


cdef class PartitionRead:
    cdef readonly object source, read
    cdef readonly FetchPosition position
    cdef SectionOpening opening  # Its next offset is -1 until the records have been read.
    cdef object fault, ages


cdef class FetchResponse:
    cdef int64_t _budget_bytes
    cdef list _sections
    cdef readonly list _reads
    cdef object _on_finish
    cdef public Py_ssize_t size

    cpdef bint is_empty(self) except -1
    cpdef add_notice(self, FetchPosition position, notice)
    cpdef bint add_records(
        self, source, FetchPosition position, int64_t below, bint committed=*
    ) except -1
    cpdef _close_reads(self)
    cdef int add_watermark(self, FetchPosition position, BaseLog log) except -1
    cdef int add_ages(self, FetchPosition position, now_ms) except -1
    cdef int _add_section(self, bytes section) except -1
