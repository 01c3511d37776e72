"""Keeps a node's files from the machine's other users, who could get round every rule by them."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from mq.coordinator.store.location import SqliteLocation
from mq.node.config import NodeConfig
from mq.node.folder import RECORD_FILE
from mq.protocol.errors import InvalidConfig

_OWNER_ONLY = 0o077


def keep_files_private(config: NodeConfig) -> None:
    """Call before anything is made. It covers logs, the store and the coordinator's socket."""
    os.umask(_OWNER_ONLY)
    if config.key_file:
        _check_unwritable(config)
    # What a copy or a restore has left inside may be open to all.
    with suppress(OSError):
        if (config.data_dir / RECORD_FILE).is_file():
            config.data_dir.chmod(config.data_dir.stat().st_mode & ~stat.S_IRWXO)


def _check_unwritable(config: NodeConfig) -> None:
    paths = [config.data_dir]
    if isinstance(config.store, SqliteLocation):
        paths += config.store.path.absolute().parent, config.store.path
    for path in filter(Path.exists, paths):
        if path.stat().st_mode & stat.S_IWOTH:
            raise InvalidConfig(
                f"Every user of this machine can write {path}, and so could change the cluster's "
                f"records or rules. Run `chmod o-w {path}`, or choose another place."
            )
