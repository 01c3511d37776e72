"""`Consumer`: reading records, for asyncio. It follows the same scripts as the blocking one."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self, TypeVar

from mq.aio.consumer_calls import AsyncConsumerCalls
from mq.aio.driver import Driver
from mq.aio.facade import awaited, follow
from mq.aio.fast_path import RecordIterator
from mq.client.arguments import Duration
from mq.client.consumer import arguments as checked
from mq.client.consumer.api import ConsumerBase, K, V
from mq.client.consumer.arguments import ErrorTypes
from mq.client.consumer.calls import ConsumerCalls, RebalanceCallbacks
from mq.client.consumer.deserializer import AnyRecord, Deserializer
from mq.client.consumer.retry import HandlerLoop
from mq.client.runtime.script import Raised, Script, UserCall
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import InvalidConfig
from mq.records import Record

T = TypeVar("T")


class Consumer(ConsumerBase[K, V]):
    """`mq.Consumer` for asyncio. One task reads, and any may make the other calls.

    A read that is cancelled returns no record and skips none. Handlers and callbacks may be
    async. Heartbeats run on the loop, so code that blocks it for `session_timeout` loses the
    group's partitions.
    """

    _check_function = staticmethod(checked.check_function)

    def _attach(
        self, session: Session, callbacks: RebalanceCallbacks, deserializer: Deserializer | None
    ) -> None:
        core = self._core

        def last() -> Operation[None]:
            yield from core.begin_close(finished=False)
            yield from core.finish_close()

        self._driver = Driver(self, session, last)
        self._calls = AsyncConsumerCalls(core, callbacks, deserializer, self._driver.wake)
        self._is_reading = False

    commit = awaited(ConsumerCalls.commit)
    seek = awaited(ConsumerCalls.seek)
    rewind = awaited(ConsumerCalls.rewind)
    position = awaited(ConsumerCalls.position)
    assignment = awaited(ConsumerCalls.assignment)
    caught_up = awaited(ConsumerCalls.caught_up)
    pause = awaited(ConsumerCalls.pause)
    resume = awaited(ConsumerCalls.resume)

    def __aiter__(self) -> AsyncIterator[Record[K, V]]:
        if self._calls.deserializer:
            return self
        records: AsyncIterator[AnyRecord] = RecordIterator(
            self._driver.turn, self._core.unfinished, lambda: self._read(self._calls.cursor())
        )
        return records

    async def __anext__(self) -> Record[K, V]:
        if (deserializer := self._calls.deserializer) is None:
            return await anext(aiter(self))
        unfinished, turn = self._core.unfinished, self._driver.turn
        if turn.is_over():
            unfinished.accept()
            await turn.give_way()
        record = deserializer.try_next(unfinished)
        if record := record or await self._read(self._calls.deserialized(deserializer)):
            return record
        raise StopAsyncIteration

    async def poll(
        self, timeout: Duration | None = 1.0, max_records: int | None = None
    ) -> list[Record[K, V]]:
        """The records that have come, after waiting `timeout` seconds at most for the first."""
        return await self._read(self._calls.poll(timeout, max_records))

    def batches(self, size: int = 500, wait: Duration = 1.0) -> AsyncIterator[list[Record[K, V]]]:
        """Lists of 1 to `size` records. A list waits `wait` seconds at most to fill."""
        gather = self._calls.batches(size, wait)
        return _Batches(lambda: self._read(gather()))

    async def run(
        self,
        handler: Callable[[Record[K, V]], object],
        *,
        retries: int = 3,
        backoff: Duration = 0.1,
        max_backoff: Duration = 30.0,
        transient: ErrorTypes = (),
        dead_letter: str | None = None,
    ) -> None:
        """Call `handler(record)` for each record and await its result, until `stop` or `until`.

        Retries and dead letters are those of `mq.Consumer.run`. Cancelling this cancels the
        handler, whose record stays uncommitted and is the next to be returned.
        """
        self._check_function("The handler", handler)
        policy = checked.retry_policy(retries, backoff, max_backoff, transient, dead_letter)
        await self._read(HandlerLoop(self._calls, self._dead_letters, handler, policy).run())

    def stop(self) -> None:
        """End iteration, `run` and their waits. Safe from any thread or signal handler."""
        self._core.stop()
        self._driver.call_from_anywhere(self._driver.pump)

    async def close(self) -> None:
        """Commit what is done, and leave the group. The records last returned are not done.

        If it is cancelled it goes on by itself, and logs a failure.
        """
        await self._close(finished=False, quietly=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Another task's `run` may be halfway through its record.
        finished = kind is None and not self._is_reading
        await self._close(finished, quietly=kind is not None)

    async def _close(self, finished: bool, quietly: bool) -> None:
        with self._driver.closing():
            if self._driver.is_running:
                await follow(self._calls.close(finished, quietly), self._take)

    async def _read(self, script: Script[T]) -> T:
        # A second reader would mark the first one's records as done.
        if self._is_reading:
            raise InvalidConfig(
                "This consumer is being read already. Read it from one task, and not from its "
                "handler or callbacks; give other tasks consumers of their own, in one group."
            )
        self._driver.check()
        self._is_reading = True
        try:
            return await self._carry_out(script)
        finally:
            self._is_reading = False

    async def _carry_out(self, script: Script[T]) -> T:
        await self._driver.give_way()
        return await follow(script, self._take)

    def _take(self, step: Operation[Any] | UserCall) -> Awaitable[object]:
        return self._call(step) if isinstance(step, UserCall) else self._driver.run(step)

    async def _call(self, call: UserCall) -> Raised | None:
        function, turn = call.function, self._driver.turn
        for item in call.items:
            try:
                result = function(item)
                if result is not None and inspect.isawaitable(result):
                    await result
            except Exception as error:
                return Raised(item, error)
            if isinstance(item, Record) and turn.is_over():
                self._core.unfinished.accept()
                await turn.give_way()
        return None


class _Batches:
    """Not a generator, which one cancelled wait would end for good."""

    def __init__(self, gather: Callable[[], Awaitable[list[AnyRecord]]]) -> None:
        self._gather = gather

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[AnyRecord]:
        if records := await self._gather():
            return records
        raise StopAsyncIteration
