"""Runs a session on an event loop: its start and its end. turns.pyx takes its turns.

A client that is dropped, or whose `close` is cancelled, runs a last operation by itself.
`asyncio.run` waits for that, and for the sends of a producer that is still open. What a loop
leaves unfinished all the same, the end of the process finishes.
"""

import asyncio
import logging
import math
import os
import time
import warnings
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from mq.aio.contexts import Contexts
from mq.aio.fast_path import TimeSlice
from mq.aio.turns import CLOSED, LoopTurns, resolve
from mq.client.net.connections import Connections
from mq.client.runtime import green_threads, shutdown
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import ClientClosed, Error, TimedOut

log = logging.getLogger("mq")

T = TypeVar("T")

_POLL_SECONDS = 0.005
_LOOP_GRACE_SECONDS = 5.0

_contexts = Contexts()


class Driver(LoopTurns):
    """Only its loop's thread takes turns, until the loop has stopped and the process is exiting.

    Other threads reach it through `call_from_anywhere`.
    """

    def __init__(
        self,
        client: object,
        session: Session,
        last: Callable[[], Operation[object]] | None = None,
        flush: Callable[[float], Operation[None]] | None = None,
    ) -> None:
        """Nothing that the session, `last` or `flush` holds may refer to the client."""
        super().__init__(session)
        self.turn = TimeSlice(self._begin_time_slice)
        self._name = f"mq.aio.{type(client).__name__}"
        self._last = last
        self._flush = flush
        self._loop_end: AsyncGenerator[None, None] | None = None
        weakref.finalize(client, self._dropped).atexit = False

    @property
    def is_running(self) -> bool:
        return self._loop is not None and self._ended is None

    @property
    def is_unused(self) -> bool:
        return self._loop is None and self._ended is None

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

    def call_from_anywhere(self, function: Callable[[], object]) -> None:
        """Safe from any thread, signal handler or finalizer."""
        if self._loop is not None and self._ended is None:
            with suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(function)

    @contextmanager
    def closing(self) -> Iterator[None]:
        """End the client after the block, or, if that is cancelled, after the last operation."""
        if self.is_running:
            self.check()
        if self._last_task is not None:
            self._last_task.cancelled, self._last_task = True, None
        try:
            yield
        except asyncio.CancelledError:
            self._release()
            raise
        finally:
            if self._last_task is None:
                self._end(CLOSED)

    def flush_at_exit(self, timeout: float) -> None:
        if self._flush and self.is_running:
            task = self.session.spawn(self._flush(timeout))
            self._block_until(self.pump, lambda: task.done)
            task.result()

    def close_at_exit(self) -> None:
        self._block_until(self._release, lambda: self not in shutdown.clients)

    def disown(self) -> None:
        self._ended = "This client was in use before a fork. Make a new one in the child."
        self.turn.end()

    def _start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._join_loop(loop, Connections(self.session, _contexts.take(self.session.servers)))
        shutdown.register(self)
        # A loop closes its asynchronous generators last, and has no other hook for its end.
        self._loop_end = self._await_loop_end()
        _step(self._loop_end.asend(None))

    async def _await_loop_end(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self.is_running:
                await self._finish_with_loop()

    async def _finish_with_loop(self) -> None:
        self._loop_end = None
        await asyncio.sleep(0)  # The program's own generators may send as they close.
        with suppress(ClientClosed):
            if self._flush:
                await self.run(self._flush(math.inf))
            await self.run(self._await_last_task())

    def _await_last_task(self) -> Operation[None]:
        while self._last_task is not None:
            yield math.inf

    def _release(self) -> None:
        if self.is_running and self._last_task is None:
            self._last_task = self.session.spawn(self._run_last())
            self.pump()

    def _run_last(self) -> Operation[None]:
        try:
            yield from self._last() if self._last else ()
        except Error as error:
            self.session.log(logging.ERROR, "%s", error)

    def _end(self, reason: str) -> None:
        was_running, self._ended = self.is_running, self._ended or reason
        if not was_running:
            return
        self._leave_loop()
        self.session.abort(ClientClosed(reason))
        self._connections.close()
        _contexts.give_back(self.session.servers)
        shutdown.clients.discard(self)
        if self._loop_end is not None:
            _step(self._loop_end.aclose())
        self.run_callbacks()

    def _dropped(self) -> None:
        if self.is_running and self._last_task is None:
            self.call_from_anywhere(self._release)
            message = f"An {self._name} was never closed. Use `async with`, or await close()."
            log.warning("%s", message)
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _block_until(self, begin: Callable[[], object], is_over: Callable[[], bool]) -> None:
        """Block until it is over. The loop has stopped, or is this thread's, or is another's."""
        loop = self._loop
        assert loop is not None
        if loop.is_running() and loop is not asyncio._get_running_loop():
            self.call_from_anywhere(begin)
            deadline = time.monotonic() + self.session.timeout + _LOOP_GRACE_SECONDS
            while loop.is_running() and not is_over():
                if time.monotonic() > deadline:
                    raise TimedOut(f"The event loop of an {self._name} is blocked.")
                time.sleep(_POLL_SECONDS)
        if not is_over():
            begin()
        while not is_over() and self._ended is None:
            seconds = min(max(self.session.deadline - time.monotonic(), 0), 1)
            green_threads.poller(self._connections.fileno())(seconds * 1000)
            self._serve()
        if not loop.is_running():
            self.run_callbacks()


def _step(awaitable: Awaitable[None]) -> None:
    """Run what is known not to wait."""
    next(awaitable.__await__(), None)


_inherited: list[Contexts] = []
"""Kept for ever: their sockets are the parent's, and not even a finalizer may touch them."""


def _after_fork() -> None:
    global _contexts
    _inherited.append(_contexts)
    _contexts = Contexts()


os.register_at_fork(after_in_child=_after_fork)
