"""One partition's batches in a producer: their order, their sequence numbers, and their retries.

A shard takes a producer's batches only in sequence, and recognises repeats. So retrying is always
safe. Renumbering is safe only for a batch that is certainly not in the log (KIP-360), and so is
partitioning its records again after the topic has grown. A batch is *in doubt* (`maybe_written`)
once an attempt has ended in a way that may have stored it.

A batch:

    OPEN --seal--> SEALED --on_sent--> IN_FLIGHT        Any state --resolve--> RESOLVED
                      ^----on_reply--------'            (a final reply, a timeout or an abort)

A queue is in one state of each of three pairs. A batch leaves only if all three let it:

    State       What may be sent               Until                                 Then
    PIPELINED   MAX_BATCHES_IN_FLIGHT batches  an attempt fails                      PROBING
    PROBING     the oldest batch, alone        a success leaves nothing in flight,   PIPELINED
                                               or `reset`

    INTACT      any batch, numbered in turn    a numbered batch fails for good, the  BROKEN
                                               shard has lost the sequence, numbers
                                               run out, or the topic is made again
    BROKEN      batches in doubt, singly,      none is in flight or in doubt: the    INTACT
                under their old numbers        rest are renumbered in a new epoch

    CURRENT     anything                       the number of partitions changes      OUTGROWN
    OUTGROWN    a batch only while one is in   no queue of the topic has a batch in  CURRENT
                doubt                          flight or in doubt: `reset`
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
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

BatchState = Enum("BatchState", "OPEN SEALED IN_FLIGHT RESOLVED")
SendMode = Enum("SendMode", "PIPELINED PROBING")
Numbering = Enum("Numbering", "INTACT BROKEN")
Placement = Enum("Placement", "CURRENT OUTGROWN")

# Under Python 3.11, reading a member from its enum takes ten times as long as reading a global.
OPEN, SEALED, IN_FLIGHT, RESOLVED = BatchState
PIPELINED, PROBING = SendMode
INTACT, BROKEN = Numbering
CURRENT, OUTGROWN = Placement


@dataclass(eq=False, slots=True)
class ProducerBatch:
    """A batch from its first record until its result is known."""

    queue: "PartitionQueue"
    serial: int
    opened_at: float
    result: BatchResult
    open_batch: OpenBatch | None
    """While it is open."""

    state: BatchState = OPEN
    held_bytes: int = 0
    """What it takes of the buffer."""

    data: memoryview = NO_DATA
    """Empty while it is open, and once it is resolved."""

    count: int = 0
    plain_bytes: int = 0
    pinned: Sequence[int] = ()
    """The indexes of the records that have a key and yet named their partition."""

    numbered: bool = False
    sent_first: bool = False
    """Whether all before it were resolved when it was last sent."""

    maybe_written: bool = False


class PartitionQueue:
    """Only the session's turns touch it: the accumulator fills it, and the sender drains it.

    For each attempt the sender calls `next_batch`, `on_sent` and `on_reply`, in that order. The
    accumulator calls `resolve` once for each batch, at any point.
    """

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

        self.placement = CURRENT

        self.open: ProducerBatch | None = None
        self.retry_at = -math.inf
        self.last_error: Error | None = None
        """The most informative one since a batch last succeeded."""

        self._metadata = metadata
        self._sealed: deque[ProducerBatch] = deque()  # from the oldest unresolved one on
        self._sent = 0  # how many of those have gone out since the last failure
        self._in_flight = 0
        self._mode = PIPELINED
        self._numbering = INTACT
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
        if self.placement is OUTGROWN and not self._has_doubt():
            return False
        if self._mode is PROBING or self._numbering is BROKEN:
            return self._in_flight == 0
        return self._sent < MAX_BATCHES_IN_FLIGHT

    def must_join_transaction(self) -> bool:
        """Whether its batches must wait for the partition to join a transaction. It asks if so."""
        return False

    def is_flowing(self, requests: Requests) -> bool:
        """Whether a batch opened now should leave without delay."""
        if self.leader is None or self.has_backlog:
            return False
        address = self.leader.shard.address
        return address in requests.connected or address not in requests.opened

    def unresolved(self) -> list[ProducerBatch]:
        return [b for b in (*self._sealed, self.open) if b is not None and b.state is not RESOLVED]

    def add_sealed(self, batch: ProducerBatch) -> None:
        batch.state = SEALED
        self._sealed.append(batch)

    def reset(self) -> None:
        """Empty a settled queue. Its sequence goes on as if the batches had never been numbered."""
        for batch in self.unresolved():
            self._next_sequence -= batch.count if batch.numbered else 0
            batch.numbered = False
        self._sealed.clear()
        self._sent, self._mode, self.placement = 0, PIPELINED, CURRENT
        self.retry_at, self.last_error = -math.inf, None

    def next_batch(self) -> ProducerBatch | None:
        """The sealed batch to send next, numbered, if one may go now."""
        if not (self.may_send and self.has_backlog):
            return None
        if self._numbering is BROKEN:
            if doubtful := next((b for b in self.unresolved() if b.maybe_written), None):
                return doubtful
            self._start_epoch()
        while self.has_backlog and self._sealed[self._sent].state is RESOLVED:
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
        batch.state = IN_FLIGHT
        batch.sent_first = self._numbering is BROKEN or batch is self._sealed[0]
        self._in_flight += 1
        if self._mode is PIPELINED and self._numbering is INTACT:
            self._sent += 1

    def on_reply(self, batch: ProducerBatch, error: Error | None, now: float) -> bool:
        """Take in an attempt's result. True if it is final, so that the batch is to be resolved."""
        self._in_flight -= 1
        if batch.state is RESOLVED:
            return False
        batch.state = SEALED
        if error is None:
            # A success that was under way when another batch failed does not end the probing.
            if self._in_flight == 0:
                self._mode = PIPELINED
            self.last_error = None
            self._backoff.reset()
            return True
        batch.maybe_written |= error.maybe_written
        self._mode, self._sent = PROBING, 0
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
        batch.state = RESOLVED
        batch.data = NO_DATA
        if batch.numbered and not succeeded:
            self.break_sequence()
        while self._sealed and self._sealed[0].state is RESOLVED:
            self._sealed.popleft()
            self._sent = max(self._sent - 1, 0)

    def break_sequence(self) -> None:
        self._numbering, self._sent = BROKEN, 0

    def _has_doubt(self) -> bool:
        return any(batch.maybe_written and batch.state is not RESOLVED for batch in self._sealed)

    def _start_epoch(self) -> None:
        if self._epoch < _LAST_EPOCH and self._metadata.may_produce_as(self._producer_id):
            self._number_under(self._producer_id, self._epoch + 1)
        else:
            self._number_under(self._metadata.draw_producer_id(), 0)

    def _number_under(self, producer_id: int, epoch: int) -> None:
        self._producer_id, self._epoch, self._next_sequence = producer_id, epoch, 0
        self._numbering = INTACT
        for batch in self._sealed:
            batch.numbered = False


QueueFactory = Callable[[TopicInfo, int, TopicBatches, MetadataCache], PartitionQueue]
