"""A producer's buffer: records gather in batches, which hold its memory until they are resolved."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from mq.client.net import calls
from mq.client.net.metadata import unknown_partition
from mq.client.producer.append import BufferBudget, PendingRecord, TopicBatches
from mq.client.producer.delivery import Delivery
from mq.client.producer.failures import BatchResult, UnseenFailures, WaitForResult, copy_error
from mq.client.producer.partition_queue import PartitionQueue, ProducerBatch, QueueFactory
from mq.client.producer.splitting import split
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

_STICKY_TRIES = 32


@dataclass(frozen=True)
class ProducerSettings:
    acks: Literal["all", 1, 0] = "all"
    linger: float = 0.005
    compression: Literal["lz4"] | None = None
    buffer_bytes: int = 64 << 20


class RecordAccumulator:
    def __init__(
        self,
        session: Session,
        settings: ProducerSettings,
        wait: WaitForResult,
        on_change: Callable[[PartitionQueue], None],
        new_lane: QueueFactory,
    ) -> None:
        self.slots: dict[str, TopicBatches] = {}
        """What the fast path of `send` appends to."""

        self.budget = BufferBudget(settings.buffer_bytes)
        self.failures = UnseenFailures()
        self.hurried = 0
        """How many callers wait for the buffer to drain, so that nothing should linger."""

        self.awaited = 0
        """How many wait for a delivery."""

        self._session = session
        self._settings = settings
        self._wait = wait
        self._on_change = on_change
        self._new_lane = new_lane
        self._refusal: Error | None = None
        self._lanes: dict[str, list[PartitionQueue]] = {}
        self._lane_count = 0
        self._outgrown: dict[str, None] = {}
        """The topics whose records are still placed for an earlier number of partitions."""

        self._unresolved: OrderedDict[ProducerBatch, None] = OrderedDict()  # oldest first
        self._serial = self._open_batches = 0
        self._last_expiry: Error | None = None
        self._closing = False

    @property
    def has_open_batches(self) -> bool:
        """Only they leave sooner if somebody waits."""
        return self._open_batches > 0 or bool(self.budget.opened)

    def send(
        self, name: str, entry: PendingRecord, deadline: float = math.inf
    ) -> Operation[Delivery]:
        """Put a record in a batch, once its topic is known and the buffer has room."""
        session = self._session
        deadline = min(deadline, session.now + session.timeout)
        expiry = self._last_expiry
        while True:
            if self._closing:
                raise ClientClosed("This producer is closed. Make a new one.")
            if self._refusal:
                raise copy_error(self._refusal, maybe_written=False)
            if self._objection(name, entry):
                # The topic may be new, or have been changed since the last look.
                self._adopt((yield from calls.add_topic(session, name, deadline)))
                if objection := self._objection(name, entry):
                    raise objection
                continue
            if delivery := self._append(self._lanes[name], entry):
                return delivery
            self.hurried += 1
            try:
                yield deadline
            finally:
                self.hurried -= 1
            if self._last_expiry is not expiry and self._last_expiry is not None:
                raise copy_error(self._last_expiry, maybe_written=False)
            if session.now >= deadline:
                raise TimedOut("The producer's buffer stays full. Send less, or raise `timeout`.")

    def flush(self, timeout: float) -> Operation[None]:
        """Wait until what has been sent so far is resolved."""
        self.register_opened()
        deadline, last = self._session.now + timeout, self._serial
        self.hurried += 1
        try:
            while self._unresolved and next(iter(self._unresolved)).serial <= last:
                if self._session.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        finally:
            self.hurried -= 1

    def close(self) -> Operation[None]:
        self._shut()
        yield from self.flush(math.inf)

    def settled(self, outcome: BatchResult, timeout: float) -> Operation[None]:
        deadline = self._session.now + timeout
        self.awaited += 1
        try:
            while not outcome.done:
                if self._session.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        finally:
            self.awaited -= 1

    def register_opened(self) -> None:
        """Take charge of the batches that `send` has opened."""
        if not self.budget.opened:
            return
        for slot in self.budget.take_opened():
            lane = self._lanes[slot.outcome.topic][slot.number]
            self._serial += 1
            self._open_batches += 1
            lane.open = ProducerBatch(lane, self._serial, self._session.now, slot.outcome, slot)
            self._unresolved[lane.open] = None
            self._on_change(lane)

    def seal(self, lane: PartitionQueue) -> None:
        """Close the lane's open batch."""
        batch = lane.open
        assert batch is not None
        assert batch.slot is not None
        lane.slots.close(batch.slot)
        builder, batch.pinned = batch.slot.builder, batch.slot.pinned
        lane.open = batch.slot = None
        self._open_batches -= 1
        batch.count, batch.plain_bytes = builder.count, builder.size
        batch.held_bytes = builder.capacity
        batch.data = builder.finish(self._settings.compression)
        lane.add_sealed(batch)

    def announce(self, batch: ProducerBatch, result: int | Error | None) -> None:
        """Tell the batch's deliveries, unless they have been told."""
        outcome = batch.outcome
        if outcome.done:
            if isinstance(result, Error):
                self._session.log(
                    logging.WARNING, "%d records sent with acks=0 failed. %s", batch.count, result
                )
            return
        if not isinstance(result, Error):
            outcome.base_offset = result
        else:
            outcome.error = result
            self.failures.add(outcome, batch.count)
        for finished in outcome.finish():
            if finished.callbacks:
                self._session.callbacks.extend([finished.run_callback] * len(finished.callbacks))

    def resolve(self, batch: ProducerBatch, result: int | Error) -> None:
        lane = batch.lane
        if batch is lane.open:
            self.seal(lane)
        if isinstance(result, Error):
            result = copy_error(result, batch.maybe_written or batch.in_flight)
            self._session.again()
        self.announce(batch, result)
        lane.resolve(batch, succeeded=not isinstance(result, Error))
        del self._unresolved[batch]
        self.budget.release(batch.held_bytes)

    def expire(self) -> float:
        """Fail the batches whose time is up, and say when the next one's is."""
        session = self._session
        while self._unresolved:
            batch = next(iter(self._unresolved))
            if session.now < batch.opened_at + session.timeout:
                return batch.opened_at + session.timeout
            lane = batch.lane
            error = session.metadata.explain(lane.topic, lane.partition.number, lane.last_error)
            self._last_expiry = copy_error(error, maybe_written=False)
            self.resolve(batch, error)
            self._on_change(lane)
        return math.inf

    def abort(self, error: Error) -> None:
        self._shut()
        self.fail_all(error)

    def refuse(self, error: Error | None) -> None:
        """Have every send raise this, or with `None` work again."""
        self._refusal, self.budget.shut = error, error is not None
        self.register_opened()

    def fail_all(self, error: Error) -> None:
        for batch in list(self._unresolved):
            self.resolve(batch, error)

    def follow_directory(self) -> list[PartitionQueue]:
        """Take in changes to the topics in use, and return all their lanes."""
        metadata = self._session.metadata
        for name in list(self._lanes):
            if topic := metadata.topics.get(name):
                self._adopt(topic)
            else:
                self._drop(self._lanes[name], 0, metadata.missing_topic_error(name))
                self.slots.pop(name, None)
                del self._lanes[name]
                self._outgrown.pop(name, None)
                metadata.unwatch([name])
        return [lane for lanes in self._lanes.values() for lane in lanes]

    def follow_growth(self) -> None:
        """Place a grown topic's records again, once none of them can be in a log already.

        Until then new records queue behind them, so each key's stay in their order.
        """
        if self._outgrown:
            for name in list(self._outgrown):
                if all(lane.is_settled for lane in self._lanes[name]):
                    del self._outgrown[name]
                    self._place_again(self._lanes[name])

    def _place_again(self, lanes: list[PartitionQueue]) -> None:
        topic = lanes[0].topic
        # Another thread may have chosen a partition and have yet to append. It finds these shut.
        lanes[0].slots.resize(0)
        self.register_opened()
        slots = self._new_slots(topic)
        for lane in lanes:
            if lane.open:
                self.seal(lane)
            lane.take_back()
            lane.slots, lane.placed_for = slots, len(topic.partitions)
        self._add_lanes(topic, lanes, slots)
        batches, self._unresolved = self._unresolved, OrderedDict()
        for batch in batches:
            if batch.lane.slots is not slots:
                self._unresolved[batch] = None
                continue
            for share in self._split(batch, lanes):
                self._unresolved[share] = None
                share.lane.add_sealed(share)
        self._adopt(topic)
        for lane in lanes:
            self._on_change(lane)
        self._session.again()

    def _split(self, batch: ProducerBatch, lanes: list[PartitionQueue]) -> list[ProducerBatch]:
        """The shares take over its place in the order, its deadline and its part of the buffer."""
        shares = split(batch, len(lanes), self._settings.compression)
        if not shares:
            return [batch]
        outcomes = batch.outcome.split([(share.number, share.indexes) for share in shares])
        pinned, batches = set(batch.pinned), []
        for share, outcome in zip(shares, outcomes, strict=True):
            new = ProducerBatch(lanes[share.number], batch.serial, batch.opened_at, outcome, None)
            new.data, new.count, new.plain_bytes = share.data, len(share.indexes), share.plain_bytes
            new.held_bytes = batch.held_bytes * new.count // batch.count
            new.pinned = [n for n, index in enumerate(share.indexes) if index in pinned]
            batches.append(new)
        batches[0].held_bytes += batch.held_bytes - sum(new.held_bytes for new in batches)
        return batches

    def _shut(self) -> None:
        self._closing = True
        while self.slots:
            self.slots.popitem()[1].resize(0)
        self.register_opened()

    def _objection(self, name: str, entry: PendingRecord) -> Error | None:
        if name not in self._lanes:
            return self._session.metadata.missing_topic_error(name)
        topic = self._lanes[name][0].topic
        if (number := entry.place(len(topic.partitions))) and number >= len(topic.partitions):
            return unknown_partition(topic, number)
        if entry.key is None and topic.config.compacts:
            return MissingKey(f"Topic {name!r} is compacted, so each record needs a key. Give one.")
        if entry.size > topic.config.max_message_bytes:
            return MessageTooLarge(
                f"A record of {entry.size:,} bytes is above the limit of "
                f"{topic.config.max_message_bytes:,} for topic {name!r}. Send less, or raise "
                "its max.message.bytes."
            )
        if entry.size > self._settings.buffer_bytes:
            return MessageTooLarge(
                f"A record of {entry.size:,} bytes does not fit the producer's buffer. "
                "Raise `buffer_bytes`."
            )
        return None

    def _adopt(self, topic: TopicInfo) -> None:
        session, count = self._session, len(topic.partitions)
        lanes = self._lanes.setdefault(topic.name, [])
        if not lanes:
            session.metadata.watch([topic.name])
            self._add_lanes(topic, lanes, self._new_slots(topic))
        if count != lanes[0].placed_for:
            self._outgrown[topic.name] = None
        if lanes[0].topic.id != topic.id:
            # What is certainly unwritten goes to the new topic of that name, if it can.
            error = UnknownTopic(f"Topic {topic.name!r} was deleted and made again. Send again.")
            self._drop(lanes, min(count, len(lanes)), error)
            for lane in lanes:
                lane.partition = PartitionId(topic.id, lane.partition.number)
                lane.break_sequence()
        slots = lanes[0].slots
        self.budget.share_bytes = self._settings.buffer_bytes // (4 * self._lane_count)
        slots.needs_key = topic.config.compacts
        slots.max_record_bytes = min(topic.config.max_message_bytes, self._settings.buffer_bytes)
        for lane in lanes:
            lane.topic, lane.placed_for = topic, len(lanes)
            lane.is_outgrown = topic.name in self._outgrown
            leader = session.metadata.leader(topic, lane.partition.number)
            if leader != lane.leader:
                lane.leader, lane.retry_at = leader, -math.inf
        if not self._closing:
            slots.resize(len(lanes))
            self.slots[topic.name] = slots

    def _new_slots(self, topic: TopicInfo) -> TopicBatches:
        slots = TopicBatches(self.budget, partial(BatchResult, topic.name, self._wait))
        slots.sticky = self._session.random.randrange(len(topic.partitions))
        return slots

    def _add_lanes(
        self, topic: TopicInfo, lanes: list[PartitionQueue], slots: TopicBatches
    ) -> None:
        for number in range(len(lanes), len(topic.partitions)):
            lanes.append(self._new_lane(topic, number, slots, self._session.metadata))
            self._lane_count += 1

    def _drop(self, lanes: list[PartitionQueue], keep: int, error: Error) -> None:
        lanes[0].slots.resize(keep)
        self.register_opened()
        for lane in lanes[keep:]:
            for batch in lane.unresolved():
                self.resolve(batch, error)
            lane.leader = None
            self._lane_count -= 1
        del lanes[keep:]

    def _append(self, lanes: list[PartitionQueue], entry: PendingRecord) -> Delivery | None:
        """Add a record, sealing its partition's batch if that is full, unless the buffer is."""
        number, slots = entry.place(len(lanes)), lanes[0].slots
        if number is not None and number >= len(lanes):
            return None  # A new partition, which gets its lane once the others are settled.
        while True:
            self.register_opened()
            lane = lanes[slots.sticky if number is None else number]
            if number is None and lane.open is None and len(lanes) > 1:
                lane = self._choose_sticky(lanes)
            delivery = slots.append(entry, lane.partition.number, use_reserve=not lane.has_sealed)
            self.register_opened()
            if delivery or lane.open is None:
                return delivery
            self.seal(lane)
            self._on_change(lane)

    def _choose_sticky(self, lanes: list[PartitionQueue]) -> PartitionQueue:
        """The next partition for records without a key. Any that are stuck are passed over."""
        slots, session = lanes[0].slots, self._session
        for _ in range(min(len(lanes), _STICKY_TRIES)):
            slots.sticky = (slots.sticky + 1) % len(lanes)
            lane = lanes[slots.sticky]
            if lane.is_flowing(session.requests):
                return lane
        # Under a backlog everywhere they take turns.
        slots.sticky = (slots.sticky + 1) % len(lanes)
        return lanes[slots.sticky]


def still_waiting(timeout: float) -> TimedOut:
    return TimedOut(f"No acknowledgement came within {timeout:g} s. Sending goes on: wait again.")
