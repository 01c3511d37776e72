from libc.stdint cimport uint8_t, uint64_t


cdef class RingMemory:
    cdef object view  # of the data, to slice for callers
    cdef uint8_t* data
    cdef uint64_t capacity
    cdef uint64_t* version
    cdef uint64_t* tail
    cdef uint64_t* restart
    cdef uint64_t* head
    cdef uint64_t* reader_sleeps
    cdef uint64_t* writer_sleeps

    cdef int discard(self) except -1


cdef object damaged(str detail)
