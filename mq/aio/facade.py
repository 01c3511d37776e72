"""Awaiting the calls and scripts that the blocking clients have too."""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar

from mq.client.runtime.facade import presented_as

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def awaited(
    call: Callable[Concatenate[Any, P], Generator[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """A method for a client that has `_calls`, and an async `_carry_out` for what they return."""

    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._carry_out(call(self._calls, *args, **kwargs))
        return result

    return presented_as(call, method)


async def follow(script: Generator[S, Any, T], take: Callable[[S], Awaitable[object]]) -> T:
    """Take each step, and give the script its result or its exception, a cancellation included."""
    try:
        step = next(script)
        while True:
            try:
                result = await take(step)
            except GeneratorExit:
                raise
            except BaseException as error:
                step = script.throw(error)
            else:
                step = script.send(result)
    except StopIteration as end:
        value: T = end.value
        return value
