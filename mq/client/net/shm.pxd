cimport cython

from mq.client.net.epoll cimport Epoll
from mq.client.net.requests cimport SendRequest
from mq.client.runtime.session cimport Session


@cython.final
cdef class ShmTransport:
    cdef Session session
    cdef Epoll epoll
    cdef dict paths  # by flow
    cdef dict by_fd

    cdef bint takes(self, SendRequest request) except -1
    cdef int on_readable(self, fd, double now) except -1
