"""Reads and look-ups by time: planned and closed on the loop, run on any thread."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mq.log.aborted import AbortedBatches
from mq.log.epochs import epoch_at
from mq.log.errors import WouldBlock
from mq.log.index import INTERVAL_BYTES, Entry, Index
from mq.log.lease import Lease
from mq.log.segment import follows
from mq.protocol.errors import CorruptRecord
from mq.records import HEADER_BYTES, first_at_or_after, headers, hollow, read_header, scan


class Filled(NamedTuple):
    length: int
    """0 only if `below` falls inside the first batch, or in a gap before it."""

    next_offset: int


class Read:
    """Whole batches from one segment, beginning with the one that holds an offset."""

    def __init__(
        self, lease: Lease, offset: int, below: int, max_bytes: int, aborts: Sequence[Lease]
    ) -> None:
        """A batch that a marker in one of `aborts` aborted is served without its records."""
        self._lease = lease
        self._aborts = aborts
        self._offset = offset
        self._below = below
        self._max_bytes = max_bytes
        self._served: tuple[int, int] | None = None
        index = lease.segment.index
        self._range = self._look_up(index) if index else None
        span = self._range[1] - self._range[0].position if self._range else lease.size_bytes
        self.size = min(span, max(max_bytes, lease.segment.largest_batch_bytes))
        """The room that `into` needs."""

    def into(self, buffer: memoryview | bytearray, wait: bool) -> Filled:
        """Fill the buffer with checked batches, up to the first that is damaged.

        Raises `LogDamaged` if that is the very first, `StorageFailed`, `ReadStale`, and
        without `wait`, `WouldBlock`. It can be called again.
        """
        assert len(buffer) >= self.size
        return self._lease.run(lambda: self._fill(memoryview(buffer), wait))

    def close(self) -> None:
        lease = self._lease
        if self._served and self._served[0] < lease.segment.cold_bytes:
            lease.resources.write_behind.drop_behind_reader(lease.segment, *self._served)
        for held in (lease, *self._aborts):
            held.close()

    def _look_up(self, index: Index) -> tuple[Entry, int]:
        start = index.before_offset(self._offset)
        size = self._lease.size_bytes
        return start, index.end_of_read(start.position, self._below, self._max_bytes, size)

    def _fill(self, buffer: memoryview, wait: bool) -> Filled:
        lease = self._lease
        if not wait and (self._range is None or lease.file is None):
            raise WouldBlock
        if self._range is None:
            self._range = self._look_up(lease.load_index())
        indexes = [held.run(partial(held.load_index, wait=wait)).aborted for held in self._aborts]
        (offset, position, _), end = self._range
        if offset < self._offset:
            offset, position = self._skip_to_batch(offset, position, end, wait)
        data = self._read(buffer[: min(self.size, end - position)], position, wait)
        filled = self._accept(data[: scan(data).length], offset)
        if filled is None:
            raise lease.segment.damaged(offset, position)
        self._served = (position, position + filled.length)
        if indexes and filled.length:
            served = data[: filled.length]
            first = read_header(served).base_offset
            if aborted := AbortedBatches(indexes, first, filled.next_offset):
                return Filled(hide_aborted(served, aborted), filled.next_offset)
        return filled

    def _read(self, buffer: memoryview, position: int, wait: bool) -> memoryview:
        if wait:
            return buffer[: self._lease.open().read_into(buffer, position)]
        if self._lease.open().read_cached_into(buffer, position) < len(buffer):
            raise WouldBlock
        return buffer

    def _skip_to_batch(self, offset: int, start: int, end: int, wait: bool) -> tuple[int, int]:
        """From an index entry to the wanted batch, trusting base offsets only across gaps."""
        length = min(INTERVAL_BYTES + HEADER_BYTES, end - start)
        window = self._read(memoryview(bytearray(length)), start, wait)
        skipped = 0
        with suppress(CorruptRecord):
            while skipped < len(window):
                header = read_header(window, skipped)
                base_offset = header.base_offset if self._lease.has_gaps else offset
                next_offset = base_offset + header.last_offset_delta + 1
                if next_offset > self._offset:
                    return offset, start + skipped
                offset = next_offset
                skipped += header.size
        raise self._lease.segment.damaged(offset, start + skipped)

    def _accept(self, data: memoryview, offset: int) -> Filled | None:
        """The batches to serve, having checked the two fields that their CRCs do not cover."""
        lease = self._lease
        length = 0
        epoch, epoch_end = None, offset
        for header in headers(data):
            if header.base_offset >= epoch_end:
                epoch, epoch_end = epoch_at(lease.epochs, header.base_offset, lease.next_offset)
            if (
                not follows(header, offset, lease.has_gaps)
                or header.leader_epoch != epoch
                or header.next_offset > lease.next_offset
            ):
                break
            if header.next_offset > self._below:
                return Filled(length, max(self._offset, min(header.base_offset, self._below)))
            if length and length + header.size > self._max_bytes:
                break
            length += header.size
            offset = header.next_offset
        return Filled(length, offset) if length else None


def hide_aborted(batches: memoryview, aborted: AbortedBatches) -> int:
    """Cut aborted batches down to their headers, in place. Return the length that is left."""
    read = written = 0
    for header in headers(batches):
        batch = batches[read : read + header.size]
        kept = hollow(batch) if header in aborted else batch
        if written < read or kept is not batch:
            batches[written : written + len(kept)] = kept
        read += header.size
        written += len(kept)
    return written


class TimeSearch:
    """The first offset whose timestamp is at or after a time, or else `below`."""

    def __init__(self, lease: Lease | None, timestamp_ms: int, below: int) -> None:
        self._lease = lease
        self._timestamp_ms = timestamp_ms
        self._below = below
        index = lease.segment.index if lease else None
        self._start = index.before_time(timestamp_ms) if index else None

    def run(self) -> int:
        """Off the loop. Raises `LogDamaged`, `StorageFailed` or `ReadStale`."""
        if (lease := self._lease) is None:
            return self._below
        return min(lease.run(lambda: self._search(lease)), self._below)

    def close(self) -> None:
        if self._lease:
            self._lease.close()

    def _search(self, lease: Lease) -> int:
        start = self._start or lease.load_index().before_time(self._timestamp_ms)
        end, has_gaps = lease.size_bytes, lease.has_gaps
        for header, batch in lease.segment.walk_all(lease.open(), start, end, has_gaps=has_gaps):
            if header.max_timestamp >= self._timestamp_ms:
                offset = first_at_or_after(batch, self._timestamp_ms)
                if offset is not None:
                    return offset
        return lease.next_offset
