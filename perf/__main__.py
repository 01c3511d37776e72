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
from perf.broker import Broker
from perf.campaign import Campaign, say, say_attempt
from perf.cell import ALLOWANCE_BYTES, Cell, Driver, Failed, Scenario
from perf.process import ROOT
from perf.report import capacity, page
from perf.results import Results
from perf.scenarios import CELLS, QUICK, SCENARIOS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_RESULTS = ROOT / "perf" / "results.json"
_DOCS = ROOT / "docs" / "operations"
_DIRECTORY = Path(os.environ.get("TMPDIR") or "/var/tmp")
_GIGABYTES = ALLOWANCE_BYTES / 1e9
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
Rate = Annotated[
    float | None, typer.Option(min=1, help="In place of a fixed rate, or a search's first.")
]
Gigabytes = Annotated[
    float, typer.Option(min=0.1, help="What all replicas of a run's topic may take on the disk.")
]
WarmUp = Annotated[
    float | None, typer.Option(min=0, max=3600, help="The longest warm-up of a JVM, in seconds.")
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
    rate: Rate = None,
    warm_up: WarmUp = None,
    gigabytes: Gigabytes = _GIGABYTES,
    directory: Directory = _DIRECTORY,
    file: ResultsFile = _RESULTS,
    docs: Docs = _DOCS,
) -> None:
    """Run mq beside Kafka, and rewrite the performance page. It needs the machine to itself."""
    deadline = math.inf if minutes is None else time.monotonic() + 60 * minutes
    scenarios = [
        replace(
            each,
            cells=tuple(_adjusted(cell, rate, warm_up, gigabytes) for cell in each.cells),
            seconds=seconds or each.seconds,
            rounds=rounds or each.rounds,
        )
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
    campaign = Campaign(scenarios, found)
    campaign.announce()
    campaign.prepare()
    campaign.run(directory, deadline, lambda: found.save(file))
    _write(found, file, docs)
    _exit_if_any_failed(found)


@app.command()
def render(file: ResultsFile = _RESULTS, docs: Docs = _DOCS) -> None:
    """Write the page from the saved results, and run nothing."""
    _write(results.load(file), file, docs)


@app.command()
def quick(
    names: Annotated[
        list[str] | None, typer.Argument(help="Scenarios or cells. Default: mq's main rows.")
    ] = None,
    seconds: Annotated[float | None, _SECONDS] = None,
    rounds: Annotated[int, _ROUNDS] = 1,
    rate: Rate = None,
    warm_up: WarmUp = None,
    pids: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="A file for the broker's pids, as `perf -p` takes them."),
    ] = None,
    gigabytes: Gigabytes = _GIGABYTES,
    directory: Directory = _DIRECTORY,
) -> None:
    """Run a few cells briefly and print their figures. Nothing is saved.

    A cell that searches for the highest rate runs at its first rate only.
    """
    chosen = list(_chosen(names or QUICK))
    cells = [
        _adjusted(cell, rate, warm_up, gigabytes) for scenario in chosen for cell in scenario.cells
    ]
    cells = [replace(c, driver=Driver.BENCH) if c.driver is Driver.SEARCH else c for c in cells]
    features = [replace(each, seconds=seconds or each.seconds) for each in chosen if each.feature]

    def show_pids(broker: Broker) -> None:
        print("pids:", broker.pids(), flush=True)
        if pids:
            pids.write_text(",".join(map(str, broker.pids().values())))

    found = Results([machine.describe(directory)])
    campaign = Campaign([Scenario("quick", tuple(cells), seconds or 3, rounds), *features], found)
    campaign.prepare()
    campaign.run(directory, math.inf, lambda: None, show_pids)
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
        int, typer.Option("-p", "--partitions", min=1, help="With 1, the messages have no keys.")
    ] = requirement.PARTITIONS,
    rate: Annotated[
        float, typer.Option(min=1, help="Where the search begins.")
    ] = requirement.FIRST_RATE,
    transport: Annotated[str, typer.Option(help="tcp, shm or auto.")] = "tcp",
    synced: Annotated[
        bool, typer.Option("--synced/--unsynced", help="Unsynced is `flush.messages=-1`.")
    ] = True,
    gigabytes: Gigabytes = _GIGABYTES,
    directory: Directory = _DIRECTORY,
) -> None:
    """Try 1,000,000 keyed msg/s with 3 replicas, two groups reading and p99 under 20 ms.

    It makes a topic and two groups, and removes them. It exits with 1 unless the requirement holds.
    """
    settings = replace(
        requirement.workload(partitions),
        rate=rate,
        servers=servers,
        credentials=credentials,
        transport=transport,
        config={} if synced else {"flush.messages": "-1"},
        duration_seconds=seconds,
        producers=clients,
        consumers=min(clients, partitions),
    )
    if not servers:
        settings = replace(settings, nodes=requirement.REPLICAS, directory=str(directory))
    attempts = requirement.check(settings, int(gigabytes * 1e9), say_attempt).attempts
    print(requirement.verdict(attempts, seconds))
    raise typer.Exit(0 if requirement.passed(attempts, seconds) else 1)


@app.command("list")
def list_cells() -> None:
    """Name the scenarios and their cells, and say how long the report takes."""
    for scenario in SCENARIOS:
        print(f"{scenario.name}:", *(cell.name for cell in scenario.cells), flush=True)
    Campaign(SCENARIOS, Results([])).announce()


def _write(found: Results, file: Path, docs: Path) -> None:
    say(f"Wrote {page.write(found, docs)}.")
    if file.resolve() == _RESULTS.resolve():
        capacity.save_costs(found)


def _adjusted(cell: Cell, rate: float | None, warm_up: float | None, gigabytes: float) -> Cell:
    cell = replace(cell, allowance_bytes=int(gigabytes * 1e9))
    if rate and cell.load.rate:
        cell = replace(cell, load=replace(cell.load, rate=rate))
    return cell if warm_up is None else replace(cell, warm_up_seconds=warm_up)


def _chosen(names: Collection[str]) -> Iterable[Scenario]:
    known = [*CELLS, *(scenario.name for scenario in SCENARIOS)]
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or "`scripts/perf list` names them."
            raise typer.BadParameter(f"There is no scenario or cell {name!r}. {hint}")
    for scenario in SCENARIOS:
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
