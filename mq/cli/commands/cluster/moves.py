"""`mq cluster rebalance` and `remove`, and the commands that watch and steer a plan."""

from functools import partial
from typing import Annotated

import typer

from mq import MoveStatus
from mq.cli import reassignment
from mq.cli.options import Json, Servers, Timeout, Yes, connect, parse_numbers
from mq.cli.output import approximate_bytes, joined, respelled, say, show, show_json, show_table
from mq.cli.reassignment import DryRun, NoWait, PlanOptions, Throttle
from mq.client.tooling import parse_throttle
from mq.protocol.errors import Error
from mq.protocol.moves import Rebalance, RemoveNodes

app = typer.Typer()


@app.command()
def rebalance(
    throttle: Throttle = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Even out replicas and leaders, as after adding a node."""
    options = PlanOptions(throttle, dry_run, no_wait, True, servers, as_json)
    with connect(servers, timeout) as admin:
        reassignment.run_plan(admin, Rebalance(), admin.rebalance, options)


@app.command()
def remove(
    nodes: Annotated[list[str], typer.Argument(metavar="NODE...", help="Ids, of live or dead.")],
    throttle: Throttle = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    yes: Yes = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Move every replica off a node, and then forget the node."""
    goal = RemoveNodes(tuple(sorted(set(parse_numbers(nodes, "NODE")))))
    options = PlanOptions(throttle, dry_run, no_wait, yes, servers, as_json)
    question = f"Remove node{'s' * (len(goal.nodes) > 1)} {joined(goal.nodes)} for good?"
    with connect(servers, timeout) as admin:
        reassignment.run_plan(
            admin, goal, partial(admin.remove_nodes, goal.nodes), options, question
        )


@app.command()
def moves(
    wait: Annotated[bool, typer.Option("--wait", help="Follow them until they end.")] = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Show the replicas that are moving, and what holds them up."""
    with connect(servers, timeout) as admin:
        status = admin.describe_moves()
        follows = wait and not status.at_rest
        before = status.plan
        if follows:
            status = reassignment.follow(admin, lambda status: status.at_rest, servers)
    if as_json:
        show_json(status)
    if follows and status.plan and status.plan != before:
        reassignment.report_end(status.plan)
    elif not as_json:
        _show(status, servers)


@app.command()
def throttle(
    rate: Annotated[
        str,
        typer.Argument(metavar="RATE", help="Bytes a second for each node, as in 50MiB, or none."),
    ],
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Change how fast the moves under way may copy."""
    limit = parse_throttle(rate)
    with connect(servers, timeout) as admin:
        if admin.describe_moves().at_rest:
            raise Error("No replica is moving. Give --throttle to the command that moves them.")
        admin.throttle_moves(limit)
    if as_json:
        show_json({"throttle": limit})
    else:
        say(f"The throttle is now {reassignment.rate(limit)}.")


@app.command()
def cancel(servers: Servers = None, timeout: Timeout = None, as_json: Json = False) -> None:
    """End a rebalance, a removal or a change of replica count. Finished moves stay."""
    with connect(servers, timeout) as admin:
        plan = admin.cancel_plan()
    if as_json:
        show_json(plan)
    else:
        say(f"The {reassignment.summary(plan)}." if plan else "No plan is running.")


def _show(status: MoveStatus, servers: str | None) -> None:
    if status.plan:
        show(f"The {reassignment.summary(status.plan)}.")
    if not status.moves:
        show("No replica is moving.")
    rows = [
        (
            *(move.topic, move.partition, joined(move.replicas), joined(move.target)),
            *(
                None if size is None else approximate_bytes(size)
                for size in (move.copied_bytes, move.copy_bytes)
            ),
        )
        for move in sorted(status.moves, key=lambda move: (move.topic, move.partition))
    ]
    if rows:
        show_table([("TOPIC", "PARTITION", "REPLICAS", "TARGET", "COPIED", "OF"), *rows])
    for obstacle in status.obstacles:
        show(respelled(obstacle, servers))
