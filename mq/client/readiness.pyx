"""A look at an epoll set that keeps the GIL. `select.epoll` gives it up even when it will not wait,
and among busy threads it takes milliseconds to get back."""

from libc.stdint cimport uint32_t

cdef extern from "<sys/epoll.h>":
    ctypedef union epoll_data_t:
        int fd
    struct epoll_event:
        uint32_t events
        epoll_data_t data
    int epoll_wait(int, epoll_event*, int, int)

cdef enum:
    MOST = 64


def ready_now(int epoll_fd):
    cdef epoll_event[MOST] events
    cdef int number, count = epoll_wait(epoll_fd, events, MOST, 0)
    if count < 0:
        raise OSError(f"descriptor {epoll_fd} is no epoll set")
    return [events[number].data.fd for number in range(count)]
