"""Checks of what users pass to a producer, and the settings that follow from it."""

from typing import Literal

from mq.client import arguments
from mq.client.accumulator import ProducerSettings
from mq.protocol.errors import InvalidConfig


def producer_settings(
    acks: Literal["all", 1, 0],
    linger: float,
    compression: Literal["lz4"] | None,
    buffer_bytes: int,
    serializer: object,
) -> ProducerSettings:
    if acks not in ("all", 1, 0) or isinstance(acks, bool):
        raise InvalidConfig(f"acks is 'all', 1 or 0, not {acks!r}.")
    if compression not in (None, "lz4"):
        raise InvalidConfig(f"compression is None or 'lz4', not {compression!r}.")
    if serializer is not None and not callable(serializer):
        raise InvalidConfig(f"serializer is a function such as json.dumps, not {serializer!r}.")
    return ProducerSettings(
        acks,
        arguments.seconds("linger", linger),
        compression,
        arguments.whole("buffer_bytes", buffer_bytes, 1),
    )
