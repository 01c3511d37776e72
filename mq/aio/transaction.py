"""`Transaction`: the `async with` block. It follows the same scripts as the blocking one."""

import logging
import math
from asyncio import CancelledError
from collections.abc import Awaitable
from types import TracebackType
from typing import Any, Self

from mq.aio.driver import Driver
from mq.aio.facade import follow
from mq.aio.waiting_sends import WaitingSends
from mq.client.arguments import Duration, wait_seconds
from mq.client.producer.transactions import (
    TransactionScript,
    TransactionStep,
    TransactionSteps,
)
from mq.protocol.errors import DeliveryError, TransactionAborted

log = logging.getLogger("mq")

_CANCELLED = (
    "A transaction was cancelled as it was being committed, so it may be committed all the same. "
    "`await transaction.committed()` tells, and its consumer goes on from the right place."
)


class Transaction:
    """What `Producer.transaction` returns, for one `async with` block."""

    def __init__(
        self, script: TransactionScript, waiting: WaitingSends, producer: Driver, consumer: Driver
    ) -> None:
        self._script = script
        self._waiting = waiting
        self._producer = producer
        self._consumer = consumer

    async def committed(self, timeout: Duration | None = None) -> bool:
        """After the block, wait for its outcome. That settles `CommitUnknown` and cancellation."""
        return await self._producer.run(self._script.is_committed(wait_seconds(timeout)))

    async def __aenter__(self) -> Self:
        self._consumer.check()
        try:
            await self._producer.give_way()
        except CancelledError:
            await follow(self._script.cancel_entry(), self._take)
            raise
        await follow(self._script.enter(), self._take)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await follow(self._commit() if kind is None else self._abort(), self._take)

    def _commit(self) -> TransactionSteps[None]:
        """Sends that were cancelled as they waited for the buffer are part of it too."""
        try:
            yield TransactionStep(self._waiting.emptied(math.inf))
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._abort()
            raise
        try:
            self._waiting.accumulator.failures.raise_any()
        except DeliveryError as error:
            self._script.fail(error.failures[0])
        try:
            yield from self._script.commit()
        except CancelledError as cancellation:
            cancellation.add_note(_CANCELLED)
            log.warning(_CANCELLED)
            raise

    def _abort(self) -> TransactionSteps[None]:
        # Left waiting, they would go out with the next transaction.
        self._waiting.withdraw(TransactionAborted.because("Its block raised."))
        yield from self._script.abort()

    def _take(self, step: TransactionStep) -> Awaitable[Any]:
        return (self._consumer if step.on_consumer else self._producer).run(step.operation)
