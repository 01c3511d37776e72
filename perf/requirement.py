"""The full requirement: 1,000,000 msg/s of 1,000 B with keys over 64 partitions, three replicas,
two groups reading, and p99 under 20 ms."""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence

from msgspec.structs import replace

import mq
from mq import bench
from mq.bench import Report, Settings, Workload
from perf import bounds
from perf.cell import Failed
from perf.mq_runs import measurement_of
from perf.results import Attempt, Measurement

RATE = 1_000_000
P99_MS = 20.0
REPLICAS = 3
GROUPS = 2
PARTITIONS = 64
KEYS = 10_000

LADDER = tuple(
    1000 * n for n in (2, 5, 10, 20, 30, 50, 70, 100, 140, 200, 280, 400, 550, 750, 1000)
)
"""The rates that are tried."""

FIRST_RATE = 50_000
PROBE_SECONDS = 3.0
_NARROW_MISS_MS = 3 * P99_MS
_ATTEMPT_OVERHEAD_SECONDS = bounds.LEAD_IN_SECONDS + 2

Try = Callable[[float, float], Attempt]
"""Takes a rate and a duration."""


def workload(partitions: int) -> Settings:
    """With one partition the messages have no keys."""
    return Settings(
        workload=Workload.BOTH,
        rate=FIRST_RATE,
        partitions=partitions,
        keys=KEYS if partitions > 1 else 0,
        replicas=REPLICAS,
        group="after",
        groups=GROUPS,
        transport="tcp",
        read_back=False,
    )


def expected_seconds(seconds: float) -> float:
    """Of a search with five probes and two whole runs."""
    probes = 5 * (min(seconds, PROBE_SECONDS) + _ATTEMPT_OVERHEAD_SECONDS)
    return probes + (2 * (seconds + _ATTEMPT_OVERHEAD_SECONDS) if seconds > PROBE_SECONDS else 0)


def check(
    settings: Settings, allowance_bytes: int, tell: Callable[[Attempt], object]
) -> Measurement:
    """Search from the rate in `settings`, and return the run that held, or else the last one.

    Errors that a lower rate would not cure, such as a cluster of two nodes, are raised.
    """
    runs: dict[Attempt, Measurement] = {}

    def attempt(rate: float, seconds: float) -> Attempt:
        # The deletion of the topic before is no burden on this one.
        os.sync()
        load = replace(settings, rate=rate, duration_seconds=seconds)
        try:
            report = bench.run(bounds.for_bench(load, allowance_bytes))
        except (mq.OffsetOutOfRange, mq.DeliveryError, mq.TimedOut) as error:
            result = Attempt(rate, seconds, None, str(error))
        else:
            p99_ms = report.end_to_end.p99_ms if report.end_to_end else None
            result = Attempt(rate, seconds, p99_ms, _shortfall(report))
            runs[result] = measurement_of(report)
        tell(result)
        return result

    attempts = search(attempt, settings.rate or FIRST_RATE, settings.duration_seconds)
    best = highest(attempts, settings.duration_seconds)
    if not (run := runs.get(best or attempts[-1])):
        raise Failed(f"At {attempts[-1].rate:,.0f} msg/s: {attempts[-1].shortfall}")
    return replace(run, held=best is not None, attempts=tuple(attempts))


def search(attempt: Try, first_rate: float, seconds: float) -> list[Attempt]:
    """Walk the ladder with short probes, then step down until a rate holds for `seconds`.

    It makes three whole runs at most, and the third is not above `first_rate`.
    """
    attempts: list[Attempt] = []

    def holds(rung: int, duration: float) -> bool:
        attempts.append(attempt(LADDER[rung], duration))
        return attempts[-1].shortfall is None

    def probe(rung: int) -> bool:
        """One stall of the machine fails so short a run, so a narrow miss gets a second try."""
        duration = min(seconds, PROBE_SECONDS)
        if holds(rung, duration):
            return True
        p99_ms = attempts[-1].p99_ms
        return p99_ms is not None and P99_MS <= p99_ms < _NARROW_MISS_MS and holds(rung, duration)

    rung = first = max(0, bisect_right(LADDER, first_rate) - 1)
    if probe(rung):
        while rung + 1 < len(LADDER) and probe(rung + 1):
            rung += 1
    else:
        rung = next((lower for lower in reversed(range(first)) if probe(lower)), 0)
    if seconds > PROBE_SECONDS:
        for whole in rung, rung - 1, min(rung - 2, first):
            if whole < 0 or holds(whole, seconds):
                break
    return attempts


def highest(attempts: Sequence[Attempt], seconds: float) -> Attempt | None:
    """The highest rate that held for `seconds`."""
    held = [each for each in attempts if each.seconds == seconds and not each.shortfall]
    return max(held, key=lambda each: each.rate, default=None)


def passed(attempts: Sequence[Attempt], seconds: float) -> bool:
    best = highest(attempts, seconds)
    return best is not None and best.rate >= RATE


def verdict(attempts: Sequence[Attempt], seconds: float) -> str:
    word = "PASS" if passed(attempts, seconds) else "FAIL"
    if best := highest(attempts, seconds):
        return (
            f"{word}: the highest rate that held for {seconds:g} s was "
            f"{best.rate:,.0f} msg/s, at p99 {best.p99_ms:.1f} ms."
        )
    return f"{word}: no rate held for {seconds:g} s, down to {attempts[-1].rate:,.0f} msg/s."


def _shortfall(report: Report) -> str | None:
    if report.check.problems:
        return report.check.problems[0]
    assert report.schedule
    assert report.produced
    assert report.consumed
    assert report.end_to_end
    if not report.schedule.held:
        reached = report.produced.messages / max(report.produced.seconds, report.consumed.seconds)
        return f"fell behind, at {reached:,.0f} msg/s"
    if report.consumed.messages != GROUPS * report.produced.messages:
        return f"{report.consumed.messages:,} reads of {report.produced.messages:,} messages"
    return None if report.end_to_end.p99_ms < P99_MS else f"p99 is not under {P99_MS:g} ms"
