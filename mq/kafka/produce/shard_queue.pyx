"""One connection's batches on their way to one shard.

A request takes along all that has gathered, so many small Kafka requests cost the shard one. It is
out alone, so that a batch which the shard turns away for now goes again before any later one, even
if it has no sequence to protect it.

Only an idempotent producer outside a transaction may have several out, which lets the shard check
one while it syncs another: the shard takes no batch whose predecessor it has refused. After a
refusal no more go out. When all have returned, `recover` deals with them as with one request.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t
from libc.string cimport memcpy

from mq.kafka.produce.pending cimport NO_OFFSET
from mq.kafka.shard_client cimport ShardRequest
from mq.protocol.produce_layout cimport (
    RESUMES,
    TELL_STARTS,
    WAIT_FOR_ISR,
    RequestOpening,
    ResultOpening,
    TableEntry,
    take_result,
)
from mq.protocol.wire cimport KIND_PRODUCE
from mq.records.layout cimport TRANSACTIONAL

from kio.schema.errors import ErrorCode

from mq.kafka.error_codes import KafkaError, produce_code_of
from mq.protocol import limits
from mq.protocol.errors import CorruptRecord, InvalidRequest
from mq.protocol.wire import decode_error
from mq.records import scan

cdef Py_ssize_t MAX_REQUEST_ENTRIES = limits.MAX_REQUEST_ENTRIES

cdef enum:
    QUEUES_PER_WAKE_UP = 32

    # As many as Kafka's idempotent producers keep in flight.
    MAX_REQUESTS_OUT = 5

    # Fits in one record of a ring, which the shard reads in place. A larger batch goes alone.
    REQUEST_BYTES = 2 << 20


@cython.final
@cython.freelist(64)
@cython.no_gc
cdef class QueuedBatch:
    @property
    def transactional_id(self):
        return self.pending.request.transactional_id

    @property
    def arrived_at(self):
        return self.pending.arrived_at

    cpdef acknowledge(self):
        self.records.set_result(0, self.base_offset, self.log_start_offset, None)
        self.pending.count_down()

    def refuse(self, error):
        if isinstance(error, CorruptRecord) and scan(self.records).damaged:
            error = KafkaError(ErrorCode.corrupt_message, str(error))  # Worth a retry.
        code = produce_code_of(error)
        self.records.set_result(code, NO_OFFSET, self.log_start_offset, str(error))
        self.pending.count_down()

    cdef bint is_given_up(self) except -1:
        """Its transaction's client has gone, or has been told that the time is up. It may have
        aborted since, and the batch would join the next transaction."""
        cdef PendingProduce pending = self.pending
        if pending.call.parts is None and not pending.connection.closed:
            return False
        return bool(pending.request.transactional_id)


@cython.final
cdef class _SentBatches(ShardRequest):
    cdef ShardQueue queue
    cdef list batches
    cdef bint has_returned, has_refusal
    cdef BatchHeader sequenced_by  # One of the batches, if their producer's sequence orders all.

    cdef int complete(self, const uint8_t* body, Py_ssize_t size) except -1:
        cdef const uint8_t* start = body
        cdef const uint8_t* at = body + min(size, len(self.batches) * <Py_ssize_t>sizeof(int64_t))
        cdef const ResultOpening* result
        cdef QueuedBatch batch
        for batch in self.batches:
            result = take_result(&at, body + size)
            if result == NULL:
                raise InvalidRequest("A shard's reply ends before its last result.")
            memcpy(&batch.log_start_offset, start, sizeof(int64_t))
            start += sizeof(int64_t)
            batch.base_offset = result.base_offset
            if result.failure_size:
                batch.error = decode_error((<char*>(result + 1))[: result.failure_size])
                self.has_refusal = True
        return self._return()

    cdef int fail(self, object error) except -1:
        cdef QueuedBatch batch
        for batch in self.batches:
            batch.error = error
        self.has_refusal = True
        return self._return()

    cdef int _return(self) except -1:
        self.has_returned = True
        self.queue._has_refusal |= self.has_refusal
        return self.queue._settle()


@cython.final
cdef class DueQueues:
    """The queues that have something new to send. They send at the turn's end, or once there are
    many: else the shards would stand idle through a long turn, and the listener through theirs."""

    def __init__(self, Loop loop not None, ShardClient shards not None):
        self._loop = loop
        self._shards = shards
        self._queues = []

    cdef int add(self, ShardQueue queue) except -1:
        cdef ShardPort port
        if len(self._queues) >= QUEUES_PER_WAKE_UP:
            self._send()
            for port in self._shards.ports:
                if port.writer.is_bell_due:
                    port.writer.ring_bell()
        if not self._queues:
            self._loop.at_end(self._send)
        self._queues.append(queue)
        return 0

    cpdef _send(self):
        cdef ShardQueue queue
        cdef list queues = self._queues
        self._queues = []
        for queue in queues:
            queue._send()


cdef class ShardQueue:
    def __init__(
        self, DueQueues due not None, Connection connection not None, shard, unknown_producers
    ):
        self.connection = connection
        self.unknown_producers = unknown_producers
        self.queued = []
        self._resumable = unknown_producers.earliest
        self._due = due
        self._port = due._shards.ports[shard]
        self._sent = []

    def resume(self):
        self._is_paused = False
        self._send()

    cdef int add(self, QueuedBatch batch) except -1:
        if not self.queued:  # Or else they go on when a request returns, or at `resume`.
            self._due.add(self)
        self.queued.append(batch)
        return 0

    cdef int _send(self) except -1:
        cdef QueuedBatch batch
        cdef list batches, given_up
        while self.queued and not self._is_paused and self._may_join(self.queued[0]):
            batches = self._take()
            given_up = [batch.partition for batch in batches if batch.is_given_up()]
            if given_up:
                self.queued[:0] = batches
                self.give_up(given_up)
            else:
                self._request(batches)
        return 0

    cdef bint _may_join(self, QueuedBatch batch) except -1:
        """Whether it may go out beside the requests that are out already."""
        if not self._sent:
            return True
        if self._has_refusal or self._resumable or len(self._sent) >= MAX_REQUESTS_OUT:
            return False
        return _is_sequenced_by(batch, (<_SentBatches>self._sent[0]).sequenced_by)

    cdef bint _resumes(self, QueuedBatch batch) except -1:
        if not self._resumable:
            return False
        return self.unknown_producers.may_resume(batch.partition, batch.header)

    cdef list _take(self):
        """As many as can share a request. One that resumes a sequence goes alone."""
        cdef QueuedBatch batch, first = self.queued[0]
        cdef Py_ssize_t count = 1, room = REQUEST_BYTES - first.records.size
        cdef Py_ssize_t most = 1 if self._resumes(first) else MAX_REQUEST_ENTRIES
        while count < min(most, len(self.queued)):
            batch = self.queued[count]
            room -= batch.records.size
            if room < 0 or batch.pending.waits_for_isr != first.pending.waits_for_isr:
                break
            if self._resumes(batch) or not self._may_join(batch):
                break
            count += 1
        cdef list batches = self.queued
        self.queued = batches[count:]
        del batches[count:]
        return batches

    cdef int _request(self, list batches) except -1:
        cdef QueuedBatch batch, first = batches[0]
        cdef _SentBatches sent = _SentBatches.__new__(_SentBatches)
        sent.queue, sent.batches, sent.sequenced_by = self, batches, first.header
        cdef Py_ssize_t table_bytes = sizeof(RequestOpening) + len(batches) * sizeof(TableEntry)
        cdef bytes table = PyBytes_FromStringAndSize(NULL, table_bytes)
        cdef RequestOpening* opening = <RequestOpening*>PyBytes_AS_STRING(table)
        opening[0] = RequestOpening(TELL_STARTS, 0, len(batches))
        opening.flags |= WAIT_FOR_ISR * first.pending.waits_for_isr | RESUMES * self._resumes(first)
        cdef TableEntry* entry = <TableEntry*>(opening + 1)
        cdef list parts = [table]
        for batch in batches:
            entry[0] = TableEntry(batch.topic_id, batch.records.number, batch.records.size, 0)
            entry += 1
            parts.append(batch.records)
            batch.error, batch.log_start_offset = None, NO_OFFSET
            if not _is_sequenced_by(batch, sent.sequenced_by):
                sent.sequenced_by = None
        self._sent.append(sent)
        return self._port.request(self.connection, KIND_PRODUCE, parts, sent)

    cdef int _settle(self) except -1:
        """Deal with the requests that have returned, in the order in which they went out."""
        cdef _SentBatches sent
        cdef QueuedBatch batch
        while self._sent:
            sent = self._sent[0]
            if not sent.has_returned or sent.has_refusal or self._resumable:
                break
            del self._sent[0]
            for batch in sent.batches:
                batch.acknowledge()
        for sent in self._sent:
            if not sent.has_returned:
                break
        else:
            if self._sent:
                returned = [batch for sent in self._sent for batch in sent.batches]
                self._sent, self._has_refusal, self._is_paused = [], False, True
                self.recover(returned)
                return 0
        return self._send()


cdef bint _is_sequenced_by(QueuedBatch batch, BatchHeader other) noexcept:
    """Whether both are of one idempotent producer, and the batch is outside any transaction."""
    cdef BatchHeader header = batch.header
    return (
        other is not None
        and header.producer_id == other.producer_id >= 0
        and header.producer_epoch == other.producer_epoch
        and not header.attributes & TRANSACTIONAL
        and batch.pending.request.transactional_id is None
    )
