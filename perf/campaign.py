"""Runs scenarios in order, says how each run went, and saves it as soon as it is there."""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

import mq
from perf import requirement
from perf.cell import Driver, Failed, Scenario, System
from perf.mq_runs import PAGE_CACHE
from perf.peers import install, tuning
from perf.plan import Step, expected_seconds, steps_of
from perf.report.tables import quantity
from perf.results import Attempt, FeatureRun, Measurement, Results, Run
from perf.scenarios import REQUIREMENT
from perf.session import Session, time_limit

_SEARCH_SECONDS = 35.0
"""What the requirement's probes take. About two whole runs follow them."""

_FEATURE_SET_UP_SECONDS = 10.0


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def say_attempt(attempt: Attempt) -> None:
    p99 = "" if attempt.p99_ms is None else f", p99 {attempt.p99_ms:,.1f} ms"
    say(
        f"{attempt.rate:>9,.0f} msg/s for {attempt.seconds:g} s{p99}: {attempt.shortfall or 'held'}"
    )


def _say_costs(name: str, run: FeatureRun) -> None:
    if isinstance(run.outcome, str):
        say(f"{name} FAILED: {run.outcome}")
    else:
        for cost in run.outcome:
            say(f"{name}: {cost.work}: {quantity(cost.value, cost.unit)}")


def summary(run: Run) -> str:
    got = run.outcome
    if isinstance(got, str):
        return f"FAILED: {got}"
    parts = [f"{got.rate:,.0f} msg/s over {got.path}"] if got.messages else []
    if got.latency:
        parts.append(f"p50 {got.latency.p50_ms:.1f} ms, p99 {got.latency.p99_ms:.1f} ms")
    if got.held is False:
        parts.append("rate NOT HELD")
    if got.ready_seconds:
        parts.append(f"ready in {got.ready_seconds:.2f} s")
    if got.compiling_percent:
        parts.append(f"compilers {got.compiling_percent:.0f}%")
    line = ", ".join([*parts, f"steal {got.usage.steal_percent:.0f}%"])
    if not got.messages:
        return line
    unit, each = ("request", run.cell.batch_records) if run.cell.waiting else ("message", 1)
    costs = (
        f"{process.name} {process.cpu_percent * 1e4 * each / got.rate:.2f}"
        for process in (*got.usage.brokers, *got.usage.clients)
        if process.cpu_percent >= 1
    )
    return f"{line}\n      µs of CPU a {unit}: {', '.join(costs)}"


class Campaign:
    """Runs that `results` already has figures for are left out."""

    def __init__(self, scenarios: Sequence[Scenario], results: Results) -> None:
        done = {(r.cell.name, r.round) for r in results.runs if isinstance(r.outcome, Measurement)}
        finished = {
            name for name, run in results.features.items() if not isinstance(run.outcome, str)
        }
        if results.requirement:
            finished.add(REQUIREMENT)
        self._results = results
        self._todo = [
            (scenario, [s for s in steps_of(scenario) if (s.cell.name, s.round) not in done])
            for scenario in scenarios
            if scenario.name not in finished
        ]

    def announce(self) -> None:
        each = expected_seconds(step for _, steps in self._todo for step in steps)
        total = 0.0
        for scenario, steps in self._todo:
            seconds = sum(next(each) for _ in steps)
            if scenario.name == REQUIREMENT:
                seconds = _requirement_seconds(scenario)
            elif scenario.feature:
                seconds = scenario.seconds + _FEATURE_SET_UP_SECONDS
            total += seconds
            say(f"{scenario.name:16} {seconds / 60:4.1f} min, done after {total / 60:4.1f}")
        say(f"Planned: {total / 60:.0f} minutes.")

    def prepare(self) -> None:
        cells = [step.cell for _, steps in self._todo for step in steps]
        systems = {cell.broker.system for cell in cells}
        if any(cell.driver in (Driver.JAVA_TOOL, Driver.CONFLUENT) for cell in cells):
            systems.add(System.KAFKA)
        if systems & {System.KAFKA, System.NATS}:
            say("Fetching and compiling what the peers need. The first time takes a minute or two.")
            self._results.peer_settings = tuning.KAFKA_DESCRIPTION
        for system in sorted(systems):
            self._results.sittings[-1].versions.update(install.prepare(system))

    def run(self, directory: Path, deadline: float, save: Callable[[], object]) -> None:
        """What is not expected to end by `deadline`, a monotonic time, is not begun."""
        began = time.monotonic()

        def fits(name: str, seconds: float) -> bool:
            if not (in_time := time.monotonic() + seconds <= deadline):
                say(f"{name}: left out for lack of time")
            return in_time

        with Session(directory) as session:
            for scenario, steps in self._todo:
                if scenario.name == REQUIREMENT and fits(
                    REQUIREMENT, _requirement_seconds(scenario)
                ):
                    self._check_requirement(scenario, directory)
                    save()
                if scenario.feature and fits(
                    scenario.name, scenario.seconds + _FEATURE_SET_UP_SECONDS
                ):
                    ran = session.run_feature(
                        scenario.feature, scenario.seconds, self._results.sitting
                    )
                    self._results.features[scenario.name] = ran
                    save()
                    _say_costs(scenario.name, ran)
                for step in steps:
                    if fits(step.cell.name, session.expected_seconds(step)):
                        self._results.add(run := session.run(step, self._results))
                        save()
                        say(f"{_label(step, time.monotonic() - began)} {summary(run)}")

    def _check_requirement(self, scenario: Scenario, directory: Path) -> None:
        settings = requirement.settings_for(
            config=PAGE_CACHE,
            nodes=requirement.REPLICAS,
            directory=str(directory),
            transport="tcp",
            duration_seconds=scenario.seconds,
        )
        try:
            with time_limit(2 * _requirement_seconds(scenario)):
                found = requirement.check(settings, say_attempt)
        except (mq.Error, Failed) as error:
            say(f"requirement FAILED to run: {error}")
        else:
            self._results.requirement = replace(found, sitting=self._results.sitting)
            say(requirement.verdict(found))


def _requirement_seconds(scenario: Scenario) -> float:
    return _SEARCH_SECONDS + 2 * (scenario.seconds + 4)


def _label(step: Step, elapsed: float) -> str:
    return f"{elapsed // 60:2.0f}:{int(elapsed % 60):02} {step.cell.name:23} {step.round}"
