"""Telling the errors that a handler meets because of its program from those of its record.

Such an error would come with every record, so to retry and dead-letter would empty the topic into
the dead letters.
"""

import traceback
from collections.abc import Iterator

from mq.protocol import errors

_MISUSES = (
    errors.InvalidConfig,
    errors.ClientClosed,
    errors.Fenced,
    errors.Unauthorized,
    errors.UnknownTopic,
    errors.UnknownGroup,
    errors.UnsupportedVersion,
    errors.InvalidRequest,
)
_CALLERS = (
    *("mq.client.consumer.api", "mq.aio.consumer", "mq.client.consumer.deserializer"),
    "mq.client.producer.append.Appender._send",
)
"""A compiled function of the user's has no frame, so what it raises seems to come from these
modules and functions."""


def is_misuse(error: BaseException, transient: tuple[type[Exception], ...]) -> bool:
    """A kind that the user lists by name as `transient` is expected to pass."""
    expected = tuple(kind for kind in transient if issubclass(kind, _MISUSES))
    return any(
        _is_wrong_type(each) or (isinstance(each, _MISUSES) and not isinstance(each, expected))
        for each in _with_causes(error)
    )


def _is_wrong_type(error: BaseException) -> bool:
    """Whether it was the SDK that refused an argument."""
    if not isinstance(error, TypeError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return False
    module, function = str(frames[-1].f_globals.get("__name__")), frames[-1].f_code.co_name
    return module.startswith("mq.") and module not in _CALLERS and function not in _CALLERS


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        yield each
        if each.__cause__ is not None:
            waiting.append(each.__cause__)
        if isinstance(each, BaseExceptionGroup):
            waiting += each.exceptions
        elif isinstance(each, errors.DeliveryError):
            waiting += each.failures
