"""The open files and the indexes that a shard keeps, each within its limit."""

from collections import OrderedDict
from contextlib import suppress

from mq.log.disk import File
from mq.log.index import ENTRY_BYTES
from mq.log.segment import Segment
from mq.log.workers import Lane, Outcome, Workers

_INDEX_OVERHEAD_BYTES = 16 << 10
"""The most that an index holds beyond its stored entries."""


class Handle:
    """An open file, and the count of those who need it to stay open."""

    def __init__(self, file: File, workers: Workers) -> None:
        self.file = file
        self._workers = workers
        self._holders = 1

    def hold(self) -> "Handle":
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if self._holders == 0:  # The last close of a deleted file frees its blocks, slowly.
            self._workers.submit(self.file.close, _ignore_os_error, Lane.UPKEEP)


def _ignore_os_error(outcome: Outcome[None]) -> None:
    with suppress(OSError):  # Durability rests on fsync, never on close.
        outcome.result()


class OpenFiles:
    def __init__(self, workers: Workers, limit: int) -> None:
        self._workers = workers
        self._limit = limit
        self._handles: OrderedDict[Segment, Handle] = OrderedDict()

    def find(self, segment: Segment) -> Handle | None:
        """Valid until the next `keep` or `close`, unless the caller holds it."""
        handle = self._handles.get(segment)
        if handle is not None:
            self._handles.move_to_end(segment)
        return handle

    def keep(self, segment: Segment, file: File) -> None:
        handle = Handle(file, self._workers)
        if segment.stale or segment in self._handles:
            handle.release()
            return
        self._handles[segment] = handle
        if len(self._handles) > self._limit:
            self._handles.popitem(last=False)[1].release()

    def close(self, segment: Segment) -> None:
        if handle := self._handles.pop(segment, None):
            handle.release()


class LoadedIndexes:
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
