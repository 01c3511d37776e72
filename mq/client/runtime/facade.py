"""Public methods made from calls, so that each call's arguments and manual are written once.

A call checks its arguments and returns what is to be carried out: an operation or a script.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar, get_args

P = ParamSpec("P")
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
