cimport cython

cdef enum:
    MOST_READY = 64


@cython.final
cdef class Epoll:
    cdef int fd

    cdef int ready_now(self, int* fds) except -1
    cdef int mute(self, int fd, bint is_muted) except -1
