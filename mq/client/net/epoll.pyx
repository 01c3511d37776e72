"""An epoll set that keeps the GIL. `select.epoll` gives it up even when it will not wait, and among
busy threads it takes milliseconds to get back. gevent and eventlet remove it altogether."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint32_t
from posix.unistd cimport close

cdef extern from "<sys/epoll.h>":
    enum:
        EPOLL_CLOEXEC, EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLIN
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    int epoll_create1(int)
    int epoll_ctl(int, int, int, epoll_event*)
    int epoll_wait(int, epoll_event*, int, int)


@cython.final
cdef class Epoll:
    def __cinit__(self):
        self.fd = epoll_create1(EPOLL_CLOEXEC)
        _check(self.fd)

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)

    def fileno(self):
        return self.fd

    def register(self, int fd):
        cdef epoll_event event
        event.events, event.data.fd = EPOLLIN, fd
        _check(epoll_ctl(self.fd, EPOLL_CTL_ADD, fd, &event))

    def unregister(self, int fd):
        _check(epoll_ctl(self.fd, EPOLL_CTL_DEL, fd, NULL))

    cdef int mute(self, int fd, bint is_muted) except -1:
        """While a registered descriptor is muted, it wakes nobody who waits on this set."""
        cdef epoll_event event
        event.events, event.data.fd = 0 if is_muted else EPOLLIN, fd
        return _check(epoll_ctl(self.fd, EPOLL_CTL_MOD, fd, &event))

    cdef int ready_now(self, int* fds) except -1:
        """Lists up to `MOST_READY` descriptors that are readable, and returns how many."""
        cdef epoll_event[MOST_READY] events
        cdef int number, count = _check(epoll_wait(self.fd, events, MOST_READY, 0))
        for number in range(count):
            fds[number] = events[number].data.fd
        return count

    def close(self):
        if self.fd >= 0:
            close(self.fd)
        self.fd = -1


cdef int _check(int result) except -1:
    if result < 0:
        PyErr_SetFromErrno(OSError)
    return result
