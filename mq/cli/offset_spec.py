"""Parses a position in a partition, as `-o`, `--until` and `--to` take it."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from mq.protocol.errors import InvalidConfig
from mq.protocol.units import duration

FORMS = "start, end, an offset, -N for N before the end, @-1h, @10:00 or @2026-01-31T09:00"

_NUMBER = re.compile(r"-?[0-9]{1,18}")
_YEAR_FIRST = re.compile(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})(?:[T ]+(.+))?")
_YEAR_LAST = re.compile(r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{2,4}\b.*")
_RECENT_DAY = re.compile(r"(TODAY|YESTERDAY|(?=[0-9]{1,2}:))[T ]*([0-9].*)?")
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Earliest:
    pass


@dataclass(frozen=True)
class BeforeEnd:
    count: int


END = BeforeEnd(0)
OffsetSpec = Earliest | BeforeEnd | int | datetime

_WORDS: dict[str, OffsetSpec] = {
    "start": Earliest(),
    "beginning": Earliest(),
    "earliest": Earliest(),
    "end": END,
    "latest": END,
}


def parse_offset_spec(text: str) -> OffsetSpec:
    """Raises `ValueError` with the reason. A time comes back with its zone."""
    word = text.strip().lower()
    if word in _WORDS:
        return _WORDS[word]
    if _NUMBER.fullmatch(word):
        return BeforeEnd(-int(word)) if word.startswith("-") else int(word)
    if not word.startswith("@"):
        raise ValueError(f"{text[:80]!r} is not one of {FORMS}")
    try:
        return max(_parse_time(text.strip()[1:].strip()), _EPOCH)
    except OverflowError:
        raise ValueError(f"{text[:80]!r} is too far from now") from None


def offset_option(text: str, option: str) -> OffsetSpec:
    try:
        return parse_offset_spec(text)
    except ValueError as error:
        raise InvalidConfig(f"{option}: {error}.") from None


def timestamp_spelling(offset: int) -> str | None:
    """The time that was meant, if the number has the digits of seconds or of milliseconds."""
    return f"@{offset:0<13}" if len(str(offset)) in (10, 13) else None


def _parse_time(text: str) -> datetime:
    now = datetime.now(UTC)
    if text.startswith("-") or text.lower().endswith("ago"):
        if _NUMBER.fullmatch(text):
            raise ValueError(f"@{text} has no unit. Write @{text}s, @{text}m, @{text}h or @{text}d")
        length = duration(text[1:] if text.startswith("-") else text[:-3])
        return now - timedelta(milliseconds=int(length))
    if (text := text.upper()) == "NOW":
        return now
    if match := _RECENT_DAY.fullmatch(text):
        return _parse_recent_day(match[1], match[2] or "00:00", now)
    if _NUMBER.fullmatch(text):
        if len(text) != 13:
            raise ValueError(
                f"@{text} could be a date, seconds or milliseconds. Write a date as @2026-01-31, "
                "or a record's timestamp with all its 13 digits"
            )
        return _EPOCH + timedelta(milliseconds=int(text))
    if _YEAR_LAST.fullmatch(text):
        raise ValueError(
            f"in {text[:80]!r} the order of day and month is a guess. "
            "Put the year first, as in @2026-01-31T09:00"
        )
    return _with_zone(_parse_year_first(text))


def _parse_recent_day(day: str, clock: str, now: datetime) -> datetime:
    date = now.astimezone().date() - timedelta(days=day == "YESTERDAY")
    moment = _with_zone(_parse_year_first(f"{date} {clock}"))
    if moment > now and not day:
        raise ValueError(
            f"{clock} has not come yet today. Write '@yesterday {clock}' or '@today {clock}'"
        )
    return moment


def _parse_year_first(text: str) -> datetime:
    advice = "Write it as @2026-01-31, @2026-01-31T09:00 or @2026-01-31T09:00Z"
    if not (match := _YEAR_FIRST.fullmatch(text)):
        raise ValueError(f"{text[:80]!r} is not a time. {advice}")
    year, month, day, clock = match.groups("00:00")
    clock = re.sub(r"^(?=[0-9]:)", "0", clock).replace("UTC", "Z").replace(" ", "")
    try:
        return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{clock}")
    except ValueError:
        raise ValueError(f"there is no time {text[:80]!r}. {advice}") from None


def _with_zone(moment: datetime) -> datetime:
    if moment.tzinfo:
        return moment
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise ValueError(
            f"the clocks change here around {moment:%Y-%m-%d %H:%M}, so it is not one moment. "
            f"Add the zone, as in @{moment.astimezone().isoformat(timespec='minutes')}"
        )
    return moment.astimezone()
