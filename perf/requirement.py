"""The full requirement: 1,000,000 msg/s, three replicas, two groups reading, p99 under 20 ms."""

from collections.abc import Callable

from msgspec.structs import replace

import mq
from mq import bench
from mq.bench import Report, Settings, Workload
from perf.results import Attempt, Requirement

RATE = 1_000_000
P99_MS = 20.0
REPLICAS = 3
GROUPS = 2

LADDER = tuple(1000 * n for n in (5, 10, 20, 30, 50, 70, 100, 140, 200, 280, 400, 550, 750, 1000))
"""The rates that are tried. Each is about 40% above the one before."""

_PROBE_SECONDS = 3.0
_MOST_FULL_RUNS = 3

Try = Callable[[float, float], Attempt]
"""Takes a rate and a duration."""


def settings_for(**where: object) -> Settings:
    """`where` has the bench's settings for the cluster and the number of clients."""
    return replace(
        Settings(workload=Workload.BOTH, replicas=REPLICAS, read_back=False),
        group="after",
        groups=GROUPS,
        **where,
    )


def check(settings: Settings, tell: Callable[[Attempt], object]) -> Requirement:
    """Errors that a lower rate would not cure, such as a cluster of two nodes, are raised."""
    paths: set[str] = set()

    def attempt(rate: float, seconds: float) -> Attempt:
        try:
            report = bench.run(replace(settings, rate=rate, duration_seconds=seconds))
        except (mq.OffsetOutOfRange, mq.DeliveryError, mq.TimedOut) as error:
            result = Attempt(rate, seconds, None, str(error))
        else:
            paths.update(report.transports)
            p99_ms = report.end_to_end.p99_ms if report.end_to_end else None
            result = Attempt(rate, seconds, p99_ms, _shortfall(report))
        tell(result)
        return result

    attempts = search(attempt, settings.duration_seconds)
    where = settings.servers or f"{settings.nodes} nodes on the clients' machine"
    setup = (
        f"{where}; partitions: {settings.partitions}; producers: {settings.producers}; "
        f"consumers in each group: {settings.consumers}; path: {'+'.join(sorted(paths))}"
    )
    return Requirement(setup, settings.duration_seconds, tuple(attempts))


def search(attempt: Try, seconds: float) -> list[Attempt]:
    """Bisect the ladder with short probes, then step down until a rate holds for `seconds`."""
    attempts: list[Attempt] = []

    def holds(rung: int, duration: float) -> bool:
        attempts.append(attempt(LADDER[rung], duration))
        return attempts[-1].shortfall is None

    low, high = 0, len(LADDER) - 1
    rung = high
    while low < high:
        low, high = (rung, high) if holds(rung, min(seconds, _PROBE_SECONDS)) else (low, rung - 1)
        rung = (low + high + 1) // 2
    for rung in range(low, -1, -1)[:_MOST_FULL_RUNS]:
        if holds(rung, seconds):
            break
    return attempts


def highest(requirement: Requirement) -> Attempt | None:
    """The highest rate that held for the whole duration."""
    whole = [
        a for a in requirement.attempts if a.seconds == requirement.seconds and not a.shortfall
    ]
    return max(whole, key=lambda each: each.rate, default=None)


def passed(requirement: Requirement) -> bool:
    best = highest(requirement)
    return best is not None and best.rate >= RATE


def verdict(requirement: Requirement) -> str:
    word = "PASS" if passed(requirement) else "FAIL"
    if best := highest(requirement):
        return (
            f"{word}: the highest rate that held for {best.seconds:g} s was "
            f"{best.rate:,.0f} msg/s, at p99 {best.p99_ms:.1f} ms."
        )
    lowest = requirement.attempts[-1].rate
    return f"{word}: no rate held for {requirement.seconds:g} s, down to {lowest:,.0f} msg/s."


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
