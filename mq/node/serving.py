"""Running a node: take what it needs from the machine, then hand over to the supervisor."""

import os
import resource
from collections.abc import Callable
from contextlib import ExitStack

from mq.cluster.child import configure_logging
from mq.cluster.supervision import RING_BYTES
from mq.node.config import NodeConfig
from mq.node.cores import plan_cores
from mq.node.folder import DataFolder
from mq.node.launcher import Launcher
from mq.node.listeners import open_listeners
from mq.node.signals import StopSignals
from mq.node.supervisor import Supervisor
from mq.transport.address import Address


def serve(config: NodeConfig, on_ready: Callable[[Address], None]) -> None:
    """Run a node until SIGTERM or SIGINT. Call it from the main thread.

    `on_ready` gets the advertised address, once, when the node has joined its cluster and opened
    its logs. Raises `mq.Error` if the node cannot start, cannot go on, or does not stop cleanly.
    """
    cores = plan_cores(config.cpus, config.shards, os.sched_getaffinity(0), _ring_room())
    os.sched_setaffinity(0, cores.node)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(DataFolder(config.data_dir, config.node_id))
        configure_logging(config.log_level, f"node {folder.record.node_id} supervisor")
        folder.check_clean_stop()
        listeners = open_listeners(config, len(cores.shards), cleanup)
        launcher = Launcher(config, folder, listeners, cores)
        supervisor = Supervisor(launcher, folder, StopSignals(launcher.loop, cleanup))
        supervisor.run(lambda: on_ready(listeners.router.advertised))


def _ring_room() -> int:
    """How many shards' rings fit in /dev/shm, of which a container has 64 MiB by default."""
    if not os.path.isdir("/dev/shm"):
        return 0
    space = os.statvfs("/dev/shm")
    return space.f_bavail * space.f_frsize // (2 * RING_BYTES + (1 << 20))
