"""What becomes of the batches that a shard refuses: some wait and go again, and the rest fail."""

import time
from functools import partial

from mq.kafka.broker import Broker
from mq.kafka.connections.connection import Connection
from mq.kafka.error_codes import produce_code_of
from mq.kafka.produce.shard_queue import DueQueues, QueuedBatch, ShardQueue
from mq.kafka.produce.unknown_producers import UnknownProducers
from mq.kafka.transactions import add_partition_again
from mq.protocol.errors import Error, NotEnrolled, NotLeader, OutOfSequence, Unavailable
from mq.protocol.metadata import PartitionId
from mq.transport.futures import gather, spawn

RETRY_FOR_SECONDS = 30.0
"""How long a batch is offered to a shard that has no room for it, or is not yet ready to lead."""

_PAUSE_SECONDS = 0.02
_GIVEN_UP = Unavailable("The client no longer waits for a batch of this transaction.")


class RetryingQueue(ShardQueue):
    def __init__(
        self,
        broker: Broker,
        due: DueQueues,
        connection: Connection,
        shard: int,
        unknown_producers: UnknownProducers,
    ) -> None:
        super().__init__(due, connection, shard, unknown_producers)
        self._broker = broker
        self._shard = shard

    def recover(self, returned: list[QueuedBatch]) -> None:
        """A partition's later batches share the fate of one that is to be sent again."""
        resent: list[QueuedBatch] = []
        waiting: dict[PartitionId, QueuedBatch] = {}
        refused: dict[PartitionId, Error] = {}
        for batch in returned:
            partition, error = batch.partition, batch.error
            if error is None:
                self.unknown_producers.forget(partition)
                batch.acknowledge()
            elif partition in waiting and not error.maybe_written:
                resent.append(batch)
            elif partition in refused:
                follows_from_it = isinstance(error, OutOfSequence)
                self._refuse(batch, refused[partition] if follows_from_it else error)
            elif self._may_wait(batch, error):
                waiting[partition] = batch
                resent.append(batch)
            else:
                if produce_code_of(error).retriable:
                    refused[partition] = error
                self._refuse(batch, error)
        self.queued[:0] = resent
        self._fail_queued(refused)
        if not_added := [each for each in waiting.values() if isinstance(each.error, NotEnrolled)]:
            spawn(self._add_partitions(not_added))
        elif len(resent) == len(returned):
            self._broker.loop.after(_PAUSE_SECONDS, self.resume)
        else:
            self.resume()

    def give_up(self, partitions: list[PartitionId]) -> None:
        self._fail_queued(dict.fromkeys(partitions, _GIVEN_UP))

    def _may_wait(self, batch: QueuedBatch, error: Error) -> bool:
        if error.maybe_written or time.monotonic() - batch.arrived_at > RETRY_FOR_SECONDS:
            return False
        if isinstance(error, NotLeader):  # The shard may still be opening the log.
            try:
                return self._broker.shard_leading(batch.partition) == self._shard
            except Error:
                return False
        return isinstance(error, Unavailable | NotEnrolled)

    async def _add_partitions(self, batches: list[QueuedBatch]) -> None:
        """A new leader does not know that its partition is in the transaction, so add it again."""
        add = partial(add_partition_again, self._broker, self.connection)
        results = await gather([add(b.transactional_id, b.header, b.partition) for b in batches])
        pairs = zip(batches, results, strict=True)
        self._fail_queued({b.partition: error for b, error in pairs if isinstance(error, Error)})
        self._broker.loop.after(_PAUSE_SECONDS, self.resume)

    def _fail_queued(self, errors: dict[PartitionId, Error]) -> None:
        if errors:
            failed = [batch for batch in self.queued if batch.partition in errors]
            self.queued[:] = [batch for batch in self.queued if batch.partition not in errors]
            for batch in failed:
                self._refuse(batch, errors[batch.partition])

    def _refuse(self, batch: QueuedBatch, error: Error) -> None:
        self.unknown_producers.note_refusal(batch.partition, batch.header, error)
        batch.refuse(error)
