"""Checks of what users pass to a producer, and the settings that follow from it."""

from typing import Literal

from mq.client import arguments
from mq.client.accumulator import ProducerSettings
from mq.client.arguments import Duration
from mq.client.transaction.transactor import TransactionSettings
from mq.protocol.errors import InvalidConfig
from mq.protocol.transactions import TRANSACTION_TIMEOUT_MS


def producer_settings(
    acks: Literal["all", 1, 0],
    linger: Duration,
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
