"""Allocates the memory that requests are read into, within one limit for all connections.

While half of it is free, a request gets room for the whole length that it announces. After that it
gets only twice what it has sent, so a client that announces much and sends little keeps nobody
waiting. When a request does wait, connections that have kept their room too long are closed.

A buffer's owner is a connection. The pool calls its `wake` to have it ask for room again, and its
`evict` to have it give the room back.
"""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.time cimport CLOCK_MONOTONIC

from mq.transport.turn_timer cimport seconds_on

from mq.kafka.limits import MAX_REQUEST_BYTES

cdef Py_ssize_t MAX_CAPACITY = MAX_REQUEST_BYTES + SMALL_BYTES

# Returned buffers are kept, because fresh pages cost more than the copy into them.
cdef Py_ssize_t MAX_SPARE_BYTES = 32 << 20


@cython.final
@cython.freelist(64)
cdef class RequestBuffer:
    """Its memory lasts as long as it does, even once the pool has given it to another request."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.capacity, False, flags)

    def __dealloc__(self):
        if self.is_pooled:
            munmap(self.start, self.capacity)
        else:
            PyMem_Free(self.start)


cdef RequestBuffer small_buffer(Py_ssize_t size):
    """One that no limit counts."""
    cdef RequestBuffer buffer = RequestBuffer.__new__(RequestBuffer)
    buffer.start = <uint8_t*>PyMem_Malloc(size)
    if buffer.start == NULL:
        raise MemoryError
    buffer.capacity = size
    return buffer


cdef RequestBuffer _mapped_buffer(Py_ssize_t size):
    cdef RequestBuffer buffer = RequestBuffer.__new__(RequestBuffer)
    cdef void* start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if start == MAP_FAILED:
        PyErr_SetFromErrno(OSError)
    buffer.start, buffer.capacity, buffer.is_pooled = <uint8_t*>start, size, True
    return buffer


@cython.final
cdef class BufferPool:
    def __init__(self, limits):
        self._limit_bytes = limits.request_memory_bytes
        self._contended_seconds = limits.contended_seconds
        self._owned = {}
        self._waiting = {}  # Owners, the first in the queue first.
        self._spare = {}  # Lists of buffers, by capacity.

    def reclaim(self, double now):
        cdef RequestBuffer buffer
        if self._waiting:
            for owner, buffer in list(self._owned.items()):
                is_overdue = buffer.allocated_at < now - self._contended_seconds
                if is_overdue and owner not in self._waiting:
                    owner.evict()
            self._wake_first()

    cdef RequestBuffer grow(self, object owner, RequestBuffer full, Py_ssize_t size):
        """More room for a request of `size` bytes, which begins with what is in `full`, if any.

        With `None` the owner keeps what it has, and is woken when its turn may have come.
        """
        cdef Py_ssize_t earned, capacity = _capacity(size)
        if self._waiting or self.allocated_bytes + capacity > self._limit_bytes // 2:
            if full is None:
                return small_buffer(SMALL_BYTES)
            self._waiting[owner] = None
            if next(iter(self._waiting)) is not owner:
                self._wake_first()  # It may have waited only for this one to finish.
                return None
            earned = min(capacity, 2 * full.capacity)
            if self.allocated_bytes + earned <= self._limit_bytes:
                capacity = earned
            elif self._detached_count or not self._owned.keys() <= self._waiting.keys():
                return None
            # Or else nobody can finish and make room, so this one may overdraw.
        cdef RequestBuffer buffer = self._take(capacity)
        if full is not None:
            memcpy(buffer.start, full.start, full.capacity)
        self.release(owner, True)
        buffer.allocated_at = seconds_on(CLOCK_MONOTONIC)
        self._owned[owner] = buffer
        self.allocated_bytes += capacity
        return buffer

    cdef RequestBuffer detach(self, object owner):
        """The owner's buffer, if it has one, which stays allocated until `release_detached`.

        It holds a whole request and comes back as soon as a shard has replied, so nobody evicts it.
        """
        cdef RequestBuffer buffer = self._owned.pop(owner, None)
        self._detached_count += buffer is not None
        return buffer

    cdef int release_detached(self, RequestBuffer buffer) except -1:
        self._detached_count -= 1
        self.allocated_bytes -= buffer.capacity
        self._keep(buffer)
        return self._wake_first()

    cdef int release(self, object owner, bint reusable) except -1:
        cdef RequestBuffer buffer = self._owned.pop(owner, None)
        if buffer is not None:
            self.allocated_bytes -= buffer.capacity
            if reusable:
                self._keep(buffer)
        return self.stop_waiting(owner)

    cdef int stop_waiting(self, object owner) except -1:
        if self._waiting:
            self._waiting.pop(owner, None)
        return self._wake_first()

    cdef int _wake_first(self) except -1:
        if self._waiting:
            next(iter(self._waiting)).wake()
        return 0

    cdef int _keep(self, RequestBuffer buffer) except -1:
        if buffer.capacity > MAX_SPARE_BYTES:
            return 0
        if self._spare_bytes + buffer.capacity > MAX_SPARE_BYTES:
            self._spare.clear()  # The sizes in demand will come back.
            self._spare_bytes = 0
        self._spare.setdefault(buffer.capacity, []).append(buffer)
        self._spare_bytes += buffer.capacity
        return 0

    cdef RequestBuffer _take(self, Py_ssize_t capacity):
        cdef list spare = self._spare.get(capacity)
        if not spare:
            return _mapped_buffer(capacity)
        self._spare_bytes -= capacity
        return spare.pop()


cdef Py_ssize_t _capacity(Py_ssize_t size) noexcept:
    cdef Py_ssize_t power_of_two = SMALL_BYTES
    while power_of_two < size:
        power_of_two *= 2
    return max(size, min(power_of_two, MAX_CAPACITY))
