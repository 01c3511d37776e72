"""Checks of what users pass to a producer, and the settings that follow from it."""

from typing import TYPE_CHECKING, Literal, TypeVar

from mq.client import arguments
from mq.client.arguments import Duration
from mq.client.producer.accumulator import ProducerSettings
from mq.client.producer.transactions import TransactionSettings
from mq.protocol.errors import InvalidConfig
from mq.protocol.transactions import TRANSACTION_TIMEOUT_MS
from mq.protocol.wire import Buffer

Field = Buffer | str | None
"""A key or value as `send` takes it, or as a serializer gives it."""

if TYPE_CHECKING:
    import typing_extensions

    K = typing_extensions.TypeVar("K", contravariant=True, default=typing_extensions.Buffer | str)
    V = typing_extensions.TypeVar("V", contravariant=True, default=typing_extensions.Buffer | str)
else:  # `typing` has defaults from Python 3.13 on.
    K, V = TypeVar("K"), TypeVar("V")


def producer_settings(
    acks: Literal["all", 1, 0],
    linger: Duration,
    compression: Literal["lz4"] | None,
    buffer_bytes: int,
    **serializers: object,
) -> ProducerSettings:
    if acks not in ("all", 1, 0) or isinstance(acks, bool):
        raise InvalidConfig(f"acks is 'all', 1 or 0, not {acks!r}.")
    if compression not in (None, "lz4"):
        raise InvalidConfig(f"compression is None or 'lz4', not {compression!r}.")
    for name, function in serializers.items():
        if function is not None and not callable(function):
            raise InvalidConfig(f"{name} is a function such as json.dumps, not {function!r}.")
    return ProducerSettings(
        acks,
        arguments.seconds("linger", linger),
        compression,
        arguments.whole("buffer_bytes", buffer_bytes, 1),
    )


def transaction_settings(
    transactional_id: str | None, timeout: Duration, sending: ProducerSettings
) -> TransactionSettings | None:
    timeout = arguments.seconds_within("transaction_timeout", timeout, TRANSACTION_TIMEOUT_MS)
    if transactional_id is None:
        return None
    if sending.acks != "all":
        raise InvalidConfig(
            f"With acks={sending.acks} a committed record could be lost. Leave out `acks`, or "
            "the transactional_id."
        )
    return TransactionSettings(arguments.group_name(transactional_id, "transactional_id"), timeout)
