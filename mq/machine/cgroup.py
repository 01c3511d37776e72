"""The limits that this process's control groups put on it, in cgroup version 1 or 2."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from mq.machine.cpu_list import Cpus
from mq.machine.files import SystemFiles

_MOUNT = "sys/fs/cgroup"
_NO_MEMORY_LIMIT = 1 << 60
"""Version 1 writes a huge number for none."""


@dataclass(frozen=True)
class Cgroup:
    cpuset: Cpus | None
    cpu_quota: float | None
    """How many CPUs' worth of time the group may use."""

    memory_bytes: int | None


def read_cgroup(files: SystemFiles) -> Cgroup:
    """A group is bound by its ancestors' limits too, so the tightest counts."""
    cpusets = (
        files.cpus(f"{folder}/{name}")
        for folder in _folders(files, "cpuset")
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus")
    )
    quotas = (_quota(files, folder) for folder in _folders(files, "cpu"))
    memory_limits = (
        limit
        for folder in _folders(files, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (limit := files.number(f"{folder}/{name}")) and limit < _NO_MEMORY_LIMIT
    )
    return Cgroup(
        next(filter(None, cpusets), None),
        min(filter(None, quotas), default=None),
        min(memory_limits, default=None),
    )


def _folders(files: SystemFiles, controller: str) -> Iterator[str]:
    """The process's own group, then its ancestors. A container sees only the last."""
    for line in files.text("proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = f"{_MOUNT}/{controller}" if controllers else _MOUNT
            group = PurePosixPath(path)
            yield from (f"{mount}{folder}" for folder in (group, *group.parents))


def _quota(files: SystemFiles, folder: str) -> float | None:
    words = files.text(f"{folder}/cpu.max").split() or [
        files.text(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")
    ]
    match [int(word) for word in words if word.isdecimal()]:
        case [quota_us, period_us] if period_us:
            return quota_us / period_us
    return None
