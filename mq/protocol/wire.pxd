from libc.stdint cimport uint8_t, uint16_t, uint32_t

cdef enum:
    HEADER_SIZE = 16

    ROUTE_ROUTER = 0xFFFF
    ROUTE_COORDINATOR = 0xFFFE

    KIND_ERROR = 0
    KIND_PRODUCE = 1
    KIND_FETCH = 2
    KIND_CONTROL = 3
    KIND_COORDINATOR_PRODUCE = 4
    KIND_SENDFILE_FETCH = 5


cdef class Header:
    cdef uint8_t code  # of its kind
    cdef readonly uint16_t route
    cdef readonly uint32_t request_id, body_bytes

    # Each fills HEADER_SIZE bytes.
    cdef void write(self, uint8_t* target) noexcept
    cdef void write_reply(self, uint8_t* target, uint32_t body_bytes) noexcept

    cpdef bytes encode(self)
    cpdef bytes reply(self, uint32_t body_bytes)
    cpdef check_size(self)


cdef Header new_header(uint8_t code, uint32_t request_id, uint16_t route, uint32_t body_bytes)

# Raises unless the `size` bytes are exactly one header.
cdef Header read_header(const uint8_t* start, Py_ssize_t size)
