"""A segment's transaction index: the transactions that its markers abort.

On disk an entry is three little-endian 64-bit integers: the producer's id, the offset of the
transaction's first batch, which may lie in an earlier segment, and that of its marker. As with the
index by offset, the checkpoint holds their number and CRC, and they can be rebuilt.
"""

import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from operator import sub

from mq.log.producer_state import CompletedTransaction
from mq.records import BatchHeader

_ENTRY_BYTES = 24
MAX_ENTRIES = 1 << 15
"""A segment rolls at this many, so that its entries take 768 KiB however small its batches are."""


class TransactionIndex:
    """The loop adds to that of the active segment while I/O threads read it."""

    def __init__(self, stored: bytes = b"") -> None:
        values = array("q", stored)
        self._producers, self._firsts, self._markers = values[::3], values[1::3], values[2::3]
        self._longest: int = max(map(sub, self._markers, self._firsts), default=0)
        self.crc = zlib.crc32(stored)
        self.entries = self.saved_entries = len(self._markers)

    def add(self, transaction: CompletedTransaction) -> None:
        producer_id, first_offset, marker_offset = transaction
        self._longest = max(self._longest, marker_offset - first_offset)
        self._producers.append(producer_id)
        self._firsts.append(first_offset)
        self._markers.append(marker_offset)  # Last, since I/O threads read up to its length.
        self.entries += 1
        self.crc = zlib.crc32(array("q", transaction), self.crc)

    def encode(self, first: int = 0) -> bytes:
        """The entries, without the `first` ones."""
        values = array("q", (0, 0, 0)) * (self.entries - first)
        values[::3] = self._producers[first:]
        values[1::3] = self._firsts[first:]
        values[2::3] = self._markers[first:]
        return values.tobytes()

    def below(self, offset: int) -> "TransactionIndex":
        """The entries of a segment that is cut to this offset."""
        return TransactionIndex(self.encode()[: bisect_left(self._markers, offset) * _ENTRY_BYTES])

    def overlapping(self, start: int, end: int) -> Iterator[CompletedTransaction]:
        last = bisect_left(self._markers, end + self._longest)
        for number in range(bisect_left(self._markers, start), last):
            if (first := self._firsts[number]) < end:
                yield CompletedTransaction(self._producers[number], first, self._markers[number])


class AbortedBatches:
    """Tells which of the batches between two offsets were aborted."""

    def __init__(self, indexes: Iterable[TransactionIndex], start: int, end: int) -> None:
        """`indexes` are those of the segments that can bear on the range, in order."""
        self._bounds: dict[int, list[int]] = {}
        for index in indexes:
            for producer_id, first_offset, marker_offset in index.overlapping(start, end):
                self._bounds.setdefault(producer_id, []).extend((first_offset, marker_offset))

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def __contains__(self, header: BatchHeader) -> bool:
        # A producer's transactions never overlap, so inside one an odd number of bounds is behind.
        return bisect_right(self._bounds.get(header.producer_id, ()), header.base_offset) % 2 == 1
