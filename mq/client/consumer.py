"""`Consumer`: reading records, for blocking code. It only follows the scripts of `Reading`."""

import inspect
import math
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from itertools import chain
from types import TracebackType
from typing import Literal, Self, TypeVar

from mq.client import arguments
from mq.client import consumer_arguments as checked
from mq.client.arguments import Credentials, Servers, whole
from mq.client.consumer_arguments import ErrorTypes, Place
from mq.client.dead_letters import DeadLetters
from mq.client.driver import Driver
from mq.client.feed import Feed
from mq.client.fetcher import Fetcher
from mq.client.group.feed import GroupFeed
from mq.client.group.settings import CommitMode
from mq.client.handling import Handling
from mq.client.reader import TopicPartition
from mq.client.reading import Callback, Callbacks, Reading
from mq.client.script import Call, Raised, Script
from mq.client.subscription import Subscription
from mq.protocol.errors import InvalidConfig
from mq.records import Record

T = TypeVar("T")


class Consumer:
    """Reads `topics`, each partition in order. One thread reads.

    The members of a `group` share the partitions, and the group keeps their place. Without one it
    reads every partition, or those numbered in `partitions`. Iteration goes on until `stop`, or
    until each partition has reached `until`.

    With `commit="after"` a record, or a list, is done once the next is asked for or the `with`
    block ends without an exception. Code that holds records for longer, or forwards them without
    a flush, needs `"manual"`. With `"before"` a record is committed before it is handed out.
    """

    def __init__(
        self,
        servers: Servers = None,
        topics: str | Iterable[str] | None = None,
        *,
        group: str | None = None,
        partitions: Iterable[int] | None = None,
        start: Place = "earliest",
        until: Literal["end"] | int | datetime | None = None,
        commit: CommitMode = "after",
        commit_interval: float = 1.0,
        instance_id: str | None = None,
        session_timeout: float = 10.0,
        max_poll_interval: float = 300.0,
        on_assign: Callback = None,
        on_revoke: Callback = None,
        on_lost: Callback = None,
        on_data_loss: Literal["log", "raise"] = "log",
        timeout: float = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        if not (names := checked.topic_names(topics)):
            raise InvalidConfig('A consumer needs topics, as in Consumer(topics=["orders"]).')
        first, callbacks = checked.start(start), Callbacks(on_assign, on_revoke, on_lost)
        for name, callback in zip(("on_assign", "on_revoke", "on_lost"), callbacks, strict=True):
            if callback is not None:
                checked.check_blocking(name, callback)
        settings = checked.group_settings(
            *(group, names, first, commit, commit_interval),
            *(instance_id, session_timeout, max_poll_interval),
        )
        if settings is None and any(callbacks):
            raise checked.needs_group("A callback")
        if settings is not None and partitions is not None:
            raise InvalidConfig("A group shares out all partitions. Leave out one or the other.")
        session = arguments.new_session(servers, timeout, credentials, transport)
        fetcher = Fetcher(session, checked.fetch_settings(until, on_data_loss))
        if settings is None:
            subscription = Subscription(session, fetcher, names, checked.numbers(partitions), first)
            feed = Feed(session, fetcher, subscription)
        else:
            feed = GroupFeed(session, fetcher, settings)
        self._feed = feed
        self._reading = Reading(feed, callbacks)
        self._letters = DeadLetters(session, names, group, lambda: time.time_ns() // 1_000_000)

        # Nothing that the driver holds refers to the consumer, so one that is dropped is closed.
        driver = self._driver = Driver(session)
        driver.on_fork = feed.hand.shut
        driver.on_exit = partial(_close, driver, Reading(feed, Callbacks()), False, True)
        weakref.finalize(self, lambda: driver.release(feed.leave())).atexit = False

    def __iter__(self) -> Iterator[Record]:
        # Not `yield from`, which would close the cursor at a `break` and drop its other records.
        return chain.from_iterable(iter(lambda: self._follow(self._reading.cursor()), None))

    def __next__(self) -> Record:
        cursor = self._feed.hand.iterated
        while not (cursor and (record := next(cursor, None))):
            if not (cursor := self._follow(self._reading.cursor())):
                raise StopIteration
        return record

    def poll(self, timeout: float | None = 1.0, max_records: int | None = None) -> list[Record]:
        """The records that have come, after waiting `timeout` seconds at most for the first."""
        most = sys.maxsize if max_records is None else whole("max_records", max_records, 1)
        return self._follow(self._reading.records(arguments.wait_seconds(timeout), most))

    def batches(self, size: int = 500, wait: float = 1.0) -> Iterator[list[Record]]:
        """Lists of 1 to `size` records. A list waits `wait` seconds at most to fill."""
        size, wait = whole("size", size, 1), arguments.seconds("wait", wait)
        while records := self._follow(self._reading.records(math.inf, size, wait)):
            yield records

    def run(
        self,
        handler: Callable[[Record], object],
        *,
        retries: int = 3,
        backoff: float = 0.1,
        max_backoff: float = 30.0,
        transient: ErrorTypes = (),
        dead_letter: str | None = None,
    ) -> None:
        """Call `handler(record)` for each record, until `stop` or `until`.

        A record that raises is tried `retries` more times, after pauses that double from `backoff`
        to `max_backoff`, and for ever if it raises a `transient` type. Then it is copied to the
        topic `dead_letter`, as is one that keeps killing the process. With no such topic its error
        is raised, and it stays uncommitted.
        """
        checked.check_blocking("The handler", handler)
        policy = checked.retry_policy(retries, backoff, max_backoff, transient, dead_letter)
        self._follow(Handling(self._reading, self._letters, handler, policy).run())

    def commit(self, offsets: Mapping[TopicPartition, int] | None = None) -> None:
        """Store the position, or `{(topic, partition): next_offset}`, and wait until it is durable.

        Raises `PartitionsLost` if the consumer has been removed from its group.
        """
        self._follow(self._reading.commit(checked.offsets(offsets)))

    def seek(self, topic: str, partition: int, to: Place) -> None:
        """Go to "earliest", "latest", an offset, or the first record at or after a time."""
        self._follow(self._reading.seek(checked.partition((topic, partition)), checked.start(to)))

    def rewind(self) -> None:
        """Go back to the first record not done. With `commit="manual"`, to the last commit."""
        self._follow(self._reading.rewind())

    def position(self, topic: str, partition: int) -> int:
        """The next offset to be handed out."""
        return self._follow(self._reading.position(checked.partition((topic, partition))))

    def assignment(self) -> set[TopicPartition]:
        """The `(topic, partition)` pairs being read. After this call their starts are fixed."""
        return self._follow(self._reading.assignment())

    def caught_up(self) -> bool:
        """Whether each partition has reached the end that it had when it was assigned."""
        return self._follow(self._reading.caught_up())

    def pause(self, *partitions: TopicPartition) -> None:
        """Hand out nothing from these `(topic, partition)` pairs, or from any if none is given."""
        self._follow(self._reading.set_paused(list(map(checked.partition, partitions)), True))

    def resume(self, *partitions: TopicPartition) -> None:
        """Undo `pause` for these pairs, or for all if none is given."""
        self._follow(self._reading.set_paused(list(map(checked.partition, partitions)), False))

    def stop(self) -> None:
        """End iteration, `run` and their waits. Safe from any thread or signal handler."""
        self._feed.stop()
        self._driver.wake()

    @property
    def stopped(self) -> bool:
        return self._feed.reader.stopped

    def close(self) -> None:
        """Commit what is done, and leave the group. The records last handed out are not done."""
        _close(self._driver, self._reading, finished=False, quietly=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        _close(self._driver, self._reading, finished=kind is None, quietly=kind is not None)

    def _follow(self, script: Script[T]) -> T:
        return _follow(self._driver, script)


def _follow(driver: Driver, script: Script[T]) -> T:
    try:
        step = next(script)
        while True:
            try:
                result = _call(step) if isinstance(step, Call) else driver.run(step)
            except BaseException as error:
                step = script.throw(error)
            else:
                step = script.send(result)
    except StopIteration as end:
        value: T = end.value
        return value


def _call(call: Call) -> Raised | None:
    function = call.function
    for item in call.items:
        try:
            result = function(item)
        except Exception as error:
            return Raised(item, error)
        if result is not None and inspect.iscoroutine(result):
            result.close()
            raise checked.not_blocking(repr(function))
    return None


def _close(driver: Driver, reading: Reading, finished: bool, quietly: bool) -> None:
    try:
        if driver.is_running:
            _follow(driver, reading.close(finished, quietly))
    finally:
        driver.close()
