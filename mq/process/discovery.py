"""Finds a node's processes on this machine."""

from contextlib import suppress

import msgspec
import psutil


def processes_under(supervisor_pid: int) -> dict[str, int]:
    """The pids of a node on this machine, by role. A node that has just died has none."""
    try:
        children = psutil.Process(supervisor_pid).children()
    except psutil.NoSuchProcess:
        return {}
    roles = {"supervisor": supervisor_pid}
    for child in children:
        with suppress(psutil.NoSuchProcess):
            match child.cmdline():
                case [*_, "mq.shard", spec]:
                    roles[f"shard-{msgspec.json.decode(spec)['number']}"] = child.pid
                case [*_, "mq.router" | "mq.kafka" | "mq.coordinator" | "mq.exporter" as module, _]:
                    roles[module.removeprefix("mq.")] = child.pid
    return roles
