"""Keeping signal handlers and finalizers from running halfway through a change.

It is compiled because Python could run either between any two lines that hold them back.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.signal cimport SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV
from posix.signal cimport SIG_BLOCK, SIG_SETMASK, sigdelset, sigfillset, sigset_t

import os
from _signal import NSIG, default_int_handler, getsignal
from gc import get_threshold, set_threshold

cdef extern from "<signal.h>" nogil:
    int pthread_sigmask(int, const sigset_t*, sigset_t*)

cdef sigset_t held
sigfillset(&held)
for fault in SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV:
    sigdelset(&held, fault)

cdef tuple numbers = tuple(range(1, NSIG))
cdef Py_ssize_t changes = 0, threshold = 0


def uninterrupted(function):
    cdef sigset_t before
    pthread_sigmask(SIG_BLOCK, &held, &before)
    try:
        PyErr_CheckSignals()
        _pause_collector()
        try:
            function()
        finally:
            _resume_collector()
    finally:
        pthread_sigmask(SIG_SETMASK, &before, NULL)


def block_signals():
    pthread_sigmask(SIG_BLOCK, &held, NULL)


def has_handlers():
    look_up, default = getsignal, default_int_handler
    for number in numbers:
        handler = look_up(number)
        if callable(handler) and handler is not default:
            return True
    return False


# A threshold of 0 pauses the collector, and leaves `gc.disable` to the program.
cdef _pause_collector():
    global changes, threshold
    if current := get_threshold()[0]:
        threshold = current
        set_threshold(0)
    changes += 1


cdef _resume_collector():
    global changes, threshold
    is_paused = get_threshold()[0] == 0
    changes = max(changes - 1, 0)
    if changes == 0:
        if is_paused:
            set_threshold(threshold)
        threshold = 0


def _after_fork():
    global changes
    changes = 0
    _resume_collector()


os.register_at_fork(after_in_child=_after_fork)
