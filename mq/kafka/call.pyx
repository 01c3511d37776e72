"""One request, from its arrival to its reply.

    request  correlation id i32, size of the client id i16, the id, tagged fields if flexible, body
    reply    length i32, correlation id i32, no tagged fields (a zero) if flexible, body

The request's length, API key and version come before that: see `connections/request_reader.pyx`.
"""

cimport cython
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
        cdef uint8_t[REPLY_HEADER_BYTES + 1] header
        cdef Py_ssize_t header_bytes = REPLY_HEADER_BYTES + self.has_flexible_reply
        cdef Py_ssize_t length = header_bytes - 4
        for part in parts:
            length += size_of(part)
        assert length <= INT32_MAX
        put32(header, length)
        put32(header + 4, self.correlation_id)
        header[REPLY_HEADER_BYTES] = 0
        return self._complete((<bytes>header[:header_bytes],) + parts, done)

    cdef int _complete(self, tuple parts, object done) except -1:
        assert self.parts is None, "a call is answered once"
        self.parts, self.done = parts, done
        self.connection.replied(self)
        return 0


cdef Py_ssize_t size_of(object part) except -1:
    return part.size if type(part) is FileRange else len(part)
