"""One partition's batches in a producer: their order, their numbers, and what a failure means.

A shard takes a producer's batches only in sequence, and recognises repeats. So retrying is always
safe, and renumbering is safe only for a batch that is certainly not in the log (KIP-360).
The same goes for placing its records again after the topic has grown.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from mq.client.net.metadata import MetadataCache, PartitionLeader
from mq.client.net.requests import Backoff, Requests
from mq.client.producer.append import OpenBatch, TopicBatches
from mq.client.producer.delivery import BatchResult
from mq.protocol.control import TopicInfo
from mq.protocol.errors import Error, OutOfSequence, StalePlacement, Unavailable, UnknownTopic
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from mq.protocol.metadata import PartitionId
from mq.records import set_producer

_LAST_EPOCH = (1 << 15) - 1
_LAST_SEQUENCE = (1 << 31) - 1
NO_DATA = memoryview(b"")


@dataclass(eq=False, slots=True)
class ProducerBatch:
    queue: "PartitionQueue"
    serial: int
    opened_at: float
    result: BatchResult
    open_batch: OpenBatch | None
    """While it is open."""

    held_bytes: int = 0
    """What it takes of the buffer."""

    data: memoryview = NO_DATA
    """Empty while it is open, and once it is resolved."""

    count: int = 0
    plain_bytes: int = 0
    pinned: Sequence[int] = ()
    """As in `OpenBatch`."""

    numbered: bool = False
    in_flight: bool = False
    sent_first: bool = False
    """Whether all before it were resolved when it was last sent."""

    maybe_written: bool = False
    resolved: bool = False


class PartitionQueue:
    is_transactional = False

    def __init__(
        self, topic: TopicInfo, number: int, topic_batches: TopicBatches, metadata: MetadataCache
    ) -> None:
        self.topic = topic
        self.partition = PartitionId(topic.id, number)
        self.topic_batches = topic_batches
        self.leader: PartitionLeader | None = None
        self.placed_for = len(topic.partitions)
        """The number of partitions over which keys were spread when they were put here."""

        self.is_outgrown = False
        """The topic has another number now. Batches go out only to end a doubt about them."""

        self.open: ProducerBatch | None = None
        self.retry_at = -math.inf
        self.last_error: Error | None = None
        """The most telling one since a batch last succeeded."""

        self._metadata = metadata
        self._sealed: deque[ProducerBatch] = deque()  # from the oldest unresolved one on
        self._sent = 0  # how many of those have gone out since the last failure
        self._in_flight = 0
        self._probing = False  # After a failure batches go singly, until one succeeds.
        self._broken = False  # The sequence has a hole: what is not in the log needs new numbers.
        self._backoff = Backoff()
        self._producer_id = metadata.draw_producer_id()
        self._epoch = self._next_sequence = 0

    @property
    def has_backlog(self) -> bool:
        """Whether a sealed batch is waiting to be sent, or to be sent again."""
        return len(self._sealed) > self._sent

    @property
    def has_sealed(self) -> bool:
        return bool(self._sealed)

    @property
    def is_settled(self) -> bool:
        """Whether none of its unresolved batches can be in the log."""
        return not (self._in_flight or self._has_doubt())

    @property
    def may_send(self) -> bool:
        if self.is_outgrown and not self._has_doubt():
            return False
        if self._probing or self._broken:
            return self._in_flight == 0
        return self._sent < MAX_BATCHES_IN_FLIGHT

    def must_join_transaction(self) -> bool:
        """Whether its batches must wait for the partition to join a transaction."""
        return False

    def is_flowing(self, requests: Requests) -> bool:
        """Whether a batch opened now should leave without delay."""
        if self.leader is None or self.has_backlog:
            return False
        address = self.leader.shard.address
        return address in requests.connected or address not in requests.opened

    def unresolved(self) -> list[ProducerBatch]:
        return [b for b in (*self._sealed, self.open) if b is not None and not b.resolved]

    def add_sealed(self, batch: ProducerBatch) -> None:
        self._sealed.append(batch)

    def reset(self) -> None:
        """Empty a settled queue. Its sequence goes on as if the batches had never been numbered."""
        for batch in self.unresolved():
            self._next_sequence -= batch.count if batch.numbered else 0
            batch.numbered = False
        self._sealed.clear()
        self._sent, self._probing, self.is_outgrown = 0, False, False
        self.retry_at, self.last_error = -math.inf, None

    def next_batch(self) -> ProducerBatch | None:
        """The sealed batch to send next, numbered, if one may go now."""
        if not (self.may_send and self.has_backlog):
            return None
        if self._broken:
            if doubtful := next((b for b in self.unresolved() if b.maybe_written), None):
                return doubtful
            self._start_epoch()
        while self.has_backlog and self._sealed[self._sent].resolved:
            self._sent += 1
        if not (self.may_send and self.has_backlog):
            return None
        batch = self._sealed[self._sent]
        if not batch.numbered:
            if self._next_sequence + batch.count > _LAST_SEQUENCE:
                self.break_sequence()
                return self.next_batch()
            numbers = self._producer_id, self._epoch, self._next_sequence
            set_producer(batch.data, *numbers, self.is_transactional)
            self._next_sequence += batch.count
            batch.numbered = True
        return batch

    def on_sent(self, batch: ProducerBatch) -> None:
        batch.in_flight = True
        batch.sent_first = self._broken or batch is self._sealed[0]
        self._in_flight += 1
        if not (self._probing or self._broken):
            self._sent += 1

    def on_reply(self, batch: ProducerBatch, error: Error | None, now: float) -> bool:
        """Take in an attempt's result, and say whether it is the batch's last word."""
        batch.in_flight = False
        self._in_flight -= 1
        if batch.resolved:
            return False
        if error is None:
            # A success that was under way when another batch failed does not end the probing.
            self._probing = self._probing and self._in_flight > 0
            self.last_error = None
            self._backoff.reset()
            return True
        batch.maybe_written |= error.maybe_written
        self._probing, self._sent = True, 0
        if isinstance(error, StalePlacement):
            # It was next in the sequence, so no later one is in the log either.
            for later in islice(self._sealed, self._sealed.index(batch), None):
                later.maybe_written = False
        if isinstance(error, OutOfSequence):
            if not batch.sent_first:
                return False
            # The shard has forgotten this producer, or has lost batches in an election.
            self.break_sequence()
            if batch.maybe_written:
                return True
        elif not (error.retriable or isinstance(error, UnknownTopic)):
            return True
        elif not isinstance(error, UnknownTopic) and (
            not isinstance(error, Unavailable) or isinstance(self.last_error, Unavailable | None)
        ):
            self.last_error = error
        if self.retry_at <= now:
            self.retry_at = now + self._backoff.next()
        return False

    def resolve(self, batch: ProducerBatch, succeeded: bool) -> None:
        batch.resolved = True
        batch.data = NO_DATA
        if batch.numbered and not succeeded:
            self.break_sequence()
        while self._sealed and self._sealed[0].resolved:
            self._sealed.popleft()
            self._sent = max(self._sent - 1, 0)

    def break_sequence(self) -> None:
        self._broken, self._sent = True, 0

    def _has_doubt(self) -> bool:
        return any(batch.maybe_written and not batch.resolved for batch in self._sealed)

    def _start_epoch(self) -> None:
        if self._epoch < _LAST_EPOCH and self._metadata.may_produce_as(self._producer_id):
            self._number_under(self._producer_id, self._epoch + 1)
        else:
            self._number_under(self._metadata.draw_producer_id(), 0)

    def _number_under(self, producer_id: int, epoch: int) -> None:
        self._producer_id, self._epoch, self._next_sequence = producer_id, epoch, 0
        self._broken = False
        for batch in self._sealed:
            batch.numbered = False


QueueFactory = Callable[[TopicInfo, int, TopicBatches, MetadataCache], PartitionQueue]
