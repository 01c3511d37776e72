cimport cython
from libc.stdint cimport int16_t, int64_t

from mq.kafka.connections.buffer_pool cimport BufferPool, RequestBuffer
from mq.kafka.connections.stream cimport ByteStream

cdef enum ReadState:
    PREFIX
    ADMISSION
    BODY
    NO_MEMORY


@cython.final
cdef class RequestReader:
    cdef ReadState state
    cdef int64_t received_bytes

    # Of the latest prefix that was read whole.
    cdef Py_ssize_t length, rest_bytes
    cdef int16_t key, version

    cdef ByteStream _stream
    cdef BufferPool _buffers
    cdef object _owner
    cdef RequestBuffer _ahead, _large
    cdef Py_ssize_t _ahead_at, _ahead_bytes, _large_bytes

    cdef bint has_begun(self) noexcept
    cdef bint read_prefix(self) except -1
    cdef RequestBuffer read_rest(self)
    cdef int pause(self) except -1
    cdef int release(self) except -1
    cdef int close(self, bint in_use) except -1
    cdef int _release_large(self, bint reusable) except -1
    cdef RequestBuffer _read_small(self)
    cdef RequestBuffer _read_large(self)
    cdef bint _read_ahead(self, Py_ssize_t size) except -1
