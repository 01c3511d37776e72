"""A consumer's scripts where several tasks call them, and any call may be cancelled.

Whichever call meets a change of partitions tells the callback of it, even if it is cancelled
first. Until then the other calls take no further change, and hand out no record.
"""

import inspect
import math
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar

from mq.aio.cancellation import finish_first
from mq.client.consumer.core import ConsumerCore, PollRequest, PollResult, RebalanceEvent
from mq.client.consumer.deserializer import Deserializer
from mq.client.consumer.reader import TopicPartition
from mq.client.consumer.reading import Callback, Reading, RebalanceCallbacks
from mq.client.runtime.script import Script, perform
from mq.client.runtime.session import Operation

T = TypeVar("T")

_is_callback = ContextVar("is_callback", default=False)


class _Untold(NamedTuple):
    change: RebalanceEvent
    found_by: object


class AsyncConsumerCalls(Reading):
    def __init__(
        self,
        feed: ConsumerCore,
        callbacks: RebalanceCallbacks,
        deserializer: Deserializer | None,
        wake: Callable[[], object],
    ) -> None:
        super().__init__(feed, RebalanceCallbacks(*map(_whole, callbacks)), deserializer)
        self._wake = wake
        self._untold: _Untold | None = None

    def loan(self, ask: PollRequest) -> Script[PollResult | None]:
        while self._untold and not _is_callback.get():
            yield from perform(self._told())
        return (yield from super().loan(ask))

    def _settled(self, operation: Operation[T], refresh: bool = False) -> Script[T]:
        # A callback may be waiting for the task that makes this call.
        return perform(operation) if self._untold else super()._settled(operation, refresh)

    def _through_changes(self, attempt: Callable[[], Operation[T | RebalanceEvent]]) -> Script[T]:
        try:
            return (yield from super()._through_changes(partial(self._between_changes, attempt)))
        except CancelledError:
            if self._untold and self._untold.found_by is attempt:
                yield from self._announce(self._untold.change)
            raise

    def _announce(self, change: RebalanceEvent) -> Script[None]:
        try:
            yield from super()._announce(change)
        finally:
            self._untold = None
            self._wake()

    def _between_changes(self, attempt: Callable[[], Operation[T]]) -> Operation[T]:
        with closing(attempt()) as operation:
            while True:
                yield from self._told()
                try:
                    wake_at = next(operation)
                except StopIteration as end:
                    result: T = end.value
                    if isinstance(result, RebalanceEvent):
                        self._untold = _Untold(result, attempt)
                    return result
                yield wake_at

    def _told(self) -> Operation[None]:
        while self._untold:
            yield math.inf


def _whole(callback: Callback) -> Callback:
    """The callback, run to its end whatever becomes of the call that it interrupts."""
    if callback is None:
        return None

    def call(partitions: set[TopicPartition]) -> Awaitable[None] | None:
        result = callback(partitions)
        return finish_first(_as_callback(result)) if inspect.isawaitable(result) else None

    return call


async def _as_callback(work: Awaitable[object]) -> None:
    _is_callback.set(True)
    await work
