"""Coroutines for a process's loop.

They need no scheduler: a coroutine goes on at the moment that the `Future` it awaits is settled,
within the callback that settled it.
"""

from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar

from mq.protocol.errors import Error

T = TypeVar("T")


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
