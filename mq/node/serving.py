"""Running a node: take what it needs from the machine, then hand over to the supervisor."""

import os
import resource
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from mq.machine.files import SystemFiles
from mq.node.config import NodeConfig
from mq.node.cores import plan_cores, survey_for
from mq.node.folder import DataFolder
from mq.node.launcher import Launcher
from mq.node.listeners import open_listeners
from mq.node.permissions import keep_files_private
from mq.node.signals import StopSignals
from mq.node.supervisor import Supervisor
from mq.node.systemd import Systemd
from mq.process.logs import configure_logging
from mq.protocol.errors import InvalidConfig
from mq.transport.address import Address

_LEAST_FILES = 104
_FILES_PER_SHARD = 24
"""The supervisor holds every shard's rings and sockets while it starts them."""


class Advertised(NamedTuple):
    address: Address
    kafka_address: Address | None


def serve(
    config: NodeConfig, on_ready: Callable[[Advertised], None], systemd: Systemd | None = None
) -> None:
    """Run a node until SIGTERM or SIGINT. Call it from the main thread.

    `on_ready` gets the advertised addresses, once, when the node has joined its cluster and opened
    its logs. Raises `mq.Error` if the node cannot start, cannot go on, or does not stop cleanly.
    """
    _check_python()
    configure_logging(config.log_level, config.log_format, config.node_id, "supervisor")
    cores = plan_cores(config, survey_for(config, SystemFiles()))
    os.sched_setaffinity(0, cores.node)
    _take_open_files(len(cores.shards))
    keep_files_private(config)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(DataFolder(config.data_dir, config.node_id))
        configure_logging(config.log_level, config.log_format, folder.record.node_id, "supervisor")
        folder.check_clean_stop()
        listeners = open_listeners(config, len(cores.shards), cleanup)
        launcher = Launcher(config, folder, listeners, cores)
        signals = StopSignals(launcher.loop, cleanup)
        supervisor = Supervisor(launcher, folder, signals, systemd or Systemd())
        kafka = listeners.kafka.advertised if listeners.kafka else None
        supervisor.run(lambda: on_ready(Advertised(listeners.router.advertised, kafka)))


def _check_python() -> None:
    if missing := [name for name in ("memfd_create", "RWF_NOWAIT") if not hasattr(os, name)]:
        raise InvalidConfig(
            f"This Python lacks os.{missing[0]}, as conda's builds do. It can run clients, but "
            "not a node. Use your distribution's Python for that."
        )


def _take_open_files(shards: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < (needed := _LEAST_FILES + _FILES_PER_SHARD * shards):
        raise InvalidConfig(
            f"The hard limit on open files is {most_files}, and this node needs {needed}. "
            "Raise it, with LimitNOFILE under systemd or `ulimit -n` in a shell, or lower --shards."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
