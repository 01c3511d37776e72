# cython: cdivision=True
"""The writing end of a ring, and the backlog of messages that found no room in it."""

cimport cython
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport UINT32_MAX, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from mq.ring.doorbell cimport open_doorbell
from mq.ring.layout cimport (
    PADDING,
    PREFIX_BYTES,
    Prefix,
    footprint,
    largest_payload,
    load,
    piece_bytes,
    store,
)
from mq.ring.memory cimport RingMemory, damaged

from collections import deque

from mq.protocol.errors import MessageTooLarge


@cython.final
cdef class _Message:
    """A message, and how much of it has gone into the ring."""

    def __cinit__(self, tuple parts):
        cdef Py_buffer* part
        self.parts = [memoryview(each) for each in parts]
        for view in self.parts:
            part = PyMemoryView_GET_BUFFER(view)
            if not view.c_contiguous:
                raise BufferError("the parts of a message must be contiguous")
            self.unsent_bytes += part.len

    cdef int copy_out(self, uint8_t* target, Py_ssize_t size) except -1:
        cdef Py_buffer* part
        cdef Py_ssize_t step
        self.unsent_bytes -= size
        while size > 0:
            part = PyMemoryView_GET_BUFFER(self.parts[self.part_index])
            step = min(size, part.len - self.part_position)
            memcpy(target, <uint8_t*>part.buf + self.part_position, step)
            target += step
            size -= step
            self.part_position += step
            if self.part_position == part.len:
                self.part_index += 1
                self.part_position = 0
        return 0


@cython.final
cdef class RingWriter:
    def __cinit__(self, files):
        self.ring = RingMemory(files.memory)
        self.reader_bell = open_doorbell(files.readable, self.ring.reader_sleeps)
        self.own_bell = open_doorbell(files.writable, self.ring.writer_sleeps)
        self.restart = load(self.ring.restart)
        self.tail = max(load(self.ring.tail), self.restart)
        if self.tail % 8:
            raise damaged(f"its tail is at {self.tail}")
        self.max_record_bytes = largest_payload(self.ring.capacity)
        self.backlog = deque()

    def fileno(self):
        return self.own_bell.fd

    def defer_bell(self, on_due):
        self.on_bell_due = on_due

    cpdef ring_bell(self):
        self.is_bell_due = False
        self.reader_bell.ring()

    cdef uint8_t* reserve_at(self, Py_ssize_t size) except? NULL:
        self._require_no_reservation()
        if size < 0:
            raise ValueError(f"cannot reserve {size} bytes")
        if size > self.max_record_bytes or self.backlog or not self._claim(size):
            return NULL
        self.reserving = True
        self.reserved_bytes = size
        return self.ring.data + self._payload_position()

    cpdef reserve(self, Py_ssize_t size):
        if self.reserve_at(size) == NULL:
            return None
        cdef Py_ssize_t start = self._payload_position()
        return self.ring.view[start : start + size]

    cpdef commit(self, Py_ssize_t size):
        if not self.reserving or not 0 <= size <= self.reserved_bytes:
            raise ValueError(f"cannot commit {size} bytes that were not reserved")
        self.reserving = False
        self._publish(size, 0)

    cpdef abort(self):
        self.reserving = False

    def send(self, *parts):
        self._require_no_reservation()
        cdef _Message message = _Message(parts)
        if <uint64_t>message.unsent_bytes > UINT32_MAX:
            raise MessageTooLarge(f"a ring cannot carry {message.unsent_bytes} bytes at once")
        message.spans = message.unsent_bytes > self.max_record_bytes
        self.backlog_bytes += message.unsent_bytes
        if self.backlog or not self._write(message):
            self.backlog.append(message)
            self.flush()

    cpdef flush(self):
        self.own_bell.withdraw()
        if not self._drain():
            self.own_bell.announce()
            if self._drain():
                self.own_bell.withdraw()

    def discard(self):
        self.backlog.clear()
        self.backlog_bytes = 0
        self.ring.discard()

    cdef int _require_no_reservation(self) except -1:
        if self.reserving:
            raise ValueError("commit or abort the open reservation first")
        return 0

    cdef bint _drain(self) except -1:
        """Writes what fits of the backlog, and says whether that was all of it."""
        while self.backlog:
            if not self._write(self.backlog[0]):
                return False
            self.backlog.popleft()
        return True

    cdef bint _write(self, _Message message) except -1:
        """Writes what fits of a message, and says whether that was all of it."""
        cdef Py_ssize_t most = self.max_record_bytes
        if message.spans:
            most = piece_bytes(self.ring.capacity)
        cdef Py_ssize_t size
        while True:
            size = min(message.unsent_bytes, most)
            if not self._claim(size):
                return False
            message.copy_out(self.ring.data + self._payload_position(), size)
            self.backlog_bytes -= size
            self._publish(size, message.unsent_bytes)
            if message.unsent_bytes == 0:
                return True

    cdef bint _claim(self, Py_ssize_t size) except -1:
        """Finds a place for a record, if there is room. The reader sees nothing of it yet."""
        cdef uint64_t capacity = self.ring.capacity
        cdef uint64_t head = max(load(self.ring.head), self.restart)
        if head > self.tail or self.tail - head > capacity:
            raise damaged(f"its head is at {head} and its tail at {self.tail}")
        cdef uint64_t position = self.tail % capacity
        cdef uint64_t next_lap = self.tail - position + capacity
        if head == self.tail and position > 0:
            # The ring is empty. Beginning again at the front reuses memory that is in the cache.
            head = self.tail = self.restart = next_lap
            store(self.ring.restart, next_lap)
            position = 0
        self.claimed_at = self.tail if position + footprint(size) <= capacity else next_lap
        return self.claimed_at + footprint(size) - head <= capacity

    cdef Py_ssize_t _payload_position(self) noexcept:
        return self.claimed_at % self.ring.capacity + PREFIX_BYTES

    cdef void _put_prefix(self, uint64_t at, uint32_t size, uint32_t following) noexcept:
        (<Prefix*>(self.ring.data + at % self.ring.capacity))[0] = Prefix(size, following)

    cdef int _publish(self, Py_ssize_t size, Py_ssize_t following) except -1:
        if self.claimed_at != self.tail:
            self._put_prefix(self.tail, PADDING, 0)
        self._put_prefix(self.claimed_at, size, following)
        self.tail = self.claimed_at + footprint(size)
        store(self.ring.tail, self.tail)
        if self.on_bell_due is None:
            self.reader_bell.ring()
        elif not self.is_bell_due:
            self.is_bell_due = True
            self.on_bell_due()
        return 0
