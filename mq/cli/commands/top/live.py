"""`mq top` on a terminal: the keys, the redrawing, and leaving the terminal as it was."""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.text import Text

from mq.cli.commands.top.frame import screen
from mq.cli.output import respelled, visible
from mq.monitor.overview import Overview
from mq.protocol.errors import Unavailable

_REDRAW_SECONDS = 0.1
"""How soon a new sample, or a new size of the window, is drawn."""

_FIRST_INTERVAL_SECONDS = 1.0
_LEGEND = "* coordinator   +N rows that do not fit   q quits"


def show_live(refresh: Callable[[float], Overview], interval: float) -> None:
    """Returns at a `q`. The caller must then end the `refresh` that another thread is in."""
    latest, remark, drawn_size = refresh(0), _legend(), None
    console, sampler = Console(), ThreadPoolExecutor(1)
    with ExitStack() as cleanup:
        cleanup.callback(sampler.shutdown, wait=False)
        cleanup.enter_context(_single_keys())
        window = cleanup.enter_context(console.screen())
        pending = sampler.submit(refresh, min(interval, _FIRST_INTERVAL_SECONDS))
        while not _user_quits():
            if pending.done():
                try:
                    latest, remark = pending.result(), _legend()
                except Unavailable as error:
                    remark = Text(visible(f"Out of date. {respelled(str(error))}"), "reverse red")
                pending, drawn_size = sampler.submit(refresh, interval), None
            if drawn_size != (size := console.size):
                window.update(Text("\n", no_wrap=True).join(screen(latest, remark, *size)))
                drawn_size = size


def _legend() -> Text:
    return Text(f"{time.strftime('%H:%M:%S')}   {_LEGEND}", "dim")


@contextmanager
def _single_keys() -> Iterator[None]:
    """Read keys unbuffered and without echo. Ctrl-Z is off, as it would not restore the mode."""
    before = termios.tcgetattr(sys.stdin)
    old_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tty.setcbreak(sys.stdin)
        mode = termios.tcgetattr(sys.stdin)
        mode[tty.CC][termios.VSUSP] = mode[tty.CC][termios.VQUIT] = b"\0"
        termios.tcsetattr(sys.stdin, termios.TCSANOW, mode)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)
        signal.signal(signal.SIGTERM, old_handler)


def _user_quits() -> bool:
    if not select.select([sys.stdin], [], [], _REDRAW_SECONDS)[0]:
        return False
    typed = os.read(sys.stdin.fileno(), 64)
    return not typed or b"q" in typed.lower()
