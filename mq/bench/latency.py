"""Latencies: counted cheaply while the load runs, and summed up in an HdrHistogram after it."""

from array import array
from collections.abc import Iterable

from hdrh.histogram import HdrHistogram
from msgspec import Struct

from mq import Record
from mq.bench.ages import count_ages

_STEP_SECONDS = 10e-6
"""Latencies are counted in steps of this length, and reported as the step's upper end."""

_MOST_STEPS = 1 << 34
_MOST_PENDING = 100_000
_LOW_STEPS = 100_000


class Latency(Struct, frozen=True):
    count: int
    p50_ms: float
    p99_ms: float
    p999_ms: float
    max_ms: float


class LatencyCounts:
    """Counts by step, since a histogram takes over a microsecond an entry: ages under a second in
    an array, and all else in a dict."""

    def __init__(self) -> None:
        self._pending: dict[int, int] = {}
        self._low_counts = array("q", bytes(8 * _LOW_STEPS))
        self._histogram = _new_histogram()

    def add(self, seconds: float) -> None:
        steps = int(seconds / _STEP_SECONDS)
        self._pending[steps] = self._pending.get(steps, 0) + 1
        if len(self._pending) > _MOST_PENDING:
            self._fold()

    def add_ages(
        self, records: list[Record], now: float, interval: float, lap_length: int, first: int = 0
    ) -> None:
        """Add how late each record is `now`, where message number `n` was due at `n * interval`.

        Numbers below `first` are left out.
        """
        now_steps, interval_steps = now / _STEP_SECONDS, interval / _STEP_SECONDS
        count_ages(
            self._low_counts, self._pending, records, now_steps, interval_steps, lap_length, first
        )
        if len(self._pending) > _MOST_PENDING:
            self._fold()

    def encode(self) -> bytes:
        self._fold()
        self._pending = {steps: count for steps, count in enumerate(self._low_counts) if count}
        self._low_counts = array("q", bytes(8 * _LOW_STEPS))
        self._fold()
        return bytes(self._histogram.encode())

    def _fold(self) -> None:
        for steps, count in self._pending.items():
            recorded = self._histogram.record_value(steps + 1, count)
            assert recorded, f"a latency of {steps} steps cannot be"
        self._pending.clear()


def summarise(tallies: Iterable[bytes]) -> Latency | None:
    """The percentiles of several encoded tallies together, if they counted anything."""
    histogram = _new_histogram()
    for encoded in tallies:
        histogram.decode_and_add(encoded)
    if not histogram.get_total_count():
        return None
    steps = [histogram.get_value_at_percentile(percentile) for percentile in (50, 99, 99.9, 100)]
    milliseconds = [round(each * _STEP_SECONDS * 1000, 2) for each in steps]
    return Latency(histogram.get_total_count(), *milliseconds)


def _new_histogram() -> HdrHistogram:
    return HdrHistogram(1, _MOST_STEPS, 3)
