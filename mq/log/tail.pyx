"""A log's newest batches, in memory: the journal, the segment file and live readers all copy them
from here.

    | batch | batch | batch |   free   | where the third starts | the second | the first |

The bytes are those at the end of the active segment, with no gap in their offsets. A tail is only
added to. When it is full the log makes a successor, so a read that was planned on the old one stays
good on any thread. These batches were checked as they came, and have never been on a disk, so
reads do not check them again.
"""

cimport cython
from libc.string cimport memcpy

from mq.records cimport layout
from mq.records.layout cimport get32, get64
from mq.records.memory cimport BufferView, take_buffer, view_writable

from mq.log.reader import FileRangeResult, ReadResult

BATCH_OVERHEAD_BYTES = SLOT_BYTES


cdef inline int64_t _next_offset(const uint8_t* batch) noexcept:
    return get64(batch + layout.AT_BASE_OFFSET) + get32(batch + layout.AT_LAST_OFFSET_DELTA) + 1


@cython.final
@cython.no_gc
cdef class Tail:
    def __cinit__(self, Py_ssize_t capacity, int64_t position, int64_t base_offset):
        assert capacity > 0 and capacity % SLOT_BYTES == 0
        self.block = take_buffer(capacity)
        self.slots_end = <uint32_t*>(self.block.start + capacity)
        self.capacity, self.position, self.base_offset = capacity, position, base_offset

    @property
    def room_bytes(self):
        return self.capacity - self.size - self.count * SLOT_BYTES

    def bytes_from(self, int64_t position):
        assert self.position <= position <= self.position + self.size
        return memoryview(self.block)[position - self.position : self.size]

    def size_from(self, int64_t offset):
        return self.size - self._start_of(self._count_ending_by(offset))

    def successor(self, Py_ssize_t capacity, Py_ssize_t kept_bytes):
        assert self.count and 0 <= kept_bytes <= capacity // 2
        cdef Py_ssize_t number, first = 0
        if kept_bytes < self.size:
            first = min(self._count_within(self.size - kept_bytes - 1) + 1, self.count)
        cdef const uint8_t* start = self.block.start
        cdef int64_t base_offset = self.base_offset
        if first:
            base_offset = _next_offset(start + self._start_of(first - 1))
        cdef Tail successor = Tail(capacity, self.position + self._start_of(first), base_offset)
        for number in range(first, self.count):
            successor.add(
                start + self._start_of(number), self._start_of(number + 1) - self._start_of(number)
            )
        return successor

    cdef void add(self, const uint8_t* batch, Py_ssize_t size) noexcept:
        """The caller has seen to it that there is room."""
        memcpy(self.block.start + self.size, batch, size)
        self.count += 1
        self.slots_end[-self.count] = <uint32_t>self.size
        self.size += size

    cdef const uint8_t* at(self, int64_t position) noexcept:
        return self.block.start + (position - self.position)

    cdef TailRead plan_read(self, int64_t offset, int64_t below, int64_t max_bytes):
        """From the batch that holds `offset`, which must be here: those that end by `below` and
        fit `max_bytes`, though the first need not fit."""
        cdef Py_ssize_t first = self._count_ending_by(offset)
        cdef Py_ssize_t start = self._start_of(first), end = self._count_ending_by(below)
        if self._start_of(end) - start > max_bytes:
            end = max(self._count_within(start + max_bytes), first + 1)
        cdef TailRead read = TailRead.__new__(TailRead)
        read.block, read.start = self.block, self.block.start + start
        read.next_offset = offset
        if first < end:
            read.size = self._start_of(end) - start
            read.next_offset = _next_offset(self.block.start + self._start_of(end - 1))
        return read

    cdef Py_ssize_t _start_of(self, Py_ssize_t number) noexcept:
        return self.slots_end[-1 - number] if number < self.count else self.size

    cdef Py_ssize_t _count_ending_by(self, int64_t offset) noexcept:
        """How many batches have only offsets below this. Most readers are near the end."""
        cdef Py_ssize_t middle, low = self.count, high = self.count, step = 1
        while low and _next_offset(self.block.start + self._start_of(low - 1)) > offset:
            high, low, step = low - 1, max(low - step, 0), 2 * step
        while low < high:
            middle = (low + high) >> 1
            if _next_offset(self.block.start + self._start_of(middle)) <= offset:
                low = middle + 1
            else:
                high = middle
        return low

    cdef Py_ssize_t _count_within(self, int64_t size) noexcept:
        """How many batches lie wholly in the first so many bytes."""
        cdef Py_ssize_t middle, low = 0, high = self.count
        while low < high:
            middle = (low + high) >> 1
            if self._start_of(middle + 1) <= size:
                low = middle + 1
            else:
                high = middle
        return low


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class TailRead:
    def into(self, buffer, bint wait):
        cdef BufferView target = view_writable(buffer)
        assert target.size >= self.size
        memcpy(target.start, self.start, self.size)
        return ReadResult(self.size, self.next_offset)

    def locate(self, buffer, bint wait, bint may_share):
        return FileRangeResult(*self.into(buffer, wait), None, 0)

    def close(self):
        pass
