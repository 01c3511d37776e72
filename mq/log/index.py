"""A segment's sparse index, by offset and by time.

An entry marks the start of a batch. On disk it is three little-endian 64-bit integers:

    offset      every earlier batch ends at or below this
    position    in the segment file
    timestamp   the highest in the segment's earlier batches

The checkpoint holds the number of entries and their CRC, so the file is only ever appended to.
"""

import zlib
from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from mq.log.aborted import Aborted

INTERVAL_BYTES = 32 << 10
"""A batch gets an entry if it starts this far past the last one: 768 KiB per GiB at most."""

ENTRY_BYTES = 24
NO_TIMESTAMP = -(1 << 63)


class Entry(NamedTuple):
    offset: int
    position: int
    timestamp: int


class Index:
    """In memory, every batch after the last entry has one too, so reads of the tail are exact."""

    def __init__(self, base_offset: int, stored: bytes = b"") -> None:
        """The entry at position 0 is implied, and never stored."""
        values = array("q", (base_offset, 0, NO_TIMESTAMP))
        values.frombytes(stored)
        self._offsets, self._positions, self._timestamps = values[::3], values[1::3], values[2::3]
        self.entries = len(stored) // ENTRY_BYTES
        self.crc = zlib.crc32(stored)
        self.aborted = Aborted()
        """It has a file of its own, but is loaded, rebuilt and dropped together with this."""

    def add(self, offset: int, position: int, timestamp: int) -> None:
        """Note the start of a batch other than the first."""
        if position - self._positions[self.entries] >= INTERVAL_BYTES:
            self.entries += 1
            self.crc = zlib.crc32(array("q", (offset, position, timestamp)), self.crc)
            if len(self._offsets) > self.entries:
                del self._offsets[self.entries :]
                del self._positions[self.entries :]
                del self._timestamps[self.entries :]
        self._offsets.append(offset)
        self._positions.append(position)
        self._timestamps.append(timestamp)

    def encode(self, first: int = 0) -> bytes:
        """The stored entries, without the `first` ones."""
        wanted = slice(1 + first, 1 + self.entries)
        values = array("q", bytes((self.entries - first) * ENTRY_BYTES))
        values[::3] = self._offsets[wanted]
        values[1::3] = self._positions[wanted]
        values[2::3] = self._timestamps[wanted]
        return values.tobytes()

    def up_to(self, size: int) -> "Index":
        """The stored entries of a segment that is cut to this size."""
        entries = min(bisect_left(self._positions, size, lo=1) - 1, self.entries)
        return Index(self._offsets[0], self.encode()[: entries * ENTRY_BYTES])

    def before_offset(self, offset: int) -> Entry:
        """The batch that holds `offset` starts here, or less than an interval later."""
        return self._entry(bisect_right(self._offsets, offset) - 1)

    def before_time(self, timestamp: int) -> Entry:
        """The last entry with only earlier timestamps before it."""
        return self._entry(max(bisect_left(self._timestamps, timestamp) - 1, 0))

    def end_of_read(self, start: int, below: int, max_bytes: int, size: int) -> int:
        """Where to stop reading a segment of `size` bytes from the entry at position `start`."""
        positions = self._positions
        if start + max_bytes >= size:
            last = len(positions)
        else:
            last = max(bisect_right(positions, start + max_bytes) - 1, 0)
            last = max(last, bisect_right(positions, start))
        last = min(last, bisect_left(self._offsets, below))
        return positions[last] if last < len(positions) else size

    def _entry(self, number: int) -> Entry:
        return Entry(self._offsets[number], self._positions[number], self._timestamps[number])
