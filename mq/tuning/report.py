"""A machine's plan, core by core, and the findings of every check."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mq.machine.files import SystemFiles
from mq.machine.topology import Core
from mq.node.config import NodeConfig
from mq.node.cores import CorePlan, plan_cores, survey_for
from mq.tuning import memory, processors
from mq.tuning.check import CheckResult, Host

_CHECKS = (
    processors.check_cpus,
    processors.check_governor,
    processors.check_network,
    processors.check_numa,
    processors.check_interrupts,
    memory.check_shared_memory,
    memory.check_memory,
    memory.check_dirty_pages,
    memory.check_open_files,
)


@dataclass(frozen=True)
class CoreUse:
    cpus: tuple[int, ...]
    socket: int
    numa_node: int
    runs: str


@dataclass(frozen=True)
class ProcessCpus:
    role: str
    loop_cpus: list[int]
    helper_cpus: list[int]


@dataclass(frozen=True)
class TuningReport:
    shards: int
    router_io_threads: int
    unpinned_because: str | None
    cores: list[CoreUse]
    processes: list[ProcessCpus]
    findings: list[CheckResult]


def examine(config: NodeConfig, files: SystemFiles) -> TuningReport:
    machine = survey_for(config, files)
    plan = plan_cores(config, machine)
    host = Host(files, machine, config, plan)
    processes = [ProcessCpus("router", sorted(plan.router.loop), sorted(plan.router.helpers))]
    if plan.kafka:
        processes.append(ProcessCpus("kafka", sorted(plan.kafka.loop), sorted(plan.kafka.helpers)))
    for number, cpus in enumerate(plan.shards):
        processes.append(ProcessCpus(f"shard {number}", sorted(cpus.loop), sorted(cpus.helpers)))
    return TuningReport(
        len(plan.shards),
        plan.router_io_threads,
        plan.unpinned_because,
        list(_uses(machine.topology.cores, plan, processes)),
        processes,
        [finding for check in _CHECKS for finding in check(host)],
    )


def _uses(
    cores: tuple[Core, ...], plan: CorePlan, processes: list[ProcessCpus]
) -> Iterator[CoreUse]:
    loops = defaultdict(list)
    for process in processes:
        for cpu in process.loop_cpus:
            loops[cpu].append(process.role)
    kinds = (
        (plan.interrupts, "interrupts"),
        (plan.spare, "spare"),
        (plan.router.helpers, "router I/O"),
    )
    for core in cores:
        if plan.node.isdisjoint(core.cpus):
            runs = "not used"
        elif plan.unpinned_because:
            runs = "any process"
        else:
            roles = dict.fromkeys(role for cpu in core.cpus for role in loops[cpu])
            runs = ", ".join(roles) or next(kind for cpus, kind in kinds if cpus & {*core.cpus})
        yield CoreUse(core.cpus, core.socket, core.numa_node, runs)
