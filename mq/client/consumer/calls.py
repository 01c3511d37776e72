"""What both `Consumer` classes share: their construction, and the checks of their calls."""

import math
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from mq.client import arguments
from mq.client.arguments import Credentials, Duration, Servers, whole
from mq.client.consumer import arguments as checked
from mq.client.consumer.arguments import Place
from mq.client.consumer.core import ConsumerCore
from mq.client.consumer.dead_letters import DeadLetterSender
from mq.client.consumer.deserializer import AnyRecord, Deserializer
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.group.core import GroupConsumerCore
from mq.client.consumer.group.settings import CommitMode
from mq.client.consumer.group.transactions import TransactionalOffsets
from mq.client.consumer.reader import TopicPartition
from mq.client.consumer.reading import Callback, Reading, RebalanceCallbacks
from mq.client.consumer.standalone import StandaloneAssignor
from mq.client.runtime.script import Script
from mq.client.runtime.session import Session
from mq.protocol.errors import InvalidConfig

if TYPE_CHECKING:
    import typing_extensions

    K = typing_extensions.TypeVar("K", default=bytes)
    V = typing_extensions.TypeVar("V", default=bytes)
else:
    K, V = TypeVar("K"), TypeVar("V")


class ConsumerBase(ABC, Generic[K, V]):
    def __init__(
        self,
        servers: Servers = None,
        topics: str | Iterable[str] | None = None,
        *,
        pattern: str | re.Pattern[str] | None = None,
        group: str | None = None,
        partitions: Iterable[int] | None = None,
        start: Place = "earliest",
        until: Literal["end"] | int | datetime | None = None,
        commit: CommitMode = "after",
        commit_interval: Duration = 1.0,
        isolation: Literal["read_committed", "read_uncommitted"] = "read_committed",
        instance_id: str | None = None,
        session_timeout: Duration = 10.0,
        max_poll_interval: Duration = 300.0,
        on_assign: Callback = None,
        on_revoke: Callback = None,
        on_lost: Callback = None,
        on_data_loss: Literal["log", "raise"] = "raise",
        deserializer: Callable[[bytes], V] | None = None,
        key_deserializer: Callable[[bytes], K] | None = None,
        timeout: Duration = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        names, pattern = checked.topic_names(topics), checked.topic_pattern(pattern)
        if not (names or pattern):
            raise InvalidConfig('A consumer needs topics, as in Consumer(topics=["orders"]).')
        if pattern and (names or partitions is not None):
            raise InvalidConfig(
                "A pattern chooses whole topics. Leave out `topics` and `partitions`."
            )
        first, callbacks = checked.start(start), RebalanceCallbacks(on_assign, on_revoke, on_lost)
        for name, callback in zip(("on_assign", "on_revoke", "on_lost"), callbacks, strict=True):
            if callback is not None:
                self._check_function(name, callback)
        converter = checked.deserializer(key_deserializer, deserializer)
        settings = checked.group_settings(
            *(group, names, pattern, first, commit, commit_interval),
            *(instance_id, session_timeout, max_poll_interval),
        )
        if settings is None and any(callbacks):
            raise checked.needs_group("A callback")
        if settings is not None and partitions is not None:
            raise InvalidConfig("A group shares out all partitions. Leave out one or the other.")
        session = self._session = arguments.new_session(servers, timeout, credentials, transport)
        fetcher = Fetcher(session, checked.fetch_settings(until, on_data_loss, isolation, group))
        if settings is None:
            numbers = checked.numbers(partitions)
            assignor = StandaloneAssignor(session, fetcher, names, numbers, first, pattern)
            core, subscription = (
                ConsumerCore(session, fetcher, assignor),
                assignor.subscription,
            )
        else:
            core = GroupConsumerCore(session, fetcher, settings)
            subscription = core.subscription
        core.unfinished.has_real_clock = True
        core.unfinished.sends.is_on = group is not None and commit == "after"
        self._core = core
        self._dead_letters = DeadLetterSender(
            session, subscription.covers, group, lambda: time.time_ns() // 1_000_000
        )
        self._attach(session, callbacks, converter)

    @property
    def stopped(self) -> bool:
        """Whether `stop` has been called."""
        return self._core.reader.stopped

    def transports(self) -> frozenset[str]:
        """How records last came from each shard: "tcp", "shm" (shared memory), both or neither."""
        return self._session.transports

    @abstractmethod
    def _check_function(self, name: str, function: object) -> None:
        """Refuse a callback or handler that this kind of consumer cannot call."""

    @abstractmethod
    def _attach(
        self, session: Session, callbacks: RebalanceCallbacks, deserializer: Deserializer | None
    ) -> None:
        """Give the session a driver."""


def transactional_offsets_of(
    consumer: object, kind: type[ConsumerBase[Any, Any]]
) -> TransactionalOffsets | None:
    """The part that a consumer, which must be of this kind, takes in a transaction."""
    if consumer is None:
        return None
    if not isinstance(consumer, kind):
        name = f"{kind.__module__.removesuffix('.consumer').removesuffix('.client')}.Consumer"
        raise InvalidConfig(f"This transaction takes an {name}, not {consumer!r}.")
    if not isinstance(consumer._core, GroupConsumerCore):
        raise InvalidConfig(
            "A transaction commits a consumer's offsets to its group. Make the consumer with one, "
            'as in group="billing", and with commit="manual".'
        )
    return consumer._core.transactional_offsets()


class ConsumerCalls:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def batches(self, size: int, wait: Duration) -> Callable[[], Script[list[AnyRecord]]]:
        """Gives the script for each list, the last of which is empty."""
        size, wait = whole("size", size, 1), arguments.seconds("wait", wait)
        return partial(self._reading.records, math.inf, size, wait)

    def poll(
        self, timeout: Duration | None = 1.0, max_records: int | None = None
    ) -> Script[list[AnyRecord]]:
        most = sys.maxsize if max_records is None else whole("max_records", max_records, 1)
        return self._reading.records(arguments.wait_seconds(timeout), most)

    def commit(self, offsets: Mapping[TopicPartition, int] | None = None) -> Script[None]:
        """Store the position, or `{(topic, partition): next_offset}`, and wait until it is durable.

        Raises `PartitionsLost` if the consumer has been removed from its group.
        """
        return self._reading.commit(checked.offsets(offsets))

    def seek(self, topic: str, partition: int, to: Place) -> Script[None]:
        """Go to "earliest", "latest", an offset, or the first record at or after a time."""
        return self._reading.seek(checked.partition((topic, partition)), checked.start(to))

    def rewind(self) -> Script[None]:
        """Go back to the first record not done. With `commit="manual"`, to the last commit."""
        return self._reading.rewind()

    def position(self, topic: str, partition: int) -> Script[int]:
        """The next offset to be handed out."""
        return self._reading.position(checked.partition((topic, partition)))

    def assignment(self) -> Script[set[TopicPartition]]:
        """The `(topic, partition)` pairs being read. After this call their starts are fixed."""
        return self._reading.assignment()

    def caught_up(self) -> Script[bool]:
        """Whether each partition has reached the end that it had when it was assigned."""
        return self._reading.caught_up()

    def pause(self, *partitions: TopicPartition) -> Script[None]:
        """Hand out nothing from these `(topic, partition)` pairs, or from any if none is given."""
        return self._reading.set_paused(list(map(checked.partition, partitions)), True)

    def resume(self, *partitions: TopicPartition) -> Script[None]:
        """Undo `pause` for these pairs, or for all if none is given."""
        return self._reading.set_paused(list(map(checked.partition, partitions)), False)
