from collections.abc import Callable, Iterable

from mq.log import LogRead, ReadStale, TailRead
from mq.protocol.errors import Error, Failure
from mq.protocol.fetch import Notice, Position
from mq.protocol.metadata import PartitionId
from mq.replica.context import ReadSource

READ_ERRORS: tuple[type[ReadStale] | type[Error], ...]

def error_for_reader(source: ReadSource, cause: Error) -> Error: ...

class FetchPosition:
    """A `Position` as a session keeps it, and moves it on."""

    def __init__(self, position: Position, max_bytes: int = 0) -> None: ...
    @property
    def partition(self) -> PartitionId: ...
    @property
    def offset(self) -> int: ...

class PartitionRead:
    """The records of one partition in a response."""

    @property
    def position(self) -> FetchPosition: ...
    @property
    def read(self) -> LogRead | TailRead: ...
    def succeed(self, next_offset: int, size_bytes: int) -> None: ...
    def fail(self, cause: ReadStale | Error) -> Failure:
        """Take note of one of `READ_ERRORS`, and return what the reader is told."""

class FetchResponse:
    """The core plans it on the loop with the `add_` methods, which read nothing.

    The shell then calls `fill` with the buffer that carries the reply: on the loop, and again on an
    I/O thread if that would block. It sends the reply, and calls `finish` on the loop.
    """

    size: int
    """The room that `fill` needs."""

    _reads: list[PartitionRead]

    def __init__(
        self,
        budget_bytes: int,
        on_finish: Callable[[list[PartitionRead]], None] | None = None,
        opening: bytes = b"",
    ) -> None: ...
    def is_empty(self) -> bool: ...
    def add_notice(self, position: FetchPosition, notice: Notice) -> None: ...
    def add_batches(self, position: FetchPosition, batches: bytes) -> None: ...
    def add_records(
        self, source: ReadSource, position: FetchPosition, below: int, committed: bool = False
    ) -> bool:
        """Plan to read from the position on. False if the response has no room for that."""

    def add_unread(self, sources: Iterable[ReadSource | None]) -> None:
        """These partitions have changed, but found no room. A native response leaves them out."""

    def fill(self, buffer: memoryview, *, wait: bool) -> int:
        """Write the reply and return its length. Safe on any thread.

        Without `wait` this raises `WouldBlock` rather than go to the disk, and can be called again.
        """

    def finish(self) -> None:
        """Let go of the files, once the reply has been sent or dropped."""

    def _close_reads(self) -> None: ...
