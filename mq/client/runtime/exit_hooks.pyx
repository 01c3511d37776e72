"""The two hooks into a process's end that Python lacks: its status, and SIGTERM in any thread."""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport errno
from libc.signal cimport SIG_DFL, SIGTERM
from libc.stdint cimport uint64_t
from libc.stdio cimport fflush
from libc.string cimport memset
from posix.signal cimport (
    SA_RESETHAND, SA_RESTART, SIGEV_SIGNAL, kill, sigaction, sigaction_t, sigevent
)
from posix.time cimport CLOCK_MONOTONIC, itimerspec, timer_create, timer_settime
from posix.types cimport pid_t, timer_t
from posix.unistd cimport _exit, getpid, write

cdef extern from *:
    """
    #include <stdlib.h>
    #ifndef __GLIBC__
    /* Other libraries do not tell the status, so there a failure's own is replaced too. */
    static void (*exit_hook)(int, void*);
    static void call_exit_hook(void) { exit_hook(0, NULL); }
    static int on_exit(void (*hook)(int, void*), void* unused) {
        exit_hook = hook;
        return atexit(call_exit_hook);
    }
    #endif
    """
    int on_exit(void (*)(int, void*) noexcept nogil, void*)

cdef pid_t failed = 0, deferring = 0
cdef int wake_fd
cdef timer_t timer
cdef itimerspec grace


def fail_at_exit():
    global failed
    if not failed:
        on_exit(_on_exit, NULL)
    failed = getpid()


def has_failed():
    return failed == getpid()


cdef void _on_exit(int status, void* unused) noexcept nogil:
    if status == 0 and failed == getpid():
        fflush(NULL)
        _exit(1)


def sigterm_is_free():
    cdef sigaction_t action
    sigaction(SIGTERM, NULL, &action)
    return action.sa_handler == SIG_DFL or action.sa_handler == _on_sigterm


def defer_sigterm(int eventfd, int seconds):
    global wake_fd, deferring
    cdef sigevent event
    cdef sigaction_t action
    memset(&event, 0, sizeof(event))
    event.sigev_notify, event.sigev_signo = SIGEV_SIGNAL, SIGTERM
    if timer_create(CLOCK_MONOTONIC, &event, &timer):
        PyErr_SetFromErrno(OSError)
    wake_fd, deferring, grace.it_value.tv_sec = eventfd, getpid(), seconds
    memset(&action, 0, sizeof(action))
    action.sa_handler, action.sa_flags = _on_sigterm, SA_RESETHAND | SA_RESTART
    sigaction(SIGTERM, &action, NULL)


cdef void _on_sigterm(int number) noexcept nogil:
    global errno
    cdef uint64_t one = 1
    cdef int interrupted_errno = errno
    # A child inherits this handler, and neither the timer nor whoever waits on `wake_fd`.
    if (
        deferring != getpid()
        or timer_settime(timer, 0, &grace, NULL)
        or write(wake_fd, &one, 8) < 0
    ):
        kill(getpid(), SIGTERM)
    errno = interrupted_errno
