"""The end of a process: its clients are flushed and closed, and a lost send makes it fail.

End                                          Hook
The interpreter exits                        `_Last`, which is freed after every atexit function
A forked child or a worker calls `os._exit`  `_exit`, which stands in for it there
A pool ends its workers with SIGTERM         `_await_sigterm`, on a thread of its own
"""

import atexit
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn, Protocol

from mq.client.consumer import pending_sends
from mq.client.producer.failures import UnseenFailures
from mq.client.runtime import green_threads
from mq.client.runtime.exit_hooks import defer_sigterm, fail_at_exit, has_failed, sigterm_is_free
from mq.client.runtime.session import Session
from mq.client.runtime.signals import block_signals
from mq.protocol.errors import ClientClosed, DeliveryError, Error

log = logging.getLogger("mq")

_SIGTERM_FLUSH_SECONDS = 10
_SIGTERM_GRACE_SECONDS = 12

_FORKED_WITHOUT_EXEC = 0x40
_FORKING_PACKAGES = ("multiprocessing", "socketserver", "billiard")
"""Their children end in `os._exit` with any status. From elsewhere only 0 is an orderly end."""


class Client(Protocol):
    def flush_at_exit(self, timeout: float, /) -> object:
        """Wait for its sends so far. It raises `TimedOut` if the time runs out."""

    def close_at_exit(self) -> object: ...

    def disown(self) -> None:
        """This is a forked child, and the client is its parent's."""


clients: set[Client] = set()
"""Those that are running."""

masked_threads: set[threading.Thread] = set()
"""The SDK's threads that take no signals."""

producers: set[UnseenFailures] = set()
"""The failures of those that a caller may yet flush or close."""

abandoned = UnseenFailures()
"""Those of all other producers. Their deliveries can still be read."""

_inherited: list[Client] = []
"""Kept for ever: their sockets are the parent's, and not even a finalizer may touch them."""

_once: dict[str, object] = {}
_once_in_this_process: dict[str, Any] = {}


def register(client: Client) -> None:
    """The client has started. Hooks are set only now, so a program without one meets none."""
    clients.add(client)
    if _is_first(_once, "atexit"):
        atexit.register(id, _Last())
    if _is_first(_once, "uncaught"):
        sys.unraisablehook = partial(_on_uncaught, sys.unraisablehook, Error)
        threading.excepthook = partial(_on_uncaught, threading.excepthook, DeliveryError)
    if _is_first(_once_in_this_process, "worker"):
        is_worker = _is_worker()
        if (is_worker or _is_forked()) and _is_first(_once, "os._exit"):
            os._exit = partial(_exit, os._exit)
        if is_worker and sigterm_is_free():
            with suppress(RuntimeError):  # It is exiting already.
                wake_fd = os.eventfd(0, os.EFD_CLOEXEC)
                threading.Thread(None, _await_sigterm, "mq-sigterm", [wake_fd], daemon=True).start()
                defer_sigterm(wake_fd, _SIGTERM_GRACE_SECONDS)


def abandon(failures: UnseenFailures, session: Session) -> None:
    """Nobody will flush or close this producer again."""
    if error := failures.summary():
        session.log(logging.ERROR, "%s", error)
    abandoned.take_over(failures)
    producers.discard(failures)


def log_beside(ending: BaseException, failures: UnseenFailures) -> None:
    """A producer's `with` block ends in an exception, which its failures must not hide.

    An error tells that the block's work is not done. `sys.exit()` or a cancellation does not.
    """
    if error := failures.summary():
        log.error("%s", error)
    if isinstance(ending, Exception):
        failures.clear()


def fail(message: object) -> None:
    """Have the process end with a status other than 0, and say why."""
    fail_at_exit()
    with suppress(Exception):  # There may be no stderr, and logging may be shut down.
        print(f"mq: {message}", file=sys.stderr, flush=True)
    with suppress(Exception):
        if log.hasHandlers():
            log.error("%s", message)


class _Last:
    """`atexit` lets go of its arguments once all its functions have run, in whatever order they
    were registered, and before the interpreter stops any thread."""

    def __del__(self) -> None:
        _finish()
        del _once["atexit"]


def _finish() -> None:
    try:
        # A consumer's last commit waits for sends, and a callback may send with another producer.
        _flush(math.inf)
        closed: set[Client] = set()
        while remaining := clients.copy() - closed:
            closed |= remaining
            for client in remaining:
                try:
                    client.close_at_exit()
                except Error as error:
                    log.error("%s", error)
    except BaseException as error:
        fail(f"The last sends may be lost, because {error!r} cut the wait for them short.")
    _report()


def _flush(timeout: float) -> None:
    deadline = monotonic() + timeout
    for client in clients.copy():
        with suppress(ClientClosed):
            client.flush_at_exit(max(deadline - monotonic(), 0))


def _report() -> None:
    """A worker may be terminated as it exits. Then two threads come here, and each ends it."""
    with _once_in_this_process.setdefault("report", threading.RLock()):
        for failures in producers.copy():
            abandoned.take_over(failures)
        if error := abandoned.summary():
            fail(f"This process is ending, and nobody has read these errors. {error}")
            abandoned.clear()


def _exit(exit_now: Callable[[int], NoReturn], status: int) -> NoReturn:
    caller = sys._getframe().f_back
    package = caller.f_globals.get("__name__", "").partition(".")[0] if caller else ""
    try:
        if status == 0 or package in _FORKING_PACKAGES:
            _finish()
    finally:
        exit_now(status or int(has_failed()))


def _await_sigterm(wake_fd: int) -> None:
    """Leaving `with Pool()` terminates the workers, though their tasks have all returned."""
    pid = os.getpid()
    if not green_threads.threads_are_green():
        block_signals()
        masked_threads.add(threading.current_thread())
    while not green_threads.poller(wake_fd)(3_600_000):
        pass
    if os.getpid() != pid:  # Green threads live on in a forked child.
        return
    try:
        _flush(_SIGTERM_FLUSH_SECONDS)
    except Error:
        fail("This worker is being terminated, and its last sends are not acknowledged.")
    finally:
        _report()
        os.kill(pid, signal.SIGTERM)


def _on_uncaught(usual: Callable[[Any], object], kind: type[Error], uncaught: Any) -> None:
    """Python prints what a thread, a finalizer or an atexit function raises, and exits with 0."""
    if isinstance(uncaught.exc_value, kind) and not isinstance(uncaught.exc_value, ClientClosed):
        fail_at_exit()
    usual(uncaught)


def _is_first(done: dict[str, object], name: str) -> bool:
    """True for one caller only, with no lock for a signal handler to meet."""
    mine = object()
    return done.setdefault(name, mine) is mine


def _is_worker() -> bool:
    """One that is spawned imports the main module before it knows its parent."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and (
        process.parent_process() is not None or hasattr(process.current_process(), "_inheriting")
    )


def _is_forked() -> bool:
    """It may have been before mq was imported."""
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False


def _after_fork() -> None:
    _inherited.extend(clients)
    while clients:
        clients.pop().disown()
    masked_threads.clear()
    pending_sends.active_trackers.clear()
    _once_in_this_process.clear()
    for failures in abandoned, *producers:
        failures.clear()


os.register_at_fork(after_in_child=_after_fork)
