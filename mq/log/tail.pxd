from libc.stdint cimport int64_t, uint8_t, uint32_t

from mq.records.memory cimport PooledBuffer

cdef enum:
    SLOT_BYTES = 4  # what a batch takes in a tail, beyond its own size


cdef class Tail:
    cdef PooledBuffer block
    cdef uint32_t* slots_end
    cdef Py_ssize_t count
    cdef readonly Py_ssize_t capacity, size
    cdef readonly int64_t position, base_offset

    cdef void add(self, const uint8_t* batch, Py_ssize_t size) noexcept
    cdef const uint8_t* at(self, int64_t position) noexcept
    cdef TailRead plan_read(self, int64_t offset, int64_t below, int64_t max_bytes)
    cdef Py_ssize_t _start_of(self, Py_ssize_t number) noexcept
    cdef Py_ssize_t _count_ending_by(self, int64_t offset) noexcept
    cdef Py_ssize_t _count_within(self, int64_t size) noexcept


cdef class TailRead:
    cdef PooledBuffer block
    cdef const uint8_t* start
    cdef readonly Py_ssize_t size
    cdef int64_t next_offset
