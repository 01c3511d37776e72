"""Runs a session for blocking code: its start, its background thread, and its end.

turns.pyx decides which thread takes each turn.

The user's code never runs within a turn, where it could wait for a caller or call the client:

    Callbacks, log handlers   run on the `CallbackThread`
    Serializers               run in `send`, before it comes here
    Finalizers                the garbage collector is paused. If one holds up the background
                              thread between turns, the callers who wait take its turns
    Signal handlers           run on the main thread, which takes no turn if one could
"""

import math
import signal
import sys
import threading
from collections.abc import Callable

import zmq

from mq.client.net.connections import Connections
from mq.client.runtime import green_threads, shutdown
from mq.client.runtime.callback_thread import CallbackThread
from mq.client.runtime.session import Operation, Session
from mq.client.runtime.signals import block_signals, uninterrupted
from mq.client.runtime.turns import Turns
from mq.protocol.errors import ClientClosed
from mq.transport.sockets import Context

_STAND_IN_SECONDS = 0.001


class Driver(Turns):
    """Any thread may call it.

        unused --first `run`--> running --`release`, or an exception in a turn--> ended --> stopped

    An ended client refuses calls with the reason in `_ended`. The background thread, or a caller
    in its place, then stops it: that fails what is unfinished and closes the sockets. In a forked
    child a running client counts as stopped at once.
    """

    def __init__(self, session: Session, max_callbacks: int = 0) -> None:
        """Callers wait while more than `max_callbacks` are due. With 0 a call's log precedes it."""
        super().__init__(session, max_callbacks)
        self.on_fork: Callable[[], object] = lambda: None
        """Runs in a forked child, to shut the paths that bypass the driver."""

        self.flush_at_exit: Callable[[float], object] = lambda _: None
        self.close_at_exit: Callable[[], object] = self.close
        self._has_stopped = False

    @property
    def is_unused(self) -> bool:
        return self._thread is None and self._ended is None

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
        self._thread = None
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
        if not self._begin(context, connections, callbacks, thread):
            connections.close()
            context.destroy()
            return
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts none once it is exiting.
            self._served_at = -math.inf

    def _wait(self, done: threading.Lock, is_over: Callable[[], bool]) -> None:
        while not is_over():
            seconds = green_threads.SIGNAL_CHECK_SECONDS
            if self._is_unserved():
                self._stand_in()
                seconds = _STAND_IN_SECONDS
            done.acquire(timeout=seconds)

    def _stand_in(self) -> None:
        """Do the background thread's work on this one, because that is held up or is this one."""
        self._turn_for_caller()
        if self._ended is not None:
            self._stop()
        elif not self._has_stopped:
            self._callbacks.wake()

    def _serve(self) -> None:
        """The background thread."""
        thread = threading.current_thread()
        if not self._is_green:
            block_signals()
            shutdown.masked_threads.add(thread)
        try:
            while self._ended is None:
                try:
                    self._turn_in_background()
                    self._sleep()
                except BaseException as error:
                    if not green_threads.pass_to_main(error):
                        raise
        finally:
            self._ended = self._ended or "This client's thread has failed. Make a new one."
            shutdown.masked_threads.discard(thread)
            self._stop()
            self._close_sleep()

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
                self._end_watch()
                self._stopped.release()
