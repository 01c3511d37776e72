"""Look-ups by record timestamp: from a time to an offset, and from an offset to a time.

The loop plans and closes each, and an I/O thread runs it. Retention does not use these
timestamps, but those of append_times.py.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from mq.log.errors import LogDamaged, ReadStale
from mq.log.index import INTERVAL_BYTES, Index, IndexEntry
from mq.log.reader import SegmentRef
from mq.log.segment import Segment, walk
from mq.protocol.errors import StorageFailed
from mq.records import RecordCursor, first_at_or_after

_REACH_BYTES = 2 * INTERVAL_BYTES
"""One interval reaches the batch that holds the offset, and another passes markers after it."""


def segments_to_search(
    segments: list[Segment], timestamp_ms: int, offsets: range
) -> Iterator[Segment]:
    """The first that reaches the time, and one more if it may do so with deleted records only."""
    for segment in segments:
        overlaps = offsets.start < segment.next_offset and segment.base_offset < offsets.stop
        if overlaps and segment.size_bytes and segment.max_timestamp >= timestamp_ms:
            yield segment
            if segment.base_offset >= offsets.start:
                return


class OffsetForTimeSearch:
    """The first of some offsets whose timestamp is at or after a time, or else their end."""

    def __init__(self, refs: list[SegmentRef], timestamp_ms: int, offsets: range) -> None:
        self._refs = refs
        self._timestamp_ms = timestamp_ms
        self._offsets = offsets
        indexes = (ref.segment.index for ref in refs)
        self._starts = [self._start_in(index) if index else None for index in indexes]
        self.record: tuple[int, int] | None = None
        """The timestamp and leader epoch of the record that `run` found."""

    def run(self) -> int:
        """Raises `LogDamaged`, `StorageFailed` or `ReadStale`."""
        for ref, start in zip(self._refs, self._starts, strict=True):
            offset = ref.run(partial(self._search, ref, start))
            if offset is not None:
                return min(offset, self._offsets.stop)
        return self._offsets.stop

    def close(self) -> None:
        for ref in self._refs:
            ref.close()

    def _start_in(self, index: Index) -> IndexEntry:
        return max(index.before_time(self._timestamp_ms), index.before_offset(self._offsets.start))

    def _search(self, ref: SegmentRef, start: IndexEntry | None) -> int | None:
        start = start or self._start_in(ref.load_index())
        end, gaps = ref.size_bytes, ref.load_index().gaps
        for header, batch in ref.segment.walk_all(ref.open(), start, end, gaps, ref.epochs):
            if header.max_timestamp >= self._timestamp_ms:
                offset = first_at_or_after(batch, self._timestamp_ms, self._offsets.start)
                if offset is not None:
                    record = next(RecordCursor(batch, "", 0, offset), None)  # A marker gives none.
                    timestamp_ms = record.timestamp if record else header.max_timestamp
                    self.record = timestamp_ms, header.leader_epoch
                    return offset
        # Deleted records may be all that give the segment its time. Then the next is searched.
        return ref.next_offset if ref.segment.base_offset >= self._offsets.start else None


class TimestampLookup:
    """When the records at an offset were made, which tells how old a group's backlog is."""

    def __init__(self, ref: SegmentRef, offset: int) -> None:
        self._ref = ref
        self._offset = offset
        index = ref.segment.index
        self._start = index.before_offset(offset) if index else None

    def run(self) -> int | None:
        """The timestamp at which the next batch of records begins, if one is near and readable.

        A damaged batch gives none. It is left to reads to report that.
        """
        with suppress(LogDamaged, ReadStale, StorageFailed):
            return self._ref.run(self._search)
        return None

    def close(self) -> None:
        self._ref.close()

    def _search(self) -> int | None:
        ref = self._ref
        index = ref.load_index()
        offset, position, _ = self._start or index.before_offset(self._offset)
        end = min(position + _REACH_BYTES + ref.segment.largest_batch_bytes, ref.size_bytes)
        for header, _ in walk(ref.open(), offset, position, end, index.gaps):
            if header.next_offset > self._offset and header.count and not header.control:
                return header.base_timestamp
        return None
