"""Real coordinator cores and memberships on a virtual clock, over a store in memory.

Messages and store calls take no time, and shards are played by the test.
"""

import itertools
from collections import deque
from random import Random

from mq.coordinator.core import Coordinator, Role
from mq.coordinator.effects import LogLine, Notify, Reply, StoreRead, StoreSwap
from mq.coordinator.store.contract import StoreUnavailable, check_limits
from mq.coordinator.store.metadata_log import LeaseHolder
from mq.node.membership import Left, NodeMembership, SendToCoordinator
from mq.process.supervision import ActiveCoordinator, Fatal, Update
from mq.protocol import membership as wire
from mq.protocol.control import CreateTopic, DescribeCoordinator, MoveReplicas
from mq.protocol.errors import Error
from mq.protocol.membership import NodeIdentity, Register
from mq.protocol.metadata import PartitionId
from mq.protocol.replication import LogEnd, ProposeIsr

STEP = 1 / 64


class MemoryStore:
    def __init__(self):
        self.values = {}
        self.swaps = []
        """Those that applied."""

    def read(self, prefix):
        return {key: value for key, value in self.values.items() if key.startswith(prefix)}

    def swap(self, expected, writes):
        check_limits(expected, writes)
        if any(self.values.get(key) != value for key, value in expected.items()):
            return False
        self.swaps.append(writes)
        for key, value in writes.items():
            if value is None:
                self.values.pop(key, None)
            else:
                self.values[key] = value
        return True

    def answer(self, call):
        if isinstance(call, StoreRead):
            return self.read(call.prefix)
        return self.swap(call.expected, call.writes)


def unavailable(call):
    return StoreUnavailable("The store is switched off.")


class Host:
    """A data folder, and the processes that run on it."""

    def __init__(self, name, node_id, rack):
        self.node_id = node_id
        self.rack = rack
        self.address = f"{name}:1"
        self.folder_id = f"folder-{name}"
        self.incarnation = 0
        self.cluster_id = None
        self.highest_revision = self.settled_revision = self.term_id = 0
        self.clean_epoch = None

        self.coordinator = None
        self.membership = None
        self.hint = None
        self.updates = []
        self.fatal = None
        self.left = False

        self.store = None
        """A function that answers this host's store calls in place of the store."""

        self.expects_peers = False
        self.healthy = True
        self.settles = True
        self.hears = True
        self.cut_off = False
        self.paused = False

    @property
    def view(self):
        return self.membership.view

    @property
    def node_epoch(self):
        return self.membership.node_epoch


class Rig:
    def __init__(self, nodes=3, racks=None, seed=0):
        self.now = 100.0
        self.store = MemoryStore()
        self.hosts = {}
        self.log = []
        self.replies = {}
        self.random = Random(seed)
        self.copies = lambda: 1
        """How many times the network delivers the next message."""

        self._queue = deque()
        self._numbers = itertools.count(1)
        for node_id in range(1, nodes + 1):
            self.add(node_id, rack=racks and racks[node_id - 1])
        self.until(lambda: all(host.node_epoch for host in self.hosts.values()))

    # Processes.

    def add(self, node_id, name=None, rack=None, **folder):
        name = name or node_id
        self.hosts[name] = host = Host(f"host{next(self._numbers)}", node_id, rack)
        vars(host).update(folder)
        self.start(name)
        return host

    def start(self, name):
        host = self.hosts[name]
        host.hint = host.fatal = None
        host.coordinator = Coordinator(
            LeaseHolder(host.node_id, host.folder_id, host.address),
            cluster_id=host.cluster_id,
            highest_revision=host.highest_revision,
            term_id=host.term_id,
            store_name="memory",
            random=self.random,
            wall_clock_ms=lambda: int(self.now * 1000),
        )
        self.start_data_plane(name)

    def start_data_plane(self, name):
        host = self.hosts[name]
        host.incarnation += 1
        host.updates, host.left = [], False
        host.membership = NodeMembership(
            Register(
                NodeIdentity(
                    host.node_id, host.folder_id, host.incarnation, self.random.getrandbits(53)
                ),
                host.cluster_id,
                host.highest_revision,
                host.clean_epoch,
                host.address,
                host.address,
                (host.address,),
                host.rack,
                host.term_id,
                expects_peers=host.expects_peers,
                settled_revision=host.settled_revision,
            )
        )
        if host.hint:
            self._carry_out(host, host.membership.hint(host.hint, self.now))

    def kill(self, *names):
        for name in names:
            self.hosts[name].coordinator = self.hosts[name].membership = None

    def stop(self, name):
        host = self.hosts[name]
        self._carry_out(host, host.membership.leave(self.now))
        self.until(lambda: host.left)
        host.clean_epoch = host.node_epoch
        self._carry_out(host, host.coordinator.stop(self.now))
        self.until(lambda: host.coordinator.role is Role.STOPPED)
        self.kill(name)

    def restart(self, *names):
        """Start these, one after the other, each once the last is admitted."""
        for name in names:
            self.start(name)
            self.until(lambda name=name: self.hosts[name].node_epoch)

    def wipe(self, name):
        old = self.hosts[name]
        self.hosts[name] = Host(f"host{next(self._numbers)}", old.node_id, old.rack)

    def bury(self, *names):
        """Kill these together, and wait until the cluster knows."""
        self.kill(*names)
        self.until(lambda: not any(self.view.nodes[name].alive for name in names))

    # Time.

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self._step()

    def until(self, condition, seconds=15):
        """Returns how much virtual time it took."""
        began = self.now
        self._drain()
        while not condition():
            assert self.now - began < seconds, "it never came to pass"
            self._step()
        return self.now - began

    # What the cluster looks like.

    @property
    def active(self):
        running = [host for host in self._running() if host.coordinator]
        return next((host for host in running if host.coordinator.role is Role.ACTIVE), None)

    @property
    def view(self):
        """The latest that any node has."""
        views = [host.view for host in self.hosts.values() if host.membership]
        return max(views, key=lambda view: view.revision)

    def __getitem__(self, partition_id):
        return self.view.partitions[partition_id]

    def losses(self):
        return self.ask(DescribeCoordinator()).possible_losses

    # Clients and shards.

    def submit(self, request, host=None):
        if host is None:
            self.until(lambda: self.active)
            host = self.active
        caller = next(self._numbers)
        self._carry_out(host, host.coordinator.request(caller, request, self.now))
        self._drain()
        return caller

    def ask(self, request, host=None):
        caller = self.submit(request, host)
        self.until(lambda: caller in self.replies)
        if isinstance(self.replies[caller], Error):
            raise self.replies[caller]
        return self.replies[caller]

    def create(self, partitions=1, replicas=None, config=None):
        topic_id = next(self._numbers)
        self.ask(CreateTopic(topic_id, f"topic{topic_id}", partitions, replicas, config or {}))
        return self.view.topics[topic_id]

    def partition_on(self, *replicas, config=None):
        """A partition with these replicas, all in sync, and led by the first."""
        partition_id = PartitionId(self.create(1, len(replicas), config).id, 0)
        self.ask(MoveReplicas(partition_id, replicas))
        self.propose(partition_id, *self[partition_id].replicas)
        self.until(lambda: self[partition_id].leader == replicas[0])
        self.run(STEP)
        return partition_id

    def report(self, name, *reports):
        host = self.hosts[name]
        self._carry_out(host, host.membership.report(reports))
        self._drain()

    def propose(self, partition_id, *isr, **changes):
        """As the leader would, with each newcomer caught up in its current epoch."""
        partition = self[partition_id]
        joining = {each: self.view.nodes[each].epoch for each in isr if each not in partition.isr}
        fields = {"version": partition.version, "joining": joining, **changes}
        self.report(partition.leader, ProposeIsr(partition_id, isr=isr, **fields))

    def log_ends_at(self, name, partition_id, last_epoch, end_offset, damaged=False, **marks):
        epoch = self[partition_id].leader_epoch
        self.report(name, LogEnd(partition_id, epoch, last_epoch, end_offset, damaged, **marks))

    # The machinery.

    def _running(self):
        return [host for host in self.hosts.values() if not host.paused]

    def _step(self):
        self.now += STEP
        for host in self._running():
            if host.coordinator and self.now >= host.coordinator.due:
                self._carry_out(host, host.coordinator.tick(self.now))
            if host.membership:
                if host.settles:
                    host.settled_revision = max(host.settled_revision, host.view.revision)
                    self._carry_out(host, host.membership.settled(host.view.revision, self.now))
                self._carry_out(host, host.membership.tick(self.now, healthy=host.healthy))
            self._drain()

    def _carry_out(self, host, effects):
        self._queue.extend((host, effect) for effect in effects)

    def _drain(self):
        while self._queue:
            host, effect = self._queue.popleft()
            match effect:
                case StoreRead() | StoreSwap() if host.coordinator:
                    answer = (host.store or self.store.answer)(effect)
                    if host.coordinator:
                        self._carry_out(host, host.coordinator.store_answered(answer, self.now))
                case SendToCoordinator():
                    message = wire.decode_to_coordinator(wire.encode(effect.message))
                    for target in self._reached(host, effect.address):
                        if target.coordinator:
                            peer = host.address.encode()
                            self._carry_out(
                                target, target.coordinator.receive(peer, message, self.now)
                            )
                case Notify():
                    notice = wire.decode_notice(wire.encode(effect.notice))
                    for peer in effect.peers:
                        for target in self._reached(host, peer.decode()):
                            if target.membership and target.hears:
                                self._carry_out(target, target.membership.receive(notice, self.now))
                case ActiveCoordinator() if host.membership:
                    host.hint = effect
                    self._carry_out(host, host.membership.hint(effect, self.now))
                case Update():
                    host.updates.append(effect)
                    host.cluster_id = effect.change.cluster_id
                    host.highest_revision = effect.change.revision
                    host.term_id = effect.change.term_id
                case Left():
                    host.left = True
                case Fatal():
                    host.fatal = effect.reason
                    host.coordinator = host.membership = None
                case Reply():
                    assert effect.caller not in self.replies, "a request was answered twice"
                    self.replies[effect.caller] = effect.result
                case LogLine():
                    self.log.append(effect.text)

    def _reached(self, source, address):
        for target in self._running():
            if target.address == address and (
                target is source or not (source.cut_off or target.cut_off)
            ):
                return [target] * self.copies()
        return []
