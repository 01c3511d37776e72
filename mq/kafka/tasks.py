"""Runs coroutines on plain callbacks: one goes on at the moment that what it awaits is settled."""

from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar

from mq.protocol.errors import Error

T = TypeVar("T")


class Future(Generic[T]):
    """The first outcome counts, and later ones are ignored."""

    def __init__(self) -> None:
        self.done = False
        self._result: T
        self._error: Exception | None = None
        self._callbacks: list[Callable[[], object]] = []

    def set_result(self, result: T) -> None:
        if not self.done:
            self._result = result
            self._settle()

    def set_error(self, error: Exception) -> None:
        if not self.done:
            self._error = error
            self._settle()

    def when_done(self, callback: Callable[[], object]) -> None:
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    def __await__(self) -> Generator["Future[T]", None, T]:
        if not self.done:
            yield self
        if self._error:
            raise self._error
        return self._result

    def _settle(self) -> None:
        self.done = True
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()


def spawn(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """It runs up to its first wait before this returns. Its error goes to whoever awaits it."""
    outcome: Future[T] = Future()

    def step() -> None:
        try:
            awaited: Future[Any] = coroutine.send(None)
        except StopIteration as end:
            outcome.set_result(end.value)
        except Exception as error:
            outcome.set_error(error)
        else:
            awaited.when_done(step)

    step()
    return outcome


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T | Error]:
    """Run them side by side. Each gives its result, or the `Error` that it raised."""
    outcomes: list[T | Error] = []
    for task in [spawn(coroutine) for coroutine in coroutines]:
        try:
            outcomes.append(await task)
        except Error as error:
            outcomes.append(error)
    return outcomes
