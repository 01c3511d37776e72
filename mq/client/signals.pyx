"""Holding signals back for a moment, so that Ctrl-C cannot strike halfway through a change.

It is compiled because Python could run a handler between any two lines that set the mask.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.signal cimport SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV
from posix.signal cimport SIG_BLOCK, SIG_SETMASK, sigdelset, sigfillset, sigset_t

cdef extern from "<signal.h>" nogil:
    int pthread_sigmask(int, const sigset_t*, sigset_t*)

cdef sigset_t held
sigfillset(&held)
for fault in SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV:
    sigdelset(&held, fault)


def uninterrupted(function):
    cdef sigset_t before
    pthread_sigmask(SIG_BLOCK, &held, &before)
    try:
        PyErr_CheckSignals()
        function()
    finally:
        pthread_sigmask(SIG_SETMASK, &before, NULL)
