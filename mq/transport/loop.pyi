from collections.abc import Callable
from typing import TypeAlias, final

from mq.transport.futures import Future

Callback: TypeAlias = Callable[[], object]

@final
class Timer:
    def cancel(self) -> None: ...

class Loop:
    """Its process calls `turn` again and again. A turn polls once, and then runs the callbacks
    that are ready, the timers that are due, and what was left for its end."""

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        """`clock` stands in for `time.monotonic`."""
    @property
    def now(self) -> float:
        """When this turn began, so that its work need not read the clock."""
    @property
    def turns(self) -> int: ...
    def watch(self, fd: int, callback: Callback) -> None:
        """Call back whenever the descriptor is readable."""
    def watch_for(self, fd: int, readable: bool, writable: bool) -> None:
        """Change when a watched descriptor calls back."""
    def unwatch(self, fd: int) -> None: ...
    def after(self, seconds: float, callback: Callback) -> Timer: ...
    def every(self, seconds: float, callback: Callback) -> Timer: ...
    def sleep(self, seconds: float) -> Future[None]:
        """For a coroutine to await. With 0, the callbacks that are ready run first."""
    def soon(self, callback: Callback) -> None:
        """Call back once in the next turn, which will not sleep."""
    def at_end(self, callback: Callback) -> None:
        """Call back once at the end of this turn. If it is over, then before the next poll."""
    def turn(self, timeout: float = 60.0) -> None:
        """Sleep until something is ready, for `timeout` seconds at most, and run its callbacks."""
    def finish_turn(self) -> None:
        """Run what `at_end` was given. Only a process that takes no more turns needs to call it."""
