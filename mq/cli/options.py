"""The options that several commands share, and the first contact with a cluster."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import click

from mq import Admin
from mq.protocol.errors import InvalidConfig
from mq.protocol.units import parse_count, parse_milliseconds

_CONTACT_SECONDS = 3.0
_WORKING_SECONDS = 30.0

Decorator = Callable[[Any], Any]
Acks = Literal["all", 1, 0]
Codec = Literal["lz4"] | None


def parsed(*names: str, parse: Callable[[str], object], **details: Any) -> Decorator:
    """An option read by `parse`, whose `ValueError` is shown beside the option's name."""

    def read(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(*names, callback=read, **details)


def count(*names: str, least: int, **details: Any) -> Decorator:
    def parse(text: str) -> int:
        if (number := parse_count(text)) < least:
            raise ValueError(f"{number} is less than {least}")
        return number

    return parsed(*names, parse=parse, type=str, **{"metavar": "N", **details})


def choice(*names: str, among: Mapping[str, object], **details: Any) -> Decorator:
    kind = click.Choice(list(among), case_sensitive=False)
    return parsed(*names, parse=among.__getitem__, type=kind, **details)


def parse_seconds(text: str) -> float:
    """A duration. Unlike in a topic's settings, a plain number counts seconds."""
    plain = text.strip().replace(".", "", 1).isdecimal()
    milliseconds = parse_milliseconds(f"{text}s" if plain else text)
    if milliseconds < 0:
        raise ValueError(f"{text!r} is less than no time")
    return milliseconds / 1000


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


def parse_pairs(texts: Iterable[str], option: str) -> list[tuple[str, str]]:
    pairs = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InvalidConfig(f"{option} takes name=value, not {text[:80]!r}.")
        pairs.append((name, value))
    return pairs


servers = click.option(
    "-s",
    "--servers",
    metavar="HOST:PORT,...",
    help="Nodes to ask. Default: $MQ_SERVERS, or 127.0.0.1:7650.",
)
timeout = parsed(
    "--timeout",
    parse=parse_seconds,
    metavar="SECONDS",
    help="How long to wait for the cluster. Default: 3 for its first answer, then 30.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
config = click.option(
    "-c",
    "--config",
    multiple=True,
    metavar="NAME=VALUE",
    help="A topic setting, such as retention.ms=3d. May be repeated.",
)
acks = choice(
    "--acks", among={"all": "all", "1": 1, "0": 0}, default="all", help="Who must confirm a write."
)
compression = choice(
    "-z", "--compression", among={"none": None, "lz4": "lz4"}, default="none", help="The codec."
)


def client(command: Callable[..., None]) -> Any:
    """The options of every command that talks to a cluster: `servers`, `timeout` and `as_json`."""
    return servers(timeout(as_json(command)))


def contact_seconds(timeout: float | None) -> float:
    """Short, so that a wrong address is found out soon."""
    return _CONTACT_SECONDS if timeout is None else timeout


def working_seconds(timeout: float | None) -> float:
    """Long enough to ride out a failover or a restart."""
    return _WORKING_SECONDS if timeout is None else timeout


def make_contact(servers: str | None, timeout: float | None) -> None:
    with Admin(servers, timeout=contact_seconds(timeout)) as admin:
        admin.list_topics()


def connect(servers: str | None, timeout: float | None) -> Admin:
    """A patient `Admin` for a cluster that has just answered an impatient one."""
    make_contact(servers, timeout)
    return Admin(servers, timeout=working_seconds(timeout))
