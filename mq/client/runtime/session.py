"""One client's whole state, without I/O: events and the time go in, effects come out.

A *turn* is one round of the driver's duties, which are, in order:

1. Report what has happened: `connected`, `disconnected`, `refused` and `received`.
2. Call `advance`. It steps each operation, then each part, and returns the effects.
3. Carry out the effects, and report a request that could not be sent as `unsent`.
4. Have the `callbacks` run, in order and outside any lock.
5. Take the next turn at `deadline` at the latest. After the last one, call `abort`.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import partial
from random import Random
from typing import Any, Generic, Literal, Protocol, TypeVar

from mq.client.net.metadata import MetadataCache
from mq.client.net.requests import Effect, Requests
from mq.protocol.errors import Error
from mq.protocol.wire import Buffer
from mq.transport.address import Address
from mq.transport.keys import Key

log = logging.getLogger("mq")

T = TypeVar("T")

Transport = Literal["auto", "tcp", "shm"]

Operation = Generator[float, None, T]
"""A call that takes time. It is resumed after every event, and by the time that it yields."""


class Task(Generic[T]):
    """An operation that a session is running."""

    __slots__ = ("_error", "_on_done", "_operation", "_value", "cancelled", "done")
    _value: T

    def __init__(self, operation: Operation[T], on_done: Callable[[], object] | None) -> None:
        self.done = False
        self.cancelled = False
        """Set this, from any thread, to have the operation dropped at its next step."""

        self._operation = operation
        self._on_done = on_done
        self._error: Error | None = None

    def result(self) -> T:
        assert self.done
        if self._error is not None:
            raise self._error
        return self._value

    def step(self) -> float:
        if self.cancelled:
            self._operation.close()
            self.done = True
            return math.inf
        try:
            return next(self._operation)
        except StopIteration as stop:
            self._value = stop.value
            self.end(None)
        except Error as error:
            self.end(error.with_traceback(None))
        return math.inf

    def end(self, error: Error | None) -> None:
        self._error = error
        self.done = True
        if self._on_done is not None:
            self._on_done()


class Part(Protocol):
    """A state machine that lives as long as its session."""

    def advance(self) -> float:
        """Act on what has happened, and say by when to be called again."""

    def abort(self, error: Error) -> None:
        """The session is over."""


class Session:
    """Any thread may fill it with operations (`spawn`). Turns drain them, on one thread at a time.

    Turns fill `callbacks`, which the driver's callback thread, or the event loop, drains.
    """

    def __init__(self, servers: Sequence[Address], timeout: float, random: Random) -> None:
        self.servers = frozenset(servers)
        self.timeout = timeout
        self.random = random
        self.key: Key | None = None
        self.transport: Transport = "tcp"
        self.transports: frozenset[str] = frozenset()
        """Those in use for records, where `transport` is what the user asked for."""

        self.requests = Requests()
        self.metadata = MetadataCache(self.requests, servers, random)
        self.parts: list[Part] = []
        self.callbacks: deque[Callable[[], object]] = deque()
        """The user's code, for the driver to run in order and outside any lock."""

        self.deadline = -math.inf
        self._tasks: deque[Task[Any]] = deque()

    @property
    def now(self) -> float:
        return self.requests.now

    def spawn(
        self, operation: Operation[T], on_done: Callable[[], object] | None = None
    ) -> Task[T]:
        """Run an operation from the next `advance` on. Any thread may call this."""
        task = Task(operation, on_done)
        self._tasks.append(task)
        self.again()
        return task

    def log(self, level: int, message: str, *values: object) -> None:
        """Log from within the session. A handler is the user's code, so it is a callback too."""
        self.callbacks.append(partial(log.log, level, message, *values))

    def again(self) -> None:
        """Have `advance` called again at once: something that others may wait for has changed."""
        self.deadline = -math.inf

    def connected(self, address: Address, now: float) -> None:
        self.requests.now = now
        self.requests.connected.add(address)
        self.requests.refusals.forget(address)
        self.metadata.connected(address)

    def disconnected(self, address: Address, now: float) -> None:
        self.requests.now = now
        if address in self.requests.connected:
            self.requests.disconnected(address)
            self.metadata.request_update()

    def refused(self, address: Address, error: Error, now: float) -> None:
        """The node turned the handshake down. A later `Connect` tries again."""
        self.requests.now = now
        self.requests.refusals.add(address, error, now)
        self.metadata.request_update()

    def received(self, address: Address, frames: Sequence[Buffer], now: float) -> None:
        self.requests.now = now
        self.requests.received(address, frames)

    def unsent(self, request_id: int, now: float) -> None:
        self.requests.now = now
        self.requests.unsent(request_id)
        self.again()

    def advance(self, now: float) -> list[Effect]:
        requests, metadata, tasks = self.requests, self.metadata, self._tasks
        requests.now = now
        self.deadline = deadline = math.inf
        if now >= requests.check_at and requests.check():
            metadata.request_update()
        for _ in range(len(tasks)):
            deadline = min(deadline, tasks[0].step())
            if tasks[0].done:
                tasks.popleft()
            else:
                tasks.rotate(-1)
        for part in self.parts:
            deadline = min(deadline, part.advance())
        if now >= metadata.poll_at:
            metadata.poll()
        self.deadline = min(self.deadline, deadline, requests.check_at, metadata.poll_at)
        effects, requests.effects = requests.effects, []
        return effects

    def abort(self, error: Error) -> None:
        """Fail whatever is unfinished. The session is of no use afterwards."""
        while self._tasks:
            task = self._tasks.popleft()
            if not task.done:
                task.end(error)
        for part in self.parts:
            part.abort(error)
