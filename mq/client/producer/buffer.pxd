from libc.stdint cimport int64_t

from mq.client.producer.append cimport BufferBudget
from mq.client.producer.linked_list cimport LinkedList
from mq.client.producer.partition_queue cimport PartitionQueue, ProducerBatch
from mq.client.runtime.session cimport Session


cdef class BatchBuffer:
    cdef readonly BufferBudget budget
    cdef readonly object failures, last_expiry
    cdef public Py_ssize_t drain_waiters, result_waiters
    cdef readonly dict outgrown
    cdef public object watch
    cdef Session session
    cdef object compression, run_blocking, on_change
    cdef LinkedList unresolved  # oldest first
    cdef int64_t serial
    cdef Py_ssize_t open_count

    cdef inline bint has_open_batches(self) noexcept:
        """Only they leave sooner if somebody waits."""
        return self.open_count > 0 or len(self.budget.changed) > 0

    cdef int register_since(self, double lingers_from) except -1
    cpdef seal(self, PartitionQueue queue)
    cdef int notify(self, ProducerBatch batch, offset, error) except -1
    cdef int resolve(self, ProducerBatch batch, offset, error) except -1
    cdef double expire(self) except? -1
