"""Runs a session for blocking code: the lock, and the background thread.

A caller takes the session's turns itself, because the background thread can wait 5 ms for the
GIL. That thread sleeps on the sockets, and takes a turn when nobody else does.

The user's code never runs within a turn, where it could wait for a caller or call the client:

    Callbacks, log handlers   run on the `CallbackThread`
    Serializers               run in `send`, before it comes here
    Finalizers                the garbage collector is paused. If one holds up the background
                              thread between turns, the callers who wait take its turns
    Signal handlers           run on the main thread, which takes no turn if one could
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import zmq

from mq.client.net.connections import Connections
from mq.client.runtime import green_threads, shutdown
from mq.client.runtime.callback_thread import CallbackThread
from mq.client.runtime.session import Operation, Session
from mq.client.runtime.signals import block_signals, has_handlers, uninterrupted
from mq.protocol.errors import ClientClosed
from mq.transport.sockets import Context

T = TypeVar("T")

_LONGEST_SLEEP_SECONDS = 0.5
_ABSENT_SECONDS = 1.5
"""A background thread that has taken no turn for this long is held up."""

_STAND_IN_SECONDS = 0.001


class Driver:
    """Any thread may call it. `_lock` lets one at a time take a turn.

        unused --first `run`--> running --`release`, or an exception in a turn--> ended --> stopped

    An ended client refuses calls with the reason in `_ended`. The background thread, or a caller
    in its place, then stops it: that fails what is unfinished and closes the sockets. In a forked
    child a running client counts as stopped at once.
    """

    def __init__(self, session: Session, max_callbacks: int = 0) -> None:
        """Callers wait while more than `max_callbacks` are due. With 0 a call's log precedes it."""
        self.on_fork: Callable[[], object] = lambda: None
        """Runs in a forked child, to shut the paths that bypass the driver."""

        self.flush_at_exit: Callable[[float], object] = lambda _: None
        self.close_at_exit: Callable[[], object] = self.close
        self._session = session
        self._max_callbacks = max_callbacks
        self._thread: threading.Thread | None = None
        self._wake_fd: int | None = None
        self._asleep_until = self._served_at = -math.inf
        self._ended: str | None = None
        self._is_green = self._is_turning = self._has_stopped = False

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
        if self._is_within_turn():
            raise ClientClosed(
                "A signal handler cannot wait for the client that it has interrupted. "
                "Under gevent, use gevent.signal_handler."
            )
        done = threading.Lock()
        done.acquire()
        task = self._session.spawn(operation, done.release)
        try:
            self._request_turn()
            if not task.done:
                self._check_open()
                self._wait(done, lambda: task.done)
        finally:
            task.cancelled = True
        self._let_others_run()
        return task.result()

    def pump(self) -> None:
        """Let the session act on what has happened."""
        if self.is_running and not self._is_within_turn():
            self._request_turn()
            self._let_others_run()

    def wake(self) -> None:
        """Have the background thread take a turn. Safe in a signal handler and in a finalizer."""
        if self._wake_fd is not None:
            with self._wake_lock:
                if self._wake_fd is not None:
                    os.eventfd_write(self._wake_fd, 1)

    def await_callbacks(self, timeout: float = math.inf) -> bool:
        """Wait until the callbacks now due have run, unless one is stuck. False if time ran out."""
        return self._thread is None or self._callbacks.wait(timeout)

    def release(self, last: Operation[object] | None = None) -> None:
        """Close without waiting, after a last operation if there is one."""
        if last is not None and self.is_running:
            self._session.spawn(last, self.release)
        else:
            self._ended = self._ended or "This client is closed. Make a new one."
        self.wake()

    def close(self) -> bool:
        """False if the wait for callbacks ran out."""
        self.release()
        if self._thread and not (self._has_stopped or self._is_within_turn()):
            self._wait(self._stopped, lambda: self._has_stopped)
        return self.await_callbacks()

    def disown(self) -> None:
        self._ended = "This client was in use before a fork. Make a new one in the child."
        self._thread = self._wake_fd = None
        self._has_stopped = True
        self._session.callbacks.clear()
        self.on_fork()

    def _check_open(self) -> None:
        if self._ended is not None:
            raise ClientClosed(self._ended)

    def _start(self) -> None:
        """It takes no lock, which a signal handler could find held: the first to be ready wins."""
        self._check_open()
        if sys.is_finalizing():
            raise ClientClosed("The interpreter has shut down. Use atexit in place of __del__.")
        shutdown.register(self)
        context: Context = zmq.Context()
        connections = Connections(self._session, context)
        callbacks = CallbackThread(self._session, signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        thread = threading.Thread(target=self._serve, name="mq-client", daemon=True)
        locks = threading.RLock(), threading.RLock(), threading.Lock()
        locks[-1].acquire()
        is_green, now = green_threads.threads_are_green(), time.monotonic()
        if self._thread is not None:
            connections.close()
            context.destroy()
            return
        # No call comes between the test and these, so neither a thread nor a handler does.
        self._context, self._connections, self._callbacks = context, connections, callbacks
        self._lock, self._wake_lock, self._stopped = locks
        self._is_green, self._served_at, self._thread = is_green, now, thread
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts none once it is exiting.
            self._served_at = -math.inf

    def _is_within_turn(self) -> bool:
        """Whether this is a signal handler that has struck in one all the same."""
        return self._is_turning and self._turning_thread is threading.current_thread()

    def _request_turn(self) -> None:
        """Have a turn taken, on this thread if that is safe."""
        if not self._is_green and _may_be_interrupted():
            self.wake()
        else:
            uninterrupted(self._turn_for_caller)

    def _let_others_run(self) -> None:
        """Hold the caller while too many callbacks are due, and yield to other green threads."""
        if len(self._session.callbacks) > self._max_callbacks or not self._max_callbacks:
            self.await_callbacks()
        if self._is_green:
            green_threads.give_way()

    def _wait(self, done: threading.Lock, is_over: Callable[[], bool]) -> None:
        while not is_over():
            seconds = green_threads.SIGNAL_CHECK_SECONDS
            is_absent = time.monotonic() > self._served_at + _ABSENT_SECONDS
            if is_absent or threading.current_thread() is self._thread:
                self._stand_in()
                seconds = _STAND_IN_SECONDS
            done.acquire(timeout=seconds)

    def _stand_in(self) -> None:
        """Do the background thread's work on this one, because that is held up or is this one."""
        uninterrupted(self._turn_for_caller)
        if self._ended is not None:
            self._stop()
        elif not self._has_stopped:
            self._callbacks.wake()

    def _turn(self) -> None:
        if self._ended is not None:
            return
        try:
            self._turning_thread, self._is_turning = threading.current_thread(), True
            self._connections.pump()
        except BaseException as error:
            self._ended = f"This client was cut short by {error!r}. Make a new one."
            self.wake()
            raise
        finally:
            self._is_turning = False

    def _turn_for_caller(self) -> None:
        with self._lock:
            self._turn()
            if self._session.deadline < self._asleep_until or self._session.callbacks:
                self._asleep_until = -math.inf
                self.wake()

    def _turn_in_background(self) -> None:
        with self._lock:
            self._turn()
            self._served_at = time.monotonic()
            latest = self._served_at + _LONGEST_SLEEP_SECONDS
            self._asleep_until = min(self._session.deadline, latest)

    def _serve(self) -> None:
        """The background thread."""
        thread = threading.current_thread()
        if not self._is_green:
            block_signals()
            shutdown.masked_threads.add(thread)
        try:
            wake_fd = self._wake_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            poll = green_threads.poller(self._connections.fileno(), wake_fd)
            while self._ended is None:
                try:
                    uninterrupted(self._turn_in_background)
                    if self._session.callbacks:
                        self._callbacks.wake()
                    seconds = max(self._asleep_until - time.monotonic(), 0)
                    if self._ended is None and wake_fd in dict(poll(seconds * 1000)):
                        os.eventfd_read(wake_fd)
                except BaseException as error:
                    if not green_threads.pass_to_main(error):
                        raise
        finally:
            self._ended = self._ended or "This client's thread has failed. Make a new one."
            shutdown.masked_threads.discard(thread)
            self._stop()
            self._close_wake_fd()

    def _close_wake_fd(self) -> None:
        if self._wake_fd is not None:
            with self._wake_lock:
                wake_fd, self._wake_fd = self._wake_fd, None
            os.close(wake_fd)

    def _stop(self) -> None:
        if not self._has_stopped:
            uninterrupted(self._stop_session)
            self._callbacks.close()
            shutdown.clients.discard(self)

    def _stop_session(self) -> None:
        with self._lock:
            if self._has_stopped:
                return
            try:
                self._session.abort(ClientClosed(str(self._ended)))
                self._connections.close()
                self._context.destroy(linger=0)
            finally:
                self._has_stopped = True
                self._stopped.release()


def _may_be_interrupted() -> bool:
    """Whether a handler could run here with signals blocked, because another thread took one.

    Native code starts threads that Python cannot count, so a handler of the program's is enough.
    """
    return threading.current_thread() is threading.main_thread() and (
        threading.active_count() > 1 + len(shutdown.masked_threads) or has_handlers()
    )
