"""One transaction as its producer knows it, and a partition's batches within it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mq.client.net.metadata import MetadataCache
from mq.client.producer.append import TopicBatches
from mq.client.producer.partition_queue import PartitionQueue, ProducerBatch
from mq.protocol.control import TopicInfo
from mq.protocol.errors import Error, Fenced, NotEnrolled, OutOfSequence, Unavailable
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import Ended, EndTransaction, TransactionTicket


@dataclass(eq=False)
class TransactionState:
    ticket: TransactionTicket | None = None
    """It has one once it has begun."""

    wanted: dict["TransactionalQueue", None] = field(default_factory=dict)
    enrolled: set[PartitionId] = field(default_factory=set)
    has_sends: bool = False
    failure: Error | None = None
    """Why it can no longer be committed."""

    is_over: bool = False
    request: EndTransaction | None = None
    ended: Ended | None = None

    def fail(self, error: Error) -> None:
        self.failure = self.failure or error


class TransactionalQueue(PartitionQueue):
    """It numbers its batches under the transaction's ticket, and so can never renumber one."""

    is_transactional = True

    def __init__(
        self,
        current: Callable[[], TransactionState],
        topic: TopicInfo,
        number: int,
        slots: TopicBatches,
        metadata: MetadataCache,
    ) -> None:
        super().__init__(topic, number, slots, metadata)
        self._current = current
        self._attempt = TransactionState()

    @property
    def may_send(self) -> bool:
        return self.partition in self._attempt.enrolled and not self._broken and super().may_send

    def awaits_enrolment(self) -> bool:
        attempt = self._current()
        if self._attempt is not attempt:
            assert attempt.ticket is not None, "a record was taken outside a transaction"
            self._attempt, attempt.has_sends = attempt, True
            self._number_under(attempt.ticket.producer_id, attempt.ticket.epoch)
        if self.partition in attempt.enrolled:
            return False
        attempt.wanted[self] = None
        return True

    def answered(self, batch: ProducerBatch, error: Error | None, now: float) -> bool:
        if isinstance(error, NotEnrolled | Fenced) and not batch.resolved:
            # The leader is new, or the transaction has ended. The coordinator will say which.
            self._attempt.enrolled.discard(self.partition)
            error = Unavailable(str(error), maybe_written=error.maybe_written)
        return super().answered(batch, error, now)

    def resolve(self, batch: ProducerBatch, succeeded: bool) -> None:
        if batch.outcome.error is not None:
            self._current().fail(batch.outcome.error)
        super().resolve(batch, succeeded)

    def break_sequence(self) -> None:
        super().break_sequence()
        self._attempt.fail(
            OutOfSequence(
                f"Partition {self.partition.number} of topic {self.topic.name!r} no longer has "
                "all the records that it was sent."
            )
        )
