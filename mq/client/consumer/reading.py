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
        feed: ConsumerCore,
        callbacks: RebalanceCallbacks,
        deserializer: Deserializer | None = None,
    ) -> None:
        self.feed = feed
        self.deserializer = deserializer
        self._callbacks = callbacks
        self._in_callback = False

    def loan(self, ask: PollRequest) -> Script[PollResult | None]:
        if self._in_callback:
            raise InvalidConfig("A callback cannot read records. Return from it first.")
        self.feed.hand.forwards.meet_reader()
        loan = yield from self._through_changes(partial(self.feed.lend, ask))
        # A stop that came as the loan was made may have shut the one before it.
        return None if self.feed.reader.stopped else loan

    def cursor(self) -> Script[RecordCursor | None]:
        """For iteration: read this until it ends, then move the hand on, or else ask again."""
        loan = yield from self.loan(PollRequest(math.inf, chained=True))
        return loan.cursors[0] if loan else None

    def deserialized(self, deserializer: Deserializer) -> Script[AnyRecord | None]:
        """For iteration: the first record of a new loan, unless there will be no more."""
        while (yield from self.cursor()):
            if record := deserializer.take_next(self.feed.hand):
                return record
        return None

    def records(self, timeout: float, most: int, gather: float = 0.0) -> Script[list[AnyRecord]]:
        """A list, which is empty only if the time ran out or there will be no more."""
        ask, hand_out = (
            PollRequest(timeout, most, gather),
            self.deserializer.take if self.deserializer else take,
        )
        while (loan := (yield from self.loan(ask))) and loan.cursors:
            try:
                records = hand_out(loan.cursors, most)
            finally:
                self.feed.hand.shut()
            if records:
                return records
        return []

    def rest(self, rest: RetryWait) -> Script[bool]:
        return self._through_changes(partial(self.feed.rest, rest))

    def seek(self, partition: TopicPartition, start: Start) -> Script[None]:
        return self._settled(self.feed.seek(partition, start))

    def position(self, partition: TopicPartition) -> Script[int]:
        return self._settled(self.feed.reader.position(partition))

    def set_paused(self, partitions: Sequence[TopicPartition], paused: bool) -> Script[None]:
        return self._settled(self.feed.reader.set_paused(partitions, paused))

    def commit(self, offsets: Mapping[TopicPartition, int] | None) -> Script[None]:
        return self._settled(self.feed.commit(offsets))

    def rewind(self) -> Script[None]:
        return perform(self.feed.rewind())

    def assignment(self) -> Script[set[TopicPartition]]:
        return self._settled(self.feed.assignment(), refresh=True)

    def caught_up(self) -> Script[bool]:
        return self._settled(self.feed.caught_up(), refresh=True)

    def close(self, finished: bool, quietly: bool) -> Script[None]:
        """`quietly` logs a failure to commit, so that it hides no other exception."""
        try:
            if change := (yield from perform(self.feed.part(finished))):
                yield from self._announce(change)
        finally:
            try:
                yield from perform(self.feed.leave())
            except Error as error:
                if not quietly:
                    raise
                log.error("%s", error)

    def _settled(self, operation: Operation[T], refresh: bool = False) -> Script[T]:
        if self.feed.group is not None and not self._in_callback:
            yield from self._through_changes(partial(self.feed.settle, refresh))
        return (yield from perform(operation))

    def _through_changes(self, attempt: Callable[[], Operation[T | RebalanceEvent]]) -> Script[T]:
        while isinstance(result := (yield from perform(attempt())), RebalanceEvent):
            yield from self._announce(result)
        return result

    def _announce(self, change: RebalanceEvent) -> Script[None]:
        callback: Callback = getattr(self._callbacks, change.kind)
        if callback is None or self._in_callback:
            return
        self._in_callback = True
        try:
            if raised := (yield from call(callback, [change.partitions])):
                raise raised.error
        finally:
            self._in_callback = False
