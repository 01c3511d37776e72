"""When the records at an offset were made, from batch headers alone."""

from contextlib import suppress

from mq.log.errors import LogDamaged, ReadStale
from mq.log.index import INTERVAL_BYTES
from mq.log.lease import Lease
from mq.protocol.errors import CorruptRecord, StorageFailed
from mq.records import HEADER_BYTES, read_header

_WINDOW_BYTES = INTERVAL_BYTES + HEADER_BYTES
_MAX_WINDOWS = 2
"""The first reaches the batch that holds the offset, and the second passes markers after it."""


class Dating:
    """Planned and closed on the loop, and run on any other thread."""

    def __init__(self, lease: Lease, offset: int) -> None:
        self._lease = lease
        self._offset = offset
        index = lease.segment.index
        self._start = index.before_offset(offset) if index else None

    def run(self) -> int | None:
        """The timestamp at which the next batch of records begins, if one is near and readable.

        No CRC is checked, so this is for watching only. Reads report any damage.
        """
        with suppress(CorruptRecord, LogDamaged, ReadStale, StorageFailed):
            return self._lease.run(self._search)
        return None

    def close(self) -> None:
        self._lease.close()

    def _search(self) -> int | None:
        lease = self._lease
        position = (self._start or lease.load_index().before_offset(self._offset)).position
        for _ in range(_MAX_WINDOWS):
            if position >= lease.size_bytes:
                break
            window = bytearray(min(_WINDOW_BYTES, lease.size_bytes - position))
            length, passed = lease.open().read_into(memoryview(window), position), 0
            while passed + HEADER_BYTES <= length:
                header = read_header(window, passed)
                if header.next_offset > self._offset and header.count and not header.control:
                    return header.base_timestamp
                passed += header.size
            position += passed
        return None
