from cpython cimport array
from libc.stdint cimport int64_t


cdef struct Range:
    # A read begins at the index entry with this offset and position.
    int64_t offset, start, end
    # Its last interval begins at this entry, and the batches end at `next_offset`.
    int64_t last_offset, last_start, next_offset


cdef class Index:
    cdef array.array offsets, positions, timestamps
    cdef readonly Py_ssize_t entries
    cdef readonly object crc
    cdef public object aborted

    cdef Range range_of(
        self, int64_t offset, int64_t below, int64_t most, int64_t size, int64_t next_offset
    ) noexcept
