"""Waiting, on native threads and on the green ones of gevent and eventlet alike.

Those libraries replace parts of `select`, `threading` and `time`, perhaps after mq was imported.
So the SDK looks their functions up only when it needs them.
"""

import _thread
import select
import sys
import time
from collections.abc import Callable
from types import BuiltinFunctionType

SIGNAL_CHECK_SECONDS = 0.1
"""A signal does not end a wait if another thread takes it, or if it comes just as the wait begins.
Python runs its handler when the main thread next wakes."""


def threads_are_green() -> bool:
    return not isinstance(_thread.start_new_thread, BuiltinFunctionType)


def poller(*fds: int) -> Callable[[float], list[tuple[int, int]]]:
    """A `select.poll().poll` for reading: it waits up to so many milliseconds for any of them."""
    if not hasattr(select, "poll"):  # eventlet, whose `select` takes descriptors of any number
        return lambda ms: [(fd, 1) for fd in select.select(fds, [], [], ms / 1000)[0]]
    watched = select.poll()
    for fd in fds:
        watched.register(fd, select.POLLIN)
    return watched.poll


def give_way() -> None:
    """Let the other green threads run. A signal handler may run in gevent's hub, which cannot."""
    gevent = sys.modules.get("gevent")
    if gevent is None or gevent.getcurrent() is not gevent.get_hub():
        time.sleep(0)


def pass_to_main(ending: BaseException) -> bool:
    """Ctrl-C, or a handler's `sys.exit`, strikes whichever green thread happens to be running.

    If it is one of those, this raises it in gevent's main thread, and says so.
    """
    if isinstance(ending, KeyboardInterrupt | SystemExit) and "gevent" in sys.modules:
        if is_green := threads_are_green():
            sys.modules["gevent"].get_hub().handle_system_error(type(ending), ending)
        return is_green
    return False
