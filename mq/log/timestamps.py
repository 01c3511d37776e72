"""Look-ups by time: planned and closed on the loop, run on any other thread."""

from collections.abc import Iterator
from functools import partial

from mq.log.index import Index, IndexEntry
from mq.log.lease import SegmentRef
from mq.log.segment import Segment
from mq.records import RecordCursor, first_at_or_after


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
        """Off the loop. Raises `LogDamaged`, `StorageFailed` or `ReadStale`."""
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
