from mq.client.net.connections cimport Connections
from mq.client.runtime.session cimport Session, Task


cdef class LoopTurns:
    cdef readonly Session session
    cdef public Connections _connections
    cdef public object _loop, _timer, _ended
    cdef public Task _last_task
    cdef double timer_at

    cpdef check(self)
    cpdef pump(self)
    cpdef wake(self)
    cpdef run_callbacks(self)
    cpdef _serve(self)
    cdef int turn_session(self) except -1
    cdef int await_more(self) except -1
    cdef int wake_at(self, double deadline) except -1
