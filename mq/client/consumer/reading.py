"""The calls of `Consumer`, as scripts: the feed's operations with the callbacks between them."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from mq.client.consumer.core import ConsumerCore, PollRequest, PollResult, RebalanceEvent, RetryWait
from mq.client.consumer.deserializer import AnyRecord, Deserializer
from mq.client.consumer.partition import Start
from mq.client.consumer.reader import TopicPartition, take
from mq.client.runtime.script import Script, call, perform
from mq.client.runtime.session import Operation
from mq.protocol.errors import Error, InvalidConfig
from mq.records import RecordCursor

log = logging.getLogger("mq")

T = TypeVar("T")
Callback = Callable[[set[TopicPartition]], object] | None


class RebalanceCallbacks(NamedTuple):
    assigned: Callback = None
    revoked: Callback = None
    lost: Callback = None


class Reading:
    def __init__(
        self,
        core: ConsumerCore,
        callbacks: RebalanceCallbacks,
        deserializer: Deserializer | None = None,
    ) -> None:
        self.core = core
        self.deserializer = deserializer
        self._callbacks = callbacks
        self._in_callback = False

    def poll_cursors(self, request: PollRequest) -> Script[PollResult | None]:
        if self._in_callback:
            raise InvalidConfig("A callback cannot read records. Return from it first.")
        self.core.unfinished.sends.register_reader()
        result = yield from self._run_with_callbacks(partial(self.core.poll, request))
        # A stop that came as the loan was made may have shut the one before it.
        return None if self.core.reader.stopped else result

    def cursor(self) -> Script[RecordCursor | None]:
        """For iteration: read this until it ends, then move the hand on, or else ask again."""
        result = yield from self.poll_cursors(PollRequest(math.inf, chained=True))
        return result.cursors[0] if result else None

    def deserialized(self, deserializer: Deserializer) -> Script[AnyRecord | None]:
        """For iteration: the first record of a new loan, unless there will be no more."""
        while (yield from self.cursor()):
            if record := deserializer.take_next(self.core.unfinished):
                return record
        return None

    def records(self, timeout: float, most: int, gather: float = 0.0) -> Script[list[AnyRecord]]:
        """A list, which is empty only if the time ran out or there will be no more."""
        request, take_records = (
            PollRequest(timeout, most, gather),
            self.deserializer.take if self.deserializer else take,
        )
        while (result := (yield from self.poll_cursors(request))) and result.cursors:
            try:
                records = take_records(result.cursors, most)
            finally:
                self.core.unfinished.suspend()
            if records:
                return records
        return []

    def wait_to_retry(self, wait: RetryWait) -> Script[bool]:
        return self._run_with_callbacks(partial(self.core.wait_to_retry, wait))

    def seek(self, partition: TopicPartition, start: Start) -> Script[None]:
        return self._when_assigned(self.core.seek(partition, start))

    def position(self, partition: TopicPartition) -> Script[int]:
        return self._when_assigned(self.core.reader.position(partition))

    def set_paused(self, partitions: Sequence[TopicPartition], paused: bool) -> Script[None]:
        return self._when_assigned(self.core.reader.set_paused(partitions, paused))

    def commit(self, offsets: Mapping[TopicPartition, int] | None) -> Script[None]:
        return self._when_assigned(self.core.commit(offsets))

    def rewind(self) -> Script[None]:
        return perform(self.core.rewind())

    def assignment(self) -> Script[set[TopicPartition]]:
        return self._when_assigned(self.core.assignment(), refresh=True)

    def caught_up(self) -> Script[bool]:
        return self._when_assigned(self.core.caught_up(), refresh=True)

    def close(self, finished: bool, quietly: bool) -> Script[None]:
        """`quietly` logs a failure to commit, so that it hides no other exception."""
        try:
            if event := (yield from perform(self.core.begin_close(finished))):
                yield from self._run_callback(event)
        finally:
            try:
                yield from perform(self.core.finish_close())
            except Error as error:
                if not quietly:
                    raise
                log.error("%s", error)

    def _when_assigned(self, operation: Operation[T], refresh: bool = False) -> Script[T]:
        if self.core.group is not None and not self._in_callback:
            yield from self._run_with_callbacks(partial(self.core.await_assignment, refresh))
        return (yield from perform(operation))

    def _run_with_callbacks(
        self, attempt: Callable[[], Operation[T | RebalanceEvent]]
    ) -> Script[T]:
        while isinstance(result := (yield from perform(attempt())), RebalanceEvent):
            yield from self._run_callback(result)
        return result

    def _run_callback(self, event: RebalanceEvent) -> Script[None]:
        callback: Callback = getattr(self._callbacks, event.kind)
        if callback is None or self._in_callback:
            return
        self._in_callback = True
        try:
            if raised := (yield from call(callback, [event.partitions])):
                raise raised.error
        finally:
            self._in_callback = False
