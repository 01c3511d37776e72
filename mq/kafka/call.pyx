"""One request, from its arrival to its reply.

    request  correlation id i32, size of the client id i16, the id, tagged fields if flexible, body
    reply    length i32, correlation id i32, no tagged fields (a zero) if flexible, body

The request's length, API key and version come before that: see `connections/request_reader.pyx`.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport INT32_MAX, uint8_t

from mq.kafka.body_reader cimport reader_of
from mq.records.layout cimport get16, get32, put32

from collections import namedtuple

from mq.kafka.decoding import skip_tagged_fields
from mq.kafka.pacing import Pacer
from mq.protocol.errors import InvalidRequest

FileRange = namedtuple("FileRange", "fd offset size")

cdef enum:
    AT_CLIENT_ID = 6
    REPLY_HEADER_BYTES = 8


@cython.final
@cython.freelist(64)
cdef class ApiCall:
    @property
    def body(self):
        return memoryview(self.buffer)[self.body_at : self.body_at + self.body_bytes]

    @property
    def client_id(self):
        start = self.buffer.start + AT_CLIENT_ID
        return start[: self.client_id_bytes].decode("utf-8", "replace")

    @property
    def pacer(self):
        if self._pacer is None:
            self._pacer = Pacer(self.connection)
        return self._pacer

    def reply(self, *parts, done=None):
        self.answer(parts, done)

    cpdef no_reply(self):
        self._complete((), None)

    cdef int read_header(self, RequestBuffer buffer, Py_ssize_t size, bint flexible) except -1:
        """The buffer begins with the `size` bytes that follow the request's prefix."""
        assert AT_CLIENT_ID <= size <= buffer.capacity
        self.buffer = buffer
        self.correlation_id = get32(buffer.start)
        self.client_id_bytes = max(get16(buffer.start + 4), 0)
        self.body_at = AT_CLIENT_ID + self.client_id_bytes
        if self.body_at > size:
            raise InvalidRequest("Its request ends inside the header.")
        if flexible:
            self.body_at = skip_tagged_fields(memoryview(buffer)[:size], self.body_at)
        self.body_bytes = size - self.body_at
        return 0

    cdef BodyReader read_body(self):
        return reader_of(self.buffer, self.buffer.start + self.body_at, self.body_bytes)

    cdef int answer(self, tuple parts, object done) except -1:
        cdef bytes header = PyBytes_FromStringAndSize(NULL, self.reply_header_bytes())
        cdef Py_ssize_t body_bytes = 0
        for part in parts:
            body_bytes += size_of(part)
        self._put_header(header, body_bytes)
        return self._complete((header,) + parts, done)

    cdef Py_ssize_t reply_header_bytes(self) noexcept:
        return REPLY_HEADER_BYTES + self.has_flexible_reply

    cdef int answer_in_place(self, bytes reply) except -1:
        """The reply is new, and begins with `reply_header_bytes` of room."""
        self._put_header(reply, len(reply) - self.reply_header_bytes())
        return self._complete((reply,), None)

    cdef int _put_header(self, bytes start, Py_ssize_t body_bytes) except -1:
        cdef uint8_t* header = <uint8_t*>PyBytes_AS_STRING(start)
        cdef Py_ssize_t length = self.reply_header_bytes() - 4 + body_bytes
        assert 0 <= body_bytes and length <= INT32_MAX
        put32(header, length)
        put32(header + 4, self.correlation_id)
        if self.has_flexible_reply:
            header[REPLY_HEADER_BYTES] = 0
        return 0

    cdef int _complete(self, tuple parts, object done) except -1:
        assert self.parts is None, "a call is answered once"
        self.parts, self.done = parts, done
        self.connection.replied(self)
        return 0


cdef Py_ssize_t size_of(object part) except -1:
    return part.size if type(part) is FileRange else len(part)
