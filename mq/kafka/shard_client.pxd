cimport cython
from libc.stdint cimport uint8_t, uint32_t

from mq.kafka.connections.connection cimport Connection
from mq.process.ring_port cimport RingPort


cdef class ShardRequest:
    cdef Connection connection

    # One of them is called, once. If it raises, the connection is closed.
    cdef int complete(self, const uint8_t* body, Py_ssize_t size) except -1
    cdef int fail(self, object error) except -1


@cython.final
cdef class ShardPort(RingPort):
    cdef int _shard
    cdef uint32_t _last_id
    cdef dict _pending
    cdef list _held  # What releases the connections whose requests are in the backlog.

    cdef int request(
        self, Connection connection, uint8_t kind, list parts, ShardRequest request
    ) except -1


@cython.final
cdef class ShardClient:
    cdef list ports
