from libc.stdint cimport uint8_t

cdef enum:
    MAX_BUFFERS_PER_SEND = 512


cdef class ByteStream:
    cdef public str key
    cdef public bint wants_write
    cdef bint may_have_bytes  # Set it when the socket is ready. `receive` clears it.

    cdef Py_ssize_t receive(self, uint8_t* room, Py_ssize_t size) except -1
    cpdef Py_ssize_t send(self, list buffers, bint more) except -1


cdef class PlainStream(ByteStream):
    cdef object _peer
    cdef int _fd
