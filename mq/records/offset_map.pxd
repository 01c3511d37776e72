from libc.stdint cimport int64_t, uint64_t

from mq.records.framing cimport Span
from mq.records.memory cimport BufferView


cdef struct Slot:
    uint64_t digest[2]
    int64_t next_offset  # one past the key's latest offset, so that 0 is a free slot


cdef class OffsetMap:
    cdef BufferView memory
    cdef Slot* slots
    cdef uint64_t slot_count
    cdef Py_ssize_t room
    cdef uint64_t secret[2]
    cdef int64_t lowest_tombstone
    cdef readonly int64_t next_offset

    cdef Slot* find(self, Span key, uint64_t* digest) noexcept nogil
    cdef bint supersedes(self, Span key, int64_t offset) noexcept nogil
