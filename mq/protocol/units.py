"""Durations, sizes, counts and switches as people write them: `1h30m`, `10 GiB`, `true`.

Settings, options and `mq plan` all read them here. What could mean two things is refused with a
`ValueError` that gives both spellings.
"""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction

_MAX_CHARACTERS = 40
_QUANTITY = re.compile(r"([0-9.,][0-9.,_' ]*)(?:[eE]\+?([0-9]{1,3}))?(.*)")
_NEXT_TERM = re.compile(r"(?<=[a-z])(?<![0-9]e),? ?(?=[0-9])", re.IGNORECASE)
"""Between a unit and a number. The `e` of `1e6` is no unit."""

_DAY = 86_400_000
_SHOWN_DURATIONS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": _DAY}
MILLISECONDS = {
    spelling: milliseconds
    for milliseconds, spellings in (
        (1, "ms msec millis millisecond milliseconds"),
        (1000, "s sec secs second seconds"),
        (60_000, "m min mins minute minutes"),
        (3_600_000, "h hr hrs hour hours"),
        (_DAY, "d day days"),
        (7 * _DAY, "w wk week weeks"),
        (30 * _DAY, "mo month months"),
        (365 * _DAY, "y yr year years"),
    )
    for spelling in spellings.split()
}
_SHOWN_SIZES = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
PREFIXES = {"": 1} | {
    letter + binary: base**power
    for power, letter in enumerate("kmgtp", 1)
    for binary, base in (("", 1000), ("i", 1024))
}

_A_DURATION = "a duration such as 500ms, 30s, 15min, 1h30m or 7 days"
_A_SIZE = "a size such as 500B, 64KiB, 500MB or 10GiB"


def parse_milliseconds(text: str) -> int:
    """A duration, where a plain number counts milliseconds."""
    return _whole(text, _A_DURATION, duration)


def parse_bytes(text: str) -> int:
    """A size, where a plain number counts bytes."""
    return _whole(text, _A_SIZE, size)


def parse_count(text: str) -> int:
    return _whole(text, "a whole number", None)


def duration(text: str) -> Fraction:
    """Milliseconds, from terms that each have a unit. A month has 30 days, and a year 365."""
    total, larger = Fraction(0), None
    for term in _NEXT_TERM.split(_tidied(text, _A_DURATION)):
        number, unit = split(term, _A_DURATION)
        scale = MILLISECONDS.get(unit.lower())
        if scale is None or (larger is not None and scale >= larger):
            raise ValueError(f"{text!r} is not {_A_DURATION}")
        if unit == "M" and (larger is None or larger > MILLISECONDS["mo"]):
            raise ValueError(f"{text!r} could be minutes or months. Write min or mo")
        total, larger = total + number * scale, scale
    return total


def size(text: str) -> Fraction:
    """Bytes, from a number with a unit."""
    number, unit = split(text, _A_SIZE)
    if re.fullmatch("[KMGTP]", prefix := unit.upper()):
        raise ValueError(f"{text!r} could be decimal or binary. Write {prefix}B or {prefix}iB")
    if not unit or not (match := re.fullmatch(r"([kmgtp]i?|)(?:b|bytes?|)", unit.lower())):
        raise ValueError(f"{text!r} is not {_A_SIZE}")
    return number * PREFIXES[match[1]]


def split(text: str, expected: str) -> tuple[Fraction, str]:
    """The number that a text begins with, and the rest without its spaces."""
    match = _QUANTITY.fullmatch(_tidied(text, expected))
    if not match or (number := _number(match[1].strip())) is None:
        raise ValueError(f"{text!r} is not {expected}")
    return number * 10 ** int(match[2] or 0), match[3].replace(" ", "")


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "false"):
        raise ValueError(f"{text!r} is not true or false")
    return word == "true"


def format_milliseconds(milliseconds: int) -> str:
    """Write a duration in the largest unit that keeps it exact."""
    return _format(milliseconds, _SHOWN_DURATIONS)


def format_bytes(count: int) -> str:
    """Write a size in the largest unit that keeps it exact."""
    return _format(count, _SHOWN_SIZES)


def _whole(text: str, expected: str, with_unit: Callable[[str], Fraction] | None) -> int:
    """Kafka's settings spell "no limit" as -1, so there may be a sign."""
    unsigned = text.strip().removeprefix("-")
    amount, unit = split(unsigned, expected)
    if unit and with_unit:
        amount = with_unit(unsigned)
    elif unit or amount.denominator > 1:
        raise ValueError(f"{text!r} is not {expected}")
    if 0 < amount < 1:
        raise ValueError(f"{text!r} is so little that it would count as 0")
    return int(amount) if unsigned == text.strip() else -int(amount)


def _tidied(text: str, expected: str) -> str:
    if len(tidy := " ".join(text.split())) > _MAX_CHARACTERS:
        raise ValueError(f"{tidy[:_MAX_CHARACTERS]!r} is not {expected}")
    return tidy


def _number(digits: str) -> Fraction | None:
    if match := re.fullmatch(r"([1-9][0-9]{0,2})[.,]([0-9]{3})", digits):
        whole, rest = match.groups()
        fraction = f"{whole}.{rest}0" if rest[-1] != "0" else f"{whole}.{rest}".rstrip("0")
        raise ValueError(
            f"{digits!r} is read differently from one country to the next. "
            f"Write {whole}{rest} or {fraction.rstrip('.')}"
        )
    if re.fullmatch(r"[0-9]*[.,]?[0-9]+", digits):
        return Fraction(digits.replace(",", "."))
    if match := re.fullmatch(r"[0-9]{1,3}([.,_' ])[0-9]{3}(?:\1[0-9]{3})*", digits):
        return Fraction(digits.replace(match[1], ""))
    return None


def _format(amount: int, units: Mapping[str, int]) -> str:
    if amount <= 0:
        return str(amount)
    unit = max((unit for unit in units if amount % units[unit] == 0), key=units.__getitem__)
    return f"{amount // units[unit]}{unit}"
