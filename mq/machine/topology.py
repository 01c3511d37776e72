"""Which CPUs are threads of one physical core, and which NUMA node each core is on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mq.machine.cpu_list import Cpus
from mq.machine.files import SystemFiles

CPU_FOLDER = "sys/devices/system/cpu"
_NODE_FOLDER = "sys/devices/system/node"
_LOCAL_DISTANCE = 10
_REMOTE_DISTANCE = 20


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]
    """Its hardware threads: several with SMT."""

    numa_node: int
    socket: int


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]
    offline: Cpus
    distances: Mapping[int, Mapping[int, int]]
    """From each NUMA node to each. A node may have memory and no cores."""

    @property
    def online(self) -> Cpus:
        return cpus_of(self.cores)

    def within(self, cpus: Cpus) -> list[Core]:
        """The cores that have any of these CPUs, without their other threads."""
        return [
            Core(threads, core.numa_node, core.socket)
            for core in self.cores
            if (threads := tuple(cpu for cpu in core.cpus if cpu in cpus))
        ]

    def distance(self, one: int, other: int) -> int:
        usual = _LOCAL_DISTANCE if one == other else _REMOTE_DISTANCE
        return self.distances.get(one, {}).get(other, usual)


def cpus_of(cores: Iterable[Core]) -> Cpus:
    return Cpus(cpu for core in cores for cpu in core.cpus)


def read_topology(files: SystemFiles, online: Cpus) -> Topology:
    """Where the kernel does not say, a CPU is a core of its own on node 0."""
    nodes = files.numbered(_NODE_FOLDER, "node")
    node_of = {
        cpu: node for node in nodes for cpu in files.cpus(f"{_NODE_FOLDER}/node{node}/cpulist")
    }
    cores, unseen = [], set(online)
    for cpu in sorted(online):
        if cpu in unseen:
            folder = f"{CPU_FOLDER}/cpu{cpu}/topology"
            threads = files.cpus(f"{folder}/thread_siblings_list") & unseen | {cpu}
            socket = files.number(f"{folder}/physical_package_id") or 0
            cores.append(Core(tuple(sorted(threads)), node_of.get(cpu, 0), socket))
            unseen -= threads
    distances = {}
    for node in nodes:
        row = filter(str.isdecimal, files.text(f"{_NODE_FOLDER}/node{node}/distance").split())
        distances[node] = dict(zip(nodes, map(int, row), strict=False))
    return Topology(tuple(cores), files.cpus(f"{CPU_FOLDER}/present") - online, distances)
