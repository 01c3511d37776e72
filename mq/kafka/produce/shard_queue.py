"""One connection's batches on their way to one shard.

A single request is out at a time, and takes along all that gathered meanwhile. So many small
Kafka requests cost the shard one, and a batch that the shard turns away for now goes again before
any later one, even if it has no sequence to protect it.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.connections.connection import Connection
from mq.kafka.error_codes import produce_code_of
from mq.kafka.produce.unknown_producers import UnknownProducers
from mq.kafka.transactions import add_partition_again
from mq.protocol import produce
from mq.protocol.errors import Error, NotEnrolled, NotLeader, OutOfSequence, Unavailable
from mq.protocol.limits import MAX_REQUEST_ENTRIES
from mq.protocol.metadata import PartitionId
from mq.protocol.produce import NO_START, ProduceResult
from mq.protocol.wire import Buffer, Kind
from mq.records import BatchHeader
from mq.transport.futures import gather, spawn

RETRY_FOR_SECONDS = 30.0
"""How long a batch is offered to a shard that has no room for it, or is not yet ready to lead."""

_PAUSE_SECONDS = 0.02
_REQUEST_BYTES = 2 << 20
"""Fits in one record of a ring, which the shard reads in place. A larger batch goes alone."""

_GIVEN_UP = Unavailable("The client no longer waits for a batch of this transaction.")


@dataclass(eq=False, slots=True)
class QueuedBatch:
    partition: PartitionId
    batch: memoryview
    header: BatchHeader
    wait_for_isr: bool
    transactional_id: str | None
    call: ApiCall
    arrived_at: float
    settle: Callable[["QueuedBatch", ProduceResult, int], None]
    """Called once, with the result and the log's start offset."""

    number: int
    """Its index in its request."""

    @property
    def is_abandoned(self) -> bool:
        """Its client has gone, or has been told that the time is up."""
        return self.call.parts is not None or self.call.connection.closed


class ShardQueue:
    def __init__(
        self,
        broker: Broker,
        connection: Connection,
        shard: int,
        unknown_producers: UnknownProducers,
    ) -> None:
        self._broker = broker
        self._connection = connection
        self._shard = shard
        self._queue: deque[QueuedBatch] = deque()
        self._is_idle = True
        self._unknown_producers = unknown_producers

    def add(self, entry: QueuedBatch) -> None:
        self._queue.append(entry)
        if self._is_idle:
            self._is_idle = False
            self._broker.loop.soon(self._send)

    def _send(self) -> None:
        if not self._queue:
            self._is_idle = True
            return
        entries = self._take()
        # Its client may have aborted since, and the batch would join the next transaction.
        if late := [e.partition for e in entries if e.transactional_id and e.is_abandoned]:
            self._queue.extendleft(reversed(entries))
            self._fail_queued(dict.fromkeys(late, _GIVEN_UP))
            self._broker.loop.soon(self._send)
            return
        first, sizes = entries[0], [(entry.partition, len(entry.batch)) for entry in entries]
        resumes = self._unknown_producers.may_resume(first.partition, first.header)
        table = produce.encode_table(first.wait_for_isr, sizes, resumes=resumes, tell_starts=True)
        parts: list[Buffer] = [table, *[entry.batch for entry in entries]]
        self._broker.shards.send(
            self._connection, self._shard, Kind.PRODUCE, parts, partial(self._receive, entries)
        )

    def _take(self) -> list[QueuedBatch]:
        """As many as can share a request. One that resumes a sequence goes alone."""
        queue, may_resume = self._queue, self._unknown_producers.may_resume
        entries = [first := queue.popleft()]
        if may_resume(first.partition, first.header):
            return entries
        room = _REQUEST_BYTES - len(first.batch)
        while queue and len(entries) < MAX_REQUEST_ENTRIES:
            entry = queue[0]
            room -= len(entry.batch)
            is_alike = entry.wait_for_isr == first.wait_for_isr
            if room < 0 or not is_alike or may_resume(entry.partition, entry.header):
                break
            entries.append(queue.popleft())
        return entries

    def _receive(self, entries: list[QueuedBatch], reply: memoryview | Error) -> None:
        if isinstance(reply, Error):
            results: list[tuple[ProduceResult, int]] = [(reply, NO_START)] * len(entries)
        else:
            results = produce.decode_reply_with_starts(reply, len(entries))
        if self._unknown_producers.earliest or any(
            isinstance(result, Error) for result, _ in results
        ):
            self._recover(entries, results)
            return
        self._send()
        for entry, (offset, start) in zip(entries, results, strict=True):
            entry.settle(entry, offset, start)

    def _recover(
        self, entries: list[QueuedBatch], results: list[tuple[ProduceResult, int]]
    ) -> None:
        """A partition's later batches share the fate of one that is to be sent again."""
        resent: list[QueuedBatch] = []
        waiting: dict[PartitionId, tuple[QueuedBatch, Error]] = {}
        refused: dict[PartitionId, Error] = {}
        for entry, (result, start) in zip(entries, results, strict=True):
            partition = entry.partition
            if isinstance(result, int):
                self._unknown_producers.forget(partition)
                entry.settle(entry, result, start)
            elif partition in waiting and not result.maybe_written:
                resent.append(entry)
            elif partition in refused:
                follows_from_it = isinstance(result, OutOfSequence)
                self._refuse(entry, refused[partition] if follows_from_it else result, start)
            elif self._may_wait(entry, result):
                waiting[partition] = entry, result
                resent.append(entry)
            else:
                if produce_code_of(result).retriable:
                    refused[partition] = result
                self._refuse(entry, result, start)
        self._queue.extendleft(reversed(resent))
        self._fail_queued(refused)
        if not_added := [e for e, error in waiting.values() if isinstance(error, NotEnrolled)]:
            spawn(self._add_partitions(not_added))
        elif len(resent) == len(entries):
            self._broker.loop.after(_PAUSE_SECONDS, self._send)
        else:
            self._send()

    def _may_wait(self, entry: QueuedBatch, error: Error) -> bool:
        if error.maybe_written or time.monotonic() - entry.arrived_at > RETRY_FOR_SECONDS:
            return False
        if isinstance(error, NotLeader):  # The shard may still be opening the log.
            try:
                return self._broker.shard_leading(entry.partition) == self._shard
            except Error:
                return False
        return isinstance(error, Unavailable | NotEnrolled)

    async def _add_partitions(self, entries: list[QueuedBatch]) -> None:
        """A new leader does not know that its partition is in the transaction, so add it again."""
        add = partial(add_partition_again, self._broker, self._connection)
        results = await gather([add(e.transactional_id, e.header, e.partition) for e in entries])
        pairs = zip(entries, results, strict=True)
        self._fail_queued({e.partition: error for e, error in pairs if isinstance(error, Error)})
        self._broker.loop.after(_PAUSE_SECONDS, self._send)

    def _fail_queued(self, errors: dict[PartitionId, Error]) -> None:
        if errors:
            queued, self._queue = self._queue, deque()
            self._queue.extend(entry for entry in queued if entry.partition not in errors)
            for entry in queued:
                if entry.partition in errors:
                    self._refuse(entry, errors[entry.partition], NO_START)

    def _refuse(self, entry: QueuedBatch, error: Error, start: int) -> None:
        self._unknown_producers.note_refusal(entry.partition, entry.header, error)
        entry.settle(entry, error, start)
