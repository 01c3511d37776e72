"""The event loop of a broker process: descriptors, ZeroMQ sockets, timers and coroutines.

One thread runs it, and nothing here may be called from another. A coroutine needs no scheduler: it
goes on at the moment that the `Future` it awaits is settled, within the callback that settled it.
"""

import heapq
import select
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from mq.protocol.errors import Error
from mq.protocol.wire import Buffer
from mq.transport.channel import Channel
from mq.transport.sockets import Frames, Socket

Callback = Callable[[], object]

_MESSAGES_PER_TURN = 32
_FEWEST_TIMERS_TO_PRUNE = 1024

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Timer:
    callback: Callback | None
    interval: float | None
    """Set for a timer that repeats."""

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """Its process calls `turn` again and again. A turn polls once, and runs what is ready."""

    def __init__(self) -> None:
        self.turns = 0
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        """A heap, by when they are due and then by when they were set."""

        self._timer_order = count()
        self._prune_at = _FEWEST_TIMERS_TO_PRUNE
        self._soon: dict[Callback, None] = {}

    def watch(self, fd: int, callback: Callback) -> None:
        """Call back whenever the descriptor is readable."""
        self._callbacks[fd] = callback
        self._epoll.register(fd, select.EPOLLIN)

    def watch_for(self, fd: int, readable: bool, writable: bool) -> None:
        """Change when a watched descriptor calls back."""
        events = select.EPOLLIN * readable | select.EPOLLOUT * writable
        # A hang-up is reported unasked, and would be in every turn.
        self._epoll.modify(fd, events or select.EPOLLONESHOT)

    def unwatch(self, fd: int) -> None:
        self._soon.pop(self._callbacks.pop(fd), None)
        self._epoll.unregister(fd)

    def after(self, seconds: float, callback: Callback) -> Timer:
        return self._schedule(Timer(callback, None), time.monotonic() + seconds)

    def every(self, seconds: float, callback: Callback) -> Timer:
        return self._schedule(Timer(callback, seconds), time.monotonic() + seconds)

    def sleep(self, seconds: float) -> "Future[None]":
        """For a coroutine to await. With 0, the callbacks that are ready run first."""
        over: Future[None] = Future()
        self.after(seconds, lambda: over.settle(None))
        return over

    def soon(self, callback: Callback) -> None:
        """Call back once in the next turn, which will not sleep."""
        self._soon[callback] = None

    def turn(self, timeout: float = 60.0) -> None:
        """Sleep until something is ready, for `timeout` seconds at most, and run its callbacks."""
        self.turns += 1
        if self._timers:
            timeout = min(timeout, self._timers[0][0] - time.monotonic())
        ready, self._soon = self._soon, {}
        for fd, _ in self._epoll.poll(0 if ready else max(timeout, 0)):
            ready[self._callbacks[fd]] = None
        for callback in ready:
            callback()
        # Timers go last: after a pause, what arrived meanwhile is read before anything expires.
        now = time.monotonic()
        while self._timers and self._timers[0][0] < now:
            timer = heapq.heappop(self._timers)[2]
            if timer.callback:
                if timer.interval is not None:
                    self._schedule(timer, now + timer.interval)
                timer.callback()

    def _schedule(self, timer: Timer, due: float) -> Timer:
        if len(self._timers) >= self._prune_at:  # Most are cancelled long before they are due.
            self._timers = [entry for entry in self._timers if entry[2].callback]
            heapq.heapify(self._timers)
            self._prune_at = 2 * len(self._timers) + _FEWEST_TIMERS_TO_PRUNE
        heapq.heappush(self._timers, (due, next(self._timer_order), timer))
        return timer


class ZmqPort:
    """A ZeroMQ socket on a loop. `receive` is called with the frames of each message."""

    def __init__(self, loop: Loop, socket: Socket, receive: Callable[[Frames], object]) -> None:
        self.socket = socket
        self._loop = loop
        self._fd = socket.fileno()
        self._channel = Channel(socket)
        self._receive = receive
        self.user_id = self._channel.user_id
        self.source_fd = self._channel.source_fd
        loop.watch(self._fd, self._drain)
        loop.soon(self._drain)

    def send(self, *frames: Buffer) -> bool:
        """See `Channel.send`."""
        # The descriptor is edge-triggered, and a send can swallow the edge of a message.
        self._loop.soon(self._drain)
        return self._channel.send(frames)

    def close(self) -> None:
        self._loop.unwatch(self._fd)
        self._channel.close()

    def _drain(self, messages: int = _MESSAGES_PER_TURN) -> None:
        for _ in range(messages):
            if (frames := self._channel.receive()) is None:
                return
            self._receive(frames)
        self._loop.soon(self._drain)


class Future(Generic[T]):
    """It is settled once, with a result or with an exception to raise. Later ones are ignored."""

    def __init__(self) -> None:
        self.done = False
        self._result: T | Exception
        self._callbacks: list[Callable[[], object]] = []

    def settle(self, result: T | Exception) -> None:
        if not self.done:
            self.done, self._result = True, result
            callbacks, self._callbacks = self._callbacks, []
            for callback in callbacks:
                callback()

    def when_done(self, callback: Callable[[], object]) -> None:
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    def __await__(self) -> Generator["Future[T]", None, T]:
        if not self.done:
            yield self
        if isinstance(self._result, Exception):
            raise self._result
        return self._result


def spawn(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """It runs up to its first wait before this returns. Its error goes to whoever awaits it."""
    task: Future[T] = Future()

    def step() -> None:
        try:
            awaited: Future[Any] = coroutine.send(None)
        except StopIteration as end:
            task.settle(end.value)
        except Exception as error:
            task.settle(error)
        else:
            awaited.when_done(step)

    step()
    return task


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T | Error]:
    """Run them side by side. Each gives its result, or the `Error` that it raised."""
    results: list[T | Error] = []
    for task in [spawn(coroutine) for coroutine in coroutines]:
        try:
            results.append(await task)
        except Error as error:
            results.append(error)
    return results
