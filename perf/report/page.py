"""Fills template.md with what the results say."""

from collections import Counter, defaultdict
from pathlib import Path
from string import Template

from mq.protocol.units import format_bytes
from perf import plan, requirement
from perf.cell import Failed
from perf.machine import Machine
from perf.report import tables
from perf.report.goals import Verdict, goals, judge
from perf.results import FeatureRun, Results, Run
from perf.scenarios import BACKLOG_BYTES, BACKLOG_HOT_TAIL, KEEP_BYTES, REQUIREMENT, SCENARIOS

_TEMPLATE = Path(__file__).with_name("template.md")
_MOST_ERROR_CHARACTERS = 200


def write(results: Results, docs: Path) -> Path:
    # Only a whole report needs matplotlib, which is slow to import.
    from perf.report import plots

    page = docs / "performance.md"
    page.write_text(text(results))
    (docs / "plots").mkdir(exist_ok=True)
    plots.throughput(results, docs / "plots" / "throughput.png")
    plots.latency(results, docs / "plots" / "latency.png")
    return page


def text(results: Results) -> str:
    if not results.runs:
        raise Failed("There are no runs to write a page about.")
    found = list(goals(results))
    counts = Counter(goal.finding.verdict for goal in found)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
    return Template(_TEMPLATE.read_text()).substitute(
        sittings=_sittings(results),
        tally=f"Of {len(found)} goals: {tally}.",
        goals=tables.table(
            ("Work", "Goal", "Measured", "Verdict"),
            ((goal.work, goal.target, *goal.finding) for goal in found),
        ),
        requirement=_requirement(results),
        throughput=tables.throughput(results, tables.COMPARISONS),
        limits=tables.throughput(results, tables.LIMITS),
        durability=tables.durability(results),
        same_client=tables.same_client(results),
        backlog=format_bytes(BACKLOG_BYTES),
        hot_tail=BACKLOG_HOT_TAIL,
        latency=tables.latency(results),
        growth=tables.growth(results),
        restarts=tables.restarts(results),
        saturation=tables.saturation(results),
        features=_features(results),
        keep=format_bytes(KEEP_BYTES),
        warm_up=_warm_up(),
        compilers=_compilers(results),
        settings=_settings(results),
        failures=_failures(results),
    )


def _sittings(results: Results) -> str:
    """A row for each use of `report` that some figure still comes from."""
    cells: dict[int, set[str]] = defaultdict(set)
    for run in results.runs:
        cells[run.sitting].add(run.cell.name)
    for name, feature in results.features.items():
        cells[feature.sitting].add(name)
    if results.requirement:
        cells[results.requirement.sitting].add(REQUIREMENT)
    most = max(cells, key=lambda sitting: len(cells[sitting]))
    others = "All but those named here" if len(cells) > 1 else "All"

    def row(sitting: int) -> tables.Row:
        machine = results.sittings[sitting]
        runs: list[Run | FeatureRun] = [*results.runs, *results.features.values()]
        times = [run.began for run in runs if run.sitting == sitting]
        return (
            others if sitting == most else _scenario_names(cells[sitting]),
            f"{min(times):%Y-%m-%d %H:%M} UTC" if times else "",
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


def _requirement(results: Results) -> str:
    if not (found := results.requirement):
        return "Not measured."
    rows = (
        (
            f"{a.rate:,.0f}",
            f"{a.seconds:g} s",
            f"{a.p99_ms:,.1f}" if a.p99_ms else "",
            _cell(a.shortfall or "held"),
        )
        for a in found.attempts
    )
    attempts = tables.table(("msg/s", "For", "p99 ms", "Outcome"), rows)
    return f"**{requirement.verdict(found)}** ({found.setup})\n\n{attempts}"


def _features(results: Results) -> str:
    rows = [
        (
            f"`{scenario.name}`" * (not at),
            cost.work,
            tables.quantity(cost.value, cost.unit),
            *judge(cost),
        )
        for scenario in SCENARIOS
        if (run := results.features.get(scenario.name)) and not isinstance(run.outcome, str)
        for at, cost in enumerate(run.outcome)
    ]
    return tables.table(("Scenario", "Work", "Measured", "Goal", "Verdict"), rows)


def _warm_up() -> str:
    each = ", ".join(f"{driver} {seconds:g} s" for driver, seconds in plan.WARM_UP_SECONDS.items())
    one, three = plan.COLD_KAFKA_SECONDS.values()
    return (
        f"Before a run its client works unmeasured ({each}), and a new cluster {one:g} s more, "
        f"or {three:g} s on three nodes."
    )


def _compilers(results: Results) -> str:
    medians = [
        figure.median
        for cell in {run.cell.name for run in results.runs}
        if (figure := results.figure(cell, lambda each: each.compiling_percent or None))
    ]
    if not medians:
        return ""
    span = f"{min(medians):.0f}% to {max(medians):.0f}%"
    return f"During the runs the JVMs' compilers still took {span} of one core, by cell."


def _settings(results: Results) -> str:
    users: dict[tuple[str, str], set[str]] = defaultdict(set)
    for cell in (run.cell for run in results.runs if run.cell.tuning):
        users[cell.driver, " ".join(map("=".join, cell.tuning.items()))].add(cell.name)
    rows = [(who, f"`{settings}`") for who, settings in results.peer_settings.items()]
    rows += [
        (f"{driver} ({', '.join(sorted(cells))})", f"`{settings}`")
        for (driver, settings), cells in users.items()
    ]
    return tables.table(("Of", "Settings"), rows)


def _failures(results: Results) -> str:
    rows = [(name, str(round_), _cell(why)) for name, round_, why, _ in results.failures()]
    return (
        f"\n## Runs that failed\n\n{tables.table(('Cell', 'Round', 'Why'), rows)}" if rows else ""
    )


def _cell(words: str) -> str:
    """An error's words, fit for a table."""
    return " ".join(words.replace("|", "/").replace("<", "&lt;").split())[:_MOST_ERROR_CHARACTERS]
