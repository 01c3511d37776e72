"""What the public classes are made with, so that a call's arguments and manual are written once.

A call checks its arguments and returns an operation or a script. `blocking` turns it into a method
that carries that out, as `mq.aio.facade.awaited` does for asyncio.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast, get_args

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


def blocking(
    call: Callable[Concatenate[Any, P], Generator[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method for a client that has `_calls`, and `_carry_out` for what they return."""

    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self._carry_out(call(self._calls, *args, **kwargs))
        return result

    return presented_as(call, method)


def presented_as(call: Callable[..., object], method: F) -> F:
    """Give a method the name, manual and arguments of its call, and the type of its result."""
    signature = inspect.signature(call)
    result = get_args(signature.return_annotation)[-1]
    functools.update_wrapper(method, call)
    method.__annotations__ = call.__annotations__ | {"return": result}
    vars(method)["__signature__"] = signature.replace(return_annotation=result)
    return method


def compiled_as(compiled: Any) -> Callable[[F], F]:
    """Put a compiled method in the place of a `def`, which gives it its signature and manual.

    The `def` never runs, so it adds no call.
    """

    def replace(declared: F) -> F:
        return cast(F, functools.update_wrapper(compiled, declared))

    return replace


def follow(script: Generator[S, Any, T], take: Callable[[S], object]) -> T:
    """Take each step of a script, and send it the step's result or throw in its exception."""
    try:
        step = next(script)
        while True:
            try:
                result = take(step)
            except BaseException as error:
                step = script.throw(error)
            else:
                step = script.send(result)
    except StopIteration as end:
        value: T = end.value
        return value
