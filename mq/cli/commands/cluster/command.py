"""`mq cluster status` and `health`."""

import time
from collections import Counter
from contextlib import suppress
from typing import Annotated

import typer

from mq import Admin, MoveStatus, NodeInfo
from mq.cli import reassignment
from mq.cli.commands.cluster import drain, elect, moves
from mq.cli.options import Json, Servers, Timeout, contact_seconds
from mq.cli.output import counted, respelled, say, show, show_json, show_table
from mq.monitor.health import Diagnosis, Verdict, check_health, read_status
from mq.protocol.errors import Unavailable
from mq.protocol.moves import PlanState

app = typer.Typer(name="cluster", help="See how the cluster is doing, change it and repair it.")
for commands in (drain, moves, elect):
    app.add_typer(commands.app)

_WAIT_SECONDS = 300.0
_RETRY_SECONDS = 0.25


@app.command()
def status(servers: Servers = None, timeout: Timeout = None, as_json: Json = False) -> None:
    """Show the nodes, and how many partitions each leads and holds."""
    cluster, coordinator = found = read_status(servers, contact_seconds(timeout))
    moving = _moves(servers, contact_seconds(timeout)) if coordinator else None
    partitions = [partition for topic in cluster.topics for partition in topic.partitions]
    leads = Counter(partition.leader for partition in partitions)
    holds = Counter(node for partition in partitions for node in partition.replicas)
    active = cluster.coordinator if coordinator else None
    if as_json:
        nodes = [
            {"id": node.id, "address": node.address, "alive": node.alive, "rack": node.rack}
            | {"shards": node.shards, "leaders": leads[node.id], "replicas": holds[node.id]}
            | {"drained": node.drained, "removing": node.removing, "disk_full": node.disk_full}
            | {"kafka_address": node.kafka_address}
            for node in cluster.nodes
        ]
        show_json(
            {
                "id": cluster.id,
                "coordinator": active,
                "store": coordinator and coordinator.store,
                "nodes": nodes,
                "moves": moving,
                "possible_losses": coordinator and coordinator.possible_losses,
            }
        )
        return
    verdict = check_health(servers, contact_seconds(timeout), found).verdict
    show_table(
        [
            ("Cluster", cluster.id),
            ("Coordinator", "none answers" if active is None else f"node {active}"),
            ("Store", coordinator and coordinator.store),
            ("Topics", f"{len(cluster.topics):,}, with {counted(len(partitions), 'partition')}"),
            ("Health", verdict),
            *_rows_about(moving, servers),
        ]
    )
    show()
    rows = [
        (n.id, n.address, _state(n), n.rack, n.shards, leads[n.id], holds[n.id], n.kafka_address)
        for n in cluster.nodes
    ]
    titles = "NODE", "ADDRESS", "STATE", "RACK", "SHARDS", "LEADERS", "REPLICAS", "KAFKA"
    has_kafka = any(node.kafka_address for node in cluster.nodes)
    show_table([row if has_kafka else row[:-1] for row in (titles, *rows)])


@app.command()
def health(
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Wait until it is healthy: for --timeout, or 5 minutes."),
    ] = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Give a verdict, its causes and what to do. Exits with 0 only when healthy."""
    if wait:
        diagnosis = _wait_until_healthy(servers, _WAIT_SECONDS if timeout is None else timeout)
    else:
        diagnosis = check_health(servers, contact_seconds(timeout))
    if as_json:
        show_json(diagnosis)
    else:
        show(f"The cluster is {diagnosis.verdict}.")
        for finding in diagnosis.findings:
            show()
            show(finding.cause)
            show(f"  Next: {respelled(finding.advice, servers)}")
    if diagnosis.verdict is not Verdict.HEALTHY:
        raise typer.Exit(1)


def _state(node: NodeInfo) -> str:
    state = ("up" + ",full" * node.disk_full) if node.alive else "down"
    return state + ",drained" * node.drained + ",removing" * node.removing


def _rows_about(moving: MoveStatus | None, servers: str | None) -> list[tuple[str, str]]:
    if moving is None or moving.at_rest:
        return []
    rows = [("Moving", f"{counted(len(moving.moves), 'partition')}: see `mq cluster moves`")]
    if moving.plan and moving.plan.state is PlanState.RUNNING:
        rows.insert(0, ("Plan", f"The {reassignment.summary(moving.plan)}"))
    rows += (("Held up", obstacle) for obstacle in moving.obstacles)
    return [(name, respelled(text, servers)) for name, text in rows]


def _moves(servers: str | None, timeout: float) -> MoveStatus | None:
    with Admin(servers, timeout=timeout) as admin, suppress(Unavailable):
        return admin.describe_moves()
    return None


def _wait_until_healthy(servers: str | None, seconds: float) -> Diagnosis:
    """The first diagnosis that leaves nothing to wait for, or the last one made in time."""
    deadline = time.monotonic() + seconds
    reported = None
    while True:
        try:
            diagnosis = check_health(servers, min(seconds, contact_seconds(None)))
            if diagnosis.is_final or time.monotonic() >= deadline:
                return diagnosis
            reason = diagnosis.findings[0].cause
        except Unavailable as error:
            if time.monotonic() >= deadline:
                raise
            reason = str(error)
        if reason != reported:
            say(f"Waiting. {reason}")
        reported = reason
        time.sleep(_RETRY_SECONDS)
