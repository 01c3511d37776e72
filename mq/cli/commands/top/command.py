"""`mq top`: samples the cluster, and shows it live on a terminal or once anywhere else."""

import os
import sys
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from mq.cli.options import Json, Servers, Timeout, contact_seconds, parse_seconds, parser
from mq.cli.output import show_json
from mq.client.tooling import ControlClient
from mq.monitor.overview import OverviewMonitor

app = typer.Typer()

_INTERVALS = (0.2, 3600.0)
_LIVE_TIMEOUT_SECONDS = 1.0
"""A node that takes longer is shown as silent, and holds up the others no further."""


def _parse_interval(text: str) -> float:
    if not _INTERVALS[0] <= (seconds := parse_seconds(text)) <= _INTERVALS[1]:
        raise ValueError(f"{text!r} is not between 200ms and 1h")
    return seconds


@app.command()
def top(
    interval: Annotated[
        float,
        typer.Option(
            "-i",
            "--interval",
            parser=parser(_parse_interval),
            metavar="SECONDS",
            help="The time between samples.",
        ),
    ] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one report and exit.")] = False,
    as_json: Json = False,
    servers: Servers = None,
    timeout: Timeout = None,
) -> None:
    """Watch nodes, shards, hot partitions and lagging groups.

    On a terminal the view is live until you press q. Into a pipe, or with --once or --json, it
    prints the rates of one interval.
    """
    # Imported here, so that `mq --help` need not import Rich.
    from mq.cli.commands.top.frame import report
    from mq.cli.commands.top.live import show_live

    with ControlClient(servers, contact_seconds(timeout)) as client:
        monitor = OverviewMonitor(client)
        on_terminal = sys.stdin.isatty() and sys.stdout.isatty() and os.getenv("TERM") != "dumb"
        if on_terminal and not (once or as_json):
            with suppress(KeyboardInterrupt):
                show_live(partial(monitor.refresh, _LIVE_TIMEOUT_SECONDS), interval)
            return
        monitor.refresh(client.timeout)
        latest = monitor.refresh(client.timeout, delay=interval)
    if as_json:
        show_json(latest)
    else:
        print("\n".join(report(latest)))
