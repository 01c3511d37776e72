"""`Producer` and its `Transaction`, for blocking code."""

import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

from mq.client import arguments
from mq.client.arguments import Credentials, Duration, Servers, wait_seconds
from mq.client.consumer.api import Consumer
from mq.client.consumer.calls import transactional_offsets_of
from mq.client.producer.accumulator import RecordAccumulator
from mq.client.producer.append import Appender, PendingRecord
from mq.client.producer.arguments import Field, K, V, producer_settings, transaction_settings
from mq.client.producer.delivery import Delivery
from mq.client.producer.sender import Sender
from mq.client.producer.transactions import TransactionScript, TransactionStep, Transactor
from mq.client.runtime import shutdown
from mq.client.runtime.driver import Driver
from mq.client.runtime.facade import compiled_as, follow
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import TimedOut

_MAX_CALLBACKS = 1 << 16
"""Sends wait when the user's callbacks fall this far behind."""

Drain = Callable[[], Operation[None]]


class Transaction:
    """What `Producer.transaction` returns, for one `with` block."""

    def __init__(self, script: TransactionScript, producer: Driver, consumer: Driver) -> None:
        self._script = script
        self._producer = producer
        self._consumer = consumer

    def committed(self, timeout: Duration | None = None) -> bool:
        """After the block, wait for its outcome. That settles a `CommitUnknown`."""
        return self._producer.run(self._script.is_committed(wait_seconds(timeout)))

    def __enter__(self) -> Self:
        follow(self._script.enter(), self._take)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        follow(self._script.commit() if kind is None else self._script.abort(), self._take)

    def _take(self, step: TransactionStep) -> object:
        return (self._consumer if step.on_consumer else self._producer).run(step.operation)


class Producer(Appender[K, V]):
    """Sends records in batches, in order, and each once. Any number of threads may share one.

    A send is retried for `timeout` seconds. Its error comes from its `Delivery`, or else from the
    next `flush` or `close`.
    """

    def __init__(
        self,
        servers: Servers = None,
        *,
        acks: Literal["all", 1, 0] = "all",
        linger: Duration = 0.005,
        compression: Literal["lz4"] | None = None,
        buffer_bytes: int = 64 << 20,
        serializer: Callable[[V], Field] | None = None,
        key_serializer: Callable[[K], Field] | None = None,
        transactional_id: str | None = None,
        transaction_timeout: Duration = 60.0,
        timeout: Duration = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        settings = producer_settings(
            acks,
            linger,
            compression,
            buffer_bytes,
            serializer=serializer,
            key_serializer=key_serializer,
        )
        transactions = transaction_settings(transactional_id, transaction_timeout, settings)
        session = self._session = arguments.new_session(servers, timeout, credentials, transport)
        driver = self._driver = Driver(session, _MAX_CALLBACKS)

        # Nothing that the driver holds refers to the producer, so one that is dropped is closed.
        def send_slowly(topic: str, record: PendingRecord) -> Delivery:
            if sys.is_finalizing():
                shutdown.fail("A record was sent after the interpreter had shut down, and is lost.")
            if topic not in accumulator.batches_by_topic:
                arguments.topic_name(topic)
            return driver.run(accumulator.send(topic, record))

        transactor = (
            Transactor(session, settings, transactions, driver.run) if transactions else None
        )
        accumulator = (transactor or Sender(session, settings, driver.run)).accumulator
        drain = (transactor or accumulator).close
        self._transactor, self._accumulator, self._drain = transactor, accumulator, drain
        accumulator.watch = driver.watch
        driver.on_fork = accumulator.batches_by_topic.clear
        driver.flush_at_exit = partial(_flush, driver, accumulator)
        driver.close_at_exit = partial(_close, driver, drain)
        shutdown.producers.add(accumulator.failures)
        weakref.finalize(self, _close_dropped, driver, session, accumulator, drain).atexit = False
        super().__init__(
            accumulator.batches_by_topic,
            serializer,
            key_serializer,
            send_slowly,
            driver.pump,
            driver.keep_up,
        )

    @compiled_as(Appender.send)
    def send(
        self,
        topic: str,
        value: V | None,
        key: K | None = None,
        *,
        headers: Mapping[str, Field] | Iterable[tuple[str, Field]] | None = None,
        partition: int | None = None,
        timestamp: int | datetime | None = None,
    ) -> Delivery:
        """Queue a copy of one record, and return its `Delivery`.

        It waits only for a new topic, or for room in the buffer. The record goes to `partition`,
        or else to its key's, or else to any. `timestamp` is a `datetime` or milliseconds.
        `UnknownTopic`, `MessageTooLarge` and `MissingKey` are raised here, and any later error by
        the delivery.
        """
        raise NotImplementedError  # The body is in append.pyx.

    @compiled_as(Appender.send_many)
    def send_many(
        self, topic: str, values: Iterable[V | None], keys: Iterable[K | None] | None = None
    ) -> Delivery:
        """Queue a record for each value, and return one `Delivery` for them all."""
        raise NotImplementedError

    def flush(self, timeout: Duration | None = None) -> None:
        """Wait for everything sent so far, and for its callbacks.

        Raises `DeliveryError` if a send failed whose error the caller has not seen.
        """
        seconds = wait_seconds(timeout)
        if not self._driver.is_unused:
            self._conclude(_flush(self._driver, self._accumulator, seconds))

    def transaction(self, consumer: Consumer[Any, Any] | None = None) -> Transaction:
        """A `with` block whose sends are committed together, or not at all.

        The same commit covers every record that `consumer` has handed out. It needs a group and
        `commit="manual"`. An exception aborts, and rewinds the consumer to its committed offsets.
        After `TransactionAborted` or `CommitUnknown`, poll again; `Fenced` is fatal.
        """
        script = TransactionScript(self._transactor, transactional_offsets_of(consumer, Consumer))
        return Transaction(script, self._driver, (consumer or self)._driver)

    def transports(self) -> frozenset[str]:
        """How records last went to each shard: "tcp", "shm" (shared memory), both or neither."""
        return self._session.transports

    def close(self) -> None:
        """Flush, and release the connections. It raises as `flush` does."""
        self._conclude(_close(self._driver, self._drain))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            _close(self._driver, self._drain)
            shutdown.log_beside(error, self._accumulator.failures)

    def _conclude(self, callbacks_ran: bool) -> None:
        self._accumulator.failures.raise_any()
        if not callbacks_ran:
            raise TimedOut("The sends are over, but a callback or log handler is still running.")


def _flush(driver: Driver, accumulator: RecordAccumulator, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    driver.run(accumulator.flush(timeout))
    return driver.await_callbacks(deadline - time.monotonic())


def _close(driver: Driver, drain: Drain) -> bool:
    try:
        if driver.is_running:
            driver.run(drain())
    finally:
        callbacks_ran = driver.close()
    return callbacks_ran


def _close_dropped(
    driver: Driver, session: Session, accumulator: RecordAccumulator, drain: Drain
) -> None:
    if sys.is_finalizing():  # It has been flushed, and modules can no longer be imported.
        return

    def finish() -> Operation[None]:
        yield from drain()
        shutdown.abandon(accumulator.failures, session)

    if not driver.is_running:
        shutdown.abandon(accumulator.failures, session)
    driver.release(finish())
