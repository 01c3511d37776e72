"""Which thread of a blocking client takes the session's turns, and how the others wait.

A caller takes turns itself, because handing them over costs two wake-ups, and the background thread
can wait 5 ms for the GIL. For the same reason one caller that waits, the *watcher*, sleeps on the
sockets and reads its own reply. The background thread keeps the deadlines, and sleeps on the
sockets while there is no watcher. driver.py starts and stops it, and turns.pyi documents the calls.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.time cimport monotonic
from libc.math cimport INFINITY, ceil
from libc.stdint cimport uint64_t
from posix.signal cimport sigset_t
from posix.unistd cimport close

from mq.client.net.connections cimport Connections
from mq.client.net.epoll cimport Epoll
from mq.client.runtime.session cimport Completion, Session, Task
from mq.client.runtime.signals cimport allow_interruptions, has_handlers, hold_interruptions

import threading
from functools import partial

from mq.client.runtime import green_threads, shutdown
from mq.protocol.errors import ClientClosed

cdef extern from "Python.h":
    ctypedef struct PyInterpreterState
    ctypedef struct PyThreadState
    PyInterpreterState* PyInterpreterState_Get()
    PyThreadState* PyInterpreterState_ThreadHead(PyInterpreterState*)
    PyThreadState* PyThreadState_Next(PyThreadState*)

cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int count, int flags)
    int eventfd_read(int fd, uint64_t* count)
    int eventfd_write(int fd, uint64_t count)

cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN
    struct pollfd:
        int fd
        short events, revents
    int poll(pollfd* fds, unsigned long count, int timeout_ms)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from *:
    ctypedef bint volatile_bint "volatile int"

cdef double LONGEST_SLEEP_SECONDS = 0.5
cdef double ABSENT_SECONDS = 1.5  # A background thread without a turn for this long is held up.
cdef double HANDOVER_SECONDS = 0.0002
cdef int SIGNAL_CHECK_MS = round(green_threads.SIGNAL_CHECK_SECONDS * 1000)

cdef set masked_threads = shutdown.masked_threads


@cython.final
cdef class _Wakeup:
    """An eventfd. Each call holds the GIL throughout, so none can meet a closed descriptor."""

    cdef int fd
    cdef bint is_rung

    def __cinit__(self):
        self.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if self.fd < 0:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        self.close()

    cdef void ring(self) noexcept:
        if self.fd >= 0 and not self.is_rung:
            self.is_rung = True
            eventfd_write(self.fd, 1)

    cdef void clear(self) noexcept:
        cdef uint64_t count
        if self.fd >= 0 and self.is_rung:
            self.is_rung = False
            eventfd_read(self.fd, &count)

    cdef void close(self) noexcept:
        if self.fd >= 0:
            close(self.fd)
        self.fd = -1


cdef class Turns:
    """The base of `Driver`. Any thread may call it. `_lock` lets one at a time take a turn."""

    cdef readonly Session _session
    cdef readonly Connections _connections
    cdef readonly object _context, _callbacks, _lock, _stopped
    cdef readonly bint _is_green
    cdef public object _thread, _ended
    cdef public double _served_at
    cdef Py_ssize_t max_callbacks
    cdef object lock_turn, unlock_turn  # the methods of `_lock`
    cdef object get_ident, main_ident
    cdef object turning_ident  # that of the thread which is in a turn

    # The background thread.
    cdef Epoll sleep_set
    cdef _Wakeup wakeup
    cdef double asleep_until
    cdef bint has_left_turn  # The latest `pump` woke it, so until it wakes another need do nothing.
    cdef volatile_bint wants_gil

    # The watcher.
    cdef Completion watched
    cdef _Wakeup watcher_wakeup
    cdef bint is_watcher_asleep

    def __init__(self, Session session not None, Py_ssize_t max_callbacks):
        self._session, self.max_callbacks = session, max_callbacks
        self.asleep_until = self._served_at = -INFINITY

    @property
    def is_running(self):
        return self.is_open()

    cdef inline bint is_open(self) noexcept:
        return self._thread is not None and self._ended is None

    def run(self, operation):
        if not self.is_open():
            self._start()
        if self._is_within_turn():
            raise ClientClosed(
                "A signal handler cannot wait for the client that it has interrupted. "
                "Under gevent, use gevent.signal_handler."
            )
        done = threading.Lock()
        done.acquire()
        cdef Task task = self._session.spawn(operation, done.release)
        try:
            if self.request_turn() and not task.done:
                self.watch_until(task, INFINITY)
            if not task.done:
                self._check_open()
                self._wait(done, partial(getattr, task, "done"))
        finally:
            task.cancelled = True
        self.let_others_run()
        return task.result()

    def watch(self, Completion awaited not None, double timeout):
        if self.is_open() and not (self._is_within_turn() or self.may_be_interrupted()):
            self.watch_until(awaited, monotonic() + timeout)
            if awaited.done:
                self.let_others_run()

    cpdef pump(self):
        if self.is_open() and not self._is_within_turn():
            if not (self.wakeup.is_rung and self.has_left_turn):
                self.has_left_turn = not self.request_turn()
            self.let_others_run()

    def keep_up(self):
        if self._is_green:
            self.pump()
        elif self.is_open() and not self._is_within_turn():
            if self.wants_gil and self.may_be_interrupted():
                self.hand_over_gil()
            elif self.wants_gil:
                self._turn_for_caller()
            self.let_others_run()

    cpdef void wake(self) noexcept:
        if self._thread is not None:
            self.wakeup.ring()

    def _begin(self, context, Connections connections not None, callbacks, thread):
        cdef _Wakeup wakeup = _Wakeup(), watcher_wakeup = _Wakeup()
        cdef Epoll sleep_set = Epoll()
        sleep_set.register(connections.epoll.fd)
        sleep_set.register(wakeup.fd)
        lock, stopped = threading.RLock(), threading.Lock()
        stopped.acquire()
        acquire, release = lock.acquire, lock.release
        get_ident, main_ident = threading.get_ident, threading.main_thread().ident
        cdef bint is_green = green_threads.threads_are_green()
        if self._thread is not None:
            return False
        # No call comes between the test and these, so neither a thread nor a handler does.
        self._context, self._stopped = context, stopped
        self.lock_turn, self.unlock_turn = acquire, release
        self.sleep_set, self.wakeup, self.watcher_wakeup = sleep_set, wakeup, watcher_wakeup
        self._lock, self.get_ident, self.main_ident = lock, get_ident, main_ident
        self._connections, self._callbacks, self._is_green = connections, callbacks, is_green
        self._served_at, self._thread = monotonic(), thread
        return True

    cpdef bint _is_within_turn(self) except -1:
        return self.turning_ident is not None and self.turning_ident == self.get_ident()

    cpdef bint _is_unserved(self) except -1:
        if monotonic() > self._served_at + ABSENT_SECONDS:
            return True
        return threading.current_thread() is self._thread

    cdef bint may_be_interrupted(self) except -1:
        """Whether a handler could run here with signals blocked, because another thread took one.

        Native code starts threads that Python cannot count, so a handler of the program's is
        enough. A green thread has no other to leave its turns to.
        """
        if self._is_green or self.get_ident() != self.main_ident:
            return False
        return _has_unmasked_threads() or has_handlers()

    cdef bint request_turn(self) except -1:
        """Have a turn taken, on this thread if that is safe. Says whether it was."""
        if self.may_be_interrupted():
            self.wake()
            return False
        self._turn_for_caller()
        return True

    cdef int let_others_run(self) except -1:
        """Hold the caller while too many callbacks are due, and yield to other green threads."""
        if len(self._session.callbacks) > self.max_callbacks or not self.max_callbacks:
            self.await_callbacks()
        if self._is_green:
            green_threads.give_way()
        return 0

    cdef void hand_over_gil(self) noexcept:
        """To let go of it is not enough: this thread would have it back before the other woke."""
        cdef double latest = monotonic() + HANDOVER_SECONDS
        with nogil:
            while self.wants_gil and monotonic() < latest:
                sched_yield()

    cdef int watch_until(self, Completion awaited, double deadline) except -1:
        """Take turns as replies come, until it is done or this thread should not go on."""
        cdef int sockets = self._connections.epoll.fd
        cdef bint is_main = self.get_ident() == self.main_ident
        if self._is_green or self.watched is not None or not self.is_open():
            return 0
        self.sleep_set.mute(sockets, True)
        self.watched = awaited
        try:
            while not awaited.done and self.is_open():
                if deadline - monotonic() < SIGNAL_CHECK_MS / 1000.0:
                    break
                if not self.await_sockets(sockets):
                    PyErr_CheckSignals()
                    if self._is_unserved():
                        break
                elif is_main and _has_unmasked_threads():
                    break
                elif not awaited.done:
                    self._turn_for_caller()
        finally:
            self.watched = None
            if self.is_open():
                self.sleep_set.mute(sockets, False)
        return 0

    cdef bint await_sockets(self, int sockets) noexcept:
        """For the watcher. It returns early for a signal, or if another thread ends its wait."""
        cdef pollfd[2] fds
        fds[0] = pollfd(sockets, POLLIN, 0)
        fds[1] = pollfd(self.watcher_wakeup.fd, POLLIN, 0)
        self.is_watcher_asleep = True
        with nogil:
            poll(fds, 2, SIGNAL_CHECK_MS)
        self.is_watcher_asleep = False
        self.watcher_wakeup.clear()
        return fds[0].revents or fds[1].revents

    def _end_watch(self):
        self.watcher_wakeup.ring()
        self.watcher_wakeup.close()

    cpdef _turn_for_caller(self):
        self.take_turn(False)

    cpdef _turn_in_background(self):
        self.take_turn(True)
        if self._session.callbacks:
            self._callbacks.wake()

    cdef int take_turn(self, bint is_background) except -1:
        cdef sigset_t mask
        hold_interruptions(&mask)
        try:
            self.lock_turn()
            try:
                self.advance()
                self.tell_sleepers(is_background)
            finally:
                self.unlock_turn()
        finally:
            allow_interruptions(&mask)
        return 0

    cdef void tell_sleepers(self, bint is_background) noexcept:
        """After a turn, wake those for whom it has changed something."""
        if is_background:
            self._served_at = monotonic()
            self.asleep_until = min(self._session.deadline, self._served_at + LONGEST_SLEEP_SECONDS)
        elif self._session.deadline < self.asleep_until or len(self._session.callbacks):
            self.asleep_until = -INFINITY
            self.wake()
        if self.is_watcher_asleep and self.watched.done:
            self.watcher_wakeup.ring()

    cdef int advance(self) except -1:
        if self._ended is not None:
            return 0
        try:
            self.turning_ident = self.get_ident()
            self._connections.pump()
        except BaseException as error:
            self._ended = f"This client was cut short by {error!r}. Make a new one."
            self.wake()
            raise
        finally:
            self.turning_ident = None
        return 0

    def _sleep(self):
        cdef pollfd watched = pollfd(self.sleep_set.fd, POLLIN, 0)
        cdef int ms = <int>ceil(max(self.asleep_until - monotonic(), 0) * 1000)
        if self._ended is not None:
            return
        if self._is_green:
            green_threads.poller(watched.fd)(ms)
        else:
            with nogil:
                poll(&watched, 1, ms)
                self.wants_gil = True
            self.wants_gil = False
        if self._thread is not None:  # Green threads live on in a forked child.
            self.wakeup.clear()

    def _close_sleep(self):
        self.wakeup.close()
        self.sleep_set.close()


cdef bint _has_unmasked_threads() except -1:
    """Whether any but the main thread could take a signal."""
    cdef Py_ssize_t count = 0
    cdef PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get())
    while thread != NULL:
        count += 1
        thread = PyThreadState_Next(thread)
    return count > 1 + len(masked_threads)
