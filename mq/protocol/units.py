"""Durations, sizes and switches as people write them: `7d`, `10GiB`, `true`."""

import re
from collections.abc import Mapping
from decimal import Decimal

_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_BINARY_BYTES = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_DECIMAL_BYTES = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_QUANTITY = re.compile(r"\s*(-?[0-9]{1,19}(?:\.[0-9]{1,9})?)\s*([a-z]*)\s*")


def parse_milliseconds(text: str) -> int:
    """Read a duration; a plain number counts milliseconds."""
    return _parse(text, _MILLISECONDS, "a duration such as 500ms, 30s, 15m, 12h or 7d")


def parse_bytes(text: str) -> int:
    """Read a size; a plain number counts bytes."""
    return _parse(text, _BINARY_BYTES | _DECIMAL_BYTES, "a size such as 64KiB, 500MB or 10GiB")


def parse_count(text: str) -> int:
    return _parse(text, {}, "a whole number")


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "false"):
        raise ValueError(f"{text!r} is not true or false")
    return word == "true"


def format_milliseconds(milliseconds: int) -> str:
    """Write a duration in the largest unit that keeps it exact."""
    return _format(milliseconds, _MILLISECONDS)


def format_bytes(size: int) -> str:
    """Write a size in the largest unit that keeps it exact."""
    return _format(size, _BINARY_BYTES)


def _parse(text: str, units: Mapping[str, int], expected: str) -> int:
    scales = {"": 1} | {unit.lower(): scale for unit, scale in units.items()}
    match = _QUANTITY.fullmatch(text.lower())
    # "1.000" is a thousand to some people and one to others, so a fraction needs a unit.
    if not match or match[2] not in scales or ("." in match[1] and not match[2]):
        raise ValueError(f"{text!r} is not {expected}")
    return int(Decimal(match[1]) * scales[match[2]])


def _format(amount: int, units: Mapping[str, int]) -> str:
    if amount <= 0:
        return str(amount)
    unit = max((unit for unit in units if amount % units[unit] == 0), key=units.__getitem__)
    return f"{amount // units[unit]}{unit}"
