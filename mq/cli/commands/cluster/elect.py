"""`mq cluster elect` and `acknowledge`: accepting loss, before it and after."""

from typing import Annotated

import typer

from mq import ClusterDescription
from mq.cli.options import Json, Servers, Timeout, Yes, connect, parse_numbers
from mq.cli.output import confirm, counted, say, show_json, show_table
from mq.monitor.health import format_loss_time
from mq.protocol.errors import Error, InvalidConfig, UnknownTopic

app = typer.Typer()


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


@app.command()
def acknowledge(
    yes: Yes = False, servers: Servers = None, timeout: Timeout = None, as_json: Json = False
) -> None:
    """List the possible losses of records, and stop counting them against the cluster's health."""
    with connect(servers, timeout) as admin:
        losses = [p for p in admin.describe_coordinator().possible_losses if not p.acknowledged]
        if losses and not as_json:
            rows = [
                (p.election.topic, p.election.partition, format_loss_time(p), p.cause)
                for p in losses
            ]
            show_table([("TOPIC", "PARTITION", "TIME", "CAUSE"), *rows])
        if losses:
            confirm(f"Acknowledge {counted(len(losses), 'case')} of possible loss?", yes)
            # Only those that the user has seen.
            losses = admin.acknowledge_losses(max(loss.timestamp_ms for loss in losses))
    if as_json:
        show_json(losses)
    say(
        f"Acknowledged {counted(len(losses), 'case')}."
        if losses
        else "There is no possible loss to acknowledge."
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
