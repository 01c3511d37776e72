"""How many shards a node runs, and on which CPUs each of its threads may run.

`mq serve` follows this plan and `mq tune` prints it. Cores are dealt out in order of their distance
from the network card:

    │ interrupts │ router's loop │ its I/O threads │ Kafka listener │ shard 0 │ ... │ spare │
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from mq.machine.cpu_list import Cpus, format_cpus
from mq.machine.files import SystemFiles
from mq.machine.survey import Machine, survey
from mq.machine.topology import Core, cpus_of
from mq.node.config import NodeConfig
from mq.process.supervision import RING_BYTES
from mq.protocol.errors import InvalidConfig

MAX_DEFAULT_SHARDS = 32

_RING_PAIR_BYTES = 2 * RING_BYTES + (1 << 20)
_FEWEST_CORES_TO_PIN = 4
_MAX_IO_THREADS = 4
_MAX_INTERRUPT_CORES = 3


@dataclass(frozen=True)
class CpuAssignment:
    """Where one process runs."""

    loop: Cpus
    helpers: Cpus
    """For all its other threads: ZeroMQ's, and those that wait for the disk."""


@dataclass(frozen=True)
class CorePlan:
    node: Cpus
    """For the supervisor and the coordinator, which must run promptly wherever there is room."""

    router: CpuAssignment
    router_io_threads: int
    shards: tuple[CpuAssignment, ...]
    interrupts: Cpus = frozenset()
    """Kept free for the network card's interrupts."""

    spare: Cpus = frozenset()
    unpinned_because: str | None = None
    kafka: CpuAssignment | None = None
    """With no core left, the Kafka listener shares the router's."""


def survey_for(config: NodeConfig, files: SystemFiles) -> Machine:
    hosts = [address.host for address in (config.listen, config.advertise) if address]
    return survey(files, config.nic, hosts)


def plan_cores(config: NodeConfig, machine: Machine) -> CorePlan:
    usable = Cpus(config.cpus or machine.allowed)
    if denied := usable - machine.allowed:
        raise InvalidConfig(
            f"cpus names CPU {min(denied)}, which is offline or not for this process to use. "
            f"Choose from {format_cpus(machine.allowed)}."
        )
    cores = _nearest_first(machine, usable)
    filling = default_shards(config, machine, usable)
    fitting = machine.shm_free_bytes // shm_bytes_per_shard(config)
    shards = config.shards or max(1, min(filling, fitting))
    has_kafka = config.kafka_listen is not None
    if config.cpus or not (reason := _why_not_pin(machine, len(cores), shards, filling)):
        return _pinned(cores, shards, has_kafka)
    anywhere = CpuAssignment(usable, usable)
    io_threads = _support_cores(min(_budget(machine, usable), 2 * shards))[0] or 1
    return CorePlan(
        usable,
        anywhere,
        io_threads,
        (anywhere,) * shards,
        unpinned_because=reason,
        kafka=anywhere if has_kafka else None,
    )


def shm_bytes_per_shard(config: NodeConfig) -> int:
    return _fronts(config) * _RING_PAIR_BYTES


def default_shards(config: NodeConfig, machine: Machine, usable: Cpus) -> int:
    """How many fill these CPUs, if /dev/shm has room for their rings."""
    cores = _budget(machine, usable)
    return max(1, min(cores - _fronts(config) - sum(_support_cores(cores)), MAX_DEFAULT_SHARDS))


def _fronts(config: NodeConfig) -> int:
    """The processes that clients connect to. Each has a core, and a ring pair to every shard."""
    return 2 if config.kafka_listen else 1


def _budget(machine: Machine, usable: Cpus) -> int:
    """How many cores the node can keep busy."""
    cores = len(machine.topology.within(usable))
    return int(min(cores, machine.cgroup.cpu_quota or cores))


def _nearest_first(machine: Machine, usable: Cpus) -> list[Core]:
    """By distance from the usable NUMA node that is nearest to the card."""
    distance, cores = machine.topology.distance, machine.topology.within(usable)
    home = cores[0].numa_node
    if (card := machine.network.numa_node) is not None:
        home = min(cores, key=lambda core: distance(card, core.numa_node)).numa_node
    return sorted(cores, key=lambda core: (distance(home, core.numa_node), core.numa_node))


def _support_cores(cores: int) -> tuple[int, int]:
    """For I/O threads and for interrupts. Staggered, so that a core more is never a shard less."""
    return min(cores // 8, _MAX_IO_THREADS), min(max(cores - 4, 0) // 8, _MAX_INTERRUPT_CORES)


def _why_not_pin(machine: Machine, cores: int, shards: int, filling: int) -> str | None:
    quota = machine.cgroup.cpu_quota
    if quota and quota < len(machine.allowed):
        return "a CPU quota means that these cores are shared"
    if cores < _FEWEST_CORES_TO_PIN:
        return f"with fewer than {_FEWEST_CORES_TO_PIN} cores the scheduler does better"
    if shards >= cores:
        return "there are not enough cores for the router and each shard to have one"
    if shards < filling:
        return "small nodes that share a machine would all pick the same cores"
    return None


def _pinned(cores: list[Core], shards: int, has_kafka: bool) -> CorePlan:
    every = cpus_of(cores)
    if shards >= len(cores):
        cores = _as_threads(cores)
    if shards >= len(cores):
        pins = (Cpus(cores[number % len(cores)].cpus) for number in range(shards))
        anywhere = CpuAssignment(every, every)
        pinned = tuple(CpuAssignment(pin, pin) for pin in pins)
        return CorePlan(every, anywhere, 1, pinned, kafka=anywhere if has_kafka else None)
    io_wanted, interrupts_wanted = _support_cores(len(cores))
    kafka_count = min(int(has_kafka), len(cores) - 1 - shards)
    left = len(cores) - 1 - kafka_count - shards
    io_count = min(io_wanted, left)
    counts = (min(interrupts_wanted, left - io_count), 1, io_count, kafka_count, shards, None)
    deck = iter(cores)
    interrupts, (router,), io, kafka, for_shards, spare = (list(islice(deck, n)) for n in counts)
    return CorePlan(
        node=every,
        router=CpuAssignment(Cpus(router.cpus[:1]), cpus_of(io))
        if io
        else _assign_cpus(router, spare),
        router_io_threads=io_count or 1,
        shards=tuple(_assign_cpus(core, spare) for core in for_shards),
        interrupts=cpus_of(interrupts),
        spare=cpus_of(spare),
        kafka=_assign_cpus(kafka[0] if kafka else router, spare) if has_kafka else None,
    )


def _as_threads(cores: Sequence[Core]) -> list[Core]:
    """Each hardware thread as a core of its own, and no second thread before all first ones."""
    threads = [(rank, cpu, core) for core in cores for rank, cpu in enumerate(core.cpus)]
    threads.sort(key=lambda thread: thread[0])
    return [Core((cpu,), core.numa_node, core.socket) for _, cpu, core in threads]


def _assign_cpus(core: Core, spare: Sequence[Core]) -> CpuAssignment:
    """Helpers get the loop's own CPU only if it has no sibling, since spare cores are shared."""
    nearby = cpus_of(each for each in spare if each.numa_node == core.numa_node)
    return CpuAssignment(Cpus(core.cpus[:1]), nearby.union(core.cpus[1:] or core.cpus))
