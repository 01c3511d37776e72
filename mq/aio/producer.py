"""`Producer` and its `Transaction`, for asyncio."""

import asyncio
import inspect
import logging
import math
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

from mq.aio.consumer import Consumer
from mq.aio.driver import Driver
from mq.aio.facade import follow
from mq.aio.fast_path import AsyncAppender, Delivery
from mq.aio.waiting_sends import WaitingSends
from mq.client import arguments
from mq.client.arguments import Credentials, Duration, Servers, wait_seconds
from mq.client.consumer.calls import transactional_offsets_of
from mq.client.producer.accumulator import RecordAccumulator
from mq.client.producer.arguments import Field, K, V, producer_settings, transaction_settings
from mq.client.producer.sender import Sender
from mq.client.producer.transactions import (
    TransactionScript,
    TransactionStep,
    TransactionSteps,
    Transactor,
)
from mq.client.runtime import shutdown
from mq.client.runtime.facade import compiled_as
from mq.client.runtime.session import Operation
from mq.protocol.errors import DeliveryError, InvalidConfig, TransactionAborted

log = logging.getLogger("mq")

T = TypeVar("T")

_CANCELLED = (
    "A transaction was cancelled as it was being committed, so it may be committed all the same. "
    "`await transaction.committed()` tells, and its consumer goes on from the right place."
)


def _refuse_to_block(operation: object) -> None:
    raise InvalidConfig("This delivery is not done yet. Await it: `receipt = await delivery`.")


class DeliveryCallbacks:
    """Runs the callbacks of the compiled `Delivery`, and keeps the tasks of the async ones."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._callbacks: set[asyncio.Future[Any]] = set()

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
        except asyncio.CancelledError:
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
        except asyncio.CancelledError as cancellation:
            cancellation.add_note(_CANCELLED)
            log.warning(_CANCELLED)
            raise

    def _abort(self) -> TransactionSteps[None]:
        # Left waiting, they would go out with the next transaction.
        self._waiting.withdraw(TransactionAborted.because("Its block raised."))
        yield from self._script.abort()

    def _take(self, step: TransactionStep) -> Awaitable[Any]:
        return (self._consumer if step.on_consumer else self._producer).run(step.operation)


class Producer(AsyncAppender[K, V]):
    """`mq.Producer` for asyncio. Any number of tasks of one loop may share it.

    `await send()` queues a record and returns its `Delivery`; awaiting that confirms it. Cancelling
    either withdraws nothing, and an error that is then left unseen comes from `flush` or `close`.
    """

    def __init__(
        self,
        servers: Servers = None,
        *,
        acks: Literal["all", 1, 0] = "all",
        linger: Duration = 0.005,
        compression: Literal["lz4"] | None = None,
        buffer_bytes: int = 64 << 20,
        serializer: Callable[[V], Field] | None = None,
        key_serializer: Callable[[K], Field] | None = None,
        transactional_id: str | None = None,
        transaction_timeout: Duration = 60.0,
        timeout: Duration = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        settings = producer_settings(
            acks,
            linger,
            compression,
            buffer_bytes,
            serializer=serializer,
            key_serializer=key_serializer,
        )
        transactions = transaction_settings(transactional_id, transaction_timeout, settings)
        session = arguments.new_session(servers, timeout, credentials, transport)
        run = _refuse_to_block
        transactor = Transactor(session, settings, transactions, run) if transactions else None
        accumulator = (transactor or Sender(session, settings, run)).accumulator

        def drain() -> Operation[None]:
            waiting.close()
            yield from waiting.emptied(math.inf)
            yield from (transactor or accumulator).close()

        def last() -> Operation[None]:
            yield from drain()
            shutdown.abandon(accumulator.failures, session)

        self._transactor, self._accumulator, self._drain = transactor, accumulator, drain
        driver = self._driver = Driver(
            self, session, last, lambda seconds: _flush(waiting, accumulator, seconds)
        )
        shutdown.producers.add(accumulator.failures)
        weakref.finalize(self, _abandon_if_ended, driver, accumulator).atexit = False
        waiting = self._waiting = WaitingSends(driver, accumulator)
        self._deliveries = DeliveryCallbacks(driver)
        super().__init__(serializer, key_serializer, waiting, driver, self._deliveries.call)

    @compiled_as(AsyncAppender.send)
    async def send(
        self,
        topic: str,
        value: V | None,
        key: K | None = None,
        *,
        headers: Mapping[str, Field] | Iterable[tuple[str, Field]] | None = None,
        partition: int | None = None,
        timestamp: int | datetime | None = None,
    ) -> Delivery:
        """Queue a copy of one record, and return its `Delivery`.

        It waits only for a new topic, or for room in the buffer. The record goes to `partition`,
        or else to its key's, or else to any. `timestamp` is a `datetime` or milliseconds.
        `UnknownTopic`, `MessageTooLarge` and `MissingKey` are raised here, and any later error by
        the delivery.
        """
        raise NotImplementedError  # The body is in fast_path.pyx.

    @compiled_as(AsyncAppender.send_many)
    async def send_many(
        self, topic: str, values: Iterable[V | None], keys: Iterable[K | None] | None = None
    ) -> Delivery:
        """Queue a record for each value, and return one `Delivery` for them all."""
        raise NotImplementedError

    async def flush(self, timeout: Duration | None = None) -> None:
        """Wait for everything sent so far, and for its callbacks.

        Raises `DeliveryError` if a send failed whose error the caller has not seen.
        """
        seconds = wait_seconds(timeout)
        await self._driver.give_way()
        await self._driver.run(_flush(self._waiting, self._accumulator, seconds))
        await self._deliveries.await_callbacks()
        self._accumulator.failures.raise_any()

    def transaction(self, consumer: Consumer[Any, Any] | None = None) -> Transaction:
        """An `async with` block whose sends, from any task, are committed together or not at all.

        It is `mq.Producer.transaction` otherwise. Cancelling the block aborts; a commit that has
        been asked for goes on, and `Transaction.committed` tells how it ended.
        """
        script = TransactionScript(self._transactor, transactional_offsets_of(consumer, Consumer))
        return Transaction(script, self._waiting, self._driver, (consumer or self)._driver)

    def transports(self) -> frozenset[str]:
        """How records last went to each shard: "tcp", "shm" (shared memory), both or neither."""
        return self._driver.session.transports

    async def close(self) -> None:
        """Flush, and release the connections. It raises as `flush` does.

        If it is cancelled the flush goes on, and failures are logged. Await it again to see them.
        """
        await self._close()
        self._accumulator.failures.raise_any()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.close()
        else:
            await self._close()
            shutdown.log_beside(error, self._accumulator.failures)

    async def _close(self) -> None:
        with self._driver.closing():
            if self._driver.is_running:
                await self._driver.run(self._drain())
                await self._deliveries.await_callbacks()


def _abandon_if_ended(driver: Driver, accumulator: RecordAccumulator) -> None:
    if not driver.is_running:
        shutdown.abandon(accumulator.failures, driver.session)


def _flush(
    waiting: WaitingSends, accumulator: RecordAccumulator, timeout: float
) -> Operation[None]:
    yield from accumulator.flush((yield from waiting.emptied(timeout)))
