"""Works a JVM until its rate has stopped rising."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perf.results import WarmUp

_SLICE_SECONDS = 2.0
_LEVEL_SLICES = 3
_RISE = 1.03
_QUIET_COMPILERS_PERCENT = 5.0


class Slice(NamedTuple):
    rate: float
    compiling_percent: float


def warm_up(work: Callable[[float], Slice], most_seconds: float) -> WarmUp:
    began = time.monotonic()
    slices = [work(min(_SLICE_SECONDS, most_seconds))]
    while not has_levelled(slices) and time.monotonic() - began < most_seconds:
        slices.append(work(_SLICE_SECONDS))
    seconds = round(time.monotonic() - began, 1)
    return WarmUp(seconds, has_levelled(slices), tuple(round(each.rate) for each in slices))


def has_levelled(slices: Sequence[Slice]) -> bool:
    """A rate also stands still while the compilers work off a queue, so they must be quiet too."""
    earlier, latest = slices[:-_LEVEL_SLICES], slices[-_LEVEL_SLICES:]
    return (
        bool(earlier)
        and max(each.rate for each in latest) <= _RISE * max(each.rate for each in earlier)
        and sum(each.compiling_percent for each in latest) / len(latest) < _QUIET_COMPILERS_PERCENT
    )
