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

    to_add: dict["TransactionalQueue", None] = field(default_factory=dict)
    added: set[PartitionId] = field(default_factory=set)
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
        topic_batches: TopicBatches,
        metadata: MetadataCache,
    ) -> None:
        super().__init__(topic, number, topic_batches, metadata)
        self._current = current
        self._transaction = TransactionState()

    @property
    def may_send(self) -> bool:
        return self.partition in self._transaction.added and not self._broken and super().may_send

    def must_join_transaction(self) -> bool:
        transaction = self._current()
        if self._transaction is not transaction:
            assert transaction.ticket is not None, "a record was taken outside a transaction"
            self._transaction, transaction.has_sends = transaction, True
            self._number_under(transaction.ticket.producer_id, transaction.ticket.epoch)
        if self.partition in transaction.added:
            return False
        transaction.to_add[self] = None
        return True

    def on_reply(self, batch: ProducerBatch, error: Error | None, now: float) -> bool:
        if isinstance(error, NotEnrolled | Fenced) and not batch.resolved:
            # The leader is new, or the transaction has ended. The coordinator will say which.
            self._transaction.added.discard(self.partition)
            error = Unavailable(str(error), maybe_written=error.maybe_written)
        return super().on_reply(batch, error, now)

    def resolve(self, batch: ProducerBatch, succeeded: bool) -> None:
        if batch.result.error is not None:
            self._current().fail(batch.result.error)
        super().resolve(batch, succeeded)

    def break_sequence(self) -> None:
        super().break_sequence()
        self._transaction.fail(
            OutOfSequence(
                f"Partition {self.partition.number} of topic {self.topic.name!r} no longer has "
                "all the records that it was sent."
            )
        )
