"""Keeping signal handlers and finalizers from running halfway through a change.

It is compiled because Python could run either between any two lines that hold them back.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.signal cimport SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV
from posix.signal cimport SIG_BLOCK, SIG_SETMASK, sigdelset, sigfillset

import os
from _signal import NSIG, default_int_handler, getsignal
from gc import collect, get_count, get_threshold, isenabled, set_threshold
from time import monotonic

cdef extern from "<signal.h>" nogil:
    int pthread_sigmask(int, const sigset_t*, sigset_t*)

cdef sigset_t held
sigfillset(&held)
for fault in SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV:
    sigdelset(&held, fault)

cdef tuple numbers = tuple(range(1, NSIG))

# A threshold out of reach pauses the collector, and leaves `gc.disable` to the program. It is a
# number of its own, so a program that saves it and sets it again does no harm.
cdef Py_ssize_t PAUSED = 16_777_259
cdef double FULL_COLLECTION_SECONDS = 10
cdef Py_ssize_t changes = 0, threshold = 0
cdef double fully_collected_at = 0


cdef int hold_interruptions(sigset_t* before) except -1:
    pthread_sigmask(SIG_BLOCK, &held, before)
    try:
        PyErr_CheckSignals()
        _pause_collector()
    except BaseException:
        pthread_sigmask(SIG_SETMASK, before, NULL)
        raise
    return 0


cdef int allow_interruptions(const sigset_t* before) except -1:
    try:
        _resume_collector()
    finally:
        pthread_sigmask(SIG_SETMASK, before, NULL)
    if changes:
        _collect_if_overdue()
    return 0


def uninterrupted(function):
    cdef sigset_t before
    hold_interruptions(&before)
    try:
        function()
    finally:
        allow_interruptions(&before)


def block_signals():
    pthread_sigmask(SIG_BLOCK, &held, NULL)


cdef bint has_handlers() except -1:
    """Whether the program has a signal handler of its own."""
    look_up, default = getsignal, default_int_handler
    for number in numbers:
        handler = look_up(number)
        if type(handler) is not int and callable(handler) and handler is not default:
            return True
    return False


cdef _pause_collector():
    global changes, threshold
    current = get_threshold()[0]
    if current != PAUSED:
        threshold = current
        set_threshold(PAUSED if current else 0)
    changes += 1


cdef _resume_collector():
    global changes
    is_paused = get_threshold()[0] == PAUSED
    changes = max(changes - 1, 0)
    if is_paused and not changes:
        set_threshold(threshold)


cdef _collect_if_overdue():
    """The changes of busy threads may overlap for ever. This thread is now outside its own."""
    global fully_collected_at
    young, middle, old = get_count()
    if not (threshold and young > 10 * threshold and isenabled()):
        return
    _, most_middle, most_old = get_threshold()
    if old > most_old and monotonic() > fully_collected_at + FULL_COLLECTION_SECONDS:
        fully_collected_at = monotonic()
        collect()
    else:
        collect(1 if middle > most_middle else 0)


def _after_fork():
    global changes
    changes = 0
    _resume_collector()


os.register_at_fork(after_in_child=_after_fork)
