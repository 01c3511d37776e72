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
