"""Checks of the CPUs: which may be used, how fast they run, and what interrupts them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle

from mq.machine.cpu_list import Cpus, format_cpus
from mq.machine.network import Card
from mq.machine.topology import CPU_FOLDER, cpus_of
from mq.tuning.check import CheckResult, Host, Severity, Write


def check_cpus(host: Host) -> Iterator[CheckResult]:
    machine, topology = host.machine, host.machine.topology
    if topology.offline:
        yield CheckResult("cpus", Severity.NOTE, f"Offline CPUs: {format_cpus(topology.offline)}.")
    if machine.allowed != topology.online:
        bound = "A cpuset" if machine.allowed == machine.cgroup.cpuset else "The affinity mask"
        yield CheckResult(
            "cpus",
            Severity.NOTE,
            f"{bound} allows CPUs {format_cpus(machine.allowed)} of "
            f"{format_cpus(topology.online)}.",
            "The plan keeps within them. A service that is bound differently gets another plan.",
        )
    quota = machine.cgroup.cpu_quota
    if quota and quota < len(host.plan.node):
        yield CheckResult(
            "quota",
            Severity.CHANGE,
            f"The cgroup may use {quota:g} CPUs' worth of time.",
            "Once that is spent, all of the node stands still for the rest of the period, "
            "commonly 100 ms.",
            "Bound the node with a cpuset (AllowedCPUs=, --cpuset-cpus) in place of the quota.",
        )


def check_governor(host: Host) -> Iterator[CheckResult]:
    paths = {cpu: f"{CPU_FOLDER}/cpu{cpu}/cpufreq/scaling_governor" for cpu in host.plan.node}
    users = defaultdict(list)
    for cpu, path in sorted(paths.items()):
        if governor := host.files.text(path):
            users[governor].append(cpu)
    if not users:
        yield CheckResult(
            "governor", Severity.OK, "There is none: the firmware or the host decides."
        )
    for governor, cpus in users.items():
        found = f"{governor} on CPUs {format_cpus(cpus)}."
        if governor == "performance":
            yield CheckResult("governor", Severity.OK, found)
        else:
            yield CheckResult(
                "governor",
                Severity.CHANGE,
                found,
                "A core that has slowed down between requests is late for the next burst.",
                "Use the performance governor. It draws more power.",
                tuple(Write(paths[cpu], "performance") for cpu in cpus),
            )


def check_network(host: Host) -> Iterator[CheckResult]:
    network = host.machine.network
    if not network.cards:
        where = f"under {network.interface}" if network.interface else "at all"
        yield CheckResult(
            "nic", Severity.NOTE, f"No network card is up {where}, as seen from here."
        )
        return
    cards = "; ".join(map(_described, network.cards))
    found = f"{network.interface}, since {network.chosen_because}. Cards: {cards}."
    speed = max(card.speed_mbit or 0 for card in network.cards)
    faster = [card for card in network.other_cards if (card.speed_mbit or 0) > speed > 0]
    if faster and not host.config.nic:
        yield CheckResult(
            "nic",
            Severity.NOTE,
            found,
            f"There is a faster one: {_described(faster[0])}.",
            "If mq's traffic takes that one, name it with the nic setting.",
        )
    else:
        yield CheckResult("nic", Severity.OK, found)


def check_numa(host: Host) -> Iterator[CheckResult]:
    topology, card_node = host.machine.topology, host.machine.network.numa_node
    nodes = {core.numa_node for core in topology.cores}
    if len(nodes) == 1:
        return
    router_nodes = {core.numa_node for core in topology.within(host.plan.router.loop)}
    if card_node in nodes - router_nodes:
        near = cpus_of(core for core in topology.cores if core.numa_node == card_node)
        yield CheckResult(
            "numa",
            Severity.CHANGE,
            f"The card is on NUMA node {card_node}, where this node may use no CPU.",
            "Every byte to or from a client crosses between NUMA nodes.",
            f"Let the node use some of CPUs {format_cpus(near)}.",
        )
    balancing = "proc/sys/kernel/numa_balancing"
    if host.files.number(balancing) == 1 and not host.plan.unpinned_because:
        yield CheckResult(
            "numa",
            Severity.CHANGE,
            "Automatic NUMA balancing is on.",
            "It makes pages fault to learn who uses them, and pinned processes never move.",
            "Turn it off, unless other programs on this machine need it.",
            (Write(balancing, "0"),),
        )


def check_interrupts(host: Host) -> Iterator[CheckResult]:
    cards = [card for card in host.machine.network.cards if card.interrupts]
    if not host.plan.interrupts:
        for card in cards:
            found = f"{card.name} has {len(card.interrupts)}. No core is set aside for them."
            yield CheckResult("interrupts", Severity.OK, found)
        return
    yield from (_check_card(host, card) for card in cards)
    if cards and _is_running(host, "irqbalance"):
        busy = format_cpus(_busy_cpus(host))
        yield CheckResult(
            "interrupts",
            Severity.NOTE,
            "irqbalance is running.",
            "Unless it is told otherwise, it moves interrupts onto the loops' cores.",
            f"Set IRQBALANCE_BANNED_CPULIST={busy} in its settings, or disable it.",
        )


def _check_card(host: Host, card: Card) -> CheckResult:
    busy = _busy_cpus(host)
    paths = [f"proc/irq/{number}/smp_affinity_list" for number in card.interrupts]
    misplaced = [path for path in paths if host.files.cpus(path) & busy]
    found = (
        f"{len(misplaced)} of {card.name}'s {len(paths)} can land on a router's or shard's core."
    )
    if not misplaced:
        return CheckResult("interrupts", Severity.OK, found)
    free = host.machine.topology.within(host.plan.interrupts | host.plan.spare)
    near = cpus_of(core for core in free if core.numa_node == card.numa_node)
    targets = near or host.plan.interrupts
    return CheckResult(
        "interrupts",
        Severity.CHANGE,
        found,
        "The kernel handles packets there, ahead of the loop, and every request waits for it.",
        f"Spread them over CPUs {format_cpus(targets)}.",
        tuple(map(Write, misplaced, cycle(map(str, sorted(targets))))),
    )


def _busy_cpus(host: Host) -> Cpus:
    return host.plan.node - host.plan.interrupts - host.plan.spare


def _is_running(host: Host, program: str) -> bool:
    files = host.files
    return any(files.text(f"proc/{pid}/comm") == program for pid in files.numbered("proc"))


def _described(card: Card) -> str:
    speed = f", {card.speed_mbit / 1000:g} Gbit/s" if card.speed_mbit else ""
    node = "" if card.numa_node is None else f", NUMA node {card.numa_node}"
    return f"{card.name}{speed}{node}"
