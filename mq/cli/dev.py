"""`mq dev`: a cluster of several nodes on this machine, in the foreground."""

import shlex
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from mq.cli.output import command, counted, say
from mq.cli.welcome import suggest_first_steps
from mq.node.folder import STORE_FILE
from mq.protocol.errors import Error, Unavailable
from mq.testing.local import LocalCluster
from mq.transport.address import DEFAULT_PORT, Address
from mq.transport.keys import read_cluster_key

app = typer.Typer()


@app.command()
def dev(
    nodes: Annotated[int, typer.Option(min=1, max=9, metavar="N", help="How many nodes.")] = 3,
    shards: Annotated[int, typer.Option(min=1, metavar="N", help="Shards on each node.")] = 1,
    port: Annotated[
        int,
        typer.Option(
            "--port", min=1, max=65_000, metavar="PORT", help="Node 1's port; the others follow."
        ),
    ] = DEFAULT_PORT,
    data_dir: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The folder for all the nodes' data.")
    ] = Path("mq-dev-data"),
    key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Secure it with this cluster key.")
    ] = None,
) -> None:
    """Run a cluster on this machine until Ctrl-C. It needs no etcd."""
    read_cluster_key(key_file)  # A bad one is told once, and not by every node.
    keyed = {"key_file": key_file.absolute()} if key_file else {}
    addresses = [Address("127.0.0.1", port + index) for index in range(nodes)]
    settings = {
        node_id: {"listen": str(address), "shards": shards, "log_level": "warning", **keyed}
        for node_id, address in enumerate(addresses, 1)
    }
    try:
        with LocalCluster(data_dir, settings) as cluster:
            stopping = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: stopping.set())
            say(f"mq is ready on {counted(nodes, 'node')}, with its data in {cluster.folder}.")
            for node_id in cluster.ids:
                pid = cluster.processes(node_id).get("supervisor")
                say(f"  node {node_id}  {cluster.address(node_id)}  pid {pid}")
            suggest_first_steps(addresses, key_file)
            _watch(cluster, shards, stopping)
    except Unavailable as error:
        # A node that will not start is this command's failure, not an unreachable cluster.
        raise Error(str(error)) from None


def _watch(cluster: LocalCluster, shards: int, stopping: threading.Event) -> None:
    """A node that ends stays down, since seeing the others carry on is what this is for."""
    running = set(cluster.ids)
    while running and not stopping.wait(0.5):
        for node_id in sorted(running):
            if not cluster.pids(node_id):
                running.remove(node_id)
                flags = [
                    *("--data-dir", str(cluster.data_dir(node_id))),
                    *("--listen", cluster.address(node_id), "--shards", str(shards)),
                    *("--store", f"sqlite:{cluster.folder / STORE_FILE}"),
                    *(("--key-file", cluster.credentials) if cluster.credentials else ()),
                ]
                say(f"Node {node_id} has ended. To bring it back:")
                say(f"  {command(f'serve {shlex.join(flags)}')}")
