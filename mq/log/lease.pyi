from collections.abc import Callable
from typing import TypeVar

from mq.log.index import Index
from mq.log.io.context import IoContext
from mq.log.io.disk import File
from mq.log.leader_epochs import LeaderEpochCache
from mq.log.segment import Segment
from mq.log.state import LogState

_T = TypeVar("_T")

class SegmentRef:
    """One segment as it was at the planning. What the run had to load is cached afterwards."""

    def __init__(
        self,
        io: IoContext,
        state: LogState,
        segment: Segment,
        on_rebuilt: Callable[[Segment], None],
    ) -> None: ...
    @property
    def segment(self) -> Segment: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def next_offset(self) -> int: ...
    @property
    def epochs(self) -> LeaderEpochCache: ...
    def open(self) -> File: ...
    def load_index(self, wait: bool = True) -> Index: ...
    def run(self, work: Callable[[], _T]) -> _T:
        """Whatever came of the work, it counts only if the segment is still in the log."""

    def close(self) -> None: ...
