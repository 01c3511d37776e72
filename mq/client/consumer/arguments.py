"""Checks of what users pass to a consumer, and the settings that follow from it."""

import inspect
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal

from mq.client.arguments import (
    Duration,
    group_name,
    seconds,
    seconds_within,
    timestamp_ms,
    topic_name,
    whole,
)
from mq.client.consumer.deserializer import Deserializer, Function
from mq.client.consumer.fetcher import FetchSettings
from mq.client.consumer.group.membership import CommitMode, GroupSettings
from mq.client.consumer.group.processes import LocalProcesses
from mq.client.consumer.partition import AtTime, Start, TopicPartition
from mq.protocol import groups
from mq.protocol.errors import DeserializationError, InvalidConfig

Place = Literal["earliest", "latest"] | int | datetime
Until = Literal["end"] | int | datetime | tuple[Literal["end"], datetime] | None
ErrorTypes = type[Exception] | Iterable[type[Exception]]


@dataclass(frozen=True)
class RetryPolicy:
    retries: int
    backoff: float
    max_backoff: float
    transient: tuple[type[Exception], ...]
    dead_letter: str | None

    def is_transient(self, error: Exception) -> bool:
        cause = error.__cause__ if isinstance(error, DeserializationError) else None
        return isinstance(cause or error, self.transient)


def topic_names(topics: str | Iterable[str] | None) -> list[str]:
    listed = [topics] if isinstance(topics, str) else topics or []
    return list(dict.fromkeys(map(topic_name, listed)))


def topic_pattern(pattern: object) -> re.Pattern[str] | None:
    if pattern is None:
        return None
    if not isinstance(pattern.pattern if isinstance(pattern, re.Pattern) else pattern, str):
        raise InvalidConfig(
            f"pattern is a regular expression such as 'orders-.*', not {pattern!r}."
        )
    try:
        return pattern if isinstance(pattern, re.Pattern) else re.compile(str(pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidConfig(
            f"The pattern {pattern!r} is not a regular expression: {error}. "
            "'.*' stands for any text, as in 'orders-.*'."
        ) from None


def start(place: object) -> Start:
    if isinstance(place, datetime):
        return AtTime(timestamp_ms(place))
    if place == "earliest":
        return "earliest"
    if place == "latest":
        return "latest"
    if not isinstance(place, int):
        raise InvalidConfig(
            f"A place to start is 'earliest', 'latest', an offset or a datetime, not {place!r}."
        )
    return whole("An offset", place, 0)


def fetch_settings(
    until: object, on_data_loss: Literal["log", "raise"], isolation: object, group: str | None
) -> FetchSettings:
    if isolation not in ("read_committed", "read_uncommitted"):
        raise InvalidConfig(
            f"isolation is 'read_committed' or 'read_uncommitted', not {isolation!r}."
        )
    if on_data_loss not in ("log", "raise"):
        raise InvalidConfig(f"on_data_loss is 'log' or 'raise', not {on_data_loss!r}.")
    settings = partial(
        FetchSettings,
        on_data_loss=on_data_loss,
        group=group,
        committed=isolation == "read_committed",
    )
    if isinstance(until, datetime):
        moment = AtTime(timestamp_ms(until))
        due = time.monotonic() + moment.timestamp_ms / 1000 - time.time()
        return settings(moment, due, window_end=moment if group is None else None)
    match until:
        case ("end", datetime() as end) if group is None:
            return settings("end", window_end=AtTime(timestamp_ms(end)))
    if isinstance(until, int):
        return settings(whole("until", until, 0))
    if until not in (None, "end"):
        raise InvalidConfig(f"until is 'end', an offset or a datetime, not {until!r}.")
    return settings("end" if until else None)


def group_settings(
    group: str | None,
    topics: list[str],
    pattern: re.Pattern[str] | None,
    first: Start,
    commit: CommitMode,
    commit_interval: Duration,
    instance_id: str | None,
    session_timeout: Duration,
    max_poll_interval: Duration,
) -> GroupSettings | None:
    if commit not in ("after", "before", "manual"):
        raise InvalidConfig(f"commit is 'after', 'before' or 'manual', not {commit!r}.")
    commit_interval = seconds("commit_interval", commit_interval)
    session_timeout = seconds_within("session_timeout", session_timeout, groups.SESSION_TIMEOUT_MS)
    max_poll_interval = seconds_within(
        "max_poll_interval", max_poll_interval, groups.MAX_POLL_INTERVAL_MS
    )
    if group is None:
        if instance_id is not None or commit == "before":
            raise needs_group("instance_id" if instance_id is not None else 'commit="before"')
        return None
    if len(topics) > groups.MAX_MEMBER_TOPICS:
        raise InvalidConfig(f"A group's member reads {groups.MAX_MEMBER_TOPICS:,} topics at most.")
    return GroupSettings(
        group_name(group),
        tuple(topics),
        _process_name,
        first,
        commit,
        commit_interval,
        None if instance_id is None else group_name(instance_id, "instance"),
        session_timeout,
        max_poll_interval,
        LocalProcesses(),
        pattern,
    )


def check_function(name: str, function: object) -> None:
    """Refuse what would return without having done its work."""
    if not callable(function):
        raise InvalidConfig(f"{name} is a function, not {function!r}.")
    tests = inspect.isasyncgenfunction, inspect.isgeneratorfunction
    if any(test(part) for test in tests for part in (function, type(function).__call__)):
        raise InvalidConfig(
            f"{name} is a generator, so calling it would do nothing. Take `yield` out of it."
        )
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # Many compiled functions do not tell.
    try:
        signature.bind(None)
    except TypeError as error:
        raise InvalidConfig(f"{name} is called with one argument, but: {error}.") from None


def check_blocking(name: str, function: object) -> None:
    check_function(name, function)
    if _is_async(function):
        raise not_blocking(name)


def not_blocking(name: str) -> InvalidConfig:
    return InvalidConfig(
        f"{name} is async, so calling it would do nothing. Use a plain function, or mq.aio."
    )


def deserializer(of_key: Function, of_value: Function) -> Deserializer | None:
    for name, function in ("key_deserializer", of_key), ("deserializer", of_value):
        if function is not None:
            check_function(name, function)
            if _is_async(function):
                raise InvalidConfig(f"{name} is async. Give a plain function, such as json.loads.")
    return None if of_key is None and of_value is None else Deserializer(of_key, of_value)


def _is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def retry_policy(
    retries: int,
    backoff: Duration,
    max_backoff: Duration,
    transient: ErrorTypes,
    dead_letter: str | None,
) -> RetryPolicy:
    kinds: tuple[Any, ...] = tuple(transient) if isinstance(transient, Iterable) else (transient,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise InvalidConfig(
            f"transient lists exception classes, as in (ConnectionError,), not {transient!r}."
        )
    return RetryPolicy(
        whole("retries", retries, 0),
        seconds("backoff", backoff),
        seconds("max_backoff", max_backoff),
        kinds,
        None if dead_letter is None else topic_name(dead_letter),
    )


def numbers(partitions: object) -> list[int] | None:
    if partitions is None:
        return None
    listed = partitions if isinstance(partitions, Iterable) else [partitions]
    found = sorted({whole("A partition", number, 0) for number in listed})
    if not found:
        raise InvalidConfig("`partitions` is empty. Leave it out to have them all.")
    return found


def partition(pair: object) -> TopicPartition:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidConfig(f"A partition is a (topic, number) pair, not {pair!r}.")
    return topic_name(pair[0]), whole("A partition", pair[1], 0)


def offsets(given: object) -> dict[TopicPartition, int] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise InvalidConfig(
            f"Offsets are given as {{(topic, partition): next_offset}}, not {type(given).__name__}."
        )
    return {partition(pair): whole("An offset", offset, 0) for pair, offset in given.items()}


def needs_group(what: str) -> InvalidConfig:
    return InvalidConfig(f'{what} needs a group. Give the consumer one, as in group="billing".')


def _process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
