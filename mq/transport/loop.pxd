from libc.stdint cimport int64_t


cdef class Timer:
    cdef object callback  # None once it is cancelled
    cdef object interval  # None unless it repeats

    cpdef cancel(self)


cdef class Loop:
    cdef readonly double now
    cdef readonly int64_t turns
    cdef readonly object turn_timer
    cdef object _clock, _epoll
    cdef int _epoll_fd
    cdef dict _callbacks, _soon, _at_end
    cdef readonly list _timers  # a heap, by when they are due and then by when they were set
    cdef int64_t _timers_set
    cdef Py_ssize_t _prune_at

    cpdef watch_for(self, int fd, bint readable, bint writable)
    cpdef Timer after(self, double seconds, callback)
    cpdef soon(self, callback)
    cpdef at_end(self, callback)
    cpdef finish_turn(self)

    cdef double _read_clock(self) except? -1
    cdef int _poll(self, double timeout, dict ready) except -1
    cdef int _run_timers(self) except -1
    cdef Timer _schedule(self, Timer timer, double due)
