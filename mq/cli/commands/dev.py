"""`mq dev`: a cluster of several nodes on this machine, in the foreground."""

import shlex
import signal
import threading
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from mq.cli.first_steps import suggest_first_steps
from mq.cli.output import command, counted, say
from mq.coordinator.offline.transfer import read_state
from mq.coordinator.store.sqlite import SqliteStore
from mq.node.config import KAFKA_PORT, SETTINGS, NodeConfig
from mq.node.config_sources import flag_of
from mq.node.folder import load_record
from mq.node.offline import is_data_folder
from mq.protocol.errors import Error, InvalidConfig, Unavailable
from mq.testing.local import LocalCluster, Settings, node_folder, shared_store
from mq.transport.address import DEFAULT_PORT, Address

app = typer.Typer()


def _as_for_serve(setting: str) -> Any:
    return typer.Option(metavar="FILE", help=f"{SETTINGS[setting].meaning}.")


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
    kafka_listen: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Accept Kafka clients here on node 1; the other ports follow."
        ),
    ] = None,
    kafka_ca_file: Annotated[Path | None, _as_for_serve("kafka_ca_file")] = None,
    kafka_cert_file: Annotated[Path | None, _as_for_serve("kafka_cert_file")] = None,
    kafka_key_file: Annotated[Path | None, _as_for_serve("kafka_key_file")] = None,
) -> None:
    """Run a cluster on this machine until Ctrl-C. It needs no etcd."""
    files = {
        "key_file": key_file,
        "kafka_ca_file": kafka_ca_file,
        "kafka_cert_file": kafka_cert_file,
        "kafka_key_file": kafka_key_file,
    }
    paths: dict[str, Any] = {name: file.absolute() for name, file in files.items() if file}
    addresses = [Address("127.0.0.1", port + index) for index in range(nodes)]
    settings: dict[int, dict[str, object]] = {
        node_id: {"listen": str(address), "shards": shards, "log_level": "warning", **paths}
        for node_id, address in enumerate(addresses, 1)
    }
    kafka = None if kafka_listen is None else _parse_kafka_listen(kafka_listen)
    NodeConfig(**paths, kafka_listen=kafka)  # To report a mistake once, not per node.
    if kafka:
        for index, each in enumerate(settings.values()):
            each["kafka_listen"] = str(kafka._replace(port=kafka.port + index))
    for node_id in _removed(data_dir, settings):
        addresses.remove(Address.parse(str(settings.pop(node_id)["listen"])))
        say(_stays_down(data_dir, node_id))
    if not settings:
        raise InvalidConfig("That leaves no node to start. Raise --nodes.")
    try:
        with LocalCluster(data_dir, settings) as cluster:
            stopping = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: stopping.set())
            size = counted(len(settings), "node")
            say(f"mq is ready on {size}, with its data in {cluster.folder}.")
            for node_id in cluster.ids:
                pid = cluster.processes(node_id).get("supervisor")
                say(f"  node {node_id}  {cluster.address(node_id)}  pid {pid}")
            if kafka:
                say(f"Kafka clients connect to {cluster.kafka_servers}.")
            suggest_first_steps(addresses, key_file)
            _watch(cluster, settings, stopping)
    except Unavailable as error:
        # A node that will not start is this command's failure, not an unreachable cluster.
        raise Error(str(error)) from None


def _parse_kafka_listen(text: str) -> Address:
    address = Address.parse(text, KAFKA_PORT)
    if not (address.is_loopback and 0 < address.port <= 65_000):
        raise InvalidConfig(
            f"Give --kafka-listen a loopback address with a port up to 65000, such as "
            f"127.0.0.1:{KAFKA_PORT}. For other machines to connect, use `mq serve`."
        )
    return address


def _removed(folder: Path, node_ids: Iterable[int]) -> list[int]:
    """The nodes that were removed from the cluster, which refuses their data folders."""
    if not (location := shared_store(folder)).path.exists():
        return []
    with closing(SqliteStore(location)) as store:
        removals = read_state(store).removals
    used = {each: path for each in node_ids if is_data_folder(path := node_folder(folder, each))}
    return [each for each, path in used.items() if load_record(path).folder_id in removals]


def _stays_down(folder: Path, node_id: int) -> str:
    return (
        f"Node {node_id} was removed from the cluster, and stays down. For a new node {node_id} "
        f"at the next start, delete {node_folder(folder, node_id)}."
    )


def _watch(
    cluster: LocalCluster, settings: Mapping[int, Settings], stopping: threading.Event
) -> None:
    """A node that ends stays down, since seeing the others carry on is what this is for."""
    running = set(cluster.ids)
    while running and not stopping.wait(0.5):
        for node_id in sorted(running):
            if not cluster.pids(node_id):
                running.remove(node_id)
                if _removed(cluster.folder, [node_id]):
                    say(_stays_down(cluster.folder, node_id))
                    continue
                flags = [
                    *("--data-dir", str(cluster.data_dir(node_id))),
                    *("--store", str(shared_store(cluster.folder))),
                ]
                for name, value in settings[node_id].items():
                    if name != "log_level":
                        flags += flag_of(name), str(value)
                say(f"Node {node_id} has ended. To bring it back:")
                say(f"  {command(f'serve {shlex.join(flags)}')}")
