"""Keeps a node's files from the machine's other users, who could get round every rule by them."""

import os
import stat
from pathlib import Path

from mq.coordinator.store.location import SqliteLocation
from mq.node.config import NodeConfig
from mq.protocol.errors import InvalidConfig

_OWNER_ONLY = 0o077


def keep_files_private(config: NodeConfig) -> None:
    """Call before anything is made. It covers logs, the store and the coordinator's socket."""
    os.umask(_OWNER_ONLY)
    if config.key_file is None:
        return
    paths = [config.data_dir]
    if isinstance(config.store, SqliteLocation):
        paths += config.store.path.absolute().parent, config.store.path
    for path in filter(Path.exists, paths):
        if path.stat().st_mode & stat.S_IWOTH:
            raise InvalidConfig(
                f"Every user of this machine can write {path}, and so could change the cluster's "
                f"records or rules. Run `chmod o-w {path}`, or choose another place."
            )
