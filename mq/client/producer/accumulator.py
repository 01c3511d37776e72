"""A producer's buffer: records gather in batches, which hold its memory until they are resolved."""

import logging
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from mq.client.net import calls
from mq.client.net.metadata import unknown_partition
from mq.client.producer.append import BufferBudget, PendingRecord, TopicBatches
from mq.client.producer.delivery import BatchResult, Delivery
from mq.client.producer.failures import UnseenFailures, copy_error
from mq.client.producer.partition_queue import (
    CURRENT,
    IN_FLIGHT,
    OUTGROWN,
    PartitionQueue,
    ProducerBatch,
    QueueFactory,
)
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import TopicInfo
from mq.protocol.errors import (
    ClientClosed,
    Error,
    MessageTooLarge,
    MissingKey,
    TimedOut,
    UnknownTopic,
)
from mq.protocol.metadata import PartitionId
from mq.records import (
    HEADER_BYTES,
    RECORD_FRAMING_BYTES,
    BatchBuilder,
    Record,
    RecordCursor,
    encode_headers,
    partition_for,
    set_producer,
)

_STICKY_TRIES = 32

RunBlocking = Callable[[Operation[None]], object]
"""Runs an operation while its caller's thread waits, as `Delivery.result` needs."""


@dataclass(frozen=True)
class ProducerSettings:
    acks: Literal["all", 1, 0] = "all"
    linger: float = 0.005
    compression: Literal["lz4"] | None = None
    buffer_bytes: int = 64 << 20


class RecordAccumulator:
    """The user's threads fill its open batches (append.pyx). The session's turns drain them.

    In each turn the sender calls, in this order: `register_opened`; `follow_metadata` if metadata
    has changed; `expire`; `follow_growth`; and `seal` for each open batch that is due. It calls
    `resolve` for each final reply. `on_change` tells it of a queue that may have more to send.
    """

    def __init__(
        self,
        session: Session,
        settings: ProducerSettings,
        run_blocking: RunBlocking,
        on_change: Callable[[PartitionQueue], None],
        new_queue: QueueFactory,
    ) -> None:
        self.batches_by_topic: dict[str, TopicBatches] = {}
        """What the fast path of `send` appends to."""

        self.budget = BufferBudget(settings.buffer_bytes)
        self.failures = UnseenFailures()
        self.drain_waiters = 0
        """How many callers wait for the buffer to drain, so that nothing should linger."""

        self.result_waiters = 0
        """How many callers wait for a delivery."""

        self._session = session
        self._settings = settings
        self._run_blocking = run_blocking
        self._on_change = on_change
        self._new_queue = new_queue
        self._refusal: Error | None = None
        self._queues: dict[str, list[PartitionQueue]] = {}
        self._queue_count = 0
        self._outgrown: dict[str, None] = {}
        """The topics whose records are still placed for an earlier number of partitions."""

        self._unresolved: OrderedDict[ProducerBatch, None] = OrderedDict()  # oldest first
        self._serial = self._open_count = 0
        self._last_expiry: Error | None = None
        self._closing = False

    @property
    def has_open_batches(self) -> bool:
        """Only they leave sooner if somebody waits."""
        return self._open_count > 0 or bool(self.budget.opened)

    def send(
        self, name: str, record: PendingRecord, deadline: float = math.inf
    ) -> Operation[Delivery]:
        """The slow path of `send`: append once the topic is known and the buffer has room."""
        session = self._session
        deadline = min(deadline, session.now + session.timeout)
        expiry = self._last_expiry
        while True:
            if self._closing:
                raise ClientClosed("This producer is closed. Make a new one.")
            if self._refusal:
                raise copy_error(self._refusal, maybe_written=False)
            if self._rejection(name, record):
                # The topic may be new, or have been changed since metadata last came.
                self._update_topic((yield from calls.add_topic(session, name, deadline)))
                if rejection := self._rejection(name, record):
                    raise rejection
                continue
            if delivery := self._append(self._queues[name], record):
                return delivery
            self.drain_waiters += 1
            try:
                yield deadline
            finally:
                self.drain_waiters -= 1
            if self._last_expiry is not expiry and self._last_expiry is not None:
                raise copy_error(self._last_expiry, maybe_written=False)
            if session.now >= deadline:
                raise TimedOut("The producer's buffer stays full. Send less, or raise `timeout`.")

    def flush(self, timeout: float) -> Operation[None]:
        """Wait until what has been sent so far is resolved."""
        self.register_opened()
        deadline, last = self._session.now + timeout, self._serial
        self.drain_waiters += 1
        try:
            while self._unresolved and next(iter(self._unresolved)).serial <= last:
                if self._session.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        finally:
            self.drain_waiters -= 1

    def close(self) -> Operation[None]:
        self._stop_appends()
        yield from self.flush(math.inf)

    def register_opened(self) -> None:
        """Take charge of the batches that `send` has opened."""
        if not self.budget.opened:
            return
        for open_batch in self.budget.take_opened():
            queue = self._queues[open_batch.result.topic][open_batch.number]
            self._serial += 1
            self._open_count += 1
            queue.open = ProducerBatch(
                queue, self._serial, self._session.now, open_batch.result, open_batch
            )
            self._unresolved[queue.open] = None
            self._on_change(queue)

    def seal(self, queue: PartitionQueue) -> None:
        """Close the queue's open batch."""
        batch = queue.open
        assert batch is not None
        assert batch.open_batch is not None
        queue.topic_batches.close(batch.open_batch)
        builder, batch.pinned = batch.open_batch.builder, batch.open_batch.pinned
        queue.open = batch.open_batch = None
        self._open_count -= 1
        batch.count, batch.plain_bytes = builder.count, builder.size
        batch.held_bytes = builder.capacity
        batch.data = builder.finish(self._settings.compression)
        queue.add_sealed(batch)

    def notify(self, batch: ProducerBatch, offset_or_error: int | Error | None) -> None:
        """Tell the batch's deliveries, unless they have been told."""
        result = batch.result
        if result.done:
            if isinstance(offset_or_error, Error):
                self._session.log(
                    logging.WARNING,
                    "%d records sent with acks=0 failed. %s",
                    batch.count,
                    offset_or_error,
                )
            return
        if not isinstance(offset_or_error, Error):
            result.base_offset = offset_or_error
        else:
            result.error = offset_or_error
            self.failures.add(result, batch.count)
        for finished in result.finish():
            if finished.callbacks:
                self._session.callbacks.extend([finished.run_callback] * len(finished.callbacks))

    def resolve(self, batch: ProducerBatch, offset_or_error: int | Error) -> None:
        """End a batch with its first offset or its error, and free its memory."""
        queue = batch.queue
        if batch is queue.open:
            self.seal(queue)
        if isinstance(offset_or_error, Error):
            offset_or_error = copy_error(
                offset_or_error, batch.maybe_written or batch.state is IN_FLIGHT
            )
            self._session.again()
        self.notify(batch, offset_or_error)
        queue.resolve(batch, succeeded=not isinstance(offset_or_error, Error))
        del self._unresolved[batch]
        self.budget.release(batch.held_bytes)

    def expire(self) -> float:
        """Fail the batches whose time is up, and say when the next one's is."""
        session = self._session
        while self._unresolved:
            batch = next(iter(self._unresolved))
            if session.now < batch.opened_at + session.timeout:
                return batch.opened_at + session.timeout
            queue = batch.queue
            error = session.metadata.explain(queue.topic, queue.partition.number, queue.last_error)
            self._last_expiry = copy_error(error, maybe_written=False)
            self.resolve(batch, error)
            self._on_change(queue)
        return math.inf

    def abort(self, error: Error) -> None:
        self._stop_appends()
        self.fail_all(error)

    def refuse(self, error: Error | None) -> None:
        """Have every send raise this, or with `None` work again."""
        self._refusal, self.budget.closed = error, error is not None
        self.register_opened()

    def fail_all(self, error: Error) -> None:
        for batch in list(self._unresolved):
            self.resolve(batch, error)

    def follow_metadata(self) -> list[PartitionQueue]:
        """Take in changes to the topics in use, and return all their queues."""
        metadata = self._session.metadata
        for name in list(self._queues):
            if topic := metadata.topics.get(name):
                self._update_topic(topic)
            else:
                self._drop(self._queues[name], 0, metadata.missing_topic_error(name))
                self.batches_by_topic.pop(name, None)
                del self._queues[name]
                self._outgrown.pop(name, None)
                metadata.unwatch([name])
        return [queue for queues in self._queues.values() for queue in queues]

    def follow_growth(self) -> None:
        """Place a grown topic's records again, once none of them can be in a log already.

        Until then new records queue behind them, so each key's stay in their order.
        """
        if self._outgrown:
            for name in list(self._outgrown):
                if all(queue.is_settled for queue in self._queues[name]):
                    del self._outgrown[name]
                    self._place_again(self._queues[name])

    def _block_until_done(self, result: BatchResult, timeout: float) -> None:
        """The one method that runs on the user's thread, outside the session."""
        self._run_blocking(self._wait_for(result, timeout))

    def _wait_for(self, result: BatchResult, timeout: float) -> Operation[None]:
        deadline = self._session.now + timeout
        self.result_waiters += 1
        try:
            while not result.done:
                if self._session.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        finally:
            self.result_waiters -= 1

    def _place_again(self, queues: list[PartitionQueue]) -> None:
        topic = queues[0].topic
        # Another thread may have chosen a partition and have yet to append. It finds no partitions.
        queues[0].topic_batches.resize(0)
        self.register_opened()
        topic_batches = self._new_topic_batches(topic)
        for queue in queues:
            if queue.open:
                self.seal(queue)
            queue.reset()
            queue.topic_batches, queue.placed_for = topic_batches, len(topic.partitions)
        self._add_queues(topic, queues, topic_batches)
        batches, self._unresolved = self._unresolved, OrderedDict()
        for batch in batches:
            if batch.queue.topic_batches is not topic_batches:
                self._unresolved[batch] = None
                continue
            for part in self._split(batch, queues):
                self._unresolved[part] = None
                part.queue.add_sealed(part)
        self._update_topic(topic)
        for queue in queues:
            self._on_change(queue)
        self._session.again()

    def _split(self, batch: ProducerBatch, queues: list[PartitionQueue]) -> list[ProducerBatch]:
        """Divide a batch that is certainly unwritten among the partitions of a grown topic.

        A record stays if it has no key, or was sent to its partition. The parts take over the
        batch's place in the order, its deadline and its share of the buffer.
        """
        here, pinned = batch.queue.partition.number, set(batch.pinned)
        set_producer(batch.data, -1, -1, -1)  # A cursor checks the CRC, which this writes.
        by_number: dict[int, list[Record]] = defaultdict(list)
        for record in RecordCursor(batch.data, "", here, 0):  # Its offset is its index.
            key = None if record.offset in pinned else record.key
            by_number[here if key is None else partition_for(key, len(queues))].append(record)
        if by_number.keys() == {here}:
            return [batch]
        moves = [(number, [r.offset for r in records]) for number, records in by_number.items()]
        parts = []
        for (number, indexes), result in zip(moves, batch.result.split(moves), strict=True):
            part = ProducerBatch(queues[number], batch.serial, batch.opened_at, result, None)
            builder = _build(by_number[number])
            part.count, part.plain_bytes = builder.count, builder.size
            # A copy of just its size, so that the parts take about the memory that the batch did.
            part.data = memoryview(bytearray(builder.finish(self._settings.compression)))
            part.held_bytes = batch.held_bytes * part.count // batch.count
            part.pinned = [n for n, index in enumerate(indexes) if index in pinned]
            parts.append(part)
        parts[0].held_bytes += batch.held_bytes - sum(part.held_bytes for part in parts)
        return parts

    def _stop_appends(self) -> None:
        self._closing = True
        while self.batches_by_topic:
            self.batches_by_topic.popitem()[1].resize(0)
        self.register_opened()

    def _rejection(self, name: str, record: PendingRecord) -> Error | None:
        """Why the record cannot be sent, going by the metadata at hand."""
        if name not in self._queues:
            return self._session.metadata.missing_topic_error(name)
        topic = self._queues[name][0].topic
        if (number := record.partition_among(len(topic.partitions))) and number >= len(
            topic.partitions
        ):
            return unknown_partition(topic, number)
        if record.key is None and topic.config.compacts:
            return MissingKey(f"Topic {name!r} is compacted, so each record needs a key. Give one.")
        if record.size > topic.config.max_message_bytes:
            return MessageTooLarge(
                f"A record of {record.size:,} bytes is above the limit of "
                f"{topic.config.max_message_bytes:,} for topic {name!r}. Send less, or raise "
                "its max.message.bytes."
            )
        if record.size > self._settings.buffer_bytes:
            return MessageTooLarge(
                f"A record of {record.size:,} bytes does not fit the producer's buffer. "
                "Raise `buffer_bytes`."
            )
        return None

    def _update_topic(self, topic: TopicInfo) -> None:
        session, count = self._session, len(topic.partitions)
        queues = self._queues.setdefault(topic.name, [])
        if not queues:
            session.metadata.watch([topic.name])
            self._add_queues(topic, queues, self._new_topic_batches(topic))
        if count != queues[0].placed_for:
            self._outgrown[topic.name] = None
        if queues[0].topic.id != topic.id:
            # What is certainly unwritten goes to the new topic of that name, if it can.
            error = UnknownTopic(f"Topic {topic.name!r} was deleted and made again. Send again.")
            self._drop(queues, min(count, len(queues)), error)
            for queue in queues:
                queue.partition = PartitionId(topic.id, queue.partition.number)
                queue.break_sequence()
        topic_batches = queues[0].topic_batches
        self.budget.share_bytes = self._settings.buffer_bytes // (4 * self._queue_count)
        topic_batches.needs_key = topic.config.compacts
        topic_batches.max_record_bytes = min(
            topic.config.max_message_bytes, self._settings.buffer_bytes
        )
        for queue in queues:
            queue.topic, queue.placed_for = topic, len(queues)
            queue.placement = OUTGROWN if topic.name in self._outgrown else CURRENT
            leader = session.metadata.leader(topic, queue.partition.number)
            if leader != queue.leader:
                queue.leader, queue.retry_at = leader, -math.inf
        if not self._closing:
            topic_batches.resize(len(queues))
            self.batches_by_topic[topic.name] = topic_batches

    def _new_topic_batches(self, topic: TopicInfo) -> TopicBatches:
        topic_batches = TopicBatches(
            self.budget, partial(BatchResult, topic.name, self._block_until_done)
        )
        topic_batches.sticky = self._session.random.randrange(len(topic.partitions))
        return topic_batches

    def _add_queues(
        self, topic: TopicInfo, queues: list[PartitionQueue], topic_batches: TopicBatches
    ) -> None:
        for number in range(len(queues), len(topic.partitions)):
            queues.append(self._new_queue(topic, number, topic_batches, self._session.metadata))
            self._queue_count += 1

    def _drop(self, queues: list[PartitionQueue], keep: int, error: Error) -> None:
        """Remove all but the first `keep` queues, and fail their batches."""
        queues[0].topic_batches.resize(keep)
        self.register_opened()
        for queue in queues[keep:]:
            for batch in queue.unresolved():
                self.resolve(batch, error)
            queue.leader = None
            self._queue_count -= 1
        del queues[keep:]

    def _append(self, queues: list[PartitionQueue], record: PendingRecord) -> Delivery | None:
        """Add a record, sealing its partition's batch if that is full, unless the buffer is."""
        number, topic_batches = record.partition_among(len(queues)), queues[0].topic_batches
        if number is not None and number >= len(queues):
            return None  # A new partition, which gets its queue once the others are settled.
        while True:
            self.register_opened()
            queue = queues[topic_batches.sticky if number is None else number]
            if number is None and queue.open is None and len(queues) > 1:
                queue = self._choose_sticky(queues)
            delivery = topic_batches.append(
                record, queue.partition.number, use_reserve=not queue.has_sealed
            )
            self.register_opened()
            if delivery or queue.open is None:
                return delivery
            self.seal(queue)
            self._on_change(queue)

    def _choose_sticky(self, queues: list[PartitionQueue]) -> PartitionQueue:
        """The next partition for records without a key. Any that are stuck are passed over."""
        topic_batches, session = queues[0].topic_batches, self._session
        for _ in range(min(len(queues), _STICKY_TRIES)):
            topic_batches.sticky = (topic_batches.sticky + 1) % len(queues)
            queue = queues[topic_batches.sticky]
            if queue.is_flowing(session.requests):
                return queue
        # Under a backlog everywhere they take turns.
        topic_batches.sticky = (topic_batches.sticky + 1) % len(queues)
        return queues[topic_batches.sticky]


def still_waiting(timeout: float) -> TimedOut:
    return TimedOut(f"No acknowledgement came within {timeout:g} s. Sending goes on: wait again.")


def _build(records: list[Record]) -> BatchBuilder:
    builder = BatchBuilder(HEADER_BYTES + sum(map(_room_for, records)))
    for record in records:
        has_fitted = builder.append(record.value, record.key, record.headers, record.timestamp)
        assert has_fitted
    return builder


def _room_for(record: Record) -> int:
    fields = record.key or b"", record.value or b"", encode_headers(record.headers)
    return RECORD_FRAMING_BYTES + sum(map(len, fields))
