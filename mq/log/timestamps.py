"""Look-ups by time: planned and closed on the loop, run on any other thread."""

from collections.abc import Iterator
from functools import partial

from mq.log.index import Index, IndexEntry
from mq.log.lease import SegmentRef
from mq.log.segment import Segment
from mq.records import RecordCursor, first_at_or_after


def candidates(segments: list[Segment], timestamp_ms: int, offsets: range) -> Iterator[Segment]:
    """The first that reaches the time, and one more if it may do so with deleted records only."""
    for segment in segments:
        overlaps = offsets.start < segment.next_offset and segment.base_offset < offsets.stop
        if overlaps and segment.size_bytes and segment.max_timestamp >= timestamp_ms:
            yield segment
            if segment.base_offset >= offsets.start:
                return


class OffsetForTimeSearch:
    """The first of some offsets whose timestamp is at or after a time, or else their end."""

    def __init__(self, leases: list[SegmentRef], timestamp_ms: int, offsets: range) -> None:
        self._leases = leases
        self._timestamp_ms = timestamp_ms
        self._offsets = offsets
        indexes = (lease.segment.index for lease in leases)
        self._starts = [self._start_in(index) if index else None for index in indexes]
        self.record: tuple[int, int] | None = None
        """The timestamp and leader epoch of the record that `run` found."""

    def run(self) -> int:
        """Off the loop. Raises `LogDamaged`, `StorageFailed` or `ReadStale`."""
        for lease, start in zip(self._leases, self._starts, strict=True):
            offset = lease.run(partial(self._search, lease, start))
            if offset is not None:
                return min(offset, self._offsets.stop)
        return self._offsets.stop

    def close(self) -> None:
        for lease in self._leases:
            lease.close()

    def _start_in(self, index: Index) -> IndexEntry:
        return max(index.before_time(self._timestamp_ms), index.before_offset(self._offsets.start))

    def _search(self, lease: SegmentRef, start: IndexEntry | None) -> int | None:
        start = start or self._start_in(lease.load_index())
        end, gaps = lease.size_bytes, lease.load_index().gaps
        for header, batch in lease.segment.walk_all(lease.open(), start, end, gaps, lease.epochs):
            if header.max_timestamp >= self._timestamp_ms:
                offset = first_at_or_after(batch, self._timestamp_ms, self._offsets.start)
                if offset is not None:
                    record = next(RecordCursor(batch, "", 0, offset), None)  # A marker gives none.
                    timestamp_ms = record.timestamp if record else header.max_timestamp
                    self.record = timestamp_ms, header.leader_epoch
                    return offset
        # Deleted records may be all that give the segment its time. Then the next is searched.
        return lease.next_offset if lease.segment.base_offset >= self._offsets.start else None
