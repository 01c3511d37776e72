"""Runs a session for blocking code: the lock, the background thread, forks and the exit.

A caller pumps the session itself, because the background thread can wait 5 ms for the GIL. That
thread sleeps on the sockets, pumps when nobody else does, and runs the user's callbacks.
"""

import atexit
import math
import os
import select
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import zmq

from mq.client.links import Links
from mq.client.session import Operation, Session
from mq.client.signals import uninterrupted
from mq.protocol.errors import ClientClosed
from mq.transport.sockets import Context

T = TypeVar("T")

_MAX_CALLBACKS = 1024
"""Callers wait when the user's callbacks fall this many batches behind."""

_SIGNAL_CHECK_SECONDS = 0.1
"""A signal does not end a wait if another thread takes it, or if it comes just as the wait begins.
Python runs its handler when the main thread next wakes."""

_running: set["Driver"] = set()


class Driver:
    def __init__(self, session: Session) -> None:
        self.on_fork: Callable[[], object] = lambda: None
        """Runs in a forked child, to shut the paths that bypass the driver."""

        self.on_exit: Callable[[], object] = self.close
        self._session = session
        self._lock = threading.Lock()
        self._wake_lock = threading.RLock()  # A signal handler may wake from within `wake`.
        self._thread: threading.Thread | None = None
        self._asleep_until = -math.inf
        self._ended: str | None = None
        self.is_inherited = False

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._ended is None

    @property
    def is_unused(self) -> bool:
        return self._thread is None and self._ended is None

    def run(self, operation: Operation[T]) -> T:
        """Carry out an operation, and wait for its result."""
        if not self.is_running:
            self._start()
        done = threading.Lock()
        done.acquire()
        task = self._session.spawn(operation, done.release)
        try:
            self.pump()
            if threading.current_thread() is self._thread:
                while not task.done and self._ended is None:
                    self._sleep_and_turn()
            elif len(self._session.callbacks) > _MAX_CALLBACKS:
                self.await_callbacks()
            if not task.done:
                self._check_open()
                _wait(lambda seconds: done.acquire(timeout=seconds))
        finally:
            task.cancelled = True
        return task.result()

    def pump(self) -> None:
        """Let the session act on what has happened, on this thread if that is safe."""
        if _may_be_interrupted():
            self.wake()
        else:
            uninterrupted(self._turn_for_caller)

    def wake(self) -> None:
        """Have the background thread pump. Safe in a signal handler and in a finalizer."""
        if self.is_inherited:
            return
        with self._wake_lock:
            if self._thread is not None and self._alarm is not None:
                os.eventfd_write(self._alarm, 1)

    def await_callbacks(self) -> None:
        """Wait, for the timeout at most, until the callbacks now due have run."""
        if self.is_running and threading.current_thread() is not self._thread:
            reached = threading.Event()
            self._session.callbacks.append(reached.set)
            self.wake()
            if self.is_running:
                _wait(reached.wait, self._session.timeout)

    def release(self, last: Operation[object] | None = None) -> None:
        """Close without waiting, after a last operation if there is one."""
        if last is not None and self.is_running:
            self._session.spawn(last, self.release)
        else:
            self._ended = self._ended or "This client is closed. Make a new one."
        self.wake()

    def close(self) -> None:
        self.release()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _check_open(self) -> None:
        if self._ended is not None:
            raise ClientClosed(self._ended)

    def _start(self) -> None:
        self._check_open()
        with self._lock:
            if self._thread is None:
                self._context: Context = zmq.Context()
                self._links = Links(self._session, self._context)
                self._alarm: int | None = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
                self._poller = select.poll()
                self._poller.register(self._links, select.POLLIN)
                self._poller.register(self._alarm, select.POLLIN)
                self._thread = threading.Thread(target=self._serve, name="mq-client", daemon=True)
                _running.add(self)
                self._thread.start()

    def _turn(self) -> None:
        if self._ended is not None:
            return
        try:
            self._links.pump()
        except BaseException as error:
            self._ended = f"This client was cut short by {error!r}. Make a new one."
            self.wake()
            raise

    def _turn_for_caller(self) -> None:
        with self._lock:
            self._turn()
            if self._session.deadline < self._asleep_until or self._session.callbacks:
                self._asleep_until = -math.inf
                self.wake()

    def _sleep_and_turn(self) -> None:
        seconds = max(self._asleep_until - time.monotonic(), 0)
        for fd, _ in self._poller.poll(seconds * 1000):
            if fd == self._alarm:
                os.eventfd_read(fd)
        with self._lock:
            self._turn()
            self._asleep_until = self._session.deadline

    def _serve(self) -> None:
        try:
            while self._ended is None:
                uninterrupted(self._sleep_and_turn)
                self._run_callbacks()
        finally:
            self._ended = self._ended or "This client's thread has failed. Make a new one."
            with self._lock:
                self._session.abort(ClientClosed(self._ended))
                self._links.close()
                self._context.destroy(linger=0)
            with self._wake_lock:
                alarm, self._alarm = self._alarm, None
            if alarm is not None:
                os.close(alarm)
            self._run_callbacks()
            _running.discard(self)

    def _run_callbacks(self) -> None:
        callbacks = self._session.callbacks
        for _ in range(len(callbacks)):
            callbacks.popleft()()


def _wait(for_seconds: Callable[[float], bool], timeout: float = math.inf) -> None:
    deadline = time.monotonic() + timeout
    while not for_seconds(_SIGNAL_CHECK_SECONDS) and time.monotonic() < deadline:
        pass


def _may_be_interrupted() -> bool:
    """Whether a handler could run here with signals blocked, because another thread took one."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and threading.active_count() > 1 + len(_running)


_inherited: list[Driver] = []
"""Kept for ever: their sockets are the parent's, and not even a finalizer may touch them."""


def _after_fork() -> None:
    _inherited.extend(_running)
    for driver in _running:
        driver.is_inherited = True
        driver._ended = "This client was in use before a fork. Make a new one in the child."
        driver.on_fork()
    _running.clear()


@atexit.register
def _at_exit() -> None:
    for driver in list(_running):
        driver.on_exit()


os.register_at_fork(after_in_child=_after_fork)
