"""Look-ups by time: planned and closed on the loop, run on any other thread."""

from mq.log.lease import Lease
from mq.records import first_at_or_after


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
