"""Shows a long wait on stderr: a bar on a terminal, and otherwise a line when it changes."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mq.cli.output import say, visible

_LINE_SECONDS = 2.0


class ProgressUpdate(NamedTuple):
    fraction: float
    detail: str
    obstacles: tuple[str, ...] = ()
    """Each is said once, for as long as it lasts."""


@contextmanager
def progress(title: str) -> Iterator[Callable[[ProgressUpdate], None]]:
    with _bar(title) if sys.stderr.isatty() else _lines(title) as draw:
        reported: tuple[str, ...] = ()

        def advance(update: ProgressUpdate) -> None:
            nonlocal reported
            for obstacle in update.obstacles:
                if obstacle not in reported:
                    say(f"Warning: {obstacle}")
            reported = update.obstacles
            draw(update)

        yield advance


@contextmanager
def _lines(title: str) -> Iterator[Callable[[ProgressUpdate], None]]:
    last, next_at = "", 0.0

    def draw(update: ProgressUpdate) -> None:
        nonlocal last, next_at
        line = f"{title} {update.fraction:4.0%}  {update.detail}"
        if line != last and time.monotonic() >= next_at:
            last, next_at = line, time.monotonic() + _LINE_SECONDS
            say(line)

    yield draw


@contextmanager
def _bar(title: str) -> Iterator[Callable[[ProgressUpdate], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task(visible(title), total=1, detail="")
        yield lambda update: bar.update(
            task, completed=update.fraction, detail=visible(update.detail), refresh=True
        )
