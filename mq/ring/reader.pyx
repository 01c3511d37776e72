# cython: cdivision=True
"""The reading end of a ring. It checks every number that the writer gives it before using it."""

cimport cython
from cpython.memoryview cimport PyMemoryView_GET_BUFFER
from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

from mq.ring.doorbell cimport open_doorbell
from mq.ring.layout cimport (
    PADDING,
    PREFIX_BYTES,
    VERSION,
    finish_loads,
    footprint,
    load,
    piece_bytes,
    store,
)
from mq.ring.memory cimport RingMemory, damaged

from mq.protocol.errors import MessageTooLarge


@cython.final
cdef class RingReader:
    def __cinit__(self, files, uint64_t max_message_bytes, allocate=bytearray):
        self.allocate = allocate
        self.ring = RingMemory(files.memory)
        self.own_bell = open_doorbell(files.readable, self.ring.reader_sleeps)
        self.writer_bell = open_doorbell(files.writable, self.ring.writer_sleeps)
        self.max_message_bytes = max_message_bytes
        self.head = load(self.ring.head)
        if self.head % 8:
            raise damaged(f"its head is at {self.head}")

    def fileno(self):
        return self.own_bell.fd

    cdef uint8_t* peek_at(self, Py_ssize_t* size) except? NULL:
        cdef Py_buffer* copy
        while not self.holding:
            if not self._find_record():
                return NULL
            if self.assembly is None and self.prefix.following == 0:
                self.holding = True
            else:
                self._assemble()
                self.holding = self.missing_bytes == 0
        if self.assembly is not None:
            copy = PyMemoryView_GET_BUFFER(self.assembly)
            size[0] = copy.len
            return <uint8_t*>copy.buf
        size[0] = self.prefix.size
        return self.ring.data + self._payload_position()

    cpdef peek(self):
        cdef Py_ssize_t size
        if self.peek_at(&size) == NULL:
            return None
        if self.assembly is not None:
            return self.assembly
        cdef Py_ssize_t start = self._payload_position()
        return self.ring.view[start : start + size]

    cpdef release(self):
        if not self.holding:
            raise ValueError("there is no message to release: peek first")
        self.holding = False
        if self.assembly is None:
            self._free_record()
        self.assembly = None

    cpdef take(self):
        if self.holding:
            raise ValueError("release the message that was peeked at first")
        while self._find_record():
            self._assemble()
            if self.missing_bytes == 0:
                message, self.assembly = self.assembly, None
                return message
        return None

    def discard(self):
        self.assembly = None
        self.ring.discard()

    cpdef bint sleep(self) except -1:
        self.own_bell.announce()
        if self.holding or load(self.ring.tail) != self.head:
            self.own_bell.withdraw()
            return False
        return True

    cpdef wake(self):
        self.own_bell.withdraw()

    cdef bint _find_record(self) except -1:
        """Moves the head to the next record, if there is one, and reads its prefix."""
        cdef uint64_t capacity = self.ring.capacity
        cdef uint64_t tail = load(self.ring.tail)
        if tail == self.head:
            return False
        # The writer restarts only an empty ring, so this cannot move while a record waits.
        cdef uint64_t at = max(self.head, load(self.ring.restart))
        if at % 8 or at >= tail or tail - at > capacity:
            raise damaged(f"its head is at {at} and its tail at {tail}")
        cdef uint64_t unread_bytes = tail - at
        cdef uint64_t padding_bytes = 0
        self._read_prefix(at)
        if self.prefix.size == PADDING:
            padding_bytes = capacity - at % capacity
            at += padding_bytes
            self._read_prefix(at)
        cdef uint64_t record_bytes = footprint(self.prefix.size)
        if padding_bytes + record_bytes > unread_bytes or at % capacity + record_bytes > capacity:
            raise damaged(f"a record of {self.prefix.size} bytes at {at} overruns it")
        cdef uint64_t message_bytes = <uint64_t>self.prefix.size + self.prefix.following
        if self.assembly is not None and message_bytes != self.missing_bytes:
            raise damaged(f"a message lacks {self.missing_bytes} bytes, but {message_bytes} follow")
        # Or a writer could keep the reader busy for ever with pieces that hold nothing.
        if self.prefix.following and self.prefix.size != piece_bytes(capacity):
            raise damaged(f"a message goes on after a piece of {self.prefix.size} bytes")
        if message_bytes > self.max_message_bytes:
            raise MessageTooLarge(
                f"a ring holds a message of {message_bytes} bytes, "
                f"but its reader takes at most {self.max_message_bytes}"
            )
        self.head = at
        return True

    cdef void _read_prefix(self, uint64_t at) noexcept:
        cdef uint64_t raw = load(<uint64_t*>(self.ring.data + at % self.ring.capacity))
        memcpy(&self.prefix, &raw, PREFIX_BYTES)

    cdef Py_ssize_t _payload_position(self) noexcept:
        return self.head % self.ring.capacity + PREFIX_BYTES

    cdef int _assemble(self) except -1:
        """Copies out one record of a message, and frees it."""
        if self.assembly is None:
            self.missing_bytes = <uint64_t>self.prefix.size + self.prefix.following
            self.assembly = memoryview(self.allocate(self.missing_bytes))
        cdef Py_buffer* copy = PyMemoryView_GET_BUFFER(self.assembly)
        assert <uint64_t>copy.len >= self.missing_bytes
        memcpy(
            <uint8_t*>copy.buf + (copy.len - self.missing_bytes),
            self.ring.data + self._payload_position(),
            self.prefix.size,
        )
        finish_loads()
        if load(self.ring.version) != VERSION:
            raise damaged("it has been discarded")
        self.missing_bytes = self.prefix.following
        return self._free_record()

    cdef int _free_record(self) except -1:
        self.head += footprint(self.prefix.size)
        store(self.ring.head, self.head)
        return self.writer_bell.ring()
