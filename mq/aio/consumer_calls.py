"""The consumer's calls under asyncio, where several tasks make them and any may be cancelled.

The call that gets a `RebalanceEvent` runs its callback, even if it is cancelled first. Until the
callback is over, the other calls take no further event and return no record.
"""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import closing
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, TypeVar

from mq.client.consumer.calls import Callback, ConsumerCalls, RebalanceCallbacks
from mq.client.consumer.core import ConsumerCore, RebalanceEvent
from mq.client.consumer.deserializer import Deserializer
from mq.client.consumer.partition import TopicPartition
from mq.client.consumer.poller import PollRequest, PollResult
from mq.client.runtime.script import Script, perform
from mq.client.runtime.session import Operation

log = logging.getLogger("mq")

T = TypeVar("T")

_is_callback = ContextVar("is_callback", default=False)


class _PendingEvent(NamedTuple):
    event: RebalanceEvent
    found_by: object


class AsyncConsumerCalls(ConsumerCalls):
    def __init__(
        self,
        core: ConsumerCore,
        callbacks: RebalanceCallbacks,
        deserializer: Deserializer | None,
        wake: Callable[[], object],
    ) -> None:
        super().__init__(core, RebalanceCallbacks(*map(_shielded, callbacks)), deserializer)
        self._wake = wake
        self._pending_event: _PendingEvent | None = None

    def poll_cursors(self, request: PollRequest) -> Script[PollResult | None]:
        while self._pending_event and not _is_callback.get():
            yield from perform(self._await_callback())
        return (yield from super().poll_cursors(request))

    def _when_assigned(self, operation: Operation[T], refresh: bool = False) -> Script[T]:
        # A callback may be waiting for the task that makes this call.
        if self._pending_event:
            return perform(operation)
        return super()._when_assigned(operation, refresh)

    def _run_with_callbacks(
        self, attempt: Callable[[], Operation[T | RebalanceEvent]]
    ) -> Script[T]:
        try:
            return (yield from super()._run_with_callbacks(partial(self._between_events, attempt)))
        except asyncio.CancelledError:
            if self._pending_event and self._pending_event.found_by is attempt:
                yield from self._run_callback(self._pending_event.event)
            raise

    def _run_callback(self, event: RebalanceEvent) -> Script[None]:
        try:
            yield from super()._run_callback(event)
        finally:
            self._pending_event = None
            self._wake()

    def _between_events(self, attempt: Callable[[], Operation[T]]) -> Operation[T]:
        with closing(attempt()) as operation:
            while True:
                while self._pending_event:
                    yield math.inf
                try:
                    wake_at = next(operation)
                except StopIteration as end:
                    result: T = end.value
                    if isinstance(result, RebalanceEvent):
                        self._pending_event = _PendingEvent(result, attempt)
                    return result
                yield wake_at

    def _await_callback(self) -> Operation[None]:
        while self._pending_event:
            yield math.inf


def _shielded(callback: Callback) -> Callback:
    """Wrap a callback so that it runs to its end, even if the call that runs it is cancelled."""
    if callback is None:
        return None

    def call(partitions: set[TopicPartition]) -> Awaitable[None] | None:
        result = callback(partitions)
        return _finish_first(_as_callback(result)) if inspect.isawaitable(result) else None

    return call


async def _as_callback(work: Awaitable[object]) -> None:
    _is_callback.set(True)
    await work


async def _finish_first(work: Awaitable[T]) -> T:
    """Hold a cancellation back until the work is over. A second one interrupts it."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        try:
            await task
        except Exception:
            log.exception("This was raised while its task was being cancelled.")
        raise
