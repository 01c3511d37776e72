"""The kinds of fault, each within what mq promises to survive.

A fault is a function of a `Scene`. It begins on a healthy cluster, does harm, and undoes what an
operator or the network would. Where mq should serve meanwhile, it waits to see that first.
"""

import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from mq.log.journal.frames import BLOCK_BYTES
from tests.chaos.bed import ALL_HOSTS, ETCD_HOSTS, NODE_HOSTS, NODES, SHARDS, peers_of, witness_of
from tests.chaos.replicas import folders
from tests.faults.load import PATIENCE_SECONDS
from tests.faults.observing import flip_a_bit, paused
from tests.node.observing import is_gone
from tests.waiting import eventually

_AROUND_THE_TIMEOUTS = (0.5, 2.5)  # seconds; a lease passes after 1.5 and a node is dead after 2


@dataclass(frozen=True)
class Fault:
    name: str
    inflict: Callable
    needs_namespaces: bool = False


class Scene:
    """What a fault acts on. It aims at one partition of the probe's topic, drawn at random."""

    def __init__(self, bed, probe, workloads, random):
        self.bed, self.cluster, self.etcd = bed, bed.cluster, bed.etcd
        self.probe, self.workloads, self.random = probe, workloads, random
        view = bed.await_view(NODES[0], lambda view: view)
        topic = next(topic for topic in view.topics if topic.name == probe.topic)
        self.partition = random.choice(topic.partitions)
        self.coordinator = view.coordinator
        self.leader = self.partition.leader or self.partition.replicas[0]

    def serves(self):
        self.probe.flows()

    def await_takeover(self):
        old = self.coordinator
        self.bed.await_view(witness_of(old), lambda view: view.coordinator != old)

    def pid(self, node_id, role):
        if role == "shard":
            role = f"shard-{self.random.randrange(SHARDS)}"
        return eventually(lambda: self.cluster.processes(node_id).get(role))

    def linger(self):
        time.sleep(self.random.uniform(*_AROUND_THE_TIMEOUTS))

    @contextmanager
    def down(self, node_id, *, cleanly=False):
        if cleanly:
            assert self.cluster.stop(node_id) == 0, f"node {node_id} did not stop cleanly"
        else:
            self.cluster.kill(node_id)
        yield
        self.serves()
        self.cluster.start(node_id)


def nothing(scene):
    """Its downtime is the finest that the probe can tell on this machine."""
    time.sleep(1)


# Processes


def restart(scene, *, cleanly, role):
    with scene.down(getattr(scene, role), cleanly=cleanly):
        pass


def kill_with_etcds_leader(scene):
    member = scene.etcd.leader()
    scene.etcd.kill(member)
    with scene.down(scene.coordinator):
        pass
    scene.etcd.start(member)


def kill_child(scene, role):
    pid = scene.pid(scene.coordinator if role == "coordinator" else scene.leader, role)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: is_gone(pid))
    if role == "coordinator":
        eventually(lambda: scene.pid(scene.coordinator, role) != pid)


def kill_all(scene, *, wipe=False, cut_power=False):
    order = scene.random.sample(NODES, len(NODES))
    for node_id in order:
        scene.cluster.kill(node_id)
    if cut_power:
        for disk in scene.bed.disks.values():
            disk.cut_power()
    if wipe:
        shutil.rmtree(scene.cluster.data_dir(scene.leader))
    for node_id in order:
        scene.cluster.start(node_id, wait=False)
    for node_id in order:
        scene.cluster.start(node_id)


def pause_node(scene, until):
    with paused(*scene.cluster.pids(scene.leader)):
        until(scene)


def pause_shard(scene):
    with paused(scene.pid(scene.leader, "shard")):
        scene.serves()


def pause_coordinator(scene):
    with paused(scene.pid(scene.coordinator, "coordinator")):
        scene.await_takeover()


# etcd


def kill_etcd(scene, *, everybody):
    members = scene.etcd.members if everybody else [scene.etcd.leader()]
    for member in members:
        scene.etcd.kill(member)
    scene.linger()
    scene.serves()
    for member in members:
        scene.etcd.start(member)


def cut_off_etcds_leader(scene):
    leader = ETCD_HOSTS[scene.etcd.leader()]
    with scene.bed.parted([leader], [host for host in ETCD_HOSTS if host != leader]):
        scene.linger()
        scene.serves()


# The network


def cut_from_peers(scene, role, until=Scene.serves):
    node_id = getattr(scene, role)
    with scene.bed.parted([NODE_HOSTS[node_id]], peers_of(node_id)):
        until(scene)


def cut_from_one_peer(scene):
    with scene.bed.parted(
        [NODE_HOSTS[scene.leader]], [scene.random.choice(peers_of(scene.leader))]
    ):
        scene.serves()


def cut_from_everything(scene):
    host = NODE_HOSTS[scene.leader]
    with scene.bed.parted([host], [other for other in ALL_HOSTS if other != host]):
        scene.serves()


def cut_from_etcd(scene):
    with scene.bed.parted([NODE_HOSTS[scene.coordinator]], ETCD_HOSTS):
        scene.await_takeover()
        scene.serves()


def cut_one_way(scene):
    host = NODE_HOSTS[scene.leader]
    others = scene.random.choice(
        [peers_of(scene.leader), [other for other in ALL_HOSTS if other != host]]
    )
    with scene.bed.dropping(scene.random.sample([[host], others], 2)):
        scene.serves()


# Disks


def cut_power(scene):
    with scene.down(scene.leader):
        scene.bed.disks[scene.leader].cut_power()


def wipe_disk(scene):
    with scene.down(scene.leader):
        shutil.rmtree(scene.cluster.data_dir(scene.leader))


def damage_while_down(scene):
    """Only what a start finds, or what is rebuilt, so that no damage outlives the fault."""
    with scene.down(scene.leader, cleanly=scene.random.random() < 0.5):
        pattern, harm = scene.random.choice(
            [("*.log", _cut), ("checkpoint", _cut), ("checkpoint", _flip), ("*.index", _flip)]
        )
        harm(_some_file(scene, scene.leader, pattern), scene.random)


def damage_journal(scene):
    """Near the start of a block lie a frame's head, its entries and its first batches."""
    with scene.down(scene.leader):
        blocks = []
        for path in sorted(
            scene.cluster.data_dir(scene.leader).glob("partitions/journal/*.journal")
        ):
            contents = path.read_bytes()
            starts = range(0, len(contents) - BLOCK_BYTES + 1, BLOCK_BYTES)
            blocks += [(path, start) for start in starts if any(contents[start : start + 4])]
        if blocks:
            path, start = scene.random.choice(blocks)
            flip_a_bit(path, start + scene.random.randrange(300), scene.random.randrange(8))


def damage_while_up(scene, harm):
    """Only a read finds it. Reads go to the leader, which the preferred one is or soon will be."""
    path = _some_file(scene, scene.partition.replicas[0], "*.log")
    with path.open("rb") as held:  # so that its inode number is not used again
        sound = held.read()
        harm(path, scene.random)

        def is_healed():
            reads = scene.probe.history.add_consumer(f"a reader of {path}")
            scene.probe.read_into(
                reads, partitions=[scene.partition.partition], start=int(path.stem)
            )
            is_replaced = not os.path.samestat(os.fstat(held.fileno()), path.stat())
            return is_replaced or path.read_bytes().startswith(sound)

        eventually(is_healed, PATIENCE_SECONDS, ignoring=FileNotFoundError)


def fill_disk(scene, *, leaving_bytes):
    with scene.bed.disks[scene.leader].filled(leaving_bytes):
        scene.linger()
        scene.serves()


def _some_file(scene, node_id, pattern):
    folder = folders(scene.cluster, node_id)[scene.probe.topic, scene.partition.partition]
    paths = sorted(folder.glob(pattern))
    return scene.random.choice(
        [path for path in paths if path.stat().st_size] or [folder / "label"]
    )


def _cut(path, random):
    os.truncate(path, int(random.random() * path.stat().st_size))


def _flip(path, random):
    flip_a_bit(path, int(random.random() * path.stat().st_size), random.randrange(8))


FAULTS = (
    Fault("nothing", nothing),
    Fault("kill-leader", partial(restart, cleanly=False, role="leader")),
    Fault("kill-coordinators-node", partial(restart, cleanly=False, role="coordinator")),
    Fault("kill-node-and-etcd-leader", kill_with_etcds_leader),
    Fault("kill-router", partial(kill_child, role="router")),
    Fault("kill-shard", partial(kill_child, role="shard")),
    Fault("kill-coordinator", partial(kill_child, role="coordinator")),
    Fault("kill-all", kill_all),
    Fault("kill-all-and-wipe-one", partial(kill_all, wipe=True)),
    Fault("kill-etcd-leader", partial(kill_etcd, everybody=False)),
    Fault("kill-all-etcd", partial(kill_etcd, everybody=True)),
    Fault("restart-leader", partial(restart, cleanly=True, role="leader")),
    Fault("restart-coordinators-node", partial(restart, cleanly=True, role="coordinator")),
    Fault("pause-node", partial(pause_node, until=Scene.serves)),
    Fault("pause-node-briefly", partial(pause_node, until=Scene.linger)),
    Fault("pause-shard", pause_shard),
    Fault("pause-coordinator", pause_coordinator),
    Fault("cut-from-peers", partial(cut_from_peers, role="leader"), True),
    Fault("cut-briefly", partial(cut_from_peers, role="leader", until=Scene.linger), True),
    Fault("cut-coordinator-from-peers", partial(cut_from_peers, role="coordinator"), True),
    Fault("cut-from-one-peer", cut_from_one_peer, True),
    Fault("cut-from-etcd", cut_from_etcd, True),
    Fault("cut-from-everything", cut_from_everything, True),
    Fault("cut-one-way", cut_one_way, True),
    Fault("cut-etcd-leader", cut_off_etcds_leader, True),
    Fault("power-cut", cut_power, True),
    Fault("power-cut-everywhere", partial(kill_all, cut_power=True), True),
    Fault("wipe-disk", wipe_disk),
    Fault("damage-while-down", damage_while_down),
    Fault("damage-journal", damage_journal),
    Fault("truncate-segment", partial(damage_while_up, harm=_cut)),
    Fault("flip-bit", partial(damage_while_up, harm=_flip)),
    Fault("fill-disk-to-reserve", partial(fill_disk, leaving_bytes=100 << 20), True),
    Fault("fill-disk", partial(fill_disk, leaving_bytes=0), True),
)
