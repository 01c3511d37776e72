from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint32_t


cdef class BatchHeader:
    cdef readonly int64_t base_offset, next_offset, base_timestamp, max_timestamp, producer_id
    cdef readonly Py_ssize_t size
    cdef readonly int32_t leader_epoch, last_offset_delta, base_sequence, count
    cdef readonly int16_t producer_epoch
    cdef int16_t attributes
    cdef readonly bint aborts


cdef BatchHeader header_at(const uint8_t* start, Py_ssize_t available)
cdef BatchHeader verified_header_at(const uint8_t* start, Py_ssize_t available)
cdef BatchHeader whole_header_at(const uint8_t* start, Py_ssize_t available)
cdef uint32_t checksum(const uint8_t* start, Py_ssize_t size) except? 0
cdef int seal(uint8_t* start, Py_ssize_t size) except -1
