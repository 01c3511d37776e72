"""mq's goals, and whether the results meet them. No verdict is written anywhere else."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from perf.cell import Cost, System
from perf.report.tables import SAME_CLIENT, quantity
from perf.results import Figure, Results
from perf.scenarios import curve_point

_P99_MS = 20.0
_METRICS_COST = 0.02


class Verdict(StrEnum):
    MET = "met"
    MISSED = "**missed**"
    UNCLEAR = "within the noise"
    UNMEASURED = "not measured"


class Finding(NamedTuple):
    measured: str
    verdict: Verdict

    @classmethod
    def of(cls, measured: str, met: bool) -> "Finding":
        return cls(measured, Verdict.MET if met else Verdict.MISSED)


class Goal(NamedTuple):
    work: str
    target: str
    finding: Finding


_NOTHING = Finding("", Verdict.UNMEASURED)


def goals(results: Results) -> Iterator[Goal]:
    def at_least(work: str, cell: str, least: int) -> Goal:
        rate = results.rate(cell)
        finding = (
            Finding.of(f"{rate.median:,.0f} msg/s", rate.median >= least)
            if rate
            else _without_figure(results, cell)
        )
        return Goal(work, f"{least:,} msg/s", finding)

    def against(work: str, cell: str, least: float, other: str, name: str) -> Goal:
        ratio = _ratio(results.rate(cell), results.rate(other))
        finding = _NOTHING if ratio is None else Finding.of(_times(ratio), ratio >= least)
        return Goal(work, f"{least:g}× {name}", finding)

    keyed, three = "Ingest, random keys over 64 partitions", "Ingest, three nodes and replicas"
    confluent, java = "Kafka with confluent-kafka", "Kafka with its Java tool"
    yield at_least("Ingest", "mq", 1_000_000)
    yield against("Ingest", "mq", 2, "kafka-confluent", confluent)
    yield against("Ingest", "mq", 1.25, "kafka-java", java)
    yield against("Ingest", "mq", 0.7, "bare", "the bare pipeline")
    yield at_least(keyed, "mq-keyed", 1_000_000)
    yield against(keyed, "mq-keyed", 0.55, "bare", "the bare pipeline")
    yield against(keyed, "mq-keyed", 2, "kafka-keyed", confluent)
    prompt = f"p99 under {_P99_MS:g} ms"
    yield Goal(
        "The same keys, produced and consumed at 200,000 msg/s",
        prompt,
        _prompt(results, "mq-keyed-200k"),
    )
    yield at_least("Ingest, same-host path", "mq-shm", 2_000_000)
    yield Goal(
        "1,000,000 msg/s produced and consumed, same-host path",
        prompt,
        _prompt(results, "mq-shm-1m"),
    )
    yield against(three, "mq-3", 1.25, "kafka-java-3", java)
    yield against(three, "mq-3", 1.25, "kafka-confluent-3", confluent)
    for nodes, name in ((1, "one node"), (3, "three nodes")):
        yield Goal(
            f"p99 at half of Kafka's peak, {name}", "Kafka's at most", _no_later(results, nodes)
        )
    yield at_least("200 producers that wait for each acknowledgement", "mq-waiting", 30_000)
    yield Goal("The broker's memory at full ingest", "0.5× Kafka's at most", _memory(results))
    yield Goal("Time to ready", "0.2× Kafka's at most", _ready(results))
    yield Goal("Ingest with metrics on, scraped every second", "under 2% less", _metrics(results))
    yield against("Ingest with CURVE", "mq-curve", 0.4, "mq-plain", "plain")
    yield at_least("Ingest, 100 B", "small", 3_000_000)
    yield at_least("Consume from the page cache", "consume", 1_500_000)
    for stem, (work, client) in SAME_CLIENT.items():
        yield against(
            f"{work}, through the Kafka listener",
            f"{stem}-mq",
            1,
            f"{stem}-kafka",
            f"Kafka, both with {client}",
        )


def judge(cost: Cost) -> tuple[str, str]:
    """A feature's goal and the verdict on it, or two blanks."""
    if cost.at_least is not None:
        target, met = f"{quantity(cost.at_least, cost.unit)} or more", cost.value >= cost.at_least
    elif cost.at_most is not None:
        target, met = f"{quantity(cost.at_most, cost.unit)} at most", cost.value <= cost.at_most
    else:
        return "", ""
    return target, Verdict.MET if met else Verdict.MISSED


def _without_figure(results: Results, cell: str) -> Finding:
    return Finding("every run failed", Verdict.MISSED) if results.runs_of(cell) else _NOTHING


def _ratio(ours: Figure | None, theirs: Figure | None) -> float | None:
    return ours.median / theirs.median if ours and theirs and theirs.median else None


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def _prompt(results: Results, cell: str) -> Finding:
    p99, rate = results.p99(cell), results.rate(cell)
    if not (p99 and rate):
        return _without_figure(results, cell)
    if not results.held(cell):
        return Finding(f"fell behind, at {rate.median:,.0f} msg/s", Verdict.MISSED)
    return Finding.of(f"{p99.median:,.1f} ms", p99.median < _P99_MS)


def _no_later(results: Results, nodes: int) -> Finding:
    cell = curve_point(System.MQ, nodes, 0.5)
    ours, theirs = results.p99(cell), results.p99(curve_point(System.KAFKA, nodes, 0.5))
    if not (ours and theirs):
        return _NOTHING
    if not results.held(cell):
        return _prompt(results, cell)
    measured = f"{ours.median:,.1f} ms against {theirs.median:,.1f} ms"
    return Finding.of(measured, ours.median <= theirs.median)


def _memory(results: Results) -> Finding:
    ours, theirs = (
        results.figure(c, lambda m: m.broker_bytes / 2**20) for c in ("mq", "kafka-java")
    )
    if not (ours and theirs):
        return _NOTHING
    ratio = ours.median / theirs.median
    return Finding.of(
        f"{_times(ratio)}: {ours.median:,.0f} MiB against {theirs.median:,.0f}", ratio <= 0.5
    )


def _ready(results: Results) -> Finding:
    ours, theirs = (
        results.figure(c, lambda m: m.ready_seconds) for c in ("mq-start", "kafka-start")
    )
    if not (ours and theirs):
        return _NOTHING
    ratio = ours.median / theirs.median
    return Finding.of(
        f"{_times(ratio)}: {ours.median:.2f} s against {theirs.median:.2f}", ratio <= 0.2
    )


def _metrics(results: Results) -> Finding:
    """2% is less than runs differ by, so a verdict needs every pair of runs to agree."""
    on, off = results.rate("mq-metrics"), results.rate("mq-plain")
    if not (on and off):
        return _NOTHING
    worst, best = on.lowest / off.highest - 1, on.highest / off.lowest - 1
    measured = f"{on.median / off.median - 1:+.1%} ({worst:+.0%} to {best:+.0%})"
    if worst <= -_METRICS_COST < best:
        return Finding(measured, Verdict.UNCLEAR)
    return Finding.of(measured, worst > -_METRICS_COST)
