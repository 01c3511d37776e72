"""Several nodes on this machine, in one folder: what `Cluster` and `mq dev` both run."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import msgspec
import zmq

from mq.coordinator.store.location import SqliteLocation
from mq.node.folder import STORE_FILE
from mq.protocol.control import GetMetadata
from mq.protocol.errors import InvalidConfig, Unavailable
from mq.protocol.wire import ROUTER, Header, Kind, decode_header
from mq.testing.node import TIMEOUT_SECONDS, LocalNode
from mq.transport import curve, sockets
from mq.transport.address import Address
from mq.transport.channel import Channel
from mq.transport.keys import Key, read_cluster_key

Settings = Mapping[str, object]


def node_folder(folder: Path, node_id: int) -> Path:
    return folder / f"node-{node_id}"


def shared_store(folder: Path) -> SqliteLocation:
    return SqliteLocation(folder / STORE_FILE)


class LocalCluster:
    """A context manager: entering starts every node, and leaving stops them cleanly.

    `nodes` has each node's settings by its id; `listen` is required. Unless they say otherwise,
    the data is in `folder/node-ID` and the store in `folder/store.db`. With `capture_logs` the logs
    go to `folder/node-ID.log` instead of stderr. A node's prefix is a command that it runs under,
    such as `ip netns exec NAME`, which must exec it.
    """

    def __init__(
        self,
        folder: Path,
        nodes: Mapping[int, Settings],
        *,
        capture_logs: bool = False,
        prefixes: Mapping[int, Sequence[str]] | None = None,
    ) -> None:
        self.folder = folder.absolute()
        self._settings: dict[int, Settings] = {
            node_id: {
                "node_id": node_id,
                "data_dir": node_folder(self.folder, node_id),
                "store": str(shared_store(self.folder)),
                "standalone": len(nodes) == 1,
                **settings,
            }
            for node_id, settings in nodes.items()
        }
        self._capture_logs = capture_logs
        self._prefixes = prefixes or {}
        self._nodes: dict[int, LocalNode] = {}
        # The kernel kills a node when the thread that launched it ends, so one thread is kept.
        self._parent = ThreadPoolExecutor(1, thread_name_prefix="mq-nodes")

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self._release)
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InvalidConfig(
                    f"Cannot make {self.folder}: {error.strerror}. Choose another folder."
                ) from None
            for node_id in self.ids:
                self.start(node_id, wait=False)
            for node in self._nodes.values():
                node.wait_until_ready()
            if len(self.ids) > 1:
                self._wait_until_nodes_see_each_other()
            on_failure.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            for node in self._nodes.values():
                node.terminate()
            for node in self._nodes.values():
                node.wait()
        finally:
            self._release()

    @property
    def ids(self) -> list[int]:
        """Those of all nodes, running or not."""
        return list(self._settings)

    @property
    def servers(self) -> str:
        """What a client's `servers` takes."""
        return ",".join(map(self.address, self.ids))

    @property
    def kafka_servers(self) -> str:
        """What a Kafka client's `bootstrap.servers` takes."""
        listening = [node for node in self.ids if self._settings[node].get("kafka_listen")]
        return ",".join(map(self.kafka_address, listening or self.ids))

    @property
    def credentials(self) -> str | None:
        """What a client's `credentials` takes: the cluster key, if there is one."""
        path = self._settings[self.ids[0]].get("key_file")
        return None if path is None else str(path)

    def address(self, node_id: int) -> str:
        """The node's `host:port`, the same across restarts."""
        return str(self._settings_of(node_id)["listen"])

    def kafka_address(self, node_id: int) -> str:
        """The `host:port` of the node's Kafka listener, the same across restarts."""
        if not (address := self._settings_of(node_id).get("kafka_listen")):
            raise InvalidConfig(f"Node {node_id} has no Kafka listener. Pass `kafka=True`.")
        return str(address)

    def metrics_url(self, node_id: int, page: str = "metrics") -> str:
        """Where the node serves `metrics`, `health` or `ready`."""
        if not (address := self._settings_of(node_id).get("metrics_listen")):
            raise InvalidConfig(f"Node {node_id} serves no metrics. Pass `metrics=True`.")
        return f"http://{address}/{page}"

    def data_dir(self, node_id: int) -> Path:
        """The node's data folder."""
        return Path(str(self._settings_of(node_id)["data_dir"]))

    def log(self, node_id: int) -> str:
        """Everything that the node has logged, in all its starts."""
        return self._log_file(node_id).read_text(errors="replace")

    def processes(self, node_id: int) -> dict[str, int]:
        """Pids by role: `supervisor`, `router`, `coordinator`, `shard-0`... Empty if it is down."""
        return self._node(node_id).processes()

    def pids(self, node_id: int) -> list[int]:
        """Those of all the node's processes. Empty if it is down."""
        return list(self.processes(node_id).values())

    def start(self, node_id: int, wait: bool = True, *, config: Settings | None = None) -> None:
        """Start a node unless it runs, and wait until it is ready or raise with its last log lines.

        `config` changes its settings, from this start on.
        """
        old = self._nodes.get(node_id)
        if not (old and old.running):
            if old:
                old.kill()
            self._settings[node_id] = {**self._settings_of(node_id), **(config or {})}
            self._nodes[node_id] = LocalNode(
                self._settings[node_id],
                self._prefixes.get(node_id, ()),
                self._log_file(node_id) if self._capture_logs else None,
                self._parent,
            )
        elif config:
            raise InvalidConfig(f"Node {node_id} is running. Stop it to change its settings.")
        if wait:
            self._nodes[node_id].wait_until_ready()

    def stop(self, node_id: int) -> int:
        """Stop a node as SIGTERM does, and return its exit code: 0 after a clean stop."""
        self._node(node_id).terminate()
        return self.wait(node_id)

    def wait(self, node_id: int) -> int:
        """Wait for a node to end, and return its exit code."""
        return self._node(node_id).wait()

    def kill(self, node_id: int) -> None:
        """Send SIGKILL to all of a node's processes at once, and wait until they are gone."""
        self._node(node_id).kill()

    def _release(self) -> None:
        for node in self._nodes.values():
            node.kill()
        self._parent.shutdown()

    def _settings_of(self, node_id: int) -> Settings:
        if node_id not in self._settings:
            raise InvalidConfig(f"There is no node {node_id!r}. The ids are {self.ids}.")
        return self._settings[node_id]

    def _node(self, node_id: int) -> LocalNode:
        self._settings_of(node_id)
        if node_id not in self._nodes:
            raise InvalidConfig("The cluster has not started. Use it in a `with` block.")
        return self._nodes[node_id]

    def _log_file(self, node_id: int) -> Path:
        return node_folder(self.folder, node_id).with_suffix(".log")

    def _wait_until_nodes_see_each_other(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        key = read_cluster_key(self.credentials)
        with zmq.Context() as context:
            for node_id in self.ids:
                while unseen := set(self.ids) - _alive_according_to(
                    context, key, self.address(node_id)
                ):
                    if time.monotonic() > deadline:
                        raise Unavailable(
                            f"Node {node_id} does not list node {min(unseen)} as alive. "
                            "Check that both have the same store."
                        )
                    time.sleep(0.01)


def _alive_according_to(context: sockets.Context, key: Key | None, address: str) -> set[int]:
    request = GetMetadata(topics=())
    body = msgspec.json.encode(request)
    with sockets.dealer(context) as dealer:
        curve.present(dealer, key)
        sockets.connect(dealer, Address.parse(address))
        frames = [Header(Kind.CONTROL, 1, ROUTER, len(body)).encode(), body]
        if dealer.poll(1000, zmq.POLLOUT) and Channel(dealer).send(frames) and dealer.poll(1000):
            header, *parts = dealer.recv_multipart()
            if decode_header(header).kind is Kind.CONTROL:
                nodes = request.decode_reply(b"".join(parts)).nodes
                return {node.id for node in nodes if node.alive}
    return set()
