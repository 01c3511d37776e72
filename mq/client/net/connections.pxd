cimport cython

from mq.client.net.epoll cimport Epoll
from mq.client.net.shm cimport ShmTransport
from mq.client.runtime.session cimport Session


@cython.final
cdef class Connections:
    cdef Session session
    cdef object context
    cdef Epoll epoll
    cdef ShmTransport shm
    cdef dict by_address, by_fd

    cdef int pump(self) except -1
    cdef int _read_ready(self, double now) except -1
    cdef int _carry_out(self, list effects, double now) except -1
