"""When the records at an offset were made."""

from contextlib import suppress

from mq.log.errors import LogDamaged, ReadStale
from mq.log.index import INTERVAL_BYTES
from mq.log.lease import SegmentRef
from mq.log.segment import walk
from mq.protocol.errors import StorageFailed

_REACH_BYTES = 2 * INTERVAL_BYTES
"""One interval reaches the batch that holds the offset, and another passes markers after it."""


class TimestampLookup:
    """Planned and closed on the loop, and run on any other thread."""

    def __init__(self, lease: SegmentRef, offset: int) -> None:
        self._lease = lease
        self._offset = offset
        index = lease.segment.index
        self._start = index.before_offset(offset) if index else None

    def run(self) -> int | None:
        """The timestamp at which the next batch of records begins, if one is near and readable.

        A damaged batch gives none. It is left to reads to report that.
        """
        with suppress(LogDamaged, ReadStale, StorageFailed):
            return self._lease.run(self._search)
        return None

    def close(self) -> None:
        self._lease.close()

    def _search(self) -> int | None:
        lease = self._lease
        index = lease.load_index()
        offset, position, _ = self._start or index.before_offset(self._offset)
        end = min(position + _REACH_BYTES + lease.segment.largest_batch_bytes, lease.size_bytes)
        for header, _ in walk(lease.open(), offset, position, end, index.gaps):
            if header.next_offset > self._offset and header.count and not header.control:
                return header.base_timestamp
        return None
