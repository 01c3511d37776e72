"""A producer's buffer: records gather in batches, which hold its memory until they are resolved."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mq.client import calls
from mq.client.delivery import Delivery
from mq.client.directory import unknown_partition, unknown_topic
from mq.client.intake import Entry, Slot, Slots
from mq.client.lane import Batch, Lane
from mq.client.outcome import Outcome, UnseenFailures, Wait, restate
from mq.client.session import Operation, Session
from mq.protocol.control import TopicInfo
from mq.protocol.errors import ClientClosed, Error, MessageTooLarge, TimedOut, UnknownTopic
from mq.protocol.metadata import PartitionId
from mq.records import HEADER_BYTES, RECORD_FRAMING_BYTES, BatchBuilder

log = logging.getLogger("mq")

BATCH_BYTES = 512 << 10
_SMALLEST_BATCH_BYTES = 1 << 10
_STICKY_TRIES = 32


@dataclass(frozen=True)
class ProducerSettings:
    acks: Literal["all", 1, 0] = "all"
    linger: float = 0.005
    compression: Literal["lz4"] | None = None
    buffer_bytes: int = 64 << 20


class Accumulator:
    def __init__(
        self,
        session: Session,
        settings: ProducerSettings,
        wait: Wait,
        on_change: Callable[[Lane], None],
    ) -> None:
        self.slots: dict[str, Slots] = {}
        """What the fast path of `send` appends to."""

        self.failures = UnseenFailures()
        self.hurried = 0
        """How many callers wait for the buffer to drain, so that nothing should linger."""

        self._session = session
        self._settings = settings
        self._wait = wait
        self._on_change = on_change
        self._lanes: dict[str, list[Lane]] = {}
        self._lane_count = 0
        self._unresolved: OrderedDict[Batch, None] = OrderedDict()  # oldest first
        self._serial = 0
        self._free_bytes = settings.buffer_bytes
        self._last_expiry: Error | None = None
        self._closing = False

    def send(self, name: str, entry: Entry) -> Operation[Delivery]:
        """Put a record in a batch, once its topic is known and the buffer has room."""
        session = self._session
        deadline = session.now + session.timeout
        expiry = self._last_expiry
        while True:
            if self._closing:
                raise ClientClosed("This producer is closed. Make a new one.")
            if self._objection(name, entry):
                # The topic may be new, or have been changed since the last look.
                self._adopt((yield from calls.find_topic(session, name, deadline)))
                if objection := self._objection(name, entry):
                    raise objection
            if delivery := self._append(self._lanes[name], entry):
                return delivery
            self.hurried += 1
            try:
                yield deadline
            finally:
                self.hurried -= 1
            if self._last_expiry is not expiry and self._last_expiry is not None:
                raise restate(self._last_expiry, maybe_written=False)
            if session.now >= deadline:
                raise TimedOut("The producer's buffer stays full. Send less, or raise `timeout`.")

    def flush(self, timeout: float) -> Operation[None]:
        """Wait until what has been sent so far is resolved."""
        deadline, last = self._session.now + timeout, self._serial
        self.hurried += 1
        try:
            while self._unresolved and next(iter(self._unresolved)).serial <= last:
                if self._session.now >= deadline:
                    raise _still_waiting(timeout)
                yield deadline
        finally:
            self.hurried -= 1

    def close(self) -> Operation[None]:
        self._closing = True
        self.slots.clear()
        yield from self.flush(math.inf)

    def settled(self, outcome: Outcome, timeout: float) -> Operation[None]:
        deadline = self._session.now + timeout
        while not outcome.done:
            if self._session.now >= deadline:
                raise _still_waiting(timeout)
            yield deadline

    def report(self) -> Operation[None]:
        """Raise the failures that nobody has seen."""
        self.failures.raise_any()
        yield from ()

    def seal(self, lane: Lane) -> None:
        """Close the lane's open batch."""
        batch, slot = lane.open, lane.slot
        assert batch is not None
        assert slot is not None
        lane.open = lane.slots.by_partition[lane.partition.number] = None
        batch.count, batch.plain_bytes = slot.builder.count, slot.builder.size
        batch.data = slot.builder.finish(self._settings.compression)
        lane.add_sealed(batch)
        lane.usual_bytes = max(batch.plain_bytes, lane.usual_bytes // 2)

    def announce(self, batch: Batch, result: int | Error | None) -> None:
        """Tell the batch's deliveries, unless they have been told."""
        outcome = batch.outcome
        if outcome.done:
            if isinstance(result, Error):
                log.warning("%d records sent with acks=0 failed. %s", batch.count, result)
            return
        if not isinstance(result, Error):
            outcome.base_offset = result
        else:
            outcome.error = result
            self.failures.add(outcome, batch.count)
        outcome.done = True
        if outcome.callbacks:
            self._session.callbacks.append(outcome.run_callbacks)

    def resolve(self, batch: Batch, result: int | Error) -> None:
        lane = batch.lane
        if batch is lane.open:
            self.seal(lane)
        if isinstance(result, Error):
            result = restate(result, batch.maybe_written or batch.in_flight)
            self._session.again()
        self.announce(batch, result)
        lane.resolve(batch, succeeded=not isinstance(result, Error))
        del self._unresolved[batch]
        self._free_bytes += batch.held_bytes

    def expire(self) -> float:
        """Fail the batches whose time is up, and say when the next one's is."""
        session = self._session
        while self._unresolved:
            batch = next(iter(self._unresolved))
            if session.now < batch.opened_at + session.timeout:
                return batch.opened_at + session.timeout
            lane = batch.lane
            error = session.directory.explain(lane.topic, lane.partition.number, lane.last_error)
            self._last_expiry = restate(error, maybe_written=False)
            self.resolve(batch, error)
            self._on_change(lane)
        return math.inf

    def abort(self, error: Error) -> None:
        self.slots.clear()
        for batch in list(self._unresolved):
            self.resolve(batch, error)

    def follow_directory(self) -> list[Lane]:
        """Take in changes to the topics in use, and return all their lanes."""
        directory = self._session.directory
        for name in list(self._lanes):
            if topic := directory.topics.get(name):
                self._adopt(topic)
            else:
                self.slots.pop(name, None)
                self._drop(self._lanes.pop(name), unknown_topic(name))
                directory.unwatch([name])
        return [lane for lanes in self._lanes.values() for lane in lanes]

    def _objection(self, name: str, entry: Entry) -> Error | None:
        if name not in self._lanes:
            return unknown_topic(name)
        topic = self._lanes[name][0].topic
        if (number := entry.place(len(topic.partitions))) and number >= len(topic.partitions):
            return unknown_partition(topic, number)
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
        slots = lanes[0].slots if lanes else Slots()
        if not lanes:
            session.directory.watch([topic.name])
            slots.sticky = session.random.randrange(count)
        elif lanes[0].topic.id != topic.id:
            # What is certainly unwritten goes to the new topic of that name, if it can.
            error = UnknownTopic(f"Topic {topic.name!r} was deleted and made again. Send again.")
            self._drop(lanes[count:], error)
            del lanes[count:], slots.by_partition[count:]
            slots.sticky %= count
            for lane in lanes:
                lane.partition = PartitionId(topic.id, lane.partition.number)
                lane.break_sequence()
        for number in range(len(lanes), count):
            lanes.append(Lane(topic, number, slots, session.random))
            self._lane_count += 1
        slots.by_partition.extend([None] * (count - len(slots.by_partition)))
        slots.max_record_bytes = topic.config.max_message_bytes
        for lane in lanes:
            lane.topic = topic
            leader = session.directory.leader(topic, lane.partition.number)
            if leader != lane.leader:
                lane.leader, lane.retry_at = leader, -math.inf
        if not self._closing:
            self.slots[topic.name] = slots

    def _drop(self, lanes: list[Lane], error: Error) -> None:
        self._lane_count -= len(lanes)
        for lane in lanes:
            for batch in lane.unresolved():
                self.resolve(batch, error)
            lane.leader = None

    def _append(self, lanes: list[Lane], entry: Entry) -> Delivery | None:
        """Add a record, by growing its partition's batch or opening another, if there is room."""
        number, slots = entry.place(len(lanes)), lanes[0].slots
        needed = entry.size + RECORD_FRAMING_BYTES
        while True:
            lane = lanes[slots.sticky if number is None else number]
            if number is None and lane.open is None and len(lanes) > 1:
                lane = self._choose_sticky(lanes)
            batch, slot = lane.open, lane.slot
            if batch is None or slot is None:
                return self._open(lane, entry)
            if delivery := slot.append(entry):
                return delivery
            capacity = _power_of_two(max(slot.builder.size + needed, batch.held_bytes + 1))
            if capacity <= BATCH_BYTES and self._take(lane, capacity - batch.held_bytes):
                slot.builder.grow(capacity)
                batch.held_bytes = capacity
            else:
                self.seal(lane)
                self._on_change(lane)

    def _open(self, lane: Lane, entry: Entry) -> Delivery | None:
        least = HEADER_BYTES + entry.size + RECORD_FRAMING_BYTES
        share = self._settings.buffer_bytes // (4 * self._lane_count)
        wanted = max(min(lane.usual_bytes, share, BATCH_BYTES), _SMALLEST_BATCH_BYTES, least)
        capacity = _power_of_two(wanted) if least <= BATCH_BYTES else least
        if not self._take(lane, capacity):
            return None
        outcome = Outcome(lane.topic.name, lane.partition.number, self._wait)
        slot = Slot(BatchBuilder(capacity), outcome)
        delivery = slot.append(entry)
        self._serial += 1
        lane.open = Batch(lane, self._serial, self._session.now, outcome, capacity)
        self._unresolved[lane.open] = None
        lane.slots.by_partition[lane.partition.number] = slot
        self._on_change(lane)
        return delivery

    def _take(self, lane: Lane, size: int) -> bool:
        # The last eighth is kept for partitions that keep up, so a stuck one cannot take it all.
        reserve = self._settings.buffer_bytes // 8 if lane.has_sealed else 0
        if self._unresolved and size > self._free_bytes - reserve:
            return False
        self._free_bytes -= size
        return True

    def _choose_sticky(self, lanes: list[Lane]) -> Lane:
        """The next partition for records without a key. Any that are stuck are passed over."""
        slots, session = lanes[0].slots, self._session
        for _ in range(min(len(lanes), _STICKY_TRIES)):
            slots.sticky = (slots.sticky + 1) % len(lanes)
            lane = lanes[slots.sticky]
            if lane.is_flowing(session.exchange):
                return lane
        # Under a backlog everywhere they take turns.
        slots.sticky = (slots.sticky + 1) % len(lanes)
        return lanes[slots.sticky]


def _power_of_two(size: int) -> int:
    """The pool's blocks come in these sizes, so a batch may as well use all of one."""
    return 1 << (size - 1).bit_length()


def _still_waiting(timeout: float) -> TimedOut:
    return TimedOut(f"No acknowledgement came within {timeout:g} s. Sending goes on: wait again.")
