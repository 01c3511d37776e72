"""`Consumer`: reading records, for blocking code."""

import math
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Literal, Self

from mq.client import arguments
from mq.client.arguments import Credentials, Servers, topic_name, whole
from mq.client.driver import Driver
from mq.client.fetcher import Fetcher, FetchSettings
from mq.client.reader import Reader, TopicPartition, take
from mq.client.stream import AtTime, Start
from mq.client.subscription import Subscription
from mq.protocol.errors import InvalidConfig
from mq.records import Record, RecordCursor

Place = Literal["earliest", "latest"] | int | datetime


class Consumer:
    """Reads every partition of `topics`, or those numbered in `partitions`, each in order.

    Iteration goes on until `stop`, or until each partition has reached `until`. One thread reads.
    """

    def __init__(
        self,
        servers: Servers = None,
        topics: str | Iterable[str] | None = None,
        *,
        partitions: Iterable[int] | None = None,
        start: Place = "earliest",
        until: Literal["end"] | int | datetime | None = None,
        on_data_loss: Literal["log", "raise"] = "log",
        timeout: float = 30.0,
        credentials: Credentials = None,
        transport: str | None = None,
    ) -> None:
        listed = [topics] if isinstance(topics, str) else topics or []
        names = list(dict.fromkeys(map(topic_name, listed)))
        if not names:
            raise InvalidConfig('A consumer needs topics, as in Consumer(topics=["orders"]).')
        session = arguments.new_session(servers, timeout, credentials, transport)
        fetcher = Fetcher(session, _settings(until, on_data_loss))
        subscription = Subscription(session, fetcher, names, _numbers(partitions), _start(start))
        self._reader = Reader(session, fetcher, subscription)
        self._cursors: list[RecordCursor] = []
        """The one, if any, that iteration is reading without asking the reader."""

        self._driver = Driver(session)
        self._driver.on_fork = partial(_close_all, self._cursors)
        weakref.finalize(self, self._driver.release).atexit = False

    def __iter__(self) -> Iterator[Record]:
        while cursor := self._next_cursor():
            yield from cursor

    def __next__(self) -> Record:
        while cursor := self._next_cursor():
            if record := next(cursor, None):
                return record
        raise StopIteration

    def poll(self, timeout: float | None = 1.0, max_records: int | None = None) -> list[Record]:
        """The records that have come, after waiting `timeout` seconds at most for the first."""
        most = sys.maxsize if max_records is None else whole("max_records", max_records, 1)
        cursors = self._driver.run(self._reader.cursors(arguments.wait_seconds(timeout)))
        return take(cursors or [], most)

    def batches(self, size: int = 500, wait: float = 1.0) -> Iterator[list[Record]]:
        """Lists of 1 to `size` records. A list waits `wait` seconds at most to fill."""
        size, wait = whole("size", size, 1), arguments.seconds("wait", wait)
        while cursors := self._driver.run(self._reader.cursors(math.inf, size, wait)):
            if records := take(cursors, size):
                yield records

    def seek(self, topic: str, partition: int, to: Place) -> None:
        """Go to "earliest", "latest", an offset, or the first record at or after a time."""
        self._driver.run(self._reader.seek(_partition((topic, partition)), _start(to)))

    def position(self, topic: str, partition: int) -> int:
        """The next offset to be handed out."""
        return self._driver.run(self._reader.position(_partition((topic, partition))))

    def assignment(self) -> set[TopicPartition]:
        """The `(topic, partition)` pairs being read. After this call their starts are fixed."""
        return self._driver.run(self._reader.assignment())

    def caught_up(self) -> bool:
        """Whether each partition has reached the end that it had when it was assigned."""
        return self._driver.run(self._reader.caught_up())

    def pause(self, *partitions: TopicPartition) -> None:
        """Hand out nothing from these `(topic, partition)` pairs, or from any if none is given."""
        self._driver.run(self._reader.set_paused(list(map(_partition, partitions)), True))

    def resume(self, *partitions: TopicPartition) -> None:
        """Undo `pause` for these pairs, or for all if none is given."""
        self._driver.run(self._reader.set_paused(list(map(_partition, partitions)), False))

    def stop(self) -> None:
        """End iteration and any wait for records. Safe from any thread or signal handler."""
        self._reader.stopped = True
        _close_all(self._cursors)
        self._driver.wake()

    @property
    def stopped(self) -> bool:
        return self._reader.stopped

    def close(self) -> None:
        self._driver.close()
        self._cursors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_cursor(self) -> RecordCursor | None:
        cursors = self._cursors
        if not cursors or cursors[0].exhausted:
            cursors.clear()
            cursors += (self._driver.run(self._reader.cursors(math.inf)) or [])[:1]
        return cursors[0] if cursors and not self._reader.stopped else None


def _close_all(cursors: list[RecordCursor]) -> None:
    for cursor in cursors:
        cursor.close()


def _start(place: object) -> Start:
    if isinstance(place, datetime):
        return AtTime(arguments.timestamp_ms(place))
    if place == "earliest":
        return "earliest"
    if place == "latest":
        return "latest"
    if not isinstance(place, int):
        raise InvalidConfig(
            f"A place to start is 'earliest', 'latest', an offset or a datetime, not {place!r}."
        )
    return whole("An offset", place, 0)


def _settings(until: object, on_data_loss: Literal["log", "raise"]) -> FetchSettings:
    if on_data_loss not in ("log", "raise"):
        raise InvalidConfig(f"on_data_loss is 'log' or 'raise', not {on_data_loss!r}.")
    if isinstance(until, datetime):
        moment = AtTime(arguments.timestamp_ms(until))
        due = time.monotonic() + moment.timestamp_ms / 1000 - time.time()
        return FetchSettings(moment, due, on_data_loss)
    if isinstance(until, int):
        return FetchSettings(whole("until", until, 0), on_data_loss=on_data_loss)
    if until not in (None, "end"):
        raise InvalidConfig(f"until is 'end', an offset or a datetime, not {until!r}.")
    return FetchSettings("end" if until else None, on_data_loss=on_data_loss)


def _numbers(partitions: object) -> list[int] | None:
    if partitions is None:
        return None
    listed = partitions if isinstance(partitions, Iterable) else [partitions]
    numbers = sorted({whole("A partition", number, 0) for number in listed})
    if not numbers:
        raise InvalidConfig("`partitions` is empty. Leave it out to read them all.")
    return numbers


def _partition(pair: object) -> TopicPartition:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidConfig(f"A partition is a (topic, number) pair, not {pair!r}.")
    return topic_name(pair[0]), whole("A partition", pair[1], 0)
