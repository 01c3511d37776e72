"""`mq top`: samples the cluster, and shows it live on a terminal or once anywhere else."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Annotated

import typer
from msgspec import structs

from mq.cli.options import Json, Servers, Timeout, contact_seconds, parse_seconds, parser
from mq.cli.output import show_json
from mq.client import arguments
from mq.client.admin.cluster import describe_cluster
from mq.client.admin.descriptions import ClusterDescription
from mq.client.net import calls
from mq.client.runtime.driver import Driver
from mq.client.runtime.session import Operation, Session
from mq.monitor.cluster_sample import ClusterSample, clusters_of, identify, sample_nodes
from mq.monitor.health import diagnose
from mq.monitor.lag import LagMonitor, LagReport
from mq.monitor.overview import Overview, Samples, overview
from mq.monitor.samples import ask_once
from mq.protocol import wire
from mq.protocol.control import CoordinatorStatus, DescribeCoordinator, Metadata
from mq.protocol.errors import Unavailable
from mq.transport.address import Address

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
    from mq.cli.commands.top.frame import report
    from mq.cli.commands.top.live import show_live

    watcher = _Watcher(session, arguments.addresses(servers))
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
    def __init__(self, session: Session, servers: Sequence[Address]) -> None:
        self._servers = servers
        self._clusters: dict[str, str] | None = None
        self._described: tuple[tuple[str, int], ClusterDescription] | None = None
        self._session = session
        self._lag = LagMonitor(session, time.time, _LAG_CPU_SHARE)
        self._samples: Samples = {}

    def look(self, patience: float, after_seconds: float = 0.0) -> Operation[Overview]:
        """The rates since the last look. Raises if no node answers, or this key may not look."""
        session = self._session
        yield from calls.sleep(session, session.now + after_seconds)
        metadata = yield from calls.look_up(session, [], session.now + session.timeout)
        if self._clusters is None:
            answers = yield from identify(session, self._servers, metadata.nodes)
            self._clusters = clusters_of(answers)
        cluster = yield from self._describe(metadata)
        deadline = session.now + patience
        yield from self._lag.report(session.now)  # This begins it, beside the samples.
        alive = [node for node in session.metadata.nodes.values() if node.alive]
        addresses = [session.metadata.address_of(node.id) for node in alive]
        before = self._samples
        self._samples = yield from sample_nodes(session, addresses, deadline)
        lag = yield from self._lag.report(deadline)
        groups = lag.lags if isinstance(lag, LagReport) else str(lag or "Measuring...")
        coordinator = yield from self._ask_coordinator(metadata, session.now + patience)
        health = diagnose(cluster, coordinator, ClusterSample(self._samples, self._clusters))
        return structs.replace(overview(metadata, before, self._samples, groups), health=health)

    def _describe(self, metadata: Metadata) -> Operation[ClusterDescription]:
        """Every partition is asked for only when something has changed."""
        state = metadata.cluster_id, metadata.revision
        if self._described is None or self._described[0] != state:
            self._described = state, (yield from describe_cluster(self._session))
        return self._described[1]

    def _ask_coordinator(
        self, metadata: Metadata, deadline: float
    ) -> Operation[CoordinatorStatus | None]:
        session, node_id = self._session, metadata.coordinator
        if node_id in self._samples and node_id in session.metadata.nodes:
            address, request = session.metadata.address_of(node_id), DescribeCoordinator()
            with suppress(Unavailable):
                return (yield from ask_once(session, address, wire.COORDINATOR, request, deadline))
        return None
