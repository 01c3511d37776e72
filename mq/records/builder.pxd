cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t

from mq.records.memory cimport PooledBuffer

cdef enum:
    # The most that a record takes beyond its key, value and encoded headers.
    MAX_FRAMING_BYTES = 32


@cython.final
cdef class BatchBuilder:
    cdef PooledBuffer block  # None once finished
    cdef readonly Py_ssize_t size, capacity
    cdef readonly int32_t count
    cdef int64_t base_timestamp, max_timestamp

    cdef int begin(self, Py_ssize_t capacity) except -1

    # Says whether the record fitted. A null key or value is a NULL pointer with size 0.
    # `headers` comes from `encode_headers`; size 0 means none. It never releases the GIL.
    cdef bint append_raw(
        self,
        const char* key,
        Py_ssize_t key_size,
        const char* value,
        Py_ssize_t value_size,
        const char* headers,
        Py_ssize_t headers_size,
        int64_t timestamp,
    ) noexcept
    cpdef grow(self, Py_ssize_t capacity)

    # As `finish`: the batch is the first `size[0]` bytes of the block.
    cdef PooledBuffer finish_block(self, compression, Py_ssize_t* size)


cdef BatchBuilder new_builder(Py_ssize_t capacity)

# As `set_producer`, for a batch that `finish_block` has made.
cdef int write_producer(
    uint8_t* start, Py_ssize_t size, int64_t producer_id, int16_t epoch, int32_t base_sequence,
    bint transactional,
) except -1

cpdef bytes encode_headers(object headers)
