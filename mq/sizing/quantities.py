"""Quantities as people type them when they size a cluster: `1M`, `20TB`, `25Gbit`, `7d`, `30%`.

Whatever could mean two things is refused with both spellings, since a wrong guess buys hardware.
"""

import re
from fractions import Fraction

from mq.protocol import units

_LARGEST = 10**21
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "million": 10**6, "billion": 10**9}


def parse_rate(text: str) -> Fraction:
    """Messages a second, from `1M`, `250k/s` or `2 billion/day`."""
    expected = "a number of messages such as 50000, 250k, 1M or 40M/h"
    number, unit = units.split(text, expected)
    match = re.fullmatch(r"([a-z]*?)(?:msgs?|messages?|records?)?(?:/([a-z]+))?", unit.lower())
    period = match and units.MILLISECONDS.get(match[2] or "s")
    if not match or not period or match[1] not in _MULTIPLIERS:
        raise ValueError(f"{text!r} is not {expected}")
    return _checked(text, number * _MULTIPLIERS[match[1]] * 1000 / period)


def parse_message_size(text: str) -> Fraction:
    """Bytes. A plain number counts them."""
    return parse_size(f"{text}B" if text.rstrip()[-1:].isdigit() else text)


def parse_size(text: str) -> Fraction:
    return _checked(text, units.size(text))


def parse_speed(text: str) -> Fraction:
    """Bytes a second, from `25Gbit`, `25Gbps`, `25GbE`, `25Gb/s` or `500MB/s`."""
    expected = "a speed such as 25Gbit or 500MB/s"
    number, unit = units.split(text, expected)
    match = re.fullmatch(r"([kmgtp]i?|)(bits?|bytes?|be|b|)(/s|/sec|ps|)", unit, re.IGNORECASE)
    if not match or not (match[1] or match[2]):
        raise ValueError(f"{text!r} is not {expected}")
    prefix, kind, per_second = match.groups()
    amount = _checked(text, number * units.PREFIXES[prefix.lower()])
    if kind.lower() in ("bit", "bits", "be"):
        return amount / 8
    if kind.lower() in ("byte", "bytes"):
        return amount
    # The case of a lone "b" tells bits from bytes only if the typist minded case at all.
    if kind == "b" and (prefix[:1].isupper() or per_second == "ps"):
        return amount / 8
    if kind == "B" and per_second.islower():
        return amount
    prefix = prefix.capitalize()
    raise ValueError(f"{text!r} could be bits or bytes. Write {prefix}bit or {prefix}B/s")


def parse_duration(text: str) -> Fraction:
    """Seconds."""
    return _checked(text, units.duration(text) / 1000)


def parse_share(text: str) -> Fraction:
    """From 0 to below 1, typed in percent."""
    expected = "a share from 0% to below 100%"
    number, unit = units.split(text, expected)
    if not unit and 0 < number <= 1:
        raise ValueError(f"{text!r} could be a fraction or percent. Write it as in 30%")
    if unit not in ("", "%") or number >= 100:
        raise ValueError(f"{text!r} is not {expected}")
    return number / 100


def _checked(text: str, amount: Fraction) -> Fraction:
    if not amount:
        raise ValueError(f"{text!r} is nothing. Give more than 0")
    if amount > _LARGEST:
        raise ValueError(f"{text!r} is beyond any cluster")
    return amount
