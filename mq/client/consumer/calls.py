"""The consumer's calls, written once for the blocking and the asyncio `Consumer`.

A call checks its arguments and returns a script (`mq.client.runtime.script`). The script has the
session run the core's operations, and between them runs the user's rebalance callbacks.
"""

import logging
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mq.client import arguments
from mq.client.arguments import Duration, whole
from mq.client.consumer import arguments as checked
from mq.client.consumer.arguments import Place
from mq.client.consumer.buffer import take
from mq.client.consumer.core import ConsumerCore, RebalanceEvent, RetryWait
from mq.client.consumer.deserializer import AnyRecord, Deserializer
from mq.client.consumer.group.core import GroupConsumerCore
from mq.client.consumer.group.transactions import TransactionalOffsets
from mq.client.consumer.partition import TopicPartition
from mq.client.consumer.poller import PollRequest, PollResult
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


_NO_CALLBACKS = RebalanceCallbacks()


class ConsumerCalls:
    def __init__(
        self,
        core: ConsumerCore,
        callbacks: RebalanceCallbacks = _NO_CALLBACKS,
        deserializer: Deserializer | None = None,
    ) -> None:
        self.core = core
        self.deserializer = deserializer
        self._callbacks = callbacks
        self._in_callback = False

    def poll(
        self, timeout: Duration | None = 1.0, max_records: int | None = None
    ) -> Script[list[AnyRecord]]:
        most = sys.maxsize if max_records is None else whole("max_records", max_records, 1)
        return self._poll_list(arguments.wait_seconds(timeout), most)

    def batches(self, size: int, wait: Duration) -> Callable[[], Script[list[AnyRecord]]]:
        """Gives the script for each list, the last of which is empty."""
        size, wait = whole("size", size, 1), arguments.seconds("wait", wait)
        return partial(self._poll_list, math.inf, size, wait)

    def commit(self, offsets: Mapping[TopicPartition, int] | None = None) -> Script[None]:
        """Store the position, or `{(topic, partition): next_offset}`, and wait until it is durable.

        Raises `PartitionsLost` if the consumer has been removed from its group.
        """
        return self._when_assigned(self.core.commit(checked.offsets(offsets)))

    def seek(self, topic: str, partition: int, to: Place) -> Script[None]:
        """Go to "earliest", "latest", an offset, or the first record at or after a time."""
        name = checked.partition((topic, partition))
        return self._when_assigned(self.core.seek(name, checked.start(to)))

    def rewind(self) -> Script[None]:
        """Go back to the first record not done. With `commit="manual"`, to the last commit."""
        return perform(self.core.rewind())

    def position(self, topic: str, partition: int) -> Script[int]:
        """The offset of the next record to be returned."""
        return self._when_assigned(self.core.position(checked.partition((topic, partition))))

    def assignment(self) -> Script[set[TopicPartition]]:
        """The `(topic, partition)` pairs being read. After this call their starts are fixed."""
        return self._when_assigned(self.core.assignment(), refresh=True)

    def caught_up(self) -> Script[bool]:
        """Whether each partition has reached the end that it had when it was assigned."""
        return self._when_assigned(self.core.caught_up(), refresh=True)

    def pause(self, *partitions: TopicPartition) -> Script[None]:
        """Return nothing from these `(topic, partition)` pairs, or from any if none is given."""
        names = list(map(checked.partition, partitions))
        return self._when_assigned(self.core.set_paused(names, True))

    def resume(self, *partitions: TopicPartition) -> Script[None]:
        """Undo `pause` for these pairs, or for all if none is given."""
        names = list(map(checked.partition, partitions))
        return self._when_assigned(self.core.set_paused(names, False))

    def poll_cursors(self, request: PollRequest) -> Script[PollResult | None]:
        """Run the core's `poll`. Every way of reading records comes through here."""
        if self._in_callback:
            raise InvalidConfig("A callback cannot read records. Return from it first.")
        self.core.unfinished.sends.register_reader()
        result = yield from self._run_with_callbacks(partial(self.core.poll, request))
        # A `stop` that came during the poll may have suspended the old cursors, and not these.
        return None if self.core.stopped else result

    def cursor(self) -> Script[RecordCursor | None]:
        """For iteration: read this to its end, then those of `move_on`, then call this again."""
        result = yield from self.poll_cursors(PollRequest(math.inf, chained=True))
        return result.cursors[0] if result else None

    def deserialized(self, deserializer: Deserializer) -> Script[AnyRecord | None]:
        """For iteration: the first record of a new poll, unless there will be no more."""
        while (yield from self.cursor()):
            if record := deserializer.take_next(self.core.unfinished):
                return record
        return None

    def wait_to_retry(self, wait: RetryWait) -> Script[bool]:
        return self._run_with_callbacks(partial(self.core.wait_to_retry, wait))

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

    def _poll_list(self, timeout: float, most: int, gather: float = 0.0) -> Script[list[AnyRecord]]:
        """A list, which is empty only if the time ran out or there will be no more."""
        request = PollRequest(timeout, most, gather)
        take_records = self.deserializer.take if self.deserializer else take
        while (result := (yield from self.poll_cursors(request))) and result.cursors:
            try:
                records = take_records(result.cursors, most)
            finally:
                self.core.unfinished.suspend()
            if records:
                return records
        return []

    def _when_assigned(self, operation: Operation[T], refresh: bool = False) -> Script[T]:
        if isinstance(self.core, GroupConsumerCore) and not self._in_callback:
            yield from self._run_with_callbacks(partial(self.core.await_assignment, refresh))
        return (yield from perform(operation))

    def _run_with_callbacks(
        self, attempt: Callable[[], Operation[T | RebalanceEvent]]
    ) -> Script[T]:
        """Repeat an operation, with the user's callback after each `RebalanceEvent` from it."""
        while True:
            result: T | RebalanceEvent = yield attempt()
            if not isinstance(result, RebalanceEvent):
                return result
            yield from self._run_callback(result)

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


def transactional_offsets_of(consumer: object, kind: type[Any]) -> TransactionalOffsets | None:
    """What commits a consumer's offsets in a transaction. The consumer must be of this kind."""
    if consumer is None:
        return None
    if not isinstance(consumer, kind):
        name = "mq.aio.Consumer" if kind.__module__.startswith("mq.aio") else "mq.Consumer"
        raise InvalidConfig(f"This transaction takes an {name}, not {consumer!r}.")
    core = consumer._calls.core
    if not isinstance(core, GroupConsumerCore):
        raise InvalidConfig(
            "A transaction commits a consumer's offsets to its group. Make the consumer with one, "
            'as in group="billing", and with commit="manual".'
        )
    return core.transactional_offsets()
