"""The open files, indexes and tails that a shard keeps, each within its limit.

Only the loop may touch these. An I/O thread uses a file that the loop holds for it.
"""

import logging
from collections import OrderedDict
from contextlib import suppress

from mq.log.index import ENTRY_BYTES
from mq.log.io.disk import File
from mq.log.io.limits import StorageLimits
from mq.log.io.threads import IoPool, IoThreads
from mq.log.segment import Segment
from mq.log.tail import Tail

_INDEX_OVERHEAD_BYTES = 16 << 10
"""The most that an index holds beyond its stored entries."""

_SCARCE_TICKS = 80
"""For this long after descriptors ran out, the cache stays small and the shard reports it."""

_LEAST_TAIL_BYTES = 4 << 10
_USUAL_TAIL_BYTES = 128 << 10
_MOST_TAIL_BYTES = 2 << 20

_logger = logging.getLogger(__name__)


class FileHandle:
    """An open file, and the count of those who need it to stay open."""

    def __init__(self, segment: Segment, file: File, threads: IoThreads) -> None:
        self.file = file
        self._segment = segment
        self._threads = threads
        self._holders = 1

    def hold(self) -> "FileHandle":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if self._holders:
            return
        if self._segment.stale:  # The last close of a deleted file frees its blocks, slowly.
            self._threads.submit(self._close, lambda _: None, IoPool.UPKEEP)
        else:  # At once, or one turn could open any number of files before the first is closed.
            self._close()

    def _close(self) -> None:
        with suppress(OSError):  # Durability rests on fsync, never on close.
            self.file.close()


class OpenFiles:
    def __init__(self, threads: IoThreads, limits: StorageLimits) -> None:
        self._threads = threads
        self._limits = limits
        self._limit = limits.max_open_files
        self._handles: OrderedDict[Segment, FileHandle] = OrderedDict()
        self.scarce_ticks = 0
        self.refs = 0
        """The segment references that are open. Each may hold a file that the cache has let go."""

    @property
    def has_too_many_reads(self) -> bool:
        return self.refs > (1 if self.scarce_ticks else self._limits.max_read_files)

    def ran_out(self) -> None:
        """Something else has taken more descriptors than its share, so the cache gives way."""
        if not self.scarce_ticks:
            _logger.warning("Out of file descriptors. Raise the node's limit on open files.")
        self.scarce_ticks = _SCARCE_TICKS
        self._limit = max(len(self._handles) // 2, 1)
        while self._handles:
            self._handles.popitem()[1].release()

    def tick(self) -> None:
        if self.scarce_ticks:
            self.scarce_ticks -= 1
        else:
            self._limit = self._limits.max_open_files

    def find(self, segment: Segment) -> FileHandle | None:
        """Valid until the next `keep` or `close`, unless the caller holds it."""
        handle = self._handles.get(segment)
        if handle is not None:
            self._handles.move_to_end(segment)
        return handle

    def keep(self, segment: Segment, file: File) -> None:
        handle = FileHandle(segment, file, self._threads)
        if segment.stale or segment in self._handles:
            handle.release()
            return
        self._handles[segment] = handle
        if len(self._handles) > self._limit:
            self._handles.popitem(last=False)[1].release()

    def close(self, segment: Segment) -> None:
        if handle := self._handles.pop(segment, None):
            handle.release()


class IndexCache:
    """The indexes that can be loaded again. The one unused for longest is dropped first."""

    def __init__(self, limit_bytes: int) -> None:
        self._room_bytes = limit_bytes
        self._sizes: OrderedDict[Segment, int] = OrderedDict()

    def keep(self, segment: Segment) -> None:
        assert segment.index is not None
        self.forget(segment)
        entries = segment.index.entries + segment.index.aborted.entries + segment.index.gaps.entries
        self._sizes[segment] = entries * ENTRY_BYTES + _INDEX_OVERHEAD_BYTES
        self._room_bytes -= self._sizes[segment]
        while self._room_bytes < 0 and len(self._sizes) > 1:
            oldest = next(iter(self._sizes))
            self.forget(oldest)
            oldest.index = None

    def touch(self, segment: Segment) -> None:
        if segment in self._sizes:
            self._sizes.move_to_end(segment)

    def forget(self, segment: Segment) -> None:
        self._room_bytes += self._sizes.pop(segment, 0)


class TailMemory:
    """Shares the memory for tails among the logs that are written to."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._used_bytes = self._tails = 0

    def renew(
        self, old: Tail | None, segment: Segment, batch_bytes: int, wanted_bytes: int
    ) -> Tail | None:
        """A tail with room for a batch, in the place of one that is full and written out.

        It keeps the last `wanted_bytes` of that, if it can. A busy log's tails grow, so that its
        segment is written in large pieces.
        """
        self.release(old)
        least = max(_power_of_two(4 * batch_bytes), _LEAST_TAIL_BYTES)
        if self._used_bytes + least > 2 * self._limit_bytes:
            return None
        grown = min(4 * old.capacity, _USUAL_TAIL_BYTES) if old else 0
        wish = min(_power_of_two(max(grown, 4 * wanted_bytes)), _MOST_TAIL_BYTES)
        share = min(self._limit_bytes // (self._tails + 1), self._limit_bytes - self._used_bytes)
        capacity = max(least, min(wish, _power_of_two(share + 1) // 2))
        self._used_bytes += capacity
        self._tails += 1
        if old and old.size:
            return old.successor(capacity, min(wanted_bytes + capacity // 16, capacity // 2))
        return Tail(capacity, segment.size_bytes, segment.next_offset)

    def release(self, tail: Tail | None) -> None:
        if tail:
            self._used_bytes -= tail.capacity
            self._tails -= 1


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
