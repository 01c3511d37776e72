"""Async methods made from the calls that the blocking clients have too."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

from mq.client.facade import presented_as

P = ParamSpec("P")
T = TypeVar("T")


def awaited(
    call: Callable[Concatenate[Any, P], Generator[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """A method for a client that has `_calls`, and an async `_carry_out` for what they return."""

    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._carry_out(call(self._calls, *args, **kwargs))
        return result

    return presented_as(call, method)
