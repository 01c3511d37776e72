"""`mq log`: checks, shows and repairs the logs in a stopped node's data folder."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from msgspec import structs

from mq.cli.commands.log.dump import batch_line, record_lines, scan
from mq.cli.commands.log.report import describe, explain, repair_advice, repair_cost, verdict
from mq.cli.commands.log.targets import LogTarget, data_dir_of, find_logs, warn_if_running
from mq.cli.options import Json, Yes
from mq.cli.output import confirm, counted, respelled, say, show, show_json
from mq.log import LocalDisk, finish_replay, layout, offline, replay_journals
from mq.log.offline import LogFinding, Severity, StoredLog, VerifyReport
from mq.node.offline import check_owner, kept_stopped
from mq.protocol.errors import Error, InvalidConfig

app = typer.Typer(name="log", help="Check, show and repair the logs on a node's disk.")

_Path = Annotated[
    Path,
    typer.Argument(metavar="PATH", help="A data folder, a partition's folder or a segment file."),
]
_Wanted = Annotated[
    str | None,
    typer.Argument(metavar="[TOPIC[/N]]", help="In a data folder: only this topic or partition."),
]


@app.command()
def verify(path: _Path, wanted: _Wanted = None, as_json: Json = False) -> None:
    """Check every batch, index and checkpoint. Nothing is changed.

    The exit code is 1 if synced data is damaged. It is 0 for a torn tail or a bad index, which
    the node deals with by itself.
    """
    targets = find_logs(path, wanted)
    is_running = warn_if_running(path)
    reports, damaged = [], 0
    for target in targets:
        result = offline.verify(log := _open(target))
        damaged += bool(result.damage)
        if as_json:
            reports.append(_as_json(target, result))
        else:
            for line in describe(target, log, result):
                show(line)
    if as_json:
        show_json({"damaged": damaged, "node_running": is_running, "logs": reports})
    if damaged:
        raise Error(
            f"Synced data is damaged in {damaged:,} of {counted(len(targets), 'log')}. "
            "`mq log repair` with --dry-run says what can be done, and what it costs."
        )
    say(f"No synced data is damaged in {counted(len(targets), 'log')}.")


@app.command()
def dump(
    path: _Path,
    wanted: _Wanted = None,
    offset: Annotated[
        int,
        typer.Option("-o", "--offset", min=0, max=(1 << 63) - 1, metavar="N", help="Begin here."),
    ] = 0,
    count: Annotated[
        int | None,
        typer.Option("-n", "--count", min=0, max=1 << 62, metavar="N", help="Stop after N lines."),
    ] = None,
    records: Annotated[bool, typer.Option("--records", help="Show records, not batches.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Show one partition's batches or records, aborted and uncommitted ones too.

    Damage is named on stderr and passed over, and makes the exit code 1.
    """
    targets = find_logs(path, wanted)
    if len(targets) != 1:
        example = f" Name one, as in {targets[0].name}." if targets else ""
        raise InvalidConfig(
            f"There are {counted(len(targets), 'partition')} to choose from.{example}"
        )
    warn_if_running(path)
    log = _open(targets[0])
    damaged = 0

    def lines() -> Iterator[str]:
        nonlocal damaged
        start = max(offset, log.checkpoint.deleted_below)
        for piece in scan(log, start):
            if isinstance(piece, LogFinding):
                damaged += piece.harm is Severity.DAMAGED
                say(f"Warning: {piece.harm.replace('_', ' ')}: {explain(piece)}")
            elif records:
                yield from record_lines(log, piece[1], start, as_json)
            else:
                yield batch_line(*piece, as_json)

    for line in islice(lines(), count):
        print(line)
    if damaged:
        raise Error(f"Damage was passed over in {counted(damaged, 'place')}.")


@app.command()
def repair(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A data or partition's folder.")],
    wanted: _Wanted = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it costs.")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Drop the damaged batches of a stopped node's logs, and keep all the others.

    This loses records, so it is for when no healthy replica is left. It says what it costs and
    asks first. The damaged files are kept beside the partition's folder.
    """
    data_dir = data_dir_of(path)
    with kept_stopped(data_dir) if data_dir else nullcontext():
        targets = find_logs(path, wanted)
        if any(target.segment for target in targets):
            raise InvalidConfig(
                f"A repair takes a whole partition. Give its folder, {path.parent}."
            )
        verified = ((target, offline.verify(target.open())) for target in targets)
        damaged = [(target, result) for target, result in verified if result.damage]
        reports = [_propose(target, result, as_json) for target, result in damaged]
        if damaged and not dry_run:
            check_owner(data_dir or path)
            confirm(f"Repair {counted(len(damaged), 'log')} at this cost?", yes)
            _replay([target.folder for target, _ in damaged])
            for (target, result), report in zip(damaged, reports, strict=True):
                report["kept_in"] = str(offline.repair(target.open(LocalDisk()), result))
                say(f"{target.name} is repaired. Its damaged files are in {report['kept_in']}.")
        else:
            say("Nothing was changed." if damaged else "Nothing needs a repair.")
    if as_json:
        show_json({"dry_run": dry_run, "logs": reports})


def _open(target: LogTarget) -> StoredLog:
    log = target.open()
    if target.segment and not log.segments and next(log.tail(), None) is None:
        raise InvalidConfig(
            f"{target.segment} is not part of this log, and the next start deletes it. "
            "To read it all the same, copy it to an empty folder."
        )
    return log


def _replay(folders: list[Path]) -> None:
    """Make the files what was verified. A repair voids whatever only a journal still has."""
    disk, root = LocalDisk(), folders[0].parent
    replay_journals(disk, root)
    for id, _ in filter(None, (layout.parse_folder(folder.name) for folder in folders)):
        finish_replay(disk, root, id)


def _propose(target: LogTarget, result: VerifyReport, as_json: bool) -> dict[str, object]:
    log = target.open()
    cost, advice = list(repair_cost(log, result)), repair_advice(log)
    if not as_json:
        for line in [*describe(target, log, result), "  What a repair costs:"]:
            show(line)
        for line in cost:
            show(f"    {line}")
        if advice:
            show(f"  {respelled(advice)}")
    return {**_as_json(target, result), "cost": cost, "advice": advice}


def _as_json(target: LogTarget, result: VerifyReport) -> dict[str, object]:
    about = {"name": target.name, "folder": str(target.folder)}
    return {**about, "verdict": verdict(result), **structs.asdict(result)}
