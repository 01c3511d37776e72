"""Runs scenarios in order, says how each run went, and saves it as soon as it is there."""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from perf.broker import Broker
from perf.cell import Driver, Scenario, System
from perf.peers import install, tuning
from perf.plan import expected_seconds, steps_of
from perf.report.tables import quantity
from perf.results import Attempt, FeatureRun, Measurement, Results, Run
from perf.session import Session


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def say_attempt(attempt: Attempt) -> None:
    p99 = "" if attempt.p99_ms is None else f", p99 {attempt.p99_ms:,.1f} ms"
    say(
        f"{attempt.rate:>9,.0f} msg/s for {attempt.seconds:g} s{p99}: {attempt.shortfall or 'held'}"
    )


def _say_costs(label: str, run: FeatureRun) -> None:
    if isinstance(run.outcome, str):
        say(f"{label} FAILED: {run.outcome}")
    else:
        for cost in run.outcome:
            say(f"{label} {cost.work}: {quantity(cost.value, cost.unit)}")


def summary(run: Run) -> str:
    got = run.outcome
    if isinstance(got, str):
        return f"FAILED: {got}"
    if not got.messages:
        return f"{got.broker_cpu_percent:.2f}% of a core, {got.broker_bytes >> 20} MiB"
    parts = [f"{got.rate:,.0f} msg/s over {got.path}"]
    if got.latency:
        parts.append(f"p50 {got.latency.p50_ms:.1f} ms, p99 {got.latency.p99_ms:.1f} ms")
    if got.held is False:
        parts.append("rate NOT HELD")
    if got.compiling_percent:
        parts.append(f"compilers {got.compiling_percent:.0f}%")
    parts += f"{got.broker_bytes >> 20} MiB", f"steal {got.usage.steal_percent:.0f}%"
    lines = [", ".join(parts), _cpu_costs(got, run.cell.batch_records)]
    if warm_up := got.warm_up:
        level = "levelled" if warm_up.levelled else "NOT LEVELLED"
        lines.append(f"warm-up of {warm_up.seconds:g} s, {level}: {[*warm_up.rates]}")
    return "\n      ".join(lines)


def _cpu_costs(got: Measurement, batch_records: int) -> str:
    def cost(percent: float) -> str:
        return f"{got.microseconds(percent) * batch_records:.2f}"

    costs = []
    for process in *got.usage.brokers, *got.usage.clients:
        busiest = got.busiest_thread_percent.get(process.name)
        thread = f" (busiest thread {cost(busiest)})" if busiest else ""
        if process.cpu_percent >= 2:
            costs.append(f"{process.name} {cost(process.cpu_percent)}{thread}")
    return f"µs of CPU a {'request' if batch_records > 1 else 'message'}: {', '.join(costs)}"


class Campaign:
    """Runs that `results` already has figures for are left out."""

    def __init__(self, scenarios: Sequence[Scenario], results: Results) -> None:
        done = {(r.cell.name, r.round) for r in results.runs if isinstance(r.outcome, Measurement)}
        finished = {
            name for name, run in results.features.items() if not isinstance(run.outcome, str)
        }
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
            seconds = sum(next(each) for _ in steps) + _feature_seconds(scenario)
            total += seconds
            say(f"{scenario.name:20} {seconds / 60:4.1f} min, done after {total / 60:4.1f}")
        say(f"Planned: {total / 60:.0f} minutes.")

    def prepare(self) -> None:
        cells = [step.cell for _, steps in self._todo for step in steps]
        if any(cell.driver in (Driver.LIGHT_KAFKA, Driver.LIGHT_NATIVE) for cell in cells):
            install.closed_loop_library()
        if any(cell.system is System.KAFKA or cell.driver.is_java for cell in cells):
            say("Fetching Kafka and compiling its driver. The first time takes a minute or two.")
            self._results.peer_settings = tuning.KAFKA_DESCRIPTION
            self._results.sittings[-1].versions.update(install.prepare_kafka())

    def run(
        self,
        directory: Path,
        deadline: float,
        save: Callable[[], object],
        on_start: Callable[[Broker], object] = lambda broker: None,
    ) -> None:
        """What is not expected to end by `deadline`, a monotonic time, is not begun."""
        began, results = time.monotonic(), self._results

        def fits(name: str, seconds: float) -> bool:
            if not (in_time := time.monotonic() + seconds <= deadline):
                say(f"{name}: left out for lack of time")
            return in_time

        def label(name: str) -> str:
            minutes, seconds = divmod(int(time.monotonic() - began), 60)
            return f"{minutes:2}:{seconds:02} {name:25}"

        with Session(directory, say_attempt, on_start) as session:
            for scenario, steps in self._todo:
                if scenario.feature and fits(scenario.name, seconds := _feature_seconds(scenario)):
                    results.features[scenario.name] = ran = session.run_feature(
                        scenario.feature, scenario.seconds, seconds, results.sitting
                    )
                    save()
                    _say_costs(label(scenario.name), ran)
                for step in steps:
                    if fits(step.cell.name, session.expected_seconds(step)):
                        results.add(run := session.run(step, results.sitting))
                        save()
                        say(f"{label(step.cell.name)} {step.round} {summary(run)}")


def _feature_seconds(scenario: Scenario) -> float:
    return scenario.seconds + scenario.set_up_seconds if scenario.feature else 0.0
