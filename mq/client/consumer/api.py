"""`Consumer`: reading records, for blocking code. It only follows the scripts of `Reading`."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from types import TracebackType
from typing import Self, TypeVar, cast

from mq.client.arguments import Duration
from mq.client.consumer import arguments as checked
from mq.client.consumer.arguments import ErrorTypes
from mq.client.consumer.calls import ConsumerBase, ConsumerCalls, K, V
from mq.client.consumer.deserializer import AnyRecord, Deserializer
from mq.client.consumer.reading import Reading, RebalanceCallbacks
from mq.client.consumer.retry import HandlerLoop
from mq.client.runtime.driver import Driver
from mq.client.runtime.facade import blocking
from mq.client.runtime.script import Raised, Script, UserCall
from mq.client.runtime.session import Session
from mq.records import Record, RecordCursor

T = TypeVar("T")


class Consumer(ConsumerBase[K, V]):
    """Reads `topics`, each partition in order. One thread reads.

    The members of a `group` share the partitions, and the group keeps their place. Without one it
    reads every partition, or those numbered in `partitions`. Iteration goes on until `stop`, or
    until each partition has reached `until`.

    With `commit="after"` a record, or a list, is done once the next is asked for or the `with`
    block ends without an exception. It is committed once the sends made meanwhile are acknowledged.
    Code that holds records for longer needs `"manual"`. With `"before"` a record is committed
    before it is handed out.
    """

    def _attach(
        self, session: Session, callbacks: RebalanceCallbacks, deserializer: Deserializer | None
    ) -> None:
        core = self._core
        self._reading = Reading(core, callbacks, deserializer)
        self._calls = ConsumerCalls(self._reading)

        # Nothing that the driver holds refers to the consumer, so one that is dropped is closed.
        driver = self._driver = Driver(session)
        driver.on_fork = core.unfinished.suspend
        driver.close_at_exit = partial(
            _close, driver, Reading(core, RebalanceCallbacks()), False, True
        )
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
        if self._reading.deserializer:
            return self
        # Not `yield from`, which would close the cursor at a `break` and drop its other records.
        records: Iterator[AnyRecord] = chain.from_iterable(iter(self._next_cursor, None))
        return records

    def __next__(self) -> Record[K, V]:
        if deserializer := self._reading.deserializer:
            converted = deserializer.try_next(self._core.unfinished)
            if converted := converted or self._carry_out(self._reading.deserialized(deserializer)):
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
        """The records that have come, after waiting `timeout` seconds at most for the first."""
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
        self._carry_out(HandlerLoop(self._reading, self._dead_letters, handler, policy).run())

    def stop(self) -> None:
        """End iteration, `run` and their waits. Safe from any thread or signal handler."""
        self._core.stop()
        self._driver.wake()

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

    def _next_cursor(self) -> RecordCursor | None:
        return self._core.unfinished.move_on() or self._carry_out(self._reading.cursor())

    def _check_function(self, name: str, function: object) -> None:
        checked.check_blocking(name, function)

    def _carry_out(self, script: Script[T]) -> T:
        return _follow(self._driver, script)


def _follow(driver: Driver, script: Script[T]) -> T:
    try:
        step = next(script)
        while True:
            try:
                result = _call(step) if isinstance(step, UserCall) else driver.run(step)
            except BaseException as error:
                step = script.throw(error)
            else:
                step = script.send(result)
    except StopIteration as end:
        value: T = end.value
        return value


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


def _close(driver: Driver, reading: Reading, finished: bool, quietly: bool) -> None:
    try:
        if driver.is_running:
            _follow(driver, reading.close(finished, quietly))
    finally:
        driver.close()
