cimport cython
from libc.stdint cimport int64_t, uint64_t

from mq.kafka.connections.connection cimport Connection
from mq.kafka.produce.codec cimport PartitionRecords
from mq.kafka.produce.pending cimport PendingProduce
from mq.kafka.shard_client cimport ShardClient, ShardPort
from mq.records.batch cimport BatchHeader
from mq.transport.loop cimport Loop


@cython.final
cdef class QueuedBatch:
    cdef readonly object partition
    cdef uint64_t topic_id
    cdef readonly BatchHeader header
    cdef PartitionRecords records
    cdef PendingProduce pending

    # What the shard said of it.
    cdef readonly object error
    cdef int64_t base_offset, log_start_offset

    cpdef acknowledge(self)
    cdef bint is_given_up(self) except -1


@cython.final
cdef class DueQueues:
    cdef Loop _loop
    cdef ShardClient _shards
    cdef list _queues

    cdef int add(self, ShardQueue queue) except -1
    cpdef _send(self)


cdef class ShardQueue:
    cdef readonly Connection connection
    cdef readonly object unknown_producers
    cdef readonly list queued
    cdef dict _resumable  # `unknown_producers.earliest`
    cdef DueQueues _due
    cdef ShardPort _port
    cdef list _sent
    cdef bint _has_refusal, _is_paused

    cdef int add(self, QueuedBatch batch) except -1
    cdef int _send(self) except -1
    cdef bint _may_join(self, QueuedBatch batch) except -1
    cdef bint _resumes(self, QueuedBatch batch) except -1
    cdef list _take(self)
    cdef int _request(self, list batches) except -1
    cdef int _settle(self) except -1
