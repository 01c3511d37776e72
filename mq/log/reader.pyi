from collections.abc import Sequence
from typing import NamedTuple

from mq.log.lease import SegmentRef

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
        self,
        ref: SegmentRef,
        offset: int,
        below: int,
        max_bytes: int,
        aborts: Sequence[SegmentRef],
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

    def close(self) -> None: ...
