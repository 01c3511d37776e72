"""All that decides where a node's processes run, read in one go."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from mq.machine.cgroup import Cgroup, read_cgroup
from mq.machine.cpu_list import Cpus, parse_cpus
from mq.machine.files import SystemFiles
from mq.machine.network import Network, read_network
from mq.machine.topology import CPU_FOLDER, Topology, read_topology
from mq.protocol.errors import InvalidConfig


@dataclass(frozen=True)
class Machine:
    topology: Topology
    allowed: Cpus
    """The CPUs that this process may use: its affinity mask, which a cpuset narrows."""

    cgroup: Cgroup
    network: Network
    memory_bytes: int | None
    shm_free_bytes: int


def survey(files: SystemFiles, nic: str | None = None, hosts: Iterable[str] = ()) -> Machine:
    """`nic` and `hosts` tell which network interface matters."""
    cgroup = read_cgroup(files)
    online = files.cpus(f"{CPU_FOLDER}/online")
    memory = re.search(r"^MemTotal:\s+(\d+) kB", files.text("proc/meminfo"), re.MULTILINE)
    memory_bytes = int(memory[1]) << 10 if memory else None
    if files.live:
        allowed, shm_free_bytes = Cpus(os.sched_getaffinity(0)), _free_shm()
    else:
        allowed = online & (cgroup.cpuset or online) & (_recorded_mask(files) or online)
        shm_free_bytes = _recorded_shm(files, memory_bytes or 0)
    if not allowed:
        raise InvalidConfig(
            f"{files.root / CPU_FOLDER}/online names no CPU that may be used. "
            "Give --root a folder with copies of a machine's /sys and /proc."
        )
    topology = read_topology(files, online | allowed)
    network = read_network(files, nic, hosts)
    return Machine(topology, allowed, cgroup, network, memory_bytes, shm_free_bytes)


def _free_shm() -> int:
    if not os.path.isdir("/dev/shm"):
        return 0
    space = os.statvfs("/dev/shm")
    return space.f_bavail * space.f_frsize


def _recorded_mask(files: SystemFiles) -> Cpus | None:
    mask = re.search(r"Cpus_allowed_list:\s+([0-9,-]+)", files.text("proc/self/status"))
    return Cpus(parse_cpus(mask[1])) if mask else None


def _recorded_shm(files: SystemFiles, memory_bytes: int) -> int:
    """A copy tells the size, not what is in use. A tmpfs may take half the memory by default."""
    mounts = re.findall(r"^\S+ /dev/shm .*", files.text("proc/self/mounts"), re.MULTILINE)
    size = re.search(r"\bsize=(\d+)k", mounts[-1]) if mounts else None
    return int(size[1]) << 10 if size else memory_bytes // 2
