"""Checks of what users pass to clients, made before anything is sent."""

import math
import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import SystemRandom
from typing import get_args

from mq.client.runtime.session import Session, Transport
from mq.protocol.errors import InvalidConfig
from mq.protocol.groups import check_name
from mq.protocol.settings import SettingValue, TopicConfig, check_topic_name, find_setting
from mq.protocol.units import parse_bytes
from mq.transport.address import DEFAULT_PORT, Address
from mq.transport.keys import Key, read_key

Servers = str | Iterable[str] | None
Credentials = str | os.PathLike[str] | None
Config = Mapping[str, SettingValue | timedelta | None]
Duration = float | timedelta
"""A number is seconds."""

_EPOCH = datetime.fromtimestamp(0, UTC)
_LARGEST = (1 << 63) - 1


def new_session(
    servers: Servers, timeout: Duration, credentials: Credentials, transport: str | None
) -> Session:
    """A session from the arguments that every client takes."""
    if (timeout := seconds("timeout", timeout)) == 0:
        raise InvalidConfig("timeout must be more than 0 seconds.")
    # The system's randomness, because a forked child must not repeat its parent's ids.
    session = Session(addresses(servers), timeout, SystemRandom())
    session.transport = transport_name(transport)
    session.key = key_from(credentials)
    return session


def key_from(credentials: Credentials) -> Key | None:
    """An empty path means no key, whatever the environment says."""
    if credentials is None:
        credentials = os.environ.get("MQ_CREDENTIALS", "").strip()
    if not isinstance(credentials, str | os.PathLike):
        kind = type(credentials).__name__
        raise InvalidConfig(f"`credentials` is the path of a key file, not {kind}.")
    return read_key(Path(os.path.expanduser(credentials))) if credentials else None


def transport_name(transport: str | None) -> Transport:
    asked = str(transport or os.environ.get("MQ_TRANSPORT", "").strip() or "auto").strip().lower()
    names: tuple[Transport, ...] = get_args(Transport)
    if asked not in names:
        raise InvalidConfig(
            f"There is no transport {asked[:80]!r}. "
            "Set `transport` or $MQ_TRANSPORT to 'auto', 'tcp' or 'shm'."
        )
    return names[names.index(asked)]


def addresses(servers: Servers) -> list[Address]:
    if servers is None:
        servers = os.environ.get("MQ_SERVERS", "").strip() or f"127.0.0.1:{DEFAULT_PORT}"
    joined = servers if isinstance(servers, str) else ",".join(map(str, servers))
    found = [Address.parse(text) for text in joined.split(",") if text.strip()]
    if not found:
        raise InvalidConfig(f"`servers` is empty. Give host:port, as in 127.0.0.1:{DEFAULT_PORT}.")
    return list(dict.fromkeys(found))


def seconds(name: str, value: object) -> float:
    count = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(count, bool) or not isinstance(count, int | float) or not count >= 0:
        raise InvalidConfig(
            f"{name} is a number of seconds or a timedelta, 0 or more, not {value!r}."
        )
    return count


def seconds_within(name: str, value: object, bounds_ms: tuple[int, int]) -> float:
    low, high = (bound / 1000 for bound in bounds_ms)
    if not low <= (count := seconds(name, value)) <= high:
        raise InvalidConfig(f"{name} is from {low:g} to {high:,g} seconds, not {value!r}.")
    return count


def wait_seconds(value: object) -> float:
    """A call's own `timeout`, where `None` sets no limit."""
    return math.inf if value is None else seconds("timeout", value)


def whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= _LARGEST:
        raise InvalidConfig(f"{name} is a whole number, {least:,} or more, not {value!r}.")
    return value


def throttle(rate: object) -> int | None:
    """Bytes a second, from a number or a size such as "50MiB/s". `None` or "none" is no limit."""
    text = str(rate).strip().lower().removesuffix("/s")
    if text == "none":
        return None
    try:
        bytes_per_second = parse_bytes(text)
    except ValueError as error:
        raise InvalidConfig(f"A throttle is bytes a second, or none: {error}.") from None
    if not 0 < bytes_per_second < 1 << 53:
        raise InvalidConfig(f"A throttle is more than 0, as in 50MiB, or none; not {text!r}.")
    return bytes_per_second


def topic_name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidConfig(f"A topic's name is a str, not {type(name).__name__}.")
    check_topic_name(name)
    return name


def group_name(name: object, of: str = "group") -> str:
    """Or the name `of` an "instance"."""
    if not isinstance(name, str):
        raise InvalidConfig(f"The {of}'s name is a str, not {type(name).__name__}.")
    check_name(name, of)
    return name


def settings(config: Config) -> dict[str, str | None]:
    texts = {name: _setting_text(name, value) for name, value in config.items()}
    TopicConfig().altered(texts)
    return texts


def _setting_text(name: str, value: SettingValue | timedelta | None) -> str | None:
    if not isinstance(value, timedelta):
        return None if value is None else str(value)
    if not find_setting(name).name.endswith(".ms"):
        raise InvalidConfig(f"{name} is no duration, so it cannot be {value!r}.")
    seconds(name, value)  # As milliseconds, -1 would mean "for ever".
    return f"{-(-value // timedelta(milliseconds=1))}ms"


def timestamp_ms(moment: datetime) -> int:
    """The first record timestamp that is not before the moment."""
    if moment.utcoffset() is None:
        raise InvalidConfig(
            f"{moment.isoformat()} has no time zone. Give one, as in datetime.now(timezone.utc), "
            "or call .astimezone() on it for local time."
        )
    return -((_EPOCH - moment) // timedelta(milliseconds=1))
