"""A throwaway cluster of real processes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from mq import Admin
from mq.protocol.errors import InvalidConfig
from mq.testing.local import LocalCluster, Settings
from mq.testing.ports import reserved_port
from mq.transport.keys import Key, read_cluster_key, write_key


class Cluster(LocalCluster):
    """A context manager that runs nodes 1 to `nodes` on free ports, in a temporary folder.

    Entering returns once every node is ready and knows of the others. Leaving kills them and
    deletes the folder; they also die with this process, however it ends.

    `config` holds node settings by name, and `node_config` further ones for single nodes, by id.
    The nodes share one SQLite file unless `store` is given. The temporary folder is made inside
    `directory`. `prefixes` holds, by id, a command to run a node under. With `metrics`, each node
    serves them at its `metrics_url`. With `secure`, the nodes share a new key, which is
    `credentials`, and `new_key` makes those of clients. With `kafka`, Kafka clients can connect
    to `kafka_servers`.
    """

    def __init__(
        self,
        nodes: int = 1,
        shards: int = 1,
        store: str | None = None,
        config: Settings | None = None,
        *,
        kafka: bool = False,
        metrics: bool = False,
        secure: bool = False,
        directory: str | os.PathLike[str] | None = None,
        node_config: Mapping[int, Settings] | None = None,
        prefixes: Mapping[int, Sequence[str]] | None = None,
    ) -> None:
        if nodes < 1:
            raise InvalidConfig(f"A cluster needs at least one node, not {nodes}.")
        self._resources = ExitStack()
        folder = self._resources.enter_context(TemporaryDirectory(prefix="mq-", dir=directory))
        shared = {"shards": shards, **({"store": store} if store else {}), **(config or {})}
        if secure:
            shared["key_file"] = key_file = Path(folder) / "cluster.key"
            write_key(key_file, Key.generate())
        settings = {
            node_id: {
                "listen": self._free_address(),
                **({"kafka_listen": self._free_address()} if kafka else {}),
                **({"metrics_listen": self._free_address()} if metrics else {}),
                **shared,
                **(node_config or {}).get(node_id, {}),
            }
            for node_id in range(1, nodes + 1)
        }
        super().__init__(Path(folder), settings, capture_logs=True, prefixes=prefixes)

    def new_key(self, name: str) -> str:
        """Make a key, allow it under the name, and return its file. It has the name's rules."""
        if not (cluster_key := read_cluster_key(self.credentials)):
            raise InvalidConfig("This cluster has no keys. Pass `secure=True`.")
        key = Key.generate(cluster_key.public)
        with Admin(self.servers, credentials=self.credentials) as admin:
            admin.allow_key(name, key.public)
        write_key(path := self.folder / f"{name}-{key.public[-8:]}.key", key)
        return str(path)

    def __exit__(self, *exception: object) -> None:
        self._release()

    def _free_address(self) -> str:
        return f"127.0.0.1:{self._resources.enter_context(reserved_port())}"

    def _release(self) -> None:
        with self._resources:
            super()._release()
