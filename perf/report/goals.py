"""mq's goals, and whether the results meet them. Each is judged on mq's defaults, which sync,
against Kafka's, which do not."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple

from perf.cell import Cost
from perf.report.tables import quantity
from perf.requirement import P99_MS
from perf.results import Measurement, Results

_DEVICE_SHARE = 0.85
_IDLE_PERCENT = 2.0
_VARIANTS = "mq", "mq-unsynced", "kafka", "kafka-synced"


class Verdict(StrEnum):
    MET = "met"
    MISSED = "**missed**"
    UNMEASURED = "not measured"

    @classmethod
    def of(cls, met: bool) -> "Verdict":
        return cls.MET if met else cls.MISSED


class Finding(NamedTuple):
    verdict: Verdict
    ratio: str = ""


class Goal(NamedTuple):
    work: str
    figures: tuple[str, ...]
    """Of mq, mq unsynced, Kafka and Kafka synced."""

    target: str
    finding: Finding


class _Quantity(NamedTuple):
    unit: str
    read: Callable[[Measurement], float | None]


_RATE = _Quantity("msg/s", lambda run: run.rate)
_CLIENT_CPU = _Quantity("µs", lambda run: run.client_microseconds)
_P99 = _Quantity("ms", lambda run: run.latency.p99_ms if run.latency else None)
_MEMORY = _Quantity("MiB", lambda run: run.broker_bytes / 2**20)
_CPU = _Quantity("% of a core", lambda run: run.broker_cpu_percent)


def goals(results: Results) -> Iterator[Goal]:
    judge = _Judge(results)
    yield Goal(
        "200 connections, one 100 B record a request, Kafka's protocol",
        judge.figures("listener"),
        "1.25× Kafka",
        judge.against("listener-mq", 1.25, "listener-kafka"),
    )
    yield Goal(
        "The same through the router",
        judge.figures("router", kafka_work="listener"),
        "1× Kafka",
        judge.against("router-mq", 1, "listener-kafka"),
    )
    yield Goal(
        "Kafka's Java producer with default settings",
        judge.figures("java"),
        "1.25× Kafka",
        judge.against("java-mq", 1.25, "java-kafka"),
    )
    yield judge.required(
        f"Keys over 64 partitions, three replicas, two groups: highest rate with p99 under "
        f"{P99_MS:g} ms",
        "required",
        50_000,
    )
    yield judge.required("The same on one partition", "required-1p", 100_000)
    yield Goal(
        "Client CPU for `send().result()` of 100 B, beside confluent-kafka",
        judge.figures("send", _CLIENT_CPU),
        "1× or less",
        judge.at_most("send-mq", 1, "send-kafka", _CLIENT_CPU),
    )
    yield judge.at_least("200 waiting asyncio producers in one process", "aio", 20_000)
    yield judge.ingest("Ingest", "ingest")
    yield judge.ingest("Ingest, keys over 64 partitions", "ingest-keyed")
    yield judge.same_host()
    yield Goal(
        "Ingest, keys over 1,000 partitions",
        judge.figures("ingest-1000p"),
        "0.6× one partition",
        judge.against("ingest-1000p-mq", 0.6, "ingest-mq"),
    )
    yield judge.at_least("Consuming `Record`s", "records", 1_500_000)
    yield Goal(
        "Kafka's Java consumer from the disk, every byte checked",
        judge.figures("cold"),
        "1× Kafka",
        judge.against("cold-mq", 1, "cold-kafka"),
    )
    yield judge.replay()
    yield Goal(
        "The broker's memory during ingest",
        judge.figures("ingest", _MEMORY),
        "0.25× Kafka or less",
        judge.at_most("ingest-mq", 0.25, "ingest-kafka", _MEMORY),
    )
    yield Goal(
        "The broker's CPU at rest",
        judge.figures("idle", _CPU),
        f"{_IDLE_PERCENT:g}% or less",
        judge.check("idle-mq", lambda percent: percent <= _IDLE_PERCENT, _CPU),
    )


def judge_cost(cost: Cost) -> tuple[str, str]:
    """A feature's goal and the verdict on it, or two blanks."""
    if cost.at_least is not None:
        return f"{quantity(cost.at_least, cost.unit)} or more", Verdict.of(
            cost.value >= cost.at_least
        )
    if cost.at_most is not None:
        return f"{quantity(cost.at_most, cost.unit)} at most", Verdict.of(
            cost.value <= cost.at_most
        )
    return "", ""


class _Judge:
    def __init__(self, results: Results) -> None:
        self._results = results

    def figures(self, work: str, of: _Quantity = _RATE, kafka_work: str = "") -> tuple[str, ...]:
        works = work, work, kafka_work or work, kafka_work or work
        return tuple(self._shown(f"{w}-{v}", of) for w, v in zip(works, _VARIANTS, strict=True))

    def check(self, cell: str, is_met: Callable[[float], bool], of: _Quantity = _RATE) -> Finding:
        value = self._results.median(cell, of.read)
        return self._lacking(cell) if value is None else Finding(Verdict.of(is_met(value)))

    def against(self, cell: str, least: float, other: str) -> Finding:
        if (ratio := self._ratio(cell, other)) is None:
            return self._lacking(cell)
        return Finding(Verdict.of(ratio >= least), f"{ratio:.2f}×")

    def at_most(self, cell: str, most: float, other: str, of: _Quantity) -> Finding:
        if (ratio := self._ratio(cell, other, of)) is None:
            return self._lacking(cell)
        return Finding(Verdict.of(ratio <= most), f"{ratio:.2f}×")

    def at_least(self, title: str, work: str, least: int) -> Goal:
        finding = self.check(f"{work}-mq", lambda rate: rate >= least)
        return Goal(title, self.figures(work), f"{least:,}", finding)

    def required(self, title: str, work: str, least: int) -> Goal:
        def shown(cell: str) -> str:
            if not (runs := self._results.measurements(cell)):
                return self._shown(cell, _RATE)
            seconds = self._results.runs_of(cell)[0].cell.load.duration_seconds
            if rate := runs[0].held_rate:
                return f"{rate:,.0f} msg/s for {seconds:g} s"
            return f"under {runs[0].attempts[-1].rate:,.0f} msg/s"

        figures = shown(f"{work}-mq"), shown(f"{work}-mq-unsynced"), "", ""
        held = _Quantity("msg/s", lambda run: run.held_rate)
        return Goal(
            title, figures, f"{least:,}", self.check(f"{work}-mq", lambda r: r >= least, held)
        )

    def ingest(self, title: str, work: str) -> Goal:
        cell = f"{work}-mq"
        findings = {
            "Kafka": self.against(cell, 2, f"{work}-kafka"),
            "the device": self.against(cell, _DEVICE_SHARE, "device"),
        }
        verdicts = {each.verdict for each in findings.values()}
        verdict = next(
            v for v in (Verdict.MET, Verdict.UNMEASURED, Verdict.MISSED) if v in verdicts
        )
        ratios = ", ".join(f"{each.ratio} {name}" for name, each in findings.items() if each.ratio)
        target = f"2× Kafka, or {_DEVICE_SHARE:g}× the device"
        return Goal(title, self.figures(work), target, Finding(verdict, ratios))

    def same_host(self) -> Goal:
        least = 1_000_000
        goal = self.at_least("Same-host ingest", "same-host", least)
        of_device = self.against("same-host-mq", _DEVICE_SHARE, "device")
        device = self._results.rate("device")
        is_excused = device and device.median < least and of_device.verdict is Verdict.MET
        finding = Finding(
            Verdict.MET if is_excused else goal.finding.verdict,
            of_device.ratio and f"{of_device.ratio} the device",
        )
        target = f"{least:,}, or {_DEVICE_SHARE:g}× a slower device"
        return goal._replace(target=target, finding=finding)

    def replay(self) -> Goal:
        held = self._results.held("replay-mq")
        return Goal(
            "Live p99 at 100,000 msg/s while another reader replays from the disk",
            self.figures("replay", _P99),
            f"under {P99_MS:g} ms",
            self.check("replay-mq", lambda p99_ms: held and p99_ms < P99_MS, _P99),
        )

    def _shown(self, cell: str, of: _Quantity) -> str:
        if (value := self._results.median(cell, of.read)) is None:
            return "failed" if self._results.runs_of(cell) else ""
        is_behind = of is _P99 and not self._results.held(cell)
        return quantity(value, of.unit) + ", rate not held" * is_behind

    def _ratio(self, cell: str, other: str, of: _Quantity = _RATE) -> float | None:
        ours, theirs = (self._results.median(each, of.read) for each in (cell, other))
        return ours / theirs if ours is not None and theirs else None

    def _lacking(self, cell: str) -> Finding:
        """mq misses a goal whose runs all failed. A peer that failed is not beaten."""
        has_failed = self._results.runs_of(cell) and not self._results.measurements(cell)
        return Finding(Verdict.MISSED if has_failed else Verdict.UNMEASURED)
