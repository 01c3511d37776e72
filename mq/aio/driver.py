"""Runs a session on an event loop: its descriptor, its timer, and its end.

A client that is dropped, or whose `close` is cancelled, runs a last operation by itself. If the
loop ends before that does, the interpreter's exit finishes it.
"""

import asyncio
import atexit
import logging
import math
import os
import select
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from mq.aio.contexts import Contexts
from mq.aio.fast_path import Turn
from mq.client.links import Links
from mq.client.session import Operation, Session, Task
from mq.client.signals import uninterrupted
from mq.protocol.errors import ClientClosed, Error

log = logging.getLogger("mq")

T = TypeVar("T")

_CLOSED = "This client is closed. Make a new one."

_running: set["Driver"] = set()

_contexts = Contexts()


class Driver:
    def __init__(
        self, client: object, session: Session, last: Callable[[], Operation[object]] | None = None
    ) -> None:
        """Nothing that the session or `last` holds may refer to the client."""
        self.session = session
        self.turn = Turn(self._attend)
        self._name = f"mq.aio.{type(client).__name__}"
        self._last = last
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.Handle | None = None
        self._timer_at = math.inf
        self._parting: Task[None] | None = None
        self._ended: str | None = None
        self._has_ended = threading.Event()
        weakref.finalize(client, self._dropped).atexit = False

    @property
    def is_running(self) -> bool:
        return self._loop is not None and self._ended is None

    @property
    def is_unused(self) -> bool:
        return self._loop is None and self._ended is None

    def check(self) -> asyncio.AbstractEventLoop:
        """The client's loop, which must be the running one. The first call starts the client."""
        if self._ended is not None:
            raise ClientClosed(self._ended)
        loop = asyncio.get_running_loop()
        if self._loop is None:
            self._start(loop)
        elif self._loop is not loop:
            raise ClientClosed(
                f"This {self._name} belongs to the event loop that first used it. "
                "Make one in each loop, or use asyncio.run_coroutine_threadsafe."
            )
        return loop

    async def give_way(self) -> None:
        """Every call begins here, so that a loop of calls that never wait starves nothing."""
        if self.turn.is_over():
            await self.turn.give_way()

    async def run(self, operation: Operation[T]) -> T:
        """Carry out an operation. Its first step is taken before this can be cancelled."""
        done: asyncio.Future[None] = self.check().create_future()
        task = self.session.spawn(operation, partial(resolve, done))
        try:
            self.pump()
            await done
        finally:
            if not task.done:
                task.cancelled = True
                self.wake()
        return task.result()

    def pump(self) -> None:
        """Let the session act on what has happened."""
        self._turn_session()
        self._await_more()

    def wake(self) -> None:
        """Have the loop pump in its next round."""
        self._wake_at(-math.inf)

    def call_from_anywhere(self, function: Callable[[], object]) -> None:
        """Safe from any thread, signal handler or finalizer."""
        if self._loop is not None and self._ended is None:
            with suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(function)

    def run_callbacks(self) -> None:
        callbacks = self.session.callbacks
        while callbacks:
            callbacks.popleft()()

    @contextmanager
    def closing(self) -> Iterator[None]:
        """End the client after the block, or, if that is cancelled, after the last operation."""
        if self.is_running:
            self.check()
        if self._parting is not None:
            self._parting.cancelled, self._parting = True, None
        try:
            yield
        except asyncio.CancelledError:
            self._release()
            raise
        finally:
            if self._parting is None:
                self._end(_CLOSED)

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._links = Links(self.session, _contexts.take(self.session.servers))
        loop.add_reader(self._links.fileno(), self._serve)
        self._loop = loop
        _running.add(self)

    def _attend(self) -> asyncio.AbstractEventLoop:
        # After the loop was blocked, tasks run before timers: partitions may be lost by now.
        loop = self.check()
        if self.session.deadline <= time.monotonic():
            self.pump()
        return loop

    def _serve(self) -> None:
        self._turn_session()
        try:
            self.run_callbacks()
        finally:
            self._await_more()

    def _turn_session(self) -> None:
        if self._ended is not None:
            return
        try:
            uninterrupted(self._links.pump)
        except BaseException as error:
            self._end(f"This client was cut short by {error!r}. Make a new one.")
            raise
        if self._parting is not None and self._parting.done:
            self._end(_CLOSED)

    def _await_more(self) -> None:
        self._wake_at(-math.inf if self.session.callbacks else self.session.deadline)

    def _wake_at(self, deadline: float) -> None:
        loop = self._loop
        if deadline >= self._timer_at or loop is None or loop.is_closed() or self._ended:
            return
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at, delay = deadline, deadline - time.monotonic()
        self._timer = (
            loop.call_later(delay, self._ring) if delay > 0 else loop.call_soon(self._ring)
        )

    def _ring(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self._serve()

    def _release(self) -> None:
        if self.is_running and self._parting is None:
            self._parting = self.session.spawn(self._part())
            self.pump()

    def _part(self) -> Operation[None]:
        try:
            yield from self._last() if self._last else ()
        except Error as error:
            log.error("%s", error)

    def _end(self, reason: str) -> None:
        was_running, self._ended = self.is_running, self._ended or reason
        if not was_running:
            return
        assert self._loop is not None
        self._loop.remove_reader(self._links.fileno())
        if self._timer is not None:
            self._timer.cancel()
        self.session.abort(ClientClosed(reason))
        self._links.close()
        _contexts.give_back(self.session.servers)
        _running.discard(self)
        self._has_ended.set()
        self.run_callbacks()

    def _dropped(self) -> None:
        if self.is_running and self._parting is None:
            self.call_from_anywhere(self._release)
            message = f"An {self._name} was never closed. Use `async with`, or await close()."
            log.warning("%s", message)
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _finish_at_exit(self) -> None:
        assert self._loop is not None
        if self._loop.is_running():  # on a daemon thread
            self.call_from_anywhere(self._release)
            self._has_ended.wait(min(self.session.timeout, threading.TIMEOUT_MAX))
            return
        self._release()
        while self._ended is None:
            poller = select.poll()
            poller.register(self._links, select.POLLIN)
            poller.poll(min(max(self.session.deadline - time.monotonic(), 0), 1) * 1000)
            self._serve()


def resolve(future: "asyncio.Future[None]") -> None:
    """Wake whoever waits, unless it or its loop is gone."""
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(None)


_inherited: list[object] = []
"""Kept for ever: their sockets are the parent's, and not even a finalizer may touch them."""


def _after_fork() -> None:
    global _contexts
    _inherited.extend([*_running, _contexts])
    _contexts = Contexts()
    for driver in _running:
        driver._ended = "This client was in use before a fork. Make a new one in the child."
        driver.turn.end()
    _running.clear()


@atexit.register
def _at_exit() -> None:
    for driver in list(_running):
        driver._finish_at_exit()


os.register_at_fork(after_in_child=_after_fork)
