"""Lists of CPUs as the kernel, `taskset` and the `cpus` setting write them: `0-3,8`."""

import re
from collections.abc import Iterable
from itertools import groupby

_RANGE = re.compile(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?")

Cpus = frozenset[int]


def parse_cpus(text: str) -> tuple[int, ...]:
    cpus: set[int] = set()
    for part in set(text.split(",")):
        match = _RANGE.fullmatch(part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"{text[:80]!r} is not a list of CPUs such as 0-3,8")
        cpus.update(span)
    return tuple(sorted(cpus))


def format_cpus(cpus: Iterable[int]) -> str:
    spans = []
    for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0]):
        first, *rest = (cpu for _, cpu in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)
