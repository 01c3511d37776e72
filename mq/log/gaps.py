"""A segment's list of the places where its offsets jump, as they do after compaction.

No CRC covers a batch's base offset. This list lets a reader check it: a batch begins where the one
before it ends, unless a gap is listed there, and then exactly where that gap ends.

On disk an entry is two little-endian 64-bit integers: where the gap starts and where it ends. The
checkpoint holds their number and CRC. A follower writes an entry before the batch after the gap,
and syncs the two together, so the file may have more entries than the checkpoint knows.
"""

import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator

ENTRY_BYTES = 16

MAX_ENTRIES = 1 << 16
"""At this many a copied segment rolls, and a compacted one takes in no further segment."""


class Gaps:
    def __init__(self, stored: bytes = b"") -> None:
        values = array("q", stored[: len(stored) - len(stored) % ENTRY_BYTES])
        self._starts, self._ends = values[::2], values[1::2]
        self.crc = zlib.crc32(values)
        self.entries = self.saved_entries = len(self._starts)

    @classmethod
    def of(cls, gaps: Iterable[tuple[int, int]]) -> "Gaps":
        listed = cls()
        for start, end in gaps:
            listed.add(start, end)
        return listed

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self._starts, self._ends, strict=False)

    def add(self, start: int, end: int) -> None:
        self._ends.append(end)
        self._starts.append(start)  # Last, since I/O threads read up to its length.
        self.entries += 1
        self.crc = zlib.crc32(array("q", (start, end)), self.crc)

    def after(self, offset: int) -> int:
        """Where the batch begins that follows one which ends at `offset`."""
        number = bisect_left(self._starts, offset)
        is_listed = number < self.entries and self._starts[number] == offset
        return self._ends[number] if is_listed else offset

    def before(self, offset: int) -> int:
        """Where the batch ends that precedes one which begins at `offset`."""
        number = bisect_left(self._ends, offset)
        is_listed = number < self.entries and self._ends[number] == offset
        return self._starts[number] if is_listed else offset

    def __contains__(self, offset: int) -> bool:
        number = bisect_left(self._starts, offset + 1) - 1
        return number >= 0 and offset < self._ends[number]

    def below(self, offset: int) -> "Gaps":
        """The entries of a segment that is cut to end at this offset."""
        return Gaps(self.encode()[: bisect_left(self._starts, offset) * ENTRY_BYTES])

    def encode(self, first: int = 0) -> bytes:
        """The entries, without the `first` ones."""
        values = array("q", (0, 0)) * (self.entries - first)
        values[::2], values[1::2] = self._starts[first:], self._ends[first:]
        return values.tobytes()
