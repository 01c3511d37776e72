"""`Producer`: sending records, for blocking code."""

import logging
import weakref
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

from mq.client import arguments
from mq.client.accumulator import Accumulator
from mq.client.arguments import Credentials, Servers, wait_seconds
from mq.client.delivery import Delivery
from mq.client.driver import Driver
from mq.client.intake import Entry, Intake
from mq.client.outcome import Outcome
from mq.client.producer_arguments import producer_settings
from mq.client.sender import Sender
from mq.client.session import Operation
from mq.protocol.errors import DeliveryError
from mq.protocol.wire import Buffer

log = logging.getLogger("mq")


class Producer(Intake):
    """Sends records in batches, in order, and each once. Any number of threads may share one.

    A send is retried for `timeout` seconds. Its error comes from its `Delivery`, or else from the
    next `flush` or `close`.
    """

    def __init__(
        self,
        servers: Servers = None,
        *,
        acks: Literal["all", 1, 0] = "all",
        linger: float = 0.005,
        compression: Literal["lz4"] | None = None,
        buffer_bytes: int = 64 << 20,
        serializer: Callable[[Any], Buffer | str | None] | None = None,
        timeout: float = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        settings = producer_settings(acks, linger, compression, buffer_bytes, serializer)
        session = arguments.new_session(servers, timeout, credentials, transport)
        driver = self._driver = Driver(session)

        # Nothing that the driver holds refers to the producer, so one that is dropped is closed.
        def wait(outcome: Outcome, timeout: float | None) -> None:
            driver.run(buffer.settled(outcome, wait_seconds(timeout)))

        def send_slowly(topic: str, entry: Entry) -> Delivery:
            if topic not in buffer.slots:
                arguments.topic_name(topic)
            return driver.run(buffer.send(topic, entry))

        buffer = self._buffer = Sender(session, settings, wait).accumulator
        driver.on_fork = buffer.slots.clear
        driver.on_exit = partial(_close_and_log, driver, buffer)
        weakref.finalize(self, _close_dropped, driver, buffer).atexit = False
        super().__init__(buffer.slots, serializer, send_slowly, driver.pump)

    def flush(self, timeout: float | None = None) -> None:
        """Wait for everything sent so far, and for its callbacks.

        Raises `DeliveryError` if a send failed whose error the caller has not seen.
        """
        seconds = wait_seconds(timeout)
        if not self._driver.is_unused:
            self._driver.run(self._buffer.flush(seconds))
            self._driver.await_callbacks()
            self._driver.run(self._buffer.report())

    def close(self) -> None:
        """Flush, and release the connections. It raises as `flush` does."""
        _close(self._driver, self._buffer)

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
            _close_and_log(self._driver, self._buffer)


def _close(driver: Driver, buffer: Accumulator) -> None:
    try:
        if driver.is_running:
            driver.run(buffer.close())
    finally:
        driver.close()
    if not driver.is_inherited:
        buffer.failures.raise_any()


def _close_and_log(driver: Driver, buffer: Accumulator) -> None:
    try:
        _close(driver, buffer)
    except DeliveryError as error:
        log.error("%s", error)


def _close_dropped(driver: Driver, buffer: Accumulator) -> None:
    def finish() -> Operation[None]:
        yield from buffer.close()
        try:
            buffer.failures.raise_any()
        except DeliveryError as error:
            log.error("%s", error)

    driver.release(finish())
