"""The commands of `scripts/perf`."""

import math
import os
import signal
import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

import mq
from mq.protocol.settings import did_you_mean
from perf import machine, requirement, results
from perf.campaign import Campaign, say, say_attempt
from perf.cell import Failed, Scenario
from perf.mq_runs import PAGE_CACHE
from perf.process import ROOT
from perf.report import page
from perf.results import Results
from perf.scenarios import CELLS, GOALS, QUICK, REQUIREMENT, SCENARIOS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_RESULTS = ROOT / "perf" / "results.json"
_DOCS = ROOT / "docs" / "operations"
_DIRECTORY = Path(os.environ.get("TMPDIR") or "/var/tmp")
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

Directory = Annotated[
    Path,
    typer.Option(
        "--dir",
        exists=True,
        file_okay=False,
        resolve_path=True,
        help="Where the brokers keep their data.",
    ),
]
ResultsFile = Annotated[Path, typer.Option("--results", dir_okay=False, help="The file of runs.")]
Docs = Annotated[Path, typer.Option(exists=True, file_okay=False, help="Where the page goes.")]
PageCache = Annotated[
    bool, typer.Option(help="Have mq acknowledge from the page cache, as Kafka does.")
]
_SECONDS = typer.Option(min=0.1, max=3600, help="The length of each run.")
_ROUNDS = typer.Option(min=1, max=99, help="How often each cell is run.")


@app.command()
def report(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Scenarios or cells to run again, keeping the other results."),
    ] = None,
    resume: Annotated[bool, typer.Option(help="Run only what is missing or has failed.")] = False,
    minutes: Annotated[
        float | None, typer.Option(min=0, help="Leave out what would end later than this.")
    ] = None,
    seconds: Annotated[float | None, _SECONDS] = None,
    rounds: Annotated[int | None, _ROUNDS] = None,
    directory: Directory = _DIRECTORY,
    file: ResultsFile = _RESULTS,
    docs: Docs = _DOCS,
) -> None:
    """Run mq beside its peers, and rewrite the performance page. It needs the machine to itself."""
    deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
    scenarios = [
        replace(each, seconds=seconds or each.seconds, rounds=rounds or each.rounds)
        for each in (_chosen(names) if names else SCENARIOS)
    ]
    adding = (names or resume) and file.exists()
    found = results.load(file) if adding else Results([])
    found.sittings.append(machine.describe(directory))
    if not resume:
        again = {cell.name for scenario in scenarios for cell in scenario.cells}
        found.runs = [run for run in found.runs if run.cell.name not in again]
        for scenario in scenarios:
            found.features.pop(scenario.name, None)
        if any(scenario.name == REQUIREMENT for scenario in scenarios):
            found.requirement = None
    campaign = Campaign(scenarios, found)
    campaign.announce()
    campaign.prepare()
    campaign.run(directory, deadline, lambda: found.save(file))
    say(f"Wrote {page.write(found, docs)}.")
    _exit_if_any_failed(found)


@app.command()
def render(file: ResultsFile = _RESULTS, docs: Docs = _DOCS) -> None:
    """Write the page and its plots from the saved results, and run nothing."""
    say(f"Wrote {page.write(results.load(file), docs)}.")


@app.command()
def quick(
    names: Annotated[
        list[str] | None, typer.Argument(help="Scenarios or cells. Default: mq's main rows.")
    ] = None,
    seconds: Annotated[float, _SECONDS] = 5,
    rounds: Annotated[int, _ROUNDS] = 1,
    rate: Annotated[
        float | None, typer.Option(min=1, help="For cells with a fixed rate, in its place.")
    ] = None,
    directory: Directory = _DIRECTORY,
) -> None:
    """Run a few cells briefly and print their figures. Nothing is saved."""
    chosen = list(_chosen(names or QUICK))
    cells = [
        replace(cell, load=replace(cell.load, rate=rate))
        if rate and (cell.share or cell.load.rate)
        else cell
        for scenario in chosen
        for cell in scenario.cells
    ]
    found = Results([machine.describe(directory)])
    features = [replace(scenario, seconds=seconds) for scenario in chosen if scenario.feature]
    campaign = Campaign([Scenario("quick", tuple(cells), seconds, rounds), *features], found)
    campaign.prepare()
    campaign.run(directory, math.inf, lambda: None)
    _exit_if_any_failed(found)


@app.command("requirement")
def check_requirement(
    servers: Annotated[
        str | None,
        typer.Option("-s", "--servers", help="A cluster of your own. Default: three nodes here."),
    ] = None,
    credentials: Annotated[str | None, typer.Option(help="A key file for that cluster.")] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="How long a rate must hold.")] = 30,
    clients: Annotated[
        int,
        typer.Option(
            min=1, max=128, help="Producer processes, and consumer processes in each group."
        ),
    ] = max(1, len(os.sched_getaffinity(0)) // 8),
    partitions: Annotated[
        int | None, typer.Option("-p", "--partitions", min=1, help="Default: as many as --clients.")
    ] = None,
    transport: Annotated[str, typer.Option(help="tcp, shm or auto.")] = "tcp",
    page_cache: PageCache = False,
    directory: Directory = _DIRECTORY,
) -> None:
    """Try 1,000,000 msg/s with 3 replicas, two groups reading and p99 under 20 ms.

    It makes a topic and two groups, and removes them. It exits with 1 unless the requirement holds.
    """
    here = {"nodes": requirement.REPLICAS, "directory": str(directory)}
    settings = requirement.settings_for(
        **({"servers": servers} if servers else here),
        credentials=credentials,
        transport=transport,
        config=PAGE_CACHE if page_cache else {},
        duration_seconds=seconds,
        producers=clients,
        consumers=clients,
        partitions=partitions or clients,
    )
    found = requirement.check(settings, say_attempt)
    print(found.setup, requirement.verdict(found), sep="\n")
    raise typer.Exit(0 if requirement.passed(found) else 1)


@app.command("list")
def list_cells() -> None:
    """Name the scenarios and their cells, and say how long the report takes."""
    for scenario in SCENARIOS:
        print(f"{scenario.name}:", *(cell.name for cell in scenario.cells), flush=True)
    Campaign(SCENARIOS, Results([])).announce()


def _chosen(names: Collection[str]) -> Iterable[Scenario]:
    known = [*CELLS, *(each.name for s in SCENARIOS + GOALS for each in (s, *s.cells))]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or "`scripts/perf list` names them."
            raise typer.BadParameter(f"There is no scenario or cell {name!r}. {hint}")
    for scenario in SCENARIOS + GOALS:
        if scenario.name in names:
            yield scenario
        elif cells := tuple(cell for cell in scenario.cells if cell.name in names):
            yield replace(scenario, cells=cells)


def _exit_if_any_failed(found: Results) -> None:
    if failed := sorted(
        {name for name, *_, sitting in found.failures() if sitting == found.sitting}
    ):
        raise Failed(f"Runs of {', '.join(failed)} failed.")


def _interrupt_once(*_: object) -> None:
    """A second Ctrl-C would cut the cleaning short, and leave gigabytes behind."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    for each in _STOP_SIGNALS:
        signal.signal(each, _interrupt_once)
    try:
        app(prog_name="scripts/perf")
    except (Failed, mq.Error) as error:
        sys.exit(f"perf: {error}")
