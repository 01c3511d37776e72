"""`mq cluster`: its nodes, its health, and elections that accept loss."""

import time
from collections import Counter
from typing import Annotated

import typer

from mq import Admin, ClusterDescription, CoordinatorStatus
from mq.cli.health import Diagnosis, Verdict, diagnose
from mq.cli.options import Json, Servers, Timeout, Yes, connect, contact_seconds, parse_numbers
from mq.cli.output import confirm, counted, respelled, say, show, show_json, show_table
from mq.protocol.errors import Error, InvalidConfig, Unavailable, UnknownTopic

app = typer.Typer(name="cluster", help="See how the cluster is doing, and repair it.")

_WAIT_SECONDS = 300.0
_RETRY_SECONDS = 0.25


@app.command()
def status(servers: Servers = None, timeout: Timeout = None, as_json: Json = False) -> None:
    """Show the nodes, and how many partitions each leads and holds."""
    cluster, coordinator = _survey(servers, contact_seconds(timeout))
    partitions = [partition for topic in cluster.topics for partition in topic.partitions]
    leads = Counter(partition.leader for partition in partitions)
    holds = Counter(node for partition in partitions for node in partition.replicas)
    active = cluster.coordinator if coordinator else None
    if as_json:
        nodes = [
            {"id": node.id, "address": node.address, "alive": node.alive, "rack": node.rack}
            | {"shards": node.shards, "leaders": leads[node.id], "replicas": holds[node.id]}
            for node in cluster.nodes
        ]
        show_json(
            {
                "id": cluster.id,
                "coordinator": active,
                "store": coordinator and coordinator.store,
                "nodes": nodes,
                "possible_losses": coordinator and coordinator.possible_losses,
            }
        )
        return
    show_table(
        [
            ("Cluster", cluster.id),
            ("Coordinator", "none answers" if active is None else f"node {active}"),
            ("Store", coordinator and coordinator.store),
            ("Topics", f"{len(cluster.topics):,}, with {counted(len(partitions), 'partition')}"),
            ("Health", diagnose(cluster, coordinator).verdict),
        ]
    )
    show()
    rows = [
        (n.id, n.address, "up" if n.alive else "down", n.rack, n.shards, leads[n.id], holds[n.id])
        for n in cluster.nodes
    ]
    show_table([("NODE", "ADDRESS", "STATE", "RACK", "SHARDS", "LEADERS", "REPLICAS"), *rows])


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
        diagnosis = diagnose(*_survey(servers, contact_seconds(timeout)))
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


@app.command()
def elect(
    topic: Annotated[
        str | None, typer.Argument(metavar="TOPIC", help="Only this topic's partitions.")
    ] = None,
    accept_loss: Annotated[
        bool, typer.Option("--accept-loss", help="Accept that acknowledged records may be lost.")
    ] = False,
    partitions: Annotated[
        list[str] | None,
        typer.Option("-p", "--partition", metavar="N,...", help="Only these partitions of TOPIC."),
    ] = None,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Give partitions without a leader their best live replica, which may lack records."""
    if not accept_loss:
        raise InvalidConfig(
            "Every safe election happens by itself. To force one that may lose acknowledged "
            "records, add --accept-loss."
        )
    if partitions and not topic:
        raise InvalidConfig("-p needs a topic. Name one, as in `mq cluster elect orders -p 0`.")
    numbers = parse_numbers(partitions or (), "-p")
    with connect(servers, timeout) as admin:
        leaderless = _leaderless(admin.describe_cluster(), topic, numbers)
        wanted = sum(map(len, leaderless.values()))
        if wanted:
            where = f"{counted(wanted, 'partition')} of {', '.join(leaderless)}"
            confirm(f"Elect leaders for {where}, and give up the records that they lack?", yes)
        # Only those that the user agreed to, whatever has lost its leader since.
        elections = [
            election
            for name, chosen in leaderless.items()
            for election in admin.elect_accepting_loss(name, chosen)
        ]
        remaining = _leaderless(admin.describe_cluster(), topic, numbers)
    if as_json:
        show_json(elections)
    elif elections:
        rows = [(each.topic, each.partition, each.leader) for each in elections]
        show_table([("TOPIC", "PARTITION", "LEADER"), *rows])
    if not wanted:
        say("There is no partition without a leader, so nothing was changed.")
    elif remaining:
        raise Error(
            f"Partitions of {', '.join(remaining)} still have no leader: none of their replicas "
            "is up. See `mq cluster health`."
        )


def _leaderless(
    cluster: ClusterDescription, name: str | None, numbers: list[int]
) -> dict[str, list[int]]:
    topics = [topic for topic in cluster.topics if name in (None, topic.name)]
    if name and not topics:
        raise UnknownTopic(f"There is no topic {name[:80]!r}. See `mq topic list`.")
    if numbers and (unknown := set(numbers) - set(range(len(topics[0].partitions)))):
        raise UnknownTopic(f"Topic {name} has no partition {min(unknown)}.")
    found: dict[str, list[int]] = {}
    for topic in topics:
        for partition in topic.partitions:
            if partition.leader is None and (not numbers or partition.partition in numbers):
                found.setdefault(topic.name, []).append(partition.partition)
    return found


def _survey(
    servers: str | None, timeout: float
) -> tuple[ClusterDescription, CoordinatorStatus | None]:
    with Admin(servers, timeout=timeout) as admin:
        cluster = admin.describe_cluster()
        try:
            coordinator = admin.describe_coordinator()
        except Unavailable:
            return cluster, None
        # The answer may have had to wait for a takeover, which changes the picture.
        return admin.describe_cluster(), coordinator


def _wait_until_healthy(servers: str | None, seconds: float) -> Diagnosis:
    """The first healthy diagnosis, or the last one made in time."""
    deadline = time.monotonic() + seconds
    told = None
    while True:
        try:
            diagnosis = diagnose(*_survey(servers, min(seconds, contact_seconds(None))))
            if diagnosis.verdict is Verdict.HEALTHY or time.monotonic() >= deadline:
                return diagnosis
            reason = diagnosis.findings[0].cause
        except Unavailable as error:
            if time.monotonic() >= deadline:
                raise
            reason = str(error)
        if reason != told:
            say(f"Waiting. {reason}")
        told = reason
        time.sleep(_RETRY_SECONDS)
