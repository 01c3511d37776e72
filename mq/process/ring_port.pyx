"""One end of a pair of rings between two processes of a node, and the messages in them.

Each request or reply lies in an envelope, which names the client that it belongs to:

    | size of the client's id u8 | the id | wire header | body |

What a turn sends wakes the other process once, at the turn's end.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport UINT8_MAX
from libc.string cimport memcpy

from mq.protocol.wire cimport HEADER_SIZE, read_header
from mq.ring.memory cimport damaged

from functools import partial

from mq.protocol.errors import InvalidRequest
from mq.protocol.limits import MAX_REPLY_BYTES

MAX_MESSAGE_BYTES = MAX_REPLY_BYTES

cdef enum:
    # Replies go out when a turn ends, so a long one would leave their clients idle.
    BYTES_PER_TURN = 1 << 20
    BYTES_PER_MESSAGE = 1024  # what each counts for beside its size


def envelope_prefix(bytes client, bytes header):
    return bytes((len(client),)) + client + header


cdef inline Py_ssize_t _body_position(Py_ssize_t client_bytes) noexcept:
    return 1 + client_bytes + HEADER_SIZE


cdef class RingPort:
    def __init__(self, Loop loop not None, incoming, outgoing, receive=None):
        self.loop = loop
        self._callback = receive
        self._reader = RingReader(incoming, MAX_MESSAGE_BYTES)
        self.writer = RingWriter(outgoing)
        # As bound methods: the C that Cython writes to wrap them instead has wrong pointer types.
        self.writer.defer_bell(partial((<object>loop).at_end, (<object>self.writer).ring_bell))
        loop.watch(self._reader.fileno(), self.drain)
        loop.watch(self.writer.fileno(), self._flush)
        loop.soon(self.drain)

    cpdef drain(self):
        cdef RingReader reader = self._reader
        cdef Py_ssize_t size = 0, taken_bytes = 0, client_bytes, body_at
        cdef uint8_t* message
        reader.wake()
        while taken_bytes < BYTES_PER_TURN:
            message = reader.peek_at(&size)
            if message == NULL:
                break
            client_bytes = message[0] if size else 0
            body_at = _body_position(client_bytes)
            if body_at > size:
                raise damaged(f"an envelope of {size} bytes ends before its body")
            self.receive(
                message + 1,
                client_bytes,
                read_header(message + body_at - HEADER_SIZE, HEADER_SIZE),
                message + body_at,
                size - body_at,
            )
            reader.release()
            taken_bytes += size + BYTES_PER_MESSAGE
        if not reader.sleep():
            self.loop.soon(self.drain)

    cdef int receive(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1:
        self._callback(client[:client_bytes], header, self.body_view())
        return 0

    cdef object body_view(self):
        message = self._reader.peek()
        return message[_body_position(message[0]) :]

    cdef uint8_t* reserve(
        self, const uint8_t* client, Py_ssize_t client_bytes, Py_ssize_t body_bytes
    ) except NULL:
        if client_bytes > UINT8_MAX:
            raise InvalidRequest(f"A connection's id takes at most {UINT8_MAX} bytes.")
        cdef Py_ssize_t body_at = _body_position(client_bytes)
        cdef uint8_t* envelope = self.writer.reserve_at(body_at + body_bytes)
        if envelope == NULL:
            self._overflow = PyBytes_FromStringAndSize(NULL, body_at + body_bytes)
            envelope = <uint8_t*>PyBytes_AS_STRING(self._overflow)
        self._reserved, self._reserved_bytes = envelope, body_bytes
        envelope[0] = client_bytes
        memcpy(envelope + 1, client, client_bytes)
        return envelope + body_at

    cdef int commit(self, Header header, Py_ssize_t body_bytes) except -1:
        if self._reserved == NULL or not 0 <= body_bytes <= self._reserved_bytes:
            raise ValueError(f"cannot commit {body_bytes} bytes that were not reserved")
        cdef Py_ssize_t body_at = _body_position(self._reserved[0])
        header.write_reply(self._reserved + body_at - HEADER_SIZE, body_bytes)
        self._reserved = NULL
        if self._overflow is None:
            self.writer.commit(body_at + body_bytes)
        else:
            envelope, self._overflow = self._overflow, None
            if body_bytes < self._reserved_bytes:
                envelope = envelope[: body_at + body_bytes]
            self.writer.send(envelope)
        return 0

    cdef int abort(self) except -1:
        self._reserved, self._overflow = NULL, None
        self.writer.abort()
        return 0

    cdef int send(
        self,
        const uint8_t* client,
        Py_ssize_t client_bytes,
        Header header,
        const uint8_t* body,
        Py_ssize_t body_bytes,
    ) except -1:
        memcpy(self.reserve(client, client_bytes, body_bytes), body, body_bytes)
        return self.commit(header, body_bytes)

    cpdef on_room(self):
        pass

    def _flush(self):
        self.writer.flush()
        if not self.writer.backlog_bytes:
            self.on_room()
