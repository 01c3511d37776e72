"""Writes the /sys and /proc of machines that we do not have, laid out as Linux lays them out."""

import ipaddress
import os
import sys

from mq.machine.cpu_list import format_cpus
from mq.machine.files import SystemFiles
from mq.node.config_sources import load_config
from mq.node.cores import plan_cores, survey_for

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"


class Tree:
    """CPUs are numbered as on x86: all first threads, then their siblings."""

    def __init__(
        self,
        root,
        *,
        sockets=1,
        cores=8,
        threads=1,
        nodes=1,
        offline=(),
        governor="performance",
        memory_gib=256,
    ):
        """`cores` and `nodes` count those of one socket. With no nodes there are no NUMA files."""
        self.root = root
        self._routes = ["Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT"]
        self._next_interrupt = 100
        self._cards = 0
        total = sockets * cores
        self.online = set(range(total * threads)) - set(offline)
        self.write(f"{CPU}/present", f"0-{total * threads - 1}")
        self.write(f"{CPU}/online", format_cpus(self.online))
        for cpu in self.online:
            siblings = self.online.intersection(range(cpu % total, total * threads, total))
            self.write(f"{CPU}/cpu{cpu}/topology/thread_siblings_list", format_cpus(siblings))
            self.write(f"{CPU}/cpu{cpu}/topology/physical_package_id", cpu % total // cores)
            if governor:
                self.write(f"{CPU}/cpu{cpu}/cpufreq/scaling_governor", governor)
        for node in range(sockets * nodes):
            own = [cpu for cpu in self.online if cpu % total // (cores // nodes) == node]
            distances = [
                10 if other == node else 12 if other // nodes == node // nodes else 32
                for other in range(sockets * nodes)
            ]
            self.numa_node(node, own, distances)
        self.write("proc/meminfo", f"MemTotal:       {memory_gib << 20} kB\nMemFree: 1 kB")
        self.write("proc/self/cgroup", "0::/system.slice/mq.service")
        self.write("sys/class/net/lo/operstate", "unknown")
        self.shm(memory_gib << 29)
        self.open_files(1024, 524288)
        self.dirty(background_ratio=10, ratio=20, background_bytes=0, bytes=0)

    def write(self, path, value):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{value}\n")

    def numa_node(self, node, cpus, distances):
        self.write(f"{NODE}/node{node}/cpulist", format_cpus(cpus))
        self.write(f"{NODE}/node{node}/distance", " ".join(map(str, distances)))

    def shm(self, size):
        self.write("proc/self/mounts", f"tmpfs /dev/shm tmpfs rw,nosuid,size={size >> 10}k 0 0")

    def open_files(self, soft, hard):
        self.write("proc/self/limits", f"Max open files            {soft}    {hard}    files")

    def dirty(self, **settings):
        for name, value in settings.items():
            self.write(f"proc/sys/vm/dirty_{name}", value)

    def card(self, name, *, node=0, speed=25_000, queues=8, state="up", virtio=False):
        """Returns its interrupts, which may run on any CPU."""
        self._cards += 1
        pci = f"sys/devices/pci0000:00/0000:00:{self._cards:02x}.0"
        interrupts = range(self._next_interrupt, self._next_interrupt + queues)
        self._next_interrupt += queues
        self.write(f"{pci}/numa_node", node)
        for number in interrupts:
            self.write(f"{pci}/msi_irqs/{number}", "msix")
            self.write(f"proc/irq/{number}/smp_affinity_list", format_cpus(self.online))
        device = self.root / pci / ("virtio0" if virtio else "")
        device.mkdir(exist_ok=True)
        self.write(f"sys/class/net/{name}/operstate", state)
        self.write(f"sys/class/net/{name}/speed", speed)
        folder = self.root / "sys/class/net" / name
        (folder / "device").symlink_to(os.path.relpath(device, folder))
        return list(interrupts)

    def stack(self, name, *lower, active=None):
        """A bond, a VLAN or a bridge."""
        self.write(f"sys/class/net/{name}/operstate", "up")
        for each in lower:
            (self.root / f"sys/class/net/{name}/lower_{each}").symlink_to(f"../{each}")
        if active:
            self.write(f"sys/class/net/{name}/bonding/active_slave", active)

    def route(self, interface, network="0.0.0.0/0", metric=0):
        network = ipaddress.ip_network(network)
        gateway = ipaddress.ip_address(0 if network.prefixlen else "192.0.2.1")
        destination, gateway, mask = (
            f"{int.from_bytes(address.packed, sys.byteorder):08X}"
            for address in (network.network_address, gateway, network.netmask)
        )
        self._routes.append(f"{interface}\t{destination}\t{gateway}\t0003\t0\t0\t{metric}\t{mask}")
        self.write("proc/net/route", "\n".join(self._routes))

    def limit(self, name, value, group="system.slice/mq.service"):
        self.write(f"sys/fs/cgroup/{group}/{name}", value)

    def survey(self, **settings):
        return survey_for(load_config(None, settings), SystemFiles(self.root))

    def plan(self, **settings):
        return plan_cores(load_config(None, settings), self.survey(**settings))

    def contents(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}


def two_sockets(root, **options):
    """64 cores and 128 CPUs, with the card on the second socket."""
    tree = Tree(root, sockets=2, cores=32, threads=2, **options)
    tree.card("ens1", node=1, queues=16)
    tree.route("ens1")
    return tree
