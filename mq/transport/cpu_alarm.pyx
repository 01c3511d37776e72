# distutils: libraries = rt
"""Wakes a sleeping loop once the other threads of its process have been at work."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno

import os

cdef extern from *:
    """
    #include <signal.h>
    #include <sys/eventfd.h>
    #include <time.h>

    static void mq_sound_alarm(union sigval fd) { eventfd_write(fd.sival_int, 1); }

    static int mq_create_alarm(timer_t* timer, int fd) {
        struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_value.sival_int = fd};
        event.sigev_notify_function = mq_sound_alarm;
        return timer_create(CLOCK_PROCESS_CPUTIME_ID, &event, timer);
    }

    static int mq_set_alarm(timer_t timer, long long ns) {
        struct itimerspec once = {.it_value = {ns / 1000000000, ns % 1000000000}};
        return timer_settime(timer, 0, &once, NULL);
    }
    """
    ctypedef void* timer_t
    int create_alarm "mq_create_alarm"(timer_t* timer, int fd)
    int set_alarm "mq_set_alarm"(timer_t timer, long long ns)


@cython.final
cdef class CpuAlarm:
    """Its descriptor is never closed, since the C library's thread may be about to write to it."""

    cdef timer_t timer
    cdef int fd
    cdef object callback

    def __cinit__(self, loop, callback):
        self.fd, self.callback = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), callback
        if create_alarm(&self.timer, self.fd) != 0:
            PyErr_SetFromErrno(OSError)
        loop.watch(self.fd, self._sound)

    def set(self, double cpu_seconds):
        if set_alarm(self.timer, <long long>(cpu_seconds * 1e9)) != 0:
            PyErr_SetFromErrno(OSError)

    def _sound(self):
        os.eventfd_read(self.fd)
        self.callback()
