from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from mq.log.index import Index
from mq.log.io.context import IoContext
from mq.log.io.disk import File
from mq.log.leader_epochs import LeaderEpochCache
from mq.log.segment import LogState, Segment
from mq.protocol.errors import Error

_T = TypeVar("_T")

class SegmentRef:
    """A reader's reference to one segment, as it was when the read was planned.

    The loop makes it and closes it, and one thread at a time may use it in between. It keeps the
    file open. On `close`, a file or an index that it had to load goes to the shard's caches.
    """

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
    def refuse(self, error: Error) -> None:
        """The file lacks some of the segment's batches, so any use of it raises this."""

    def open(self) -> File: ...
    def load_index(self, wait: bool = True) -> Index: ...
    def run(self, work: Callable[[], _T]) -> _T:
        """Raises `ReadStale`, whatever came of the work, if the segment has left the log."""

    def close(self) -> None: ...

class ReadResult(NamedTuple):
    length: int
    """0 only if `below` falls inside the first batch, or in a gap before it."""

    next_offset: int

class FileRangeResult(NamedTuple):
    length: int
    next_offset: int
    descriptor: int | None
    """Of the file that has the batches at `position`. `None` if they are in the buffer."""

    position: int

class LogRead:
    """Whole batches from one segment, beginning with the one that holds an offset."""

    def __init__(
        self, ref: SegmentRef, offset: int, below: int, max_bytes: int, aborts: Sequence[SegmentRef]
    ) -> None:
        """A batch that a marker in one of `aborts` aborted is served without its records."""

    @property
    def size(self) -> int:
        """The room that `into` needs."""

    def into(self, buffer: memoryview | bytearray, wait: bool) -> ReadResult:
        """Fill the buffer with checked batches, up to the first that is damaged.

        Raises `LogDamaged` if that is the very first, `StorageFailed`, `ReadStale`, and
        without `wait`, `WouldBlock`. It can be called again.
        """

    def locate(
        self, buffer: memoryview | bytearray, wait: bool, may_share: bool
    ) -> FileRangeResult:
        """Like `into`, for a Kafka client. The descriptor is good until `close`.

        The batches are read and checked, and their pages stay in memory until then. They are left
        in the buffer unless `may_share`, if no more pages can be pinned, and if empty or aborted
        batches had to be taken out. A marker may then be added, for which the buffer needs 17
        bytes beyond `size`.
        """

    def read_ahead(self) -> None:
        """On the loop, after `locate`: have as much again read from the disk, if it is cold."""

    def close(self) -> None: ...
