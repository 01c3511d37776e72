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
from pathlib import Path

from mq.client.runtime import green_threads, shutdown
from mq.client.runtime.session import Session

log = logging.getLogger("mq")

STUCK_SECONDS = 5.0
"""A callback that has waited this long for a lock may be waiting for whoever waits for it."""

LONGEST_SECONDS = 60.0
"""So may one that has run this long, as for a lock on a file or in a database."""

_IDLE_SECONDS = 1.0


class CallbackThread:
    """Drains the session's `callbacks`, which any thread fills. It runs only while any are due."""

    def __init__(self, session: Session, signal_mask: Iterable[int]) -> None:
        self._session = session
        self._signal_mask = signal_mask
        self._thread: threading.Thread | None = None
        self._began_at, self._reported = math.inf, -math.inf
        self._is_closed = False
        self._started, self._wakeup = threading.Lock(), threading.Lock()
        self._wakeup.acquire()

    @property
    def is_idle(self) -> bool:
        return not self._session.callbacks and self._began_at == math.inf

    def wake(self) -> None:
        if not self._session.callbacks:
            return
        if self._started.locked() or not self._started.acquire(blocking=False):
            self._signal_wakeup()
            return
        shutdown.clients.add(self)
        try:
            threading.Thread(target=self._serve, name="mq-callbacks", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts none once it is exiting.
            self._run_due()
            self._started.release()

    def wait(self, timeout: float = math.inf, min_wait: float = 0.0) -> bool:
        """Until the callbacks now due have run, or one is stuck on a lock. False if time ran out.

        `min_wait` is the least time for which it waits on any one of them.
        """
        if self.is_idle or threading.current_thread() is self._thread:
            return True
        seen_at_work, reached = time.monotonic(), threading.Lock()
        deadline, is_queued = seen_at_work + timeout, False
        reached.acquire()
        while True:
            began_at, now = self._began_at, time.monotonic()
            is_reported = began_at == self._reported
            if (is_queued or is_reported) and _is_at_work(self._thread):
                seen_at_work = now
            elif is_reported and not min_wait:
                return True
            if now > max(began_at, seen_at_work) + max(STUCK_SECONDS, min_wait):
                self._report(began_at)
                return True
            if now > began_at + max(LONGEST_SECONDS, min_wait) or (is_queued and now > deadline):
                return False
            if not is_queued:
                is_queued = True
                self._session.callbacks.append(reached.release)
                self.wake()
            if reached.acquire(timeout=green_threads.SIGNAL_CHECK_SECONDS):
                return True

    def close(self) -> None:
        """Those that are due still run."""
        self._is_closed = True
        self.wake()
        self._signal_wakeup()

    def flush_at_exit(self, timeout: float) -> None:
        self.wait(timeout, min_wait=self._session.timeout)

    def close_at_exit(self) -> None:
        self.flush_at_exit(math.inf)

    def disown(self) -> None:
        """Green threads live on in a forked child."""
        self._session.callbacks.clear()

    def _report(self, began_at: float) -> None:
        if self._reported != began_at:
            self._reported = began_at
            self._session.log(
                logging.WARNING,
                "A callback or log handler was blocked for over %g s, so a call stopped waiting "
                "for it. Hold no lock that it needs around flush() or close().",
                STUCK_SECONDS,
            )

    def _signal_wakeup(self) -> None:
        if self._wakeup.locked():
            with suppress(RuntimeError):  # Somebody else has just rung.
                self._wakeup.release()

    def _serve(self) -> None:
        if not green_threads.threads_are_green():
            # The driver's thread blocks them all, and so would a program that a callback starts.
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)
        while True:
            self._run_due()
            if self._is_closed or not self._wakeup.acquire(timeout=_IDLE_SECONDS):
                shutdown.clients.discard(self)
                self._started.release()
                if not (self._session.callbacks and self._started.acquire(blocking=False)):
                    return
                shutdown.clients.add(self)

    def _run_due(self) -> None:
        callbacks, self._thread = self._session.callbacks, threading.current_thread()
        while callbacks:
            self._began_at = time.monotonic()
            try:
                callbacks.popleft()()
            except BaseException as error:
                if not green_threads.pass_to_main(error):
                    with suppress(Exception):  # It may be a log handler that raises.
                        log.exception("A callback raised.")
        self._thread, self._began_at = None, math.inf


def _is_at_work(thread: threading.Thread | None) -> bool:
    """Whether the kernel shows it running, sleeping or doing I/O. A lock waits on a futex."""
    if thread is None or green_threads.threads_are_green():
        return False
    task = Path(f"/proc/self/task/{thread.native_id}")
    try:
        if (place := (task / "wchan").read_bytes()) != b"0":
            return b"futex" not in place
        return (task / "stat").read_bytes().rpartition(b")")[2].split()[0] != b"S"
    except OSError:
        return False
