cimport cython

from mq.client.net.connections cimport Connections
from mq.client.net.epoll cimport Epoll
from mq.client.runtime.session cimport Session, Task


@cython.final
cdef class LoopClients:
    cdef object loop
    cdef Epoll epoll
    cdef dict by_fd
    cdef list soon


cdef class LoopTurns:
    cdef readonly Session session
    cdef readonly Connections _connections
    cdef public object _loop, _ended
    cdef public Task _last_task
    cdef object timer
    cdef double timer_at
    cdef LoopClients clients
    cdef object context  # of its first call, in which its callbacks run

    cpdef check(self)
    cpdef pump(self)
    cpdef wake(self)
    cpdef run_callbacks(self)
    cpdef _serve(self)
    cdef int turn_session(self) except -1
    cdef int await_more(self) except -1
    cdef int wake_at(self, double deadline) except -1
