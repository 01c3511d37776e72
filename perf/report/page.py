"""Fills template.md with what the results say."""

from collections import Counter, defaultdict
from pathlib import Path
from string import Template

from mq.protocol.units import format_bytes
from mq.sizing.costs import MESSAGE_BYTES
from perf import plan
from perf.cell import ALLOWANCE_BYTES
from perf.machine import Machine
from perf.mq_runs import BACKLOG_BYTES
from perf.report import capacity, tables
from perf.report.goals import Verdict, goals, judge_cost
from perf.results import FeatureRun, Results, Run
from perf.scenarios import FEATURES, GOALS, SCENARIOS

_TEMPLATE = Path(__file__).with_name("template.md")
_GOAL_COLUMNS = "Work", "mq", "mq unsynced", "Kafka", "Kafka synced", "Goal", "Ratio", "Verdict"


def write(results: Results, docs: Path) -> Path:
    page = docs / "performance.md"
    page.write_text(text(results))
    return page


def text(results: Results) -> str:
    found = list(goals(results))
    counts = Counter(goal.finding.verdict for goal in found)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    rows = ((g.work, *g.figures, g.target, g.finding.ratio, g.finding.verdict) for g in found)
    page = Template(_TEMPLATE.read_text()).substitute(
        sittings=_sittings(results),
        tally=f"Of {len(found)} goals: {tally}.",
        goals=tables.table(_GOAL_COLUMNS, rows),
        device=_device(results),
        attempts=tables.attempts(results),
        needs=capacity.needs(results),
        node_cores=capacity.NODE_CORES,
        caps=capacity.caps(results),
        features=_features(results),
        allowance=_allowance(results),
        backlog=format_bytes(BACKLOG_BYTES),
        warm_ups=tables.warm_ups(results),
        settings=_settings(results),
        cells=tables.cells(results),
        minutes=round(report_seconds() / 60),
        failures=_failures(results),
    )
    return page.rstrip() + "\n"


def report_seconds() -> float:
    steps = (step for scenario in GOALS for step in plan.steps_of(scenario))
    return sum(plan.expected_seconds(steps)) + sum(f.seconds + f.set_up_seconds for f in FEATURES)


def _sittings(results: Results) -> str:
    """A row for each use of `report` that some figure still comes from."""
    cells: dict[int, set[str]] = defaultdict(set)
    for run in results.runs:
        cells[run.sitting].add(run.cell.name)
    for name, feature in results.features.items():
        cells[feature.sitting].add(name)
    most = max(cells, key=lambda sitting: len(cells[sitting]), default=0)
    others = "All but those named here" if len(cells) > 1 else "All"

    def row(sitting: int) -> tables.Row:
        machine = results.sittings[sitting]
        runs: list[Run | FeatureRun] = [*results.runs, *results.features.values()]
        times = [run.began for run in runs if run.sitting == sitting]
        return (
            others if sitting == most else _scenario_names(cells[sitting]),
            f"{min(times):%Y-%m-%d %H:%M} UTC",
            _machine(machine),
            ", ".join(map(" ".join, machine.versions.items())),
        )

    return tables.table(("Figures", "Measured from", "On", "Versions"), map(row, sorted(cells)))


def _scenario_names(cells: set[str]) -> str:
    """A scenario's name stands for its cells, where they are all there."""
    names, left = [], set(cells)
    for scenario in SCENARIOS:
        if (own := {cell.name for cell in scenario.cells}) and own <= left:
            names.append(scenario.name)
            left -= own
    return ", ".join(f"`{name}`" for name in [*names, *sorted(left)])


def _machine(machine: Machine) -> str:
    return (
        f"{machine.cores} {'virtual ' * machine.virtual}cores ({machine.processor}), "
        f"{machine.memory_bytes / 2**30:.0f} GiB, {machine.file_system}"
    )


def _allowance(results: Results) -> str:
    most = max((run.cell.allowance_bytes for run in results.runs), default=ALLOWANCE_BYTES)
    return f"{most / 1e9:g} GB"


def _device(results: Results) -> str:
    if not (rate := results.rate("device")):
        return "The device's speed was not measured."
    speeds = (each * MESSAGE_BYTES / 1e6 for each in (rate.median, rate.lowest, rate.highest))
    return (
        "In turns with the ingest runs, the device took {:,.0f} MB/s ({:,.0f} to {:,.0f}) in "
        "synced direct writes of 1 MiB, from four threads to allocated files."
    ).format(*speeds)


def _features(results: Results) -> str:
    rows = [
        (
            f"`{scenario.name}`" * (not at),
            cost.work,
            tables.quantity(cost.value, cost.unit),
            *judge_cost(cost),
        )
        for scenario in FEATURES
        if (run := results.features.get(scenario.name)) and not isinstance(run.outcome, str)
        for at, cost in enumerate(run.outcome)
    ]
    return tables.table(("Scenario", "Work", "Measured", "Goal", "Verdict"), rows)


def _settings(results: Results) -> str:
    users: dict[tuple[str, str], set[str]] = defaultdict(set)
    for cell in (run.cell for run in results.runs if run.cell.tuning):
        users[cell.driver, " ".join(map("=".join, cell.tuning.items()))].add(f"`{cell.work}`")
    rows = [(who, f"`{settings}`") for who, settings in results.peer_settings.items()]
    rows += [
        (f"{driver} ({', '.join(sorted(cells))})", f"`{settings}`")
        for (driver, settings), cells in users.items()
    ]
    return tables.table(("Of", "Settings"), rows)


def _failures(results: Results) -> str:
    rows = [(name, str(round_), tables.fitted(why)) for name, round_, why, _ in results.failures()]
    return (
        f"\n## Runs that failed\n\n{tables.table(('Cell', 'Round', 'Why'), rows)}" if rows else ""
    )
