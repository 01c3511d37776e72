"""Runs the user's code for a blocking client, in order: delivery callbacks and log handlers.

That code may wait for a lock which a caller of `flush` or `close` holds. So it runs neither on the
caller's thread nor on the one that the caller waits for, and nobody waits for it without a limit.
"""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from mq.client import exiting, waiting
from mq.client.session import Session

log = logging.getLogger("mq")

STUCK_SECONDS = 5.0
"""A callback that has run for this long may be waiting for whoever waits for it."""

_IDLE_SECONDS = 1.0


class CallbackThread:
    """Any thread fills the session's `callbacks`. This one exists only while there are some."""

    def __init__(self, session: Session, signal_mask: Iterable[int]) -> None:
        self._session = session
        self._signal_mask = signal_mask
        self._thread: threading.Thread | None = None
        self._began_at = self._reported = math.inf
        self._is_closed = False
        self._started, self._bell = threading.Lock(), threading.Lock()
        self._bell.acquire()

    @property
    def is_idle(self) -> bool:
        return not self._session.callbacks and self._began_at == math.inf

    def wake(self) -> None:
        if not self._session.callbacks:
            return
        if self._started.locked() or not self._started.acquire(blocking=False):
            self._ring()
            return
        exiting.clients.add(self)
        try:
            threading.Thread(target=self._serve, name="mq-callbacks", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts none once it is exiting.
            self._run_due()
            self._started.release()

    def wait(self, timeout: float = math.inf, patience: float | None = None) -> None:
        """Until the callbacks now due have run, or one of them has run for `patience` seconds."""
        if self.is_idle or threading.current_thread() is self._thread:
            return
        patience = patience or STUCK_SECONDS
        deadline, reached = time.monotonic() + timeout, threading.Lock()
        reached.acquire()
        if not self._is_stuck(patience):
            self._session.callbacks.append(reached.release)
            self.wake()
        while not self._is_stuck(patience):
            if reached.acquire(timeout=waiting.SIGNAL_CHECK_SECONDS) or time.monotonic() > deadline:
                return
        if self._reported != self._began_at:
            self._reported = self._began_at
            self._session.log(
                logging.WARNING,
                "A callback or log handler ran for over %g s, so a call stopped waiting for it. "
                "Keep it short, and hold no lock that it needs around flush() or close().",
                patience,
            )

    def close(self) -> None:
        """Those that are due still run."""
        self._is_closed = True
        self.wake()
        self._ring()

    def flush_at_exit(self, timeout: float) -> None:
        self.wait(timeout, patience=self._session.timeout)

    def close_at_exit(self) -> None:
        self.flush_at_exit(math.inf)

    def disown(self) -> None:
        """Green threads live on in a forked child."""
        self._session.callbacks.clear()

    def _is_stuck(self, patience: float) -> bool:
        return time.monotonic() - self._began_at > patience

    def _ring(self) -> None:
        if self._bell.locked():
            with suppress(RuntimeError):  # Somebody else has just rung.
                self._bell.release()

    def _serve(self) -> None:
        if not waiting.threads_are_green():
            # The driver's thread blocks them all, and so would a program that a callback starts.
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)
        while True:
            self._run_due()
            if self._is_closed or not self._bell.acquire(timeout=_IDLE_SECONDS):
                exiting.clients.discard(self)
                self._started.release()
                if not (self._session.callbacks and self._started.acquire(blocking=False)):
                    return
                exiting.clients.add(self)

    def _run_due(self) -> None:
        callbacks, self._thread = self._session.callbacks, threading.current_thread()
        while callbacks:
            self._began_at = time.monotonic()
            try:
                callbacks.popleft()()
            except BaseException as error:
                if not waiting.pass_to_main(error):
                    with suppress(Exception):  # It may be a log handler that raises.
                        log.exception("A callback raised.")
        self._thread, self._began_at = None, math.inf
