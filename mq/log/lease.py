"""A reader's hold on one segment: taken and closed on the loop, used on any thread."""

from collections.abc import Callable
from typing import TypeVar

from mq.log.contents import Contents
from mq.log.disk import File
from mq.log.errors import LogDamaged, ReadStale, WouldBlock, explain
from mq.log.index import Index
from mq.log.resources import Resources
from mq.log.segment import Segment

T = TypeVar("T")


class Lease:
    """One segment as it was at the planning. What the run had to load is cached afterwards."""

    def __init__(
        self,
        resources: Resources,
        contents: Contents,
        segment: Segment,
        on_rebuilt: Callable[[Segment], None],
    ) -> None:
        self.resources = resources
        self.segment = segment
        self.size_bytes = segment.size_bytes
        self.next_offset = segment.next_offset
        self.epochs = contents.epochs
        self.has_gaps = contents.has_gaps
        self._on_rebuilt = on_rebuilt
        self._handle = resources.files.find(segment)
        self.file = self._handle.hold().file if self._handle else None
        self._index = segment.index
        self._loaded: tuple[Index, int] | None = None
        resources.indexes.touch(segment)

    def open(self) -> File:
        if self.file is None:
            self.file = self.segment.open(self.resources.disk)
        return self.file

    def load_index(self, *, wait: bool = True) -> Index:
        if self._index is None:
            if not wait:
                raise WouldBlock
            disk = self.resources.disk
            self._loaded = self.segment.load_index(disk, self.open(), has_gaps=self.has_gaps)
            self._index = self._loaded[0]
        return self._index

    def run(self, work: Callable[[], T]) -> T:
        """Whatever came of the work, it counts only if the segment is still in the log."""
        try:
            if not self.segment.stale:
                result = work()
                if not self.segment.stale:
                    return result
        except (OSError, LogDamaged) as error:
            if not self.segment.stale:
                raise explain(error, self.segment.folder) from None
        raise ReadStale

    def close(self) -> None:
        segment = self.segment
        if self._handle:
            self._handle.release()
        elif self.file:
            self.resources.files.keep(segment, self.file)
        if self._loaded and segment.index is None and not segment.stale:
            segment.index, segment.saved_entries = self._loaded
            if segment.has_unsaved_entries:
                self._on_rebuilt(segment)
            else:
                self.resources.indexes.keep(segment)
        self._handle = self.file = self._loaded = None
