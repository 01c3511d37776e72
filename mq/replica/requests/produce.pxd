from libc.stdint cimport uint8_t

from mq.protocol.wire cimport Header
from mq.replica.turn cimport BaseContext


cdef class ProduceRequests:
    cdef BaseContext _context
    cdef object _replicas
    cdef list _finished

    cdef int receive(
        self, bytes client, Header header, rights, uint8_t* body, Py_ssize_t size
    ) except -1
    cdef int release(self, bint despite_the_disk) except -1
