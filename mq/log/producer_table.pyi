from mq.log.producer_state import CompletedTransaction, ProducerState, ProducerStates
from mq.records import BatchHeader

class ProducerTable:
    """The producer state of one log, by producer id. That of an open log belongs to the loop."""

    def __init__(self, states: ProducerStates) -> None: ...
    @property
    def transactions(self) -> dict[int, int]:
        """The first offset of each open transaction by producer, the oldest first."""

    def get(self, producer_id: int) -> ProducerState | None: ...
    def check(self, header: BatchHeader, resumes: bool = False) -> int | None:
        """The offset that the batch already has if it is a retry, or `None` to append it.

        With `resumes` its sender promises that no earlier batch is still to come, so a producer
        that is not remembered may go on from any sequence.
        """

    def check_epoch(self, producer_id: int, epoch: int) -> None: ...
    def record(
        self, header: BatchHeader, offset: int, now_ms: int | None
    ) -> CompletedTransaction | None:
        """Take note of a stored batch. If it is a marker, return the transaction that it ends."""

    def snapshot(self) -> ProducerStates: ...
    def expire(self, now_ms: int) -> int | None:
        """Forget idle producers. Return when to call again, if any are left."""
