from collections.abc import Sequence
from typing import NamedTuple

from mq.log.lease import Lease

class Filled(NamedTuple):
    length: int
    """0 only if `below` falls inside the first batch, or in a gap before it."""

    next_offset: int

class Read:
    """Whole batches from one segment, beginning with the one that holds an offset."""

    def __init__(
        self, lease: Lease, offset: int, below: int, max_bytes: int, aborts: Sequence[Lease]
    ) -> None:
        """A batch that a marker in one of `aborts` aborted is served without its records."""

    @property
    def size(self) -> int:
        """The room that `into` needs."""

    def into(self, buffer: memoryview | bytearray, wait: bool) -> Filled:
        """Fill the buffer with checked batches, up to the first that is damaged.

        Raises `LogDamaged` if that is the very first, `StorageFailed`, `ReadStale`, and
        without `wait`, `WouldBlock`. It can be called again.
        """

    def close(self) -> None: ...
