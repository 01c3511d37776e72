"""`mq top`: samples the cluster, and shows it live on a terminal or once anywhere else."""

import os
import sys
import time
from contextlib import closing, suppress
from typing import Annotated

import typer

from mq.cli.options import Json, Servers, Timeout, contact_seconds, parse_seconds, parser
from mq.cli.output import show_json
from mq.cli.top_overview import Overview, Samples, overview
from mq.client import arguments, calls
from mq.client.driver import Driver
from mq.client.group.lag import LagReport, LagWatch
from mq.client.session import Operation, Session
from mq.client.watching import NodeSample, sample_node, together
from mq.protocol.errors import Unauthorized

app = typer.Typer()

_LAG_CPU_SHARE = 0.05
_INTERVALS = (0.2, 3600.0)
_LIVE_PATIENCE_SECONDS = 1.0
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
    session = arguments.new_session(servers, contact_seconds(timeout), None, "tcp")
    # Imported here, so that `mq --help` need not import Rich.
    from mq.cli.top_frame import report
    from mq.cli.top_live import show_live

    watcher = _Watcher(session)
    with closing(Driver(session)) as driver:
        on_terminal = sys.stdin.isatty() and sys.stdout.isatty() and os.getenv("TERM") != "dumb"
        if on_terminal and not (once or as_json):
            with suppress(KeyboardInterrupt):
                show_live(
                    lambda wait: driver.run(watcher.look(_LIVE_PATIENCE_SECONDS, wait)), interval
                )
            return
        driver.run(watcher.look(session.timeout))
        latest = driver.run(watcher.look(session.timeout, after_seconds=interval))
    if as_json:
        show_json(latest)
    else:
        print("\n".join(report(latest)))


class _Watcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._lag = LagWatch(session, time.time, _LAG_CPU_SHARE)
        self._samples: Samples = {}

    def look(self, patience: float, after_seconds: float = 0.0) -> Operation[Overview]:
        """The rates since the last look. Raises if no node answers, or this key may not look."""
        session = self._session
        yield from calls.sleep(session, session.now + after_seconds)
        metadata = yield from calls.look_up(session, [], session.now + session.timeout)
        deadline = session.now + patience
        yield from self._lag.report(session.now)  # This begins it, beside the samples.
        addresses = [session.directory.address_of(n.id) for n in metadata.nodes if n.alive]
        results = yield from together(
            session, (sample_node(session, address, deadline) for address in addresses)
        )
        if refusal := next((r for r in results if isinstance(r, Unauthorized)), None):
            raise refusal
        before = self._samples
        self._samples = {r.router.node_id: r for r in results if isinstance(r, NodeSample)}
        lag = yield from self._lag.report(deadline)
        groups = lag.lags if isinstance(lag, LagReport) else str(lag or "Measuring...")
        return overview(metadata, before, self._samples, groups)
