from libc.stdint cimport int64_t

from mq.records.batch cimport BatchHeader

cdef enum:
    NEW_BATCH = -1


cdef class ProducerTable:
    cdef dict _producers
    cdef object _expiry_ms
    cdef readonly dict transactions

    cdef int64_t find_retry(self, BatchHeader header, bint resumes) except -2
    cpdef object record(self, BatchHeader header, int64_t offset, now_ms)
