"""The poll loop of a broker process: descriptors, ZeroMQ sockets and repeating timers."""

import select
import time
from collections.abc import Callable
from dataclasses import dataclass

from mq.protocol.wire import Buffer
from mq.transport.channel import Channel
from mq.transport.sockets import Frames, Socket

Callback = Callable[[], object]

_MESSAGES_PER_TURN = 32


@dataclass
class _Timer:
    interval: float
    due: float
    callback: Callback


class Loop:
    def __init__(self) -> None:
        self.turns = 0
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callback] = {}
        self._timers: list[_Timer] = []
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

    def every(self, seconds: float, callback: Callback) -> None:
        self._timers.append(_Timer(seconds, time.monotonic() + seconds, callback))

    def soon(self, callback: Callback) -> None:
        """Call back once in the next turn, which will not sleep."""
        self._soon[callback] = None

    def turn(self, timeout: float = 60.0) -> None:
        """Sleep until something is ready, for `timeout` seconds at most, and run its callbacks."""
        self.turns += 1
        now = time.monotonic()
        for timer in self._timers:
            timeout = min(timeout, timer.due - now)
        ready, self._soon = self._soon, {}
        for fd, _ in self._epoll.poll(0 if ready else max(timeout, 0)):
            ready[self._callbacks[fd]] = None
        for callback in ready:
            callback()
        # Timers go last: after a pause, what arrived meanwhile is heard before anything expires.
        now = time.monotonic()
        for timer in self._timers:
            if timer.due <= now:
                timer.due = now + timer.interval
                timer.callback()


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
