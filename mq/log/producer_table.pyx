"""The producer state of an open log, which every batch checks and updates.

`producer_state.py` has the same facts as frozen values, in the form in which they are stored.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t

from mq.records cimport layout

from mq.log import producer_state
from mq.log.producer_state import BatchMetadata, CompletedTransaction, ProducerState
from mq.protocol import limits
from mq.protocol.errors import OutOfSequence, UnknownProducer

cdef enum:
    IN_FLIGHT = 16
    # The second half lets most truncations forget batches, and so read nothing.
    REMEMBERED = 2 * IN_FLIGHT
    SEQUENCE_MASK = 0x7FFFFFFF

assert IN_FLIGHT == limits.MAX_BATCHES_IN_FLIGHT

_EXPIRY_INTERVAL_MS = 60_000

cdef struct StoredBatch:
    int32_t sequence, next_sequence
    int64_t offset


cdef inline int32_t _next_sequence(BatchHeader header) noexcept:
    return (<int64_t>header.base_sequence + header.last_offset_delta + 1) & SEQUENCE_MASK


@cython.final
@cython.no_gc
cdef class _Producer:
    """One producer. Its fields are those of `ProducerState`."""

    cdef int32_t epoch
    cdef StoredBatch ring[REMEMBERED]
    cdef unsigned int newest, count
    cdef object seen_ms, transaction_start, marker_offset
    cdef int64_t round
    cdef bint follows_abort
    cdef object frozen  # its `ProducerState`, until it changes

    cdef inline StoredBatch* batch(self, unsigned int age) noexcept:
        return &self.ring[(self.newest - age) % REMEMBERED]

    cdef inline void remember(self, StoredBatch batch) noexcept:
        self.newest = (self.newest + 1) % REMEMBERED
        self.ring[self.newest] = batch
        self.count = min(self.count + 1, REMEMBERED)

    cdef object freeze(self):
        cdef StoredBatch* batch
        cdef unsigned int age
        if self.frozen is None:
            batches = []
            for age in range(self.count):
                batch = self.batch(age)
                batches.append(BatchMetadata(batch.sequence, batch.next_sequence, batch.offset))
            self.frozen = ProducerState(
                self.epoch,
                tuple(batches),
                self.seen_ms,
                self.transaction_start,
                self.marker_offset,
                self.round,
                self.follows_abort,
            )
        return self.frozen


cdef _Producer _thaw(state):
    cdef _Producer producer = _Producer.__new__(_Producer)
    for batch in reversed(state.batches):
        producer.remember(StoredBatch(batch.sequence, batch.next_sequence, batch.offset))
    producer.epoch, producer.seen_ms = state.epoch, state.seen_ms
    producer.transaction_start = state.transaction_start
    producer.marker_offset = state.marker_offset
    producer.round, producer.follows_abort = state.round, state.follows_abort
    producer.frozen = state
    return producer


@cython.final
cdef class ProducerTable:
    def __cinit__(self, states):
        self._producers = {id: _thaw(state) for id, state in states.items()}
        self._expiry_ms = 0
        starts = [(state.transaction_start, id) for id, state in states.items()]
        open_starts = sorted([(start, id) for start, id in starts if start is not None])
        self.transactions = {id: start for start, id in open_starts}

    def get(self, producer_id):
        cdef _Producer producer = self._producers.get(producer_id)
        return None if producer is None else producer.freeze()

    def check(self, BatchHeader header not None, bint resumes=False):
        offset = self.find_retry(header, resumes)
        return None if offset == NEW_BATCH else offset

    def check_epoch(self, producer_id, epoch):
        producer_state.refuse_old_epoch(producer_id, epoch, self.get(producer_id))

    cdef int64_t find_retry(self, BatchHeader header, bint resumes) except -2:
        """`check`, with NEW_BATCH for `None`."""
        if header.producer_id < 0:
            return NEW_BATCH
        cdef _Producer producer = self._producers.get(header.producer_id)
        cdef int32_t expected = 0, sequence = header.base_sequence
        cdef StoredBatch* batch
        cdef unsigned int age
        if producer is not None and header.producer_epoch != producer.epoch:
            self.check_epoch(header.producer_id, header.producer_epoch)
        elif producer is None or not producer.count:
            if sequence == 0 or resumes:
                return NEW_BATCH
            raise UnknownProducer(
                f"Producer {header.producer_id} sent sequence {sequence} where 0 is next, since "
                "the partition remembers no batch of it. Send any earlier batches first."
            )
        else:
            expected = producer.batch(0).next_sequence
            for age in range(0 if sequence == expected else min(producer.count, IN_FLIGHT)):
                batch = producer.batch(age)
                if batch.sequence == sequence and batch.next_sequence == _next_sequence(header):
                    return batch.offset
        if sequence != expected:
            raise OutOfSequence(
                f"Producer {header.producer_id} sent sequence {sequence} where {expected} is "
                "next. Send the earlier batches first."
            )
        return NEW_BATCH

    cpdef object record(self, BatchHeader header, int64_t offset, now_ms):
        if header.producer_id < 0:
            return None
        id = header.producer_id
        cdef _Producer producer = self._producers.get(id)
        if producer is None:
            producer = self._producers[id] = _Producer.__new__(_Producer)
        if producer.epoch != header.producer_epoch:
            producer.epoch, producer.count, producer.round = header.producer_epoch, 0, 0
        producer.seen_ms, producer.frozen = now_ms, None
        if header.attributes & layout.CONTROL:
            producer.round = producer_state.next_round(header)
            producer.follows_abort = header.aborts and producer.round > 0
            producer.transaction_start, producer.marker_offset = None, offset
            start = self.transactions.pop(id, None)
            return None if start is None else CompletedTransaction(id, start, offset)
        if header.attributes & layout.TRANSACTIONAL:
            producer.transaction_start = self.transactions.setdefault(id, offset)
        producer.remember(StoredBatch(header.base_sequence, _next_sequence(header), offset))
        producer.follows_abort = False
        return None

    def snapshot(self):
        return {id: (<_Producer>producer).freeze() for id, producer in self._producers.items()}

    def expire(self, now_ms):
        cdef _Producer producer
        if now_ms >= self._expiry_ms:
            idle_limit_ms, oldest_ms = producer_state.IDLE_LIMIT_MS, now_ms
            for id, producer in list(self._producers.items()):
                if producer.seen_ms is None or not producer_state.may_expire(producer.freeze()):
                    producer.seen_ms, producer.frozen = now_ms, None
                elif now_ms - producer.seen_ms >= idle_limit_ms:
                    del self._producers[id]
                else:
                    oldest_ms = min(oldest_ms, producer.seen_ms)
            self._expiry_ms = max(oldest_ms + idle_limit_ms, now_ms + _EXPIRY_INTERVAL_MS)
        return self._expiry_ms if self._producers else None
