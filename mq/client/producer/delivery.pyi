from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass
from typing import final

from mq.client.arguments import Duration
from mq.client.runtime.session import Completion
from mq.protocol.errors import Error

@dataclass(frozen=True, slots=True)
class Receipt:
    """Where a record was written."""

    topic: str
    partition: int
    offset: int | None
    """`None` with `acks=0`."""

    timestamp: int

@final
class BatchResult(Completion):
    """The session's turns complete it, and any thread may read it or add a callback.

    It refers to no record data, so deliveries can be held for as long as one likes.
    """

    topic: str
    partition: int
    wait: Callable[[BatchResult, float], object]
    """Blocks until the result is done, or raises after so many seconds."""
    base_offset: int | None
    error: Error | None
    count: int
    """Its records, once it has failed."""
    seen: Set[int]
    """The records, by their index in the batch, whose error the user has been given."""
    read_by: object
    def __init__(
        self, topic: str, wait: Callable[[BatchResult, float], object], partition: int
    ) -> None: ...
    def split(self, parts: Sequence[tuple[int, Sequence[int]]]) -> list[BatchResult]:
        """A result for each partition, given with the indexes of the records that go there."""
    def successors(self) -> Collection[BatchResult]:
        """Those that it has been split into."""
    def show_error(self, first: int, count: int) -> Error | None:
        """The error of these records, which then counts as seen."""

class Delivery:
    """The result of a send, once it is known."""

    @property
    def _batch_result(self) -> BatchResult: ...
    def done(self) -> bool:
        """Whether the send has succeeded or failed."""
    def result(self, timeout: Duration | None = None) -> Receipt:
        """Wait, and return where the record was written, or raise its error.

        For `send_many` that is the last record (`None` if there were none), or the first error.
        """
    def exception(self, timeout: Duration | None = None) -> Error | None:
        """Wait, and return the send's error, or `None`."""
    def add_done_callback(self, callback: Callable[[Delivery], object]) -> None:
        """Call `callback(delivery)` once it is done: on the producer's thread, or here if it is."""
