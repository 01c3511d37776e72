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

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING
from libc.math cimport INFINITY

from mq.records.builder cimport write_producer
from mq.records.memory cimport PooledBuffer

from collections.abc import Callable

from mq.protocol import limits
from mq.protocol.errors import OutOfSequence, StalePlacement, Unavailable, UnknownTopic
from mq.protocol.metadata import PartitionId

_LAST_EPOCH = (1 << 15) - 1
_LAST_SEQUENCE = (1 << 31) - 1
cdef Py_ssize_t MAX_BATCHES_IN_FLIGHT = limits.MAX_BATCHES_IN_FLIGHT


@cython.final
cdef class ProducerBatch(Link):
    """A batch from its first record until its result is known. It is never empty."""

    @property
    def data(self):
        return memoryview(self.memory)[: self.size]

    @property
    def is_resolved(self):
        return self.state == RESOLVED

    cdef int seal(self, compression) except -1:
        cdef BatchBuilder builder = self.builder
        self.count, self.plain_bytes = builder.count, builder.size
        self.held_bytes = builder.capacity
        cdef PooledBuffer block = builder.finish_block(compression, &self.size)
        self.builder, self.memory, self.start = None, block, block.start
        return 0

    def part(self, queue, result, BatchBuilder builder not None, compression):
        cdef ProducerBatch part = ProducerBatch.__new__(ProducerBatch)
        part.queue, part.result, part.builder = queue, result, builder
        part.serial, part.opened_at = self.serial, self.opened_at
        part.seal(compression)
        # A copy of just its size, so that the parts take about the memory that the batch did.
        part.memory = bytearray(part.data)
        part.start = <uint8_t*>PyByteArray_AS_STRING(part.memory)
        return part


cdef class PartitionQueue(Link):
    """Sending threads fill its `filling` batch. Only the session's turns change the rest.

    For each attempt the sender calls `next_batch`, `on_sent` and `on_reply`, in that order. The
    accumulator calls `resolve` once for each batch, at any point. partition_queue.pyi documents
    the calls that Python makes.
    """

    def __init__(self, topic, number, metadata):
        self.topic, self.metadata = topic, metadata
        self.partition = PartitionId(topic.id, number)
        self.placed_for = len(topic.partitions)
        self.mode, self.numbering, self.placement = PIPELINED, INTACT, CURRENT
        self.sealed, self.backoff, self.retry_at = [], Backoff(), -INFINITY
        self.producer_id = metadata.draw_producer_id()

    @property
    def is_intact(self):
        return self.numbering == INTACT

    @property
    def is_settled(self):
        return not (self.in_flight or has_doubt(self.sealed))

    def follow(self, topic, Py_ssize_t placed_for, bint is_outgrown):
        self.topic, self.placed_for = topic, placed_for
        self.placement = OUTGROWN if is_outgrown else CURRENT

    def set_leader(self, leader):
        if leader != self.leader:
            self.leader, self.shard, self.retry_at = leader, None, -INFINITY

    cdef bint is_flowing(self, Requests requests) except -1:
        """Whether a batch opened now should leave without delay."""
        if self.leader is None or self.has_full or self.has_backlog():
            return False
        address = self.leader.shard.address
        return address in requests.connected or address not in requests.opened

    cdef void stop_filling(self, ProducerBatch batch) noexcept:
        """Takes a batch out of reach of `send`, unless it is already."""
        if self.filling is batch:
            self.usual_bytes = max(batch.builder.size, self.usual_bytes >> 1)
            self.filling = None

    cpdef bint may_send(self) except -1:
        if self.placement == OUTGROWN and not has_doubt(self.sealed):
            return False
        if self.mode == PROBING or self.numbering == BROKEN:
            return self.in_flight == 0
        return self.sent < MAX_BATCHES_IN_FLIGHT

    cpdef bint must_join_transaction(self) except -1:
        return False

    def unresolved(self):
        return [b for b in (*self.sealed, self.open) if b is not None and not b.is_resolved]

    cpdef add_sealed(self, ProducerBatch batch):
        batch.state, self.has_full = SEALED, False
        self.sealed.append(batch)

    def reset(self, Py_ssize_t placed_for):
        cdef ProducerBatch batch
        for batch in self.unresolved():
            self.next_sequence -= batch.count if batch.is_numbered else 0
            batch.is_numbered = False
        self.sealed.clear()
        self.sent, self.mode, self.placement, self.placed_for = 0, PIPELINED, CURRENT, placed_for
        self.retry_at, self.last_error = -INFINITY, None

    cdef ProducerBatch next_batch(self):
        """The sealed batch to send next, numbered, if one may go now."""
        cdef ProducerBatch batch
        if not (self.has_backlog() and self.may_send()):
            return None
        if self.numbering == BROKEN:
            for batch in self.unresolved():
                if batch.maybe_written:
                    return batch
            self._start_epoch()
        while self.has_backlog() and (<ProducerBatch>self.sealed[self.sent]).state == RESOLVED:
            self.sent += 1
        if not (self.has_backlog() and self.may_send()):
            return None
        batch = self.sealed[self.sent]
        if not batch.is_numbered:
            if self.next_sequence + batch.count > <int64_t>_LAST_SEQUENCE:
                self.break_sequence()
                return self.next_batch()
            write_producer(
                batch.start, batch.size, self.producer_id, self.epoch, self.next_sequence,
                self.is_transactional,
            )
            self.next_sequence += batch.count
            batch.is_numbered = True
        return batch

    cdef void on_sent(self, ProducerBatch batch) noexcept:
        batch.state = IN_FLIGHT
        batch.sent_first = self.numbering == BROKEN or batch is self.sealed[0]
        batch.sent_to_partition, batch.sent_to_leader = self.partition, self.leader
        self.in_flight += 1
        if self.mode == PIPELINED and self.numbering == INTACT:
            self.sent += 1

    cpdef bint on_reply(self, ProducerBatch batch, error, double now) except -1:
        self.in_flight -= 1
        if batch.state == RESOLVED:
            return False
        batch.state = SEALED
        if error is not None:
            return self._on_failure(batch, error, now)
        # A success that was under way when another batch failed does not end the probing.
        if self.in_flight == 0:
            self.mode = PIPELINED
        self.last_error = None
        self.backoff.reset()
        return True

    cdef bint _on_failure(self, ProducerBatch batch, error, double now) except -1:
        cdef ProducerBatch later
        if error.maybe_written:
            batch.maybe_written = True
        self.mode, self.sent = PROBING, 0
        if isinstance(error, StalePlacement):
            # It was next in the sequence, so no later one is in the log either.
            for later in self.sealed[self.sealed.index(batch) :]:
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
            self.retry_at = now + self.backoff.next()
        return False

    cpdef resolve(self, ProducerBatch batch, bint succeeded):
        batch.state, batch.memory, batch.start = RESOLVED, None, NULL
        if batch.is_numbered and not succeeded:
            self.break_sequence()
        while self.sealed and (<ProducerBatch>self.sealed[0]).state == RESOLVED:
            self.sealed.pop(0)
            self.sent = max(self.sent - 1, 0)

    def break_sequence(self):
        self.numbering, self.sent = BROKEN, 0

    def _start_epoch(self):
        if self.epoch < _LAST_EPOCH and self.metadata.may_produce_as(self.producer_id):
            self._number_under(self.producer_id, self.epoch + 1)
        else:
            self._number_under(self.metadata.draw_producer_id(), 0)

    def _number_under(self, producer_id, epoch):
        cdef ProducerBatch batch
        self.producer_id, self.epoch, self.next_sequence = producer_id, epoch, 0
        self.numbering = INTACT
        for batch in self.sealed:
            batch.is_numbered = False


def has_doubt(list batches):
    cdef ProducerBatch batch
    for batch in batches:
        if batch.maybe_written and batch.state != RESOLVED:
            return True
    return False


QueueFactory = Callable[..., PartitionQueue]
