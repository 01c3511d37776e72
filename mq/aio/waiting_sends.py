"""Sends that must wait, for a new topic or for room in the buffer: one line for each topic.

A line keeps its records in the order of their calls, and sends them whether or not their callers
are still waiting. While a topic has a line, no record passes it on the fast path.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import count
from time import monotonic

from mq.aio.driver import Driver, resolve
from mq.client import arguments
from mq.client.producer.accumulator import RecordAccumulator, still_waiting
from mq.client.producer.append import PendingRecord
from mq.client.producer.delivery import Delivery
from mq.client.producer.failures import BatchResult
from mq.client.runtime.session import Operation, Task
from mq.protocol.errors import ClientClosed, Error

_RECORDS_A_STEP = 64
"""A pump takes up to 8 steps, so a long line holds the loop for a few milliseconds at a time."""

_MAX_NEW_TOPICS = 32
"""So many are looked up at a time. Every pump steps each line that is being served."""


@dataclass(eq=False, slots=True)
class WaitingSend:
    entry: PendingRecord
    deadline: float
    left: "asyncio.Future[None]"
    result: Delivery | BatchResult | None = None
    """An `BatchResult` holds the error of a record that was never queued."""

    # As a `forwarding.Sent`, it only leads to its outcome.
    done: bool = False
    error: Error | None = None
    read_by: object = False

    def successors(self) -> list[BatchResult]:
        if self.result is None:
            return []
        return [self.result._outcome if isinstance(self.result, Delivery) else self.result]

    async def delivery(self) -> Delivery:
        await self.left
        if isinstance(self.result, Delivery):
            return self.result
        assert self.result is not None
        error = self.result.show_error(0, 1)
        assert error is not None
        raise error

    def refuse(self, topic: str, error: Error) -> BatchResult:
        self.result = outcome = BatchResult(topic, lambda *_: None, 0)
        outcome.error, outcome.done = error.with_traceback(None), True
        resolve(self.left)
        return outcome


class WaitingSends:
    def __init__(self, driver: Driver, buffer: RecordAccumulator) -> None:
        self.by_topic: dict[str, deque[WaitingSend]] = {}
        self._driver = driver
        self.buffer = buffer
        self._servers: dict[str, Task[None]] = {}
        self._new: set[str] = set()
        self._unserved: deque[str] = deque()
        self._is_closing = False

    def send(self, topic: str, entry: PendingRecord) -> Delivery | WaitingSend:
        driver = self._driver
        left = driver.check().create_future()
        if self._is_closing:
            raise ClientClosed("This producer is closed. Make a new one.")
        place = WaitingSend(entry, monotonic() + driver.session.timeout, left)
        if topic in self.by_topic:
            self.by_topic[topic].append(place)
            return place
        if topic not in self.buffer.slots:
            arguments.topic_name(topic)
        self.by_topic[topic] = deque([place])
        if topic not in self.buffer.slots and len(self._new) >= _MAX_NEW_TOPICS:
            self._unserved.append(topic)
            return place
        self._begin(topic)
        driver.pump()
        return place.result if isinstance(place.result, Delivery) else place

    def emptied(self, timeout: float) -> Operation[float]:
        """Wait until those now in line have left it. Returns what remains of the timeout."""
        session = self._driver.session
        deadline = session.now + timeout
        for place in [line[-1] for line in self.by_topic.values()]:
            while place.result is None:
                if session.now >= deadline:
                    raise still_waiting(timeout)
                yield deadline
        return max(deadline - session.now, 0.0)

    def withdraw(self, error: Error) -> None:
        """Empty the lines. Only the callers who still wait get the error."""
        self._new.clear()
        self._unserved.clear()
        while self.by_topic:
            topic, line = self.by_topic.popitem()
            if server := self._servers.pop(topic, None):
                server.cancelled = True
            for place in line:
                place.refuse(topic, error)

    def close(self) -> None:
        self._is_closing = True

    def _begin(self, topic: str) -> None:
        if topic not in self.buffer.slots:
            self._new.add(topic)
        disband = partial(self._disband, topic)
        self._servers[topic] = self._driver.session.spawn(self._serve(topic), disband)

    def _serve(self, topic: str) -> Operation[None]:
        line, session = self.by_topic[topic], self._driver.session
        for served in count(1):
            place = line[0]
            try:
                place.result = yield from self.buffer.send(topic, place.entry, place.deadline)
            except Error as error:
                # Its caller gets the error, or else the next flush does.
                self.buffer.failures.add(place.refuse(topic, error), 1)
            resolve(line.popleft().left)
            session.again()
            if not line:
                return
            if served % _RECORDS_A_STEP == 0:
                yield session.now

    def _disband(self, topic: str) -> None:
        """Places are left only if the session was cut short."""
        del self._servers[topic]
        self._new.discard(topic)
        if self._unserved and len(self._new) < _MAX_NEW_TOPICS:
            self._begin(self._unserved.popleft())
        for place in self.by_topic.pop(topic):
            error = ClientClosed("This producer is closed. Make a new one.")
            self.buffer.failures.add(place.refuse(topic, error), 1)
