from cpython cimport array
from libc.stdint cimport int64_t


cdef struct Range:
    # A read begins at the index entry with this offset and position.
    int64_t offset, start, end


cdef class Index:
    cdef array.array offsets, positions, timestamps
    cdef readonly Py_ssize_t entries
    cdef readonly object crc
    cdef public object aborted, gaps

    cpdef add(self, int64_t offset, int64_t position, int64_t timestamp)
    cdef Range range_of(self, int64_t offset, int64_t below, int64_t most, int64_t size) noexcept
