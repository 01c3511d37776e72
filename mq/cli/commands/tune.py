"""`mq tune`: where a node's processes would run on this machine, and what to change about it."""

import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from mq.cli.node_flags import ConfigFile, with_flags
from mq.cli.options import Json
from mq.cli.output import counted, say, show, show_json, show_table, visible
from mq.machine.cpu_list import format_cpus
from mq.machine.files import SystemFiles
from mq.node import load_config
from mq.protocol.errors import InvalidConfig
from mq.tuning.check import CheckResult, Severity
from mq.tuning.report import TuningReport, examine
from mq.tuning.script import script

app = typer.Typer()

_WIDTH = 100


@app.command()
@with_flags("shards", "cpus", "nic", "kafka_listen")
def tune(
    config: ConfigFile = None,
    as_script: Annotated[
        bool, typer.Option("--script", help="Print the changes as a shell script to review.")
    ] = False,
    as_json: Json = False,
    root: Annotated[
        Path,
        typer.Option(metavar="FOLDER", help="Read a copy of another machine's /sys and /proc."),
    ] = Path("/"),
    **flags: object,
) -> None:
    """Plan this machine's cores and check its kernel settings. It changes nothing.

    `mq serve` follows the same plan, given the same settings.
    """
    if as_script and as_json:
        raise InvalidConfig("Give --script or --json, not both. The JSON lists every write too.")
    report = examine(load_config(config, flags), SystemFiles(root.resolve()))
    if as_json:
        show_json(report)
    elif as_script:
        print(script(report.findings, root.resolve()))
    else:
        _show_plan(report)
        show()
        _show_findings(report.findings)


def _show_plan(report: TuningReport) -> None:
    cores = report.cores
    parts = [
        counted(len({core.socket for core in cores}), "socket"),
        counted(len({core.numa_node for core in cores}), "NUMA node"),
        counted(len(cores), "core"),
        counted(sum(len(core.cpus) for core in cores), "CPU"),
    ]
    show(f"Machine: {', '.join(parts)}.")
    threads = counted(report.router_io_threads, "I/O thread")
    kafka = " the Kafka listener," * any(each.role == "kafka" for each in report.processes)
    show(f"Plan: {counted(report.shards, 'shard')},{kafka} and a router with {threads}.")
    if report.unpinned_because:
        show(f"Nothing is pinned: {report.unpinned_because}. Setting cpus pins it anyway.")
    show()
    alike = defaultdict(list)
    for core in cores:
        alike[core.numa_node, core.runs].append(core)
    processes = {} if report.unpinned_because else {each.role: each for each in report.processes}
    rows: list[tuple[object, ...]] = [("NUMA", "CORES", "CPUS", "RUNS", "LOOP", "OTHER THREADS")]
    for (node, runs), group in alike.items():
        cpus = format_cpus(cpu for core in group for cpu in core.cpus)
        process = processes.get(runs)
        pins = map(format_cpus, (process.loop_cpus, process.helper_cpus)) if process else [None] * 2
        rows.append((node, len(group), cpus, runs, *pins))
    show_table(rows)


def _show_findings(findings: list[CheckResult]) -> None:
    for finding in findings:
        indent = f"{finding.verdict:<8}{finding.check:<13}"
        for text in filter(None, (finding.found, finding.reason, finding.remedy)):
            for line in textwrap.wrap(visible(text), _WIDTH - len(indent), break_on_hyphens=False):
                show(indent + line)
                indent = " " * len(indent)
    changes = sum(finding.verdict is Severity.CHANGE for finding in findings)
    if changes:
        print(flush=True)
        say(f"{counted(changes, 'change')} advised. Add --script for a script to review.")
