from collections.abc import Callable, Iterable
from typing import Final, Literal

from mq.client.producer.append import BufferBudget
from mq.client.producer.delivery import BatchResult
from mq.client.producer.failures import UnseenFailures
from mq.client.producer.partition_queue import PartitionQueue, ProducerBatch
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import Error, TimedOut

class BatchBuffer:
    budget: Final[BufferBudget]
    failures: Final[UnseenFailures]
    drain_waiters: int
    """How many callers wait for the buffer to drain, so that nothing should linger."""
    outgrown: Final[dict[str, None]]
    """The topics whose records are still placed for an earlier number of partitions."""
    watch: Callable[[BatchResult, float], object] | None
    """A blocking driver's, which spares most waits for a result an operation and a turn."""
    def __init__(
        self,
        session: Session,
        total_bytes: int,
        compression: Literal["lz4"] | None,
        run_blocking: Callable[[Operation[None]], object],
        on_change: Callable[[PartitionQueue], None],
    ) -> None: ...
    @property
    def last_expiry(self) -> Error | None:
        """Why the latest batch whose time ran out was not served."""
    def register_changes(self) -> None:
        """Take charge of the batches that `send` has opened, and seal those that it has filled."""
    def seal(self, queue: PartitionQueue) -> None:
        """Close the queue's open batch."""
    def fail(self, batch: ProducerBatch, error: Error) -> None: ...
    def batches(self) -> list[ProducerBatch]:
        """The unresolved ones, oldest first."""
    def set_batches(self, batches: Iterable[ProducerBatch]) -> None: ...
    def flush(self, timeout: float) -> Operation[None]:
        """Wait until what has been sent so far is resolved."""
    def block_until_done(self, result: BatchResult, timeout: float) -> None:
        """The one method that runs on the user's thread, outside the session."""

def still_waiting(timeout: float) -> TimedOut: ...
