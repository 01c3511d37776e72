"""Sends that must wait, for a new topic or for room in the buffer: one queue for each topic.

A blocking `send` holds its thread instead. Here the calling tasks fill the queue, and an operation
of the session drains it in order, whether or not the callers are still waiting. While a topic has a
queue, no record passes it on the fast path.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import monotonic

from mq.aio.driver import Driver
from mq.aio.turns import resolve
from mq.client import arguments
from mq.client.producer.accumulator import RecordAccumulator
from mq.client.producer.append import PendingRecord
from mq.client.producer.buffer import still_waiting
from mq.client.producer.delivery import BatchResult, Delivery
from mq.client.runtime.session import Operation, Task
from mq.protocol.errors import ClientClosed, Error

_RECORDS_A_STEP = 64
"""A pump takes up to 8 steps, so a long queue holds the loop for a few milliseconds at a time."""

_MAX_NEW_TOPICS = 32
"""So many are looked up at a time. Every pump steps each queue that is being served."""


@dataclass(eq=False, slots=True)
class WaitingSend:
    record: PendingRecord
    deadline: float
    dequeued: "asyncio.Future[None]"
    result: Delivery | BatchResult | None = None
    """A `BatchResult` holds the error of a record that was never queued."""

    # These make it a consumer's `PendingSend`, which only leads to its batch's result.
    done: bool = False
    error: Error | None = None
    read_by: object = False

    def successors(self) -> list[BatchResult]:
        if self.result is None:
            return []
        return [self.result._batch_result if isinstance(self.result, Delivery) else self.result]

    async def delivery(self) -> Delivery:
        await self.dequeued
        if isinstance(self.result, Delivery):
            return self.result
        assert self.result is not None
        error = self.result.show_error(0, 1)
        assert error is not None
        raise error

    def refuse(self, topic: str, error: Error) -> BatchResult:
        self.result = result = BatchResult(topic, lambda *_: None, 0)
        result.error, result.done = error.with_traceback(None), True
        resolve(self.dequeued)
        return result


class WaitingSends:
    def __init__(self, driver: Driver, accumulator: RecordAccumulator) -> None:
        self.by_topic: dict[str, deque[WaitingSend]] = {}
        self._driver = driver
        self.accumulator = accumulator
        self._tasks: dict[str, Task[None]] = {}
        self._new: set[str] = set()
        self._not_started: deque[str] = deque()
        self._is_closing = False

    def send(self, topic: str, record: PendingRecord) -> Delivery | WaitingSend:
        driver = self._driver
        dequeued = driver.check().create_future()
        if self._is_closing:
            raise ClientClosed("This producer is closed. Make a new one.")
        waiting = WaitingSend(record, monotonic() + driver.session.timeout, dequeued)
        if topic in self.by_topic:
            self.by_topic[topic].append(waiting)
            return waiting
        if topic not in self.accumulator.batches_by_topic:
            arguments.topic_name(topic)
        self.by_topic[topic] = deque([waiting])
        if topic not in self.accumulator.batches_by_topic and len(self._new) >= _MAX_NEW_TOPICS:
            self._not_started.append(topic)
            return waiting
        self._begin(topic)
        driver.pump()
        return waiting.result if isinstance(waiting.result, Delivery) else waiting

    def emptied(self, timeout: float) -> Operation[float]:
        """Wait until the sends now waiting are dequeued. Returns what remains of the timeout."""
        session = self._driver.session
        deadline = session.now + timeout
        for waiting in [queue[-1] for queue in self.by_topic.values()]:
            while waiting.result is None:
                if session.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        return max(deadline - session.now, 0.0)

    def withdraw(self, error: Error) -> None:
        """Empty the queues. Only the callers who still wait get the error."""
        self._new.clear()
        self._not_started.clear()
        while self.by_topic:
            topic, queue = self.by_topic.popitem()
            if task := self._tasks.pop(topic, None):
                task.cancelled = True
            for waiting in queue:
                waiting.refuse(topic, error)

    def close(self) -> None:
        self._is_closing = True

    def _begin(self, topic: str) -> None:
        if topic not in self.accumulator.batches_by_topic:
            self._new.add(topic)
        on_drained = partial(self._on_drained, topic)
        self._tasks[topic] = self._driver.session.spawn(self._drain(topic), on_drained)

    def _drain(self, topic: str) -> Operation[None]:
        queue, session = self.by_topic[topic], self._driver.session
        for served in count(1):
            waiting = queue[0]
            try:
                waiting.result = yield from self.accumulator.send(
                    topic, waiting.record, waiting.deadline
                )
            except Error as error:
                # Its caller gets the error, or else the next flush does.
                self.accumulator.failures.add(waiting.refuse(topic, error), 1)
            resolve(queue.popleft().dequeued)
            session.again()
            if not queue:
                return
            if served % _RECORDS_A_STEP == 0:
                yield session.now

    def _on_drained(self, topic: str) -> None:
        """Sends are left only if the session was cut short."""
        del self._tasks[topic]
        self._new.discard(topic)
        if self._not_started and len(self._new) < _MAX_NEW_TOPICS:
            self._begin(self._not_started.popleft())
        for waiting in self.by_topic.pop(topic):
            error = ClientClosed("This producer is closed. Make a new one.")
            self.accumulator.failures.add(waiting.refuse(topic, error), 1)
