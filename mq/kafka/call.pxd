cimport cython
from libc.stdint cimport int16_t, int32_t

from mq.kafka.body_reader cimport BodyReader
from mq.kafka.connections.buffer_pool cimport RequestBuffer


@cython.final
cdef class ApiCall:
    cdef readonly object connection
    cdef readonly int16_t version
    cdef RequestBuffer buffer
    cdef Py_ssize_t body_at, body_bytes, client_id_bytes
    cdef int32_t correlation_id
    cdef bint has_flexible_reply
    cdef tuple parts  # What to send, once the call is answered.
    cdef object done, _pacer
    cdef ApiCall next  # The connection's next call.

    cdef int read_header(self, RequestBuffer buffer, Py_ssize_t size, bint flexible) except -1
    cdef BodyReader read_body(self)
    cdef int answer(self, tuple parts, object done) except -1
    cdef Py_ssize_t reply_header_bytes(self) noexcept
    cdef int answer_in_place(self, bytes reply) except -1
    cpdef no_reply(self)
    cdef int _put_header(self, bytes start, Py_ssize_t body_bytes) except -1
    cdef int _complete(self, tuple parts, object done) except -1


cdef Py_ssize_t size_of(object part) except -1
