"""A producer's buffer as it follows its topics: new ones, their leaders, growth and deletion."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mq.client.net import calls
from mq.client.net.metadata import unknown_partition
from mq.client.producer.append import PendingRecord, TopicBatches
from mq.client.producer.buffer import BatchBuffer
from mq.client.producer.delivery import Delivery
from mq.client.producer.failures import copy_error
from mq.client.producer.partition_queue import PartitionQueue, ProducerBatch, QueueFactory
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

RunBlocking = Callable[[Operation[None]], object]
"""Runs an operation while its caller's thread waits, as `Delivery.result` needs."""


@dataclass(frozen=True)
class ProducerSettings:
    acks: Literal["all", 1, 0] = "all"
    linger: float = 0.005
    compression: Literal["lz4"] | None = None
    buffer_bytes: int = 64 << 20


class RecordAccumulator(BatchBuffer):
    """The user's threads fill its open batches (append.pyx). The session's turns drain them.

    In each turn the sender calls, in this order: `register_since`; `follow_metadata` if metadata
    has changed; `expire`; `follow_growth` while a topic is `outgrown`; and `seal` for each open
    batch that is due. It calls `resolve` for each final reply. `on_change` tells it of a queue that
    may have more to send.
    """

    def __init__(
        self,
        session: Session,
        settings: ProducerSettings,
        run_blocking: RunBlocking,
        on_change: Callable[[PartitionQueue], None],
        new_queue: QueueFactory,
    ) -> None:
        super().__init__(
            session, settings.buffer_bytes, settings.compression, run_blocking, on_change
        )
        self.batches_by_topic: dict[str, TopicBatches] = {}
        """What the fast path of `send` appends to."""

        self._session = session
        self._settings = settings
        self._on_change = on_change
        self._new_queue = new_queue
        self._refusal: Error | None = None
        self._queues: dict[str, list[PartitionQueue]] = {}
        self._queue_count = 0
        self._topic_batches: dict[str, TopicBatches] = {}
        self._closing = False

    def send(
        self, name: str, record: PendingRecord, deadline: float = math.inf
    ) -> Operation[Delivery]:
        """The slow path of `send`: append once the topic is known and the buffer has room."""
        session = self._session
        deadline = min(deadline, session.now + session.timeout)
        expiry = self.last_expiry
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
            delivery = self._topic_batches[name].append(record)
            self.register_changes()
            if delivery:
                return delivery
            self.drain_waiters += 1
            try:
                yield deadline
            finally:
                self.drain_waiters -= 1
            if self.last_expiry is not expiry and self.last_expiry is not None:
                raise copy_error(self.last_expiry, maybe_written=False)
            if session.now >= deadline:
                raise TimedOut("The producer's buffer stays full. Send less, or raise `timeout`.")

    def close(self) -> Operation[None]:
        self._stop_appends()
        yield from self.flush(math.inf)

    def abort(self, error: Error) -> None:
        self._stop_appends()
        self.fail_all(error)

    def refuse(self, error: Error | None) -> None:
        """Have every send raise this, or with `None` work again."""
        self._refusal, self.budget.closed = error, error is not None
        self.register_changes()

    def fail_all(self, error: Error) -> None:
        for batch in self.batches():
            self.fail(batch, error)

    def follow_metadata(self) -> list[PartitionQueue]:
        """Take in changes to the topics in use, and return all their queues."""
        metadata = self._session.metadata
        for name in list(self._queues):
            if topic := metadata.topics.get(name):
                self._update_topic(topic)
            else:
                self._drop(self._queues[name], 0, metadata.missing_topic_error(name))
                self.batches_by_topic.pop(name, None)
                del self._queues[name], self._topic_batches[name]
                self.outgrown.pop(name, None)
                metadata.unwatch([name])
        return [queue for queues in self._queues.values() for queue in queues]

    def follow_growth(self) -> None:
        """Place a grown topic's records again, once none of them can be in a log already.

        Until then new records queue behind them, so each key's stay in their order.
        """
        for name in list(self.outgrown):
            if all(queue.is_settled for queue in self._queues[name]):
                del self.outgrown[name]
                self._place_again(self._queues[name])

    def _place_again(self, queues: list[PartitionQueue]) -> None:
        topic = queues[0].topic
        # Another thread may have chosen a partition and have yet to append. It finds no partitions.
        self._topic_batches[topic.name].set_queues([])
        self.register_changes()
        self._topic_batches[topic.name] = self._new_topic_batches(topic)
        for queue in queues:
            if queue.open:
                self.seal(queue)
            queue.reset(len(topic.partitions))
        self._add_queues(topic, queues)
        batches = []
        for batch in self.batches():
            if batch.queue.topic.name != topic.name:
                batches.append(batch)
                continue
            for part in self._split(batch, queues):
                batches.append(part)
                part.queue.add_sealed(part)
        self.set_batches(batches)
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
            builder = _build(by_number[number])
            part = batch.part(queues[number], result, builder, self._settings.compression)
            part.held_bytes = batch.held_bytes * part.count // batch.count
            part.pinned = [n for n, index in enumerate(indexes) if index in pinned]
            parts.append(part)
        parts[0].held_bytes += batch.held_bytes - sum(part.held_bytes for part in parts)
        return parts

    def _stop_appends(self) -> None:
        self._closing = True
        while self.batches_by_topic:
            self.batches_by_topic.popitem()[1].set_queues([])
        self.register_changes()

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
            self._topic_batches[topic.name] = self._new_topic_batches(topic)
            self._add_queues(topic, queues)
        if count != queues[0].placed_for:
            self.outgrown[topic.name] = None
        if queues[0].topic.id != topic.id:
            # What is certainly unwritten goes to the new topic of that name, if it can.
            error = UnknownTopic(f"Topic {topic.name!r} was deleted and made again. Send again.")
            self._drop(queues, min(count, len(queues)), error)
            for queue in queues:
                queue.partition = PartitionId(topic.id, queue.partition.number)
                queue.break_sequence()
        topic_batches = self._topic_batches[topic.name]
        self.budget.share_bytes = self._settings.buffer_bytes // (4 * self._queue_count)
        topic_batches.needs_key = topic.config.compacts
        topic_batches.max_record_bytes = min(
            topic.config.max_message_bytes, self._settings.buffer_bytes
        )
        for queue in queues:
            queue.follow(topic, len(queues), topic.name in self.outgrown)
            queue.set_leader(session.metadata.leader(topic, queue.partition.number))
        if not self._closing:
            topic_batches.set_queues(queues)
            self.batches_by_topic[topic.name] = topic_batches

    def _new_topic_batches(self, topic: TopicInfo) -> TopicBatches:
        requests = self._session.requests
        topic_batches = TopicBatches(topic.name, self.budget, requests, self.block_until_done)
        topic_batches.sticky = self._session.random.randrange(len(topic.partitions))
        return topic_batches

    def _add_queues(self, topic: TopicInfo, queues: list[PartitionQueue]) -> None:
        for number in range(len(queues), len(topic.partitions)):
            queues.append(self._new_queue(topic, number, self._session.metadata))
            self._queue_count += 1

    def _drop(self, queues: list[PartitionQueue], keep: int, error: Error) -> None:
        """Remove all but the first `keep` queues, and fail their batches."""
        self._topic_batches[queues[0].topic.name].set_queues(queues[:keep])
        self.register_changes()
        for queue in queues[keep:]:
            for batch in queue.unresolved():
                self.fail(batch, error)
            queue.set_leader(None)
            self._queue_count -= 1
        del queues[keep:]


def _build(records: list[Record]) -> BatchBuilder:
    builder = BatchBuilder(HEADER_BYTES + sum(map(_room_for, records)))
    for record in records:
        has_fitted = builder.append(record.value, record.key, record.headers, record.timestamp)
        assert has_fitted
    return builder


def _room_for(record: Record) -> int:
    fields = record.key or b"", record.value or b"", encode_headers(record.headers)
    return RECORD_FRAMING_BYTES + sum(map(len, fields))
