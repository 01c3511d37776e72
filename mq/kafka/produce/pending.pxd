cimport cython

from mq.kafka.call cimport ApiCall
from mq.kafka.connections.buffer_pool cimport RequestBuffer
from mq.kafka.connections.connection cimport Connection
from mq.kafka.produce.codec cimport PartitionRecords, ProduceRequest
from mq.transport.loop cimport Loop

cdef enum:
    # The values of `acks`.
    ACKS_ALL = -1
    ACKS_NONE = 0
    ACKS_LEADER = 1

    NO_OFFSET = -1


@cython.final
cdef class Window:
    cdef Connection _connection
    cdef Py_ssize_t _bytes
    cdef object _resume

    cdef int count(self, Py_ssize_t size) except -1


@cython.final
cdef class Timeouts:
    cdef Loop _loop
    cdef dict _pending
    cdef bint _is_sweep_scheduled

    cdef int _schedule_sweep(self) except -1


@cython.final
cdef class PendingProduce:
    cdef ApiCall call
    cdef Connection connection
    cdef ProduceRequest request
    cdef bint waits_for_isr
    cdef double arrived_at
    cdef Window _window
    cdef Timeouts _timeouts
    cdef RequestBuffer _kept
    cdef Py_ssize_t _unsettled

    cdef int begin(self, ApiCall call, ProduceRequest request, Window window) except -1
    cdef int expect(self, PartitionRecords records) except -1
    cdef int limit_wait(self, Timeouts timeouts) except -1
    cdef int count_down(self) except -1
    cdef int release(self) except -1
    cdef int _reply(self) except -1
