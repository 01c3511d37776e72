"""Scripts: a client's calls as generators that tell a facade what to do next.

A script runs on its caller's thread, outside the session's lock, so it may call for the user's
code. The facade sends each step's result back in, or throws its exception in.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

from mq.client.runtime.session import Operation

T = TypeVar("T")


class UserCall(NamedTuple):
    """Call the user's function with each item. The result is `None`, or the first `Raised`."""

    function: Callable[[Any], object]
    items: Iterable[Any]


class Raised(NamedTuple):
    item: Any
    error: Exception


Script = Generator[Operation[Any] | UserCall, Any, T]


def perform(operation: Operation[T]) -> Script[T]:
    result: T = yield operation
    return result


def call(function: Callable[[T], object], items: Iterable[T]) -> Script[Raised | None]:
    raised: Raised | None = yield UserCall(function, items)
    return raised
