"""Quantities as people type them when they size a cluster: `1M`, `20TB`, `25Gbit`, `7d`, `30%`.

Whatever could mean two things is refused with both spellings, since a wrong guess buys hardware.
"""

import re
from fractions import Fraction

_MAX_CHARACTERS = 40
_LARGEST = 10**18
_QUANTITY = re.compile(r"([0-9.,][0-9.,_' ]*)(?:[eE]\+?([0-9]{1,2}))?(.*)")
_PREFIXES = "kmgtp"
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "million": 10**6, "billion": 10**9}
_DAY = 86_400
_SECONDS = {
    spelling: seconds
    for seconds, spellings in (
        (1, "s sec secs second seconds"),
        (60, "min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (_DAY, "d day days"),
        (7 * _DAY, "w wk week weeks"),
        (30 * _DAY, "mo month months"),
        (365 * _DAY, "y yr year years"),
    )
    for spelling in spellings.split()
}


def parse_rate(text: str) -> Fraction:
    """Messages a second, from `1M`, `250k/s` or `2 billion/day`."""
    expected = "a number of messages such as 50000, 250k, 1M or 40M/h"
    number, unit = _split(text, expected)
    match = re.fullmatch(r"([a-z]*?)(?:msgs?|messages?|records?)?(?:/([a-z]+))?", unit.lower())
    if not match or match[1] not in _MULTIPLIERS or (period := match[2] or "s") not in _SECONDS:
        raise ValueError(f"{text!r} is not {expected}")
    return number * _MULTIPLIERS[match[1]] / _SECONDS[period]


def parse_message_size(text: str) -> Fraction:
    """Bytes. A plain number counts them."""
    return parse_size(f"{text}B" if text.rstrip()[-1:].isdigit() else text)


def parse_size(text: str) -> Fraction:
    expected = "a size such as 500B, 1KB, 64KiB or 20TB"
    number, unit = _split(text, expected)
    if re.fullmatch("[kmgtp]", unit.lower()):
        prefix = unit.upper()
        raise ValueError(f"{text!r} could be decimal or binary. Write {prefix}B or {prefix}iB")
    if not (match := re.fullmatch(r"([kmgtp]i?|)(?:b|bytes?)", unit.lower())):
        raise ValueError(f"{text!r} is not {expected}")
    return number * _scale(match[1])


def parse_speed(text: str) -> Fraction:
    """Bytes a second, from `25Gbit`, `25Gbps`, `25GbE`, `25Gb/s` or `500MB/s`."""
    expected = "a speed such as 25Gbit or 500MB/s"
    number, unit = _split(text, expected)
    match = re.fullmatch(r"([kmgtp]i?|)(bits?|bytes?|be|b|)(/s|/sec|ps|)", unit, re.IGNORECASE)
    if not match or not (match[1] or match[2]):
        raise ValueError(f"{text!r} is not {expected}")
    prefix, kind, per_second = match.groups()
    amount = number * _scale(prefix.lower())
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
    """Seconds. A month has 30 days, and a year 365."""
    expected = "a time such as 90min, 12h, 7d, 2w or 6mo"
    number, unit = _split(text, expected)
    if unit.lower() == "m":
        raise ValueError(f"{text!r} could be minutes or months. Write min or mo")
    if unit.lower() not in _SECONDS:
        raise ValueError(f"{text!r} is not {expected}")
    return number * _SECONDS[unit.lower()]


def parse_share(text: str) -> Fraction:
    """From 0 to below 1, typed in percent."""
    expected = "a share from 0% to below 100%"
    number, unit = _split(text, expected, may_be_zero=True)
    if not unit and 0 < number <= 1:
        raise ValueError(f"{text!r} could be a fraction or percent. Write it as in 30%")
    if unit not in ("", "%") or number >= 100:
        raise ValueError(f"{text!r} is not {expected}")
    return number / 100


def _scale(prefix: str) -> int:
    base = 1024 if prefix.endswith("i") else 1000
    return int(base ** (_PREFIXES.index(prefix[0]) + 1)) if prefix else 1


def _split(text: str, expected: str, *, may_be_zero: bool = False) -> tuple[Fraction, str]:
    match = len(text) <= _MAX_CHARACTERS and _QUANTITY.fullmatch(" ".join(text.split()))
    if not match or (number := _number(match[1].strip())) is None:
        raise ValueError(f"{text[:_MAX_CHARACTERS]!r} is not {expected}")
    if not (number or may_be_zero):
        raise ValueError(f"{text!r} is nothing. Give {expected}")
    if (number := number * 10 ** int(match[2] or 0)) > _LARGEST:
        raise ValueError(f"{text!r} is beyond any cluster. Give {expected}")
    return number, match[3].replace(" ", "")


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
