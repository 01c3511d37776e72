"""Cuts one connection's bytes into requests.

    | length i32 | API key i16 | version i16 | the rest, of length - 4 bytes |
    └───────────────── prefix ───────────────┘

The prefix says whether a request may begin, before the pool gives it any memory. A connection
reads `SMALL_BYTES` ahead, so one read brings one or many small requests. A large one is read
straight into the buffer that it is served from, and the read that ends it takes the next prefix
with it, so a busy connection costs one read for each of those too.

    State      Waits for                          Next state
    PREFIX     the bytes of the prefix            ADMISSION once it is whole
    ADMISSION  the connection to let it begin     BODY at `read_rest`
    BODY       the rest of the request            PREFIX once that is whole. NO_MEMORY if the pool
                                                  has no room for it
    NO_MEMORY  its turn in the pool's queue       BODY at `read_rest`, or at `pause`
"""

cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memmove

from mq.kafka.connections.buffer_pool cimport SMALL_BYTES, small_buffer
from mq.records.layout cimport get16, get32

from mq.kafka import limits
from mq.protocol.errors import InvalidRequest

cdef enum:
    LENGTH_BYTES = 4
    PREFIX_BYTES = 8
    SHORTEST_REQUEST_BYTES = 10

cdef Py_ssize_t MAX_REQUEST_BYTES = limits.MAX_REQUEST_BYTES


@cython.final
cdef class RequestReader:
    """Reads raise `EOFError` once the peer has closed, and whatever the stream raises."""

    def __init__(self, ByteStream stream not None, BufferPool buffers not None, owner):
        self.state = PREFIX
        self._stream = stream
        self._buffers = buffers
        self._owner = owner
        self._ahead = small_buffer(SMALL_BYTES)

    cdef bint has_begun(self) noexcept:
        """Whether a part of a request has come."""
        return self._ahead_bytes > 0 or self.state != PREFIX

    cdef bint read_prefix(self) except -1:
        """False until it is whole."""
        if not self._read_ahead(LENGTH_BYTES):
            return False
        self.length = _checked_length(self._ahead.start + self._ahead_at)
        if not self._read_ahead(PREFIX_BYTES):
            return False
        cdef const uint8_t* prefix = self._ahead.start + self._ahead_at
        self.key, self.version = get16(prefix + 4), get16(prefix + 6)
        self.rest_bytes = LENGTH_BYTES + self.length - PREFIX_BYTES
        self._ahead_at += PREFIX_BYTES
        self._ahead_bytes -= PREFIX_BYTES
        self.state = ADMISSION
        return True

    cdef RequestBuffer read_rest(self):
        """The `rest_bytes` after the prefix, valid until `release`. `None` until all are there."""
        self.state = BODY
        cdef bint is_small = PREFIX_BYTES + self.rest_bytes <= SMALL_BYTES
        cdef RequestBuffer rest = self._read_small() if is_small else self._read_large()
        if rest is not None:
            self.state = PREFIX
        return rest

    cdef int pause(self) except -1:
        """It will not be read for a while, so nobody may queue behind it for room."""
        if self.state == NO_MEMORY:
            self.state = BODY
            self._buffers.stop_waiting(self._owner)
        return 0

    cdef int release(self) except -1:
        """The last request is served. If the next is being read already, that goes on."""
        if self._large is not None and self.state in (PREFIX, ADMISSION):
            self._release_large(True)
        return 0

    cdef int close(self, bint in_use) except -1:
        """A buffer that is in use stays valid for whoever has it, and is never reused."""
        self._ahead, self._ahead_at, self._ahead_bytes = small_buffer(0), 0, 0
        return self._release_large(not in_use)

    cdef int _release_large(self, bint reusable) except -1:
        self._large, self._large_bytes = None, 0
        return self._buffers.release(self._owner, reusable)

    cdef RequestBuffer _read_small(self):
        if not self._read_ahead(self.rest_bytes):
            return None
        cdef RequestBuffer rest = small_buffer(self.rest_bytes)
        memcpy(rest.start, self._ahead.start + self._ahead_at, self.rest_bytes)
        self._ahead_at += self.rest_bytes
        self._ahead_bytes -= self.rest_bytes
        return rest

    cdef RequestBuffer _read_large(self):
        cdef Py_ssize_t count, wanted = self.rest_bytes + PREFIX_BYTES
        cdef RequestBuffer larger
        if self._large is None:
            self._large = self._buffers.grow(self._owner, None, wanted)
            memcpy(self._large.start, self._ahead.start + self._ahead_at, self._ahead_bytes)
            self._large_bytes, self._ahead_bytes = self._ahead_bytes, 0
        while self._large_bytes < self.rest_bytes:
            if self._large_bytes == self._large.capacity:
                larger = self._buffers.grow(self._owner, self._large, wanted)
                if larger is None:
                    self.state = NO_MEMORY
                    return None
                self._large = larger
            if not self._stream.may_have_bytes:
                return None
            count = self._stream.receive(
                self._large.start + self._large_bytes,
                min(wanted, self._large.capacity) - self._large_bytes,
            )
            self._large_bytes += count
            self.received_bytes += count
        self._ahead_at, self._ahead_bytes = 0, self._large_bytes - self.rest_bytes
        memcpy(self._ahead.start, self._large.start + self.rest_bytes, self._ahead_bytes)
        return self._large

    cdef bint _read_ahead(self, Py_ssize_t size) except -1:
        """Whether that many bytes have come."""
        cdef Py_ssize_t count
        while self._ahead_bytes < size:
            if not self._stream.may_have_bytes:
                return False
            memmove(self._ahead.start, self._ahead.start + self._ahead_at, self._ahead_bytes)
            self._ahead_at = 0
            count = self._stream.receive(
                self._ahead.start + self._ahead_bytes, self._ahead.capacity - self._ahead_bytes
            )
            self._ahead_bytes += count
            self.received_bytes += count
        return True


cdef Py_ssize_t _checked_length(const uint8_t* start) except -1:
    cdef Py_ssize_t length = get32(start)
    if SHORTEST_REQUEST_BYTES <= length <= MAX_REQUEST_BYTES:
        return length
    cdef bytes opening = start[:LENGTH_BYTES]
    if opening.startswith(b"\x16\x03"):
        raise InvalidRequest("It began a TLS handshake. Set security.protocol to PLAINTEXT.")
    if opening[:3].isalpha():
        raise InvalidRequest("It sent text, such as HTTP. This port speaks Kafka's protocol.")
    if opening.startswith(b"\xff\x00"):
        raise InvalidRequest("It seems to be an mq client. Give it the node's own address.")
    raise InvalidRequest(
        f"It announced a request of {length:,} bytes. "
        f"One has {<int>SHORTEST_REQUEST_BYTES} to {MAX_REQUEST_BYTES:,}."
    )
