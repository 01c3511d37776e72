"""Waiting for deliveries, and running their callbacks."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from mq.aio.driver import Driver, resolve
from mq.client.producer.accumulator import RecordAccumulator
from mq.client.producer.delivery import Delivery, Receipt
from mq.protocol.errors import InvalidConfig

log = logging.getLogger("mq")

T = TypeVar("T")


def refuse_to_block(operation: object) -> None:
    raise InvalidConfig("This delivery is not done yet. Await it: `receipt = await delivery`.")


class DeliveryWaiter:
    def __init__(self, driver: Driver, accumulator: RecordAccumulator) -> None:
        self._driver = driver
        self._accumulator = accumulator
        self._callbacks: set[asyncio.Future[Any]] = set()

    async def wait(self, delivery: Delivery) -> Receipt:
        if not delivery.done():
            done: asyncio.Future[None] = self._driver.check().create_future()
            delivery.add_done_callback(lambda _: resolve(done))
            self._accumulator.result_waiters += 1
            if self._accumulator.has_open_batches:
                self._driver.wake()
            try:
                await done
            finally:
                self._accumulator.result_waiters -= 1
        return delivery.result()

    def call(self, callback: Callable[[T], object], delivery: T) -> None:
        result = callback(delivery)
        if result is not None and inspect.iscoroutine(result):
            task = asyncio.create_task(result)
            self._callbacks.add(task)
            task.add_done_callback(self._forget)

    async def await_callbacks(self) -> None:
        """Wait, for the timeout at most, until the callbacks now due have run."""
        self._driver.run_callbacks()
        if self._callbacks and asyncio.current_task() not in self._callbacks:
            await asyncio.wait(self._callbacks, timeout=self._driver.session.timeout)

    def _forget(self, task: "asyncio.Future[Any]") -> None:
        self._callbacks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A delivery's callback raised.", exc_info=error)
