cimport cython
from libc.stdint cimport int64_t

from mq.kafka.connections.stream cimport ByteStream


@cython.final
cdef class ResponseWriter:
    cdef list parts
    cdef int64_t memory_bytes, sent_bytes
    cdef ByteStream _stream
    cdef int64_t _added_bytes
    cdef list _waiting

    cdef bint has_files_from_before(self, double moment) except -1
    cdef int add(self, tuple parts, object done, double now) except -1
    cdef int flush(self) except -1
    cdef list abandon(self)
    cdef int _send_file(self) except -1
    cdef int _send_buffers(self) except -1
