"""A segment's sparse index, by offset and by time.

An entry marks the start of a batch. On disk it is three little-endian 64-bit integers:

    offset      every earlier batch ends at or below this
    position    in the segment file
    timestamp   the highest in the segment's earlier batches

The checkpoint holds the number of entries and their CRC, so the file is only ever appended to.
"""

cimport cython
from cpython cimport array
from libc.stdint cimport int64_t

import array
import struct
import zlib
from bisect import bisect_left
from collections import namedtuple

from mq.log.transaction_index import TransactionIndex
from mq.log.gaps import Gaps

cdef int64_t INTERVAL = 32 << 10

INTERVAL_BYTES = INTERVAL
ENTRY_BYTES = 24
NO_TIMESTAMP = -(1 << 63)

_ENTRY = struct.Struct("<qqq")


IndexEntry = namedtuple("IndexEntry", "offset position timestamp")


cdef inline Py_ssize_t _count_below(array.array rising, int64_t value) noexcept:
    cdef Py_ssize_t middle, low = 0, high = len(rising)
    while low < high:
        middle = (low + high) >> 1
        if rising.data.as_longlongs[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Py_ssize_t _last_up_to(array.array rising, int64_t value) noexcept:
    """The number of the last entry that is not above the value, or else of the first."""
    return max(_count_below(rising, value + 1) - 1, 0)


@cython.final
cdef class Index:
    def __cinit__(self, base_offset, stored=b""):
        values = array.array("q", (base_offset, 0, NO_TIMESTAMP))
        values.frombytes(stored)
        self.offsets, self.positions, self.timestamps = values[::3], values[1::3], values[2::3]
        self.entries = len(stored) // ENTRY_BYTES
        self.crc = zlib.crc32(stored)
        self.aborted = TransactionIndex()
        self.gaps = Gaps()

    cpdef add(self, int64_t offset, int64_t position, int64_t timestamp):
        if position - self.positions.data.as_longlongs[self.entries] >= INTERVAL:
            self.entries += 1
            self.crc = zlib.crc32(_ENTRY.pack(offset, position, timestamp), self.crc)
            if len(self.offsets) > self.entries:
                del self.offsets[self.entries :]
                del self.positions[self.entries :]
                del self.timestamps[self.entries :]
        array.extend_buffer(self.offsets, <char*>&offset, 1)
        array.extend_buffer(self.positions, <char*>&position, 1)
        array.extend_buffer(self.timestamps, <char*>&timestamp, 1)

    def encode(self, first=0):
        wanted = slice(1 + first, 1 + self.entries)
        values = array.array("q", bytes((self.entries - first) * ENTRY_BYTES))
        values[::3] = self.offsets[wanted]
        values[1::3] = self.positions[wanted]
        values[2::3] = self.timestamps[wanted]
        return values.tobytes()

    def up_to(self, int64_t size):
        entries = min(_last_up_to(self.positions, size - 1), self.entries)
        return Index(self.offsets[0], self.encode()[: entries * ENTRY_BYTES])

    def before_offset(self, int64_t offset):
        return self._entry(_last_up_to(self.offsets, offset))

    def before_position(self, int64_t position):
        return self._entry(_last_up_to(self.positions, position))

    def before_time(self, timestamp):
        return self._entry(max(bisect_left(self.timestamps, timestamp) - 1, 0))

    def _entry(self, number):
        return IndexEntry(self.offsets[number], self.positions[number], self.timestamps[number])

    cdef Range range_of(self, int64_t offset, int64_t below, int64_t most, int64_t size) noexcept:
        """What to read of a segment of `size` bytes: about `most`, but at least one interval."""
        cdef long long* offsets = self.offsets.data.as_longlongs
        cdef long long* positions = self.positions.data.as_longlongs
        cdef Py_ssize_t first = _last_up_to(self.offsets, offset)
        cdef Py_ssize_t last = _count_below(self.offsets, below)
        if positions[first] + most < size:
            last = min(last, max(_last_up_to(self.positions, positions[first] + most), first + 1))
        if last < len(self.positions):
            size = positions[last]
        return Range(offsets[first], positions[first], size)
