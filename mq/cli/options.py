"""The options that several commands share, and the first contact with a cluster."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Literal, TypeVar

import typer

from mq import Admin
from mq.protocol.errors import InvalidConfig
from mq.protocol.units import parse_count, parse_milliseconds, split

T = TypeVar("T")

_CONTACT_SECONDS = 3.0
_WORKING_SECONDS = 30.0


def parser(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Have Typer show the reason for a `ValueError`, beside the option's name."""

    def checked(text: str) -> T:
        try:
            return parse(str(text))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return checked


def parse_seconds(text: str) -> float:
    """A duration. Unlike in a topic's settings, a plain number counts seconds."""
    _, unit = split(text, "a duration such as 10, 500ms or 2min")
    return parse_milliseconds(text if unit else f"{text}s") / 1000


def parse_numbers(texts: Iterable[str], option: str) -> list[int]:
    """Numbers given as `1,2,4`, by repeating the option, or both."""
    try:
        return [parse_count(part) for text in texts for part in text.split(",")]
    except ValueError as error:
        raise InvalidConfig(f"{option}: {error}. Write numbers as in 1,2,4.") from None


def parse_separator(text: str) -> bytes:
    if not text:
        raise InvalidConfig("-K is empty. Give what stands between key and value, as in -K :")
    return os.fsencode(text.replace("\\t", "\t"))


def parse_pairs(texts: Iterable[str] | None, option: str) -> list[tuple[str, str]]:
    pairs = []
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InvalidConfig(f"{option} takes name=value, not {text[:80]!r}.")
        pairs.append((name, value))
    return pairs


class Acks(StrEnum):
    ALL = "all"
    LEADER = "1"
    NONE = "0"

    @property
    def argument(self) -> Literal["all", 1, 0]:
        return "all" if self is Acks.ALL else 1 if self is Acks.LEADER else 0


class Compression(StrEnum):
    NONE = "none"
    LZ4 = "lz4"

    @property
    def argument(self) -> Literal["lz4"] | None:
        return "lz4" if self is Compression.LZ4 else None


AcksOption = Annotated[
    Acks, typer.Option("--acks", case_sensitive=False, help="Which replicas must confirm.")
]
CompressionOption = Annotated[
    Compression, typer.Option("-z", "--compression", case_sensitive=False, help="How to compress.")
]
Servers = Annotated[
    str | None,
    typer.Option(
        "-s",
        "--servers",
        metavar="HOST:PORT,...",
        help="Nodes to ask. Default: $MQ_SERVERS, or 127.0.0.1:7650.",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(
        "--timeout",
        parser=parser(parse_seconds),
        metavar="SECONDS",
        help="How long to wait for the cluster. Default: 3 for its first answer, then 30.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")]
Config = Annotated[
    list[str] | None,
    typer.Option(
        "-c",
        "--config",
        metavar="NAME=VALUE",
        help="A topic setting, such as retention.ms=3d. May be repeated.",
    ),
]


def contact_seconds(timeout: float | None) -> float:
    """Short, so that a wrong address is found out soon."""
    return _CONTACT_SECONDS if timeout is None else timeout


def working_seconds(timeout: float | None) -> float:
    """Long enough to ride out a failover or a restart."""
    return _WORKING_SECONDS if timeout is None else timeout


@contextmanager
def connect(servers: str | None, timeout: float | None) -> Iterator[Admin]:
    """An `Admin` with the long timeout, once the cluster has replied within the short one."""
    with Admin(servers, timeout=contact_seconds(timeout)) as admin:
        admin.list_topics()
    with Admin(servers, timeout=working_seconds(timeout)) as admin:
        yield admin
