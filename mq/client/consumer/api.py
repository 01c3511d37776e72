"""`mq.Consumer`, for blocking code, and the constructor that it shares with `mq.aio.Consumer`.

Each method gets a script from `ConsumerCalls` (`calls.py`) and runs it on the caller's thread.
"""

import inspect
import re
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, cast

from mq.client import arguments
from mq.client.arguments import Credentials, Duration, Servers
from mq.client.consumer import arguments as checked
from mq.client.consumer.arguments import ErrorTypes, Place, Until
from mq.client.consumer.calls import Callback, ConsumerCalls, RebalanceCallbacks
from mq.client.consumer.core import ConsumerCore, StandaloneConsumerCore
from mq.client.consumer.dead_letters import DeadLetterSender
from mq.client.consumer.deserializer import AnyRecord, Deserializer
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.group.core import GroupConsumerCore
from mq.client.consumer.group.membership import CommitMode
from mq.client.consumer.retry import HandlerLoop
from mq.client.runtime.driver import Driver
from mq.client.runtime.facade import blocking, follow
from mq.client.runtime.script import Raised, Script, UserCall
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import InvalidConfig
from mq.records import Record, RecordCursor

if TYPE_CHECKING:
    import typing_extensions

    K = typing_extensions.TypeVar("K", default=bytes)
    V = typing_extensions.TypeVar("V", default=bytes)
else:
    K, V = TypeVar("K"), TypeVar("V")

T = TypeVar("T")


class ConsumerBase(ABC, Generic[K, V]):
    """Checks the arguments and builds the core. A subclass gives the session its driver."""

    _check_function: Callable[[str, object], None]
    """Refuses a callback or handler that this kind of consumer cannot call."""

    def __init__(
        self,
        servers: Servers = None,
        topics: str | Iterable[str] | None = None,
        *,
        pattern: str | re.Pattern[str] | None = None,
        group: str | None = None,
        partitions: Iterable[int] | None = None,
        start: Place = "earliest",
        until: Until = None,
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
        core: ConsumerCore
        if settings is None:
            numbers = checked.numbers(partitions)
            core = StandaloneConsumerCore(session, fetcher, names, numbers, first, pattern)
        else:
            core = GroupConsumerCore(session, fetcher, settings)
        core.unfinished.has_real_clock = True
        core.unfinished.sends.is_on = group is not None and commit == "after"
        self._core = core
        self._dead_letters = DeadLetterSender(
            session, core.subscription.covers, group, lambda: time.time_ns() // 1_000_000
        )
        self._attach(session, callbacks, converter)

    @property
    def stopped(self) -> bool:
        """Whether `stop` has been called."""
        return self._core.stopped

    def transports(self) -> frozenset[str]:
        """How records last came from each shard: "tcp", "shm" (shared memory), both or neither."""
        return self._session.transports

    @abstractmethod
    def _attach(
        self, session: Session, callbacks: RebalanceCallbacks, deserializer: Deserializer | None
    ) -> None:
        """Give the session a driver."""


class Consumer(ConsumerBase[K, V]):
    """Reads `topics`, each partition in order. One thread reads.

    The members of a `group` share the partitions, and the group keeps their place. Without one it
    reads every partition, or those numbered in `partitions`. Iteration goes on until `stop`, or
    until each partition has reached `until`.

    With `commit="after"` a record, or a list, is done once the next is asked for or the `with`
    block ends without an exception. It is committed once the sends made meanwhile are acknowledged.
    Code that holds records for longer needs `"manual"`. With `"before"` a record is committed
    before it is returned.
    """

    _check_function = staticmethod(checked.check_blocking)

    def _attach(
        self, session: Session, callbacks: RebalanceCallbacks, deserializer: Deserializer | None
    ) -> None:
        core = self._core
        self._calls = ConsumerCalls(core, callbacks, deserializer)

        # Nothing that the driver holds refers to the consumer, so one that is dropped is closed.
        driver = self._driver = Driver(session)
        self._take = partial(_take, driver)
        driver.on_fork = core.unfinished.suspend
        driver.close_at_exit = partial(_close, driver, ConsumerCalls(core), False, True)
        weakref.finalize(self, lambda: driver.release(core.finish_close())).atexit = False

    commit = blocking(ConsumerCalls.commit)
    seek = blocking(ConsumerCalls.seek)
    rewind = blocking(ConsumerCalls.rewind)
    position = blocking(ConsumerCalls.position)
    assignment = blocking(ConsumerCalls.assignment)
    caught_up = blocking(ConsumerCalls.caught_up)
    pause = blocking(ConsumerCalls.pause)
    resume = blocking(ConsumerCalls.resume)

    def __iter__(self) -> Iterator[Record[K, V]]:
        if self._calls.deserializer:
            return self
        # Not `yield from`, which would close the cursor at a `break` and drop its other records.
        records: Iterator[AnyRecord] = chain.from_iterable(iter(self._next_cursor, None))
        return records

    def __next__(self) -> Record[K, V]:
        if deserializer := self._calls.deserializer:
            converted = deserializer.try_next(self._core.unfinished)
            if converted := converted or self._carry_out(self._calls.deserialized(deserializer)):
                return converted
            raise StopIteration
        cursor = self._core.unfinished.iterated
        while not (cursor and (record := next(cursor, None))):
            if not (cursor := self._next_cursor()):
                raise StopIteration
        return cast("Record[K, V]", record)

    def poll(
        self, timeout: Duration | None = 1.0, max_records: int | None = None
    ) -> list[Record[K, V]]:
        """The records that have come, after waiting `timeout` seconds at most for the first.

        The list is empty if none came in time, and has `max_records` at most. With a `timeout` of
        `None` it waits until `stop` or `until`. The call marks the previous list as done, and runs
        the rebalance callbacks that are due.
        """
        return self._carry_out(self._calls.poll(timeout, max_records))

    def batches(self, size: int = 500, wait: Duration = 1.0) -> Iterator[list[Record[K, V]]]:
        """Lists of 1 to `size` records. A list waits `wait` seconds at most to fill."""
        gather = self._calls.batches(size, wait)
        while records := self._carry_out(gather()):
            yield records

    def run(
        self,
        handler: Callable[[Record[K, V]], object],
        *,
        retries: int = 3,
        backoff: Duration = 0.1,
        max_backoff: Duration = 30.0,
        transient: ErrorTypes = (),
        dead_letter: str | None = None,
    ) -> None:
        """Call `handler(record)` for each record, until `stop` or `until`.

        A record that raises is tried `retries` more times, after pauses that double from `backoff`
        to `max_backoff`, and for ever if it raises a `transient` type. Then it is copied to the
        topic `dead_letter`, as is one that keeps killing the process. With no such topic its error
        is raised, and it stays uncommitted.
        """
        self._check_function("The handler", handler)
        policy = checked.retry_policy(retries, backoff, max_backoff, transient, dead_letter)
        self._carry_out(HandlerLoop(self._calls, self._dead_letters, handler, policy).run())

    def stop(self) -> None:
        """End iteration, `run` and their waits. Safe from any thread or signal handler."""
        self._core.stop()
        self._driver.wake()

    def close(self) -> None:
        """Commit what is done, and leave the group. The records last returned are not done."""
        _close(self._driver, self._calls, finished=False, quietly=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _close(self._driver, self._calls, finished=kind is None, quietly=kind is not None)

    def _next_cursor(self) -> RecordCursor | None:
        return self._core.unfinished.move_on() or self._carry_out(self._calls.cursor())

    def _carry_out(self, script: Script[T]) -> T:
        return follow(script, self._take)


def _take(driver: Driver, step: Operation[Any] | UserCall) -> object:
    return _call(step) if isinstance(step, UserCall) else driver.run(step)


def _call(call: UserCall) -> Raised | None:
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


def _close(driver: Driver, calls: ConsumerCalls, finished: bool, quietly: bool) -> None:
    try:
        if driver.is_running:
            follow(calls.close(finished, quietly), partial(_take, driver))
    finally:
        driver.close()
