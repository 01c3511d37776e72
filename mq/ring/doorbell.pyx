"""How one end of a ring wakes the other, with no system call while both are busy.

The sleeper raises a shared flag and then looks at the ring once more. The other side moves its
counter and then looks at the flag. Whichever way they interleave, one sees what the other wrote,
so no wake-up is lost. Whoever lowers the flag decides whether the bell is rung.

The bell is an eventfd, or a socket. Several bells can share a socket, so its owner clears it.
"""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EAGAIN, errno
from posix.unistd cimport close

from mq.ring.layout cimport exchange, load, store

import os

cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_read(int fd, uint64_t* count)
    int eventfd_write(int fd, uint64_t count)

cdef extern from "<sys/socket.h>" nogil:
    int MSG_DONTWAIT, MSG_NOSIGNAL
    ssize_t send(int fd, const void* data, size_t size, int flags)


@cython.final
cdef class Doorbell:
    def __cinit__(self):
        self.fd = -1

    def __dealloc__(self):
        if self.fd >= 0:
            close(self.fd)

    cdef int announce(self) except -1:
        """For the sleeper, which must look at the ring again before it blocks."""
        self.withdraw()
        store(self.sleeps, 1)
        self.announced = True
        return 0

    cdef int withdraw(self) except -1:
        """For the sleeper. A ring that is still on its way is cleared by the next call."""
        cdef uint64_t count = 0
        if self.announced:
            self.announced = False
            if not exchange(self.sleeps, 0) and self.socket is None:
                self.rings_due += 1
        if self.rings_due > 0:
            if eventfd_read(self.fd, &count) == 0:
                self.rings_due = max(0, self.rings_due - <int64_t>count)
            elif errno != EAGAIN:
                PyErr_SetFromErrno(OSError)
        return 0

    cdef int ring(self) except -1:
        """For the other side, after it has moved its counter."""
        if not (load(self.sleeps) and exchange(self.sleeps, 0)):
            return 0
        if self.socket is not None:
            # A full socket wakes its reader anyway, and the owner hears of a closed one by reading.
            send(self.socket.fileno(), <const char*>b"!", 1, MSG_DONTWAIT | MSG_NOSIGNAL)
        elif eventfd_write(self.fd, 1) != 0:
            PyErr_SetFromErrno(OSError)
        return 0


cdef Doorbell open_doorbell(object bell, uint64_t* sleeps):
    cdef Doorbell opened = Doorbell.__new__(Doorbell)
    if isinstance(bell, int):
        opened.fd = os.dup(bell)
    else:
        opened.socket = bell
    opened.sleeps = sleeps
    return opened
