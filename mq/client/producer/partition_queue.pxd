cimport cython
from libc.stdint cimport int64_t, uint8_t

from mq.client.net.requests cimport Backoff, Requests
from mq.client.producer.delivery cimport BatchResult
from mq.client.producer.linked_list cimport Link
from mq.records.builder cimport BatchBuilder

cdef enum BatchState:
    OPEN, SEALED, IN_FLIGHT, RESOLVED

cdef enum SendMode:
    PIPELINED, PROBING

cdef enum Numbering:
    INTACT, BROKEN

cdef enum Placement:
    CURRENT, OUTGROWN


@cython.final
cdef class ProducerBatch(Link):
    cdef readonly PartitionQueue queue
    cdef readonly BatchResult result
    cdef BatchState state
    cdef BatchBuilder builder  # while it is open
    cdef public list pinned  # the records that have a key and yet named their partition

    # From its registration on.
    cdef int64_t serial
    cdef double opened_at, lingers_from

    # From its sealing on. The bytes are gone once it is resolved.
    cdef object memory
    cdef uint8_t* start
    cdef Py_ssize_t size, plain_bytes
    cdef readonly Py_ssize_t count
    cdef public Py_ssize_t held_bytes  # what it takes of the buffer

    cdef bint is_numbered, maybe_written

    # Its latest attempt.
    cdef bint sent_first  # All before it were resolved.
    cdef object sent_to_partition, sent_to_leader

    cdef int seal(self, compression) except -1


cdef class PartitionQueue(Link):
    # The sending threads' part.
    cdef ProducerBatch filling  # the batch that takes records
    cdef Py_ssize_t usual_bytes  # of its recent batches
    cdef bint has_full  # A batch takes no more records, and has yet to be sealed.

    cdef readonly object topic, leader
    cdef public object partition, last_error
    cdef readonly Py_ssize_t placed_for
    cdef readonly ProducerBatch open
    cdef double retry_at
    cdef object shard  # The sender's queue for its leader, or None if that must be looked up.

    cdef object metadata
    cdef list sealed  # from the oldest unresolved one on
    cdef Py_ssize_t sent  # how many of those have gone out since the last failure
    cdef Py_ssize_t in_flight
    cdef SendMode mode
    cdef Numbering numbering
    cdef Placement placement
    cdef Backoff backoff
    cdef int64_t producer_id, epoch, next_sequence
    cdef public bint is_transactional

    cdef inline bint has_backlog(self) noexcept:
        """Whether a sealed batch is waiting to be sent, or to be sent again."""
        return len(self.sealed) > self.sent

    cdef inline bint keeps_up(self) noexcept:
        """Whether all its batches are resolved, but for the one that takes records."""
        return not (self.has_full or self.sealed)

    cdef bint is_flowing(self, Requests requests) except -1
    cdef void stop_filling(self, ProducerBatch batch) noexcept
    cpdef bint may_send(self) except -1
    cpdef bint must_join_transaction(self) except -1
    cpdef add_sealed(self, ProducerBatch batch)
    cdef ProducerBatch next_batch(self)
    cdef void on_sent(self, ProducerBatch batch) noexcept
    cpdef bint on_reply(self, ProducerBatch batch, error, double now) except -1
    cdef bint _on_failure(self, ProducerBatch batch, error, double now) except -1
    cpdef resolve(self, ProducerBatch batch, bint succeeded)
