"""`mq cluster drain` and `undrain`: a node's way into maintenance, and out of it."""

import time
from typing import Annotated

import typer

from mq import Admin, ClusterDescription, Handover
from mq.cli.options import Json, Servers, Timeout, connect
from mq.cli.output import command, counted, say, show_json, show_table
from mq.cli.progress import ProgressUpdate, progress
from mq.cli.reassignment import DryRun, NoWait, interruptible
from mq.protocol.errors import Error

app = typer.Typer()

Node = Annotated[int, typer.Argument(metavar="NODE", min=0, help="The node's id.")]

_POLL_SECONDS = 0.5


@app.command()
def drain(
    node: Node,
    force: Annotated[
        bool,
        typer.Option("--force", help="Even if stopping it leaves partitions below their min ISR."),
    ] = False,
    dry_run: DryRun = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Take a node's leaderships away before maintenance. Its replicas stay."""
    with connect(servers, timeout) as admin:
        handovers = admin.drain_node(node, force=force, dry_run=dry_run)
        kept = 0 if dry_run else _leaderships(admin.describe_cluster(), node)
    _show(handovers, dry_run, as_json)
    if kept:
        say(f"Warning: It still leads {counted(kept, 'partition')} that no other node can.")
    if not dry_run:
        say(
            f"Node {node} is drained, after {counted(len(handovers), 'handover')}. "
            f"When you are done with it, run `{command(f'cluster undrain {node}', servers)}`."
        )


@app.command()
def undrain(
    node: Node,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    servers: Servers = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Give a node its leaderships back, and wait until it is in sync and leads them."""
    with connect(servers, timeout) as admin:
        handovers = admin.undrain_node(node, dry_run=dry_run)
        _show(handovers, dry_run, as_json)
        if no_wait and not dry_run:
            say(f"Node {node} is no longer drained, and leads again as it catches up.")
        elif not dry_run:
            with interruptible(f"Node {node} catches up", "mq cluster health --wait", servers):
                leads = _leaderships(_await_return(admin, node), node)
            say(f"Node {node} is in sync, and leads {counted(leads, 'partition')}.")


def _await_return(admin: Admin, node_id: int) -> ClusterDescription:
    with progress("Catching up") as advance:
        while True:
            cluster = admin.describe_cluster()
            node = next((each for each in cluster.nodes if each.id == node_id), None)
            if node is None or node.drained:
                raise Error(f"Node {node_id} has been drained again or removed meanwhile.")
            are_back = [
                node_id in each.isr and (each.replicas[0] != node_id or each.leader == node_id)
                for topic in cluster.topics
                for each in topic.partitions
                if node_id in each.replicas and node_id not in each.newcomers
            ]
            if node.alive and all(are_back):
                return cluster
            detail = f"{sum(are_back):,} of {counted(len(are_back), 'replica')} back in place"
            obstacles = () if node.alive else (f"Node {node_id} is down. Start it.",)
            advance(ProgressUpdate(sum(are_back) / max(len(are_back), 1), detail, obstacles))
            time.sleep(_POLL_SECONDS)


def _leaderships(cluster: ClusterDescription, node_id: int) -> int:
    return sum(each.leader == node_id for topic in cluster.topics for each in topic.partitions)


def _show(handovers: list[Handover], dry_run: bool, as_json: bool) -> None:
    if as_json:
        show_json({"handovers": handovers})
    elif dry_run:
        if rows := [(h.topic, h.partition, h.leader, h.successor) for h in handovers]:
            show_table([("TOPIC", "PARTITION", "LEADER", "SUCCESSOR"), *rows])
        say(f"It would take {counted(len(rows), 'handover')} and no copy. Nothing was changed.")
