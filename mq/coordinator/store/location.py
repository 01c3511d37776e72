"""A store's location as users write it: `sqlite:PATH` or `etcd://HOST:PORT,...[/NAME]`."""

import re
from pathlib import Path
from typing import NamedTuple

from mq.protocol.errors import InvalidConfig
from mq.transport.address import Address

ETCD_PORT = 2379
_SQLITE = re.compile(r"sqlite:(?://(?=/))?(.+)", re.IGNORECASE)
_ETCD = re.compile(r"etcd://([^/]+)(?:/([A-Za-z0-9._-]{1,64}))?/?", re.IGNORECASE)


class SqliteLocation(NamedTuple):
    path: Path

    def __str__(self) -> str:
        return f"sqlite:{self.path}"


class EtcdLocation(NamedTuple):
    endpoints: tuple[Address, ...]
    prefix: str
    """One name with no slash, so that no cluster's keys lie inside another's."""

    def __str__(self) -> str:
        return f"etcd://{','.join(map(str, self.endpoints))}/{self.prefix}"


Location = SqliteLocation | EtcdLocation


def parse_location(text: str) -> Location:
    if match := _SQLITE.fullmatch(text.strip()):
        return SqliteLocation(Path(match[1]))
    if "@" in text:
        raise InvalidConfig(
            "a store's address takes no user or password. Set store_user and store_password_file."
        )
    if match := _ETCD.fullmatch(text.strip()):
        endpoints = tuple(Address.parse(each, ETCD_PORT) for each in match[1].split(","))
        return EtcdLocation(endpoints, match[2] or "mq")
    raise InvalidConfig(
        f"{text[:200]!r} is not a store. Write sqlite:PATH, or etcd://a:2379,b:2379 and "
        "optionally /NAME."
    )
