"""A machine, its data folder, and the supervisor's shell, as in `mq.node`, around
`NodeMembership`."""

from dataclasses import dataclass

from mq.log import replay_journals
from mq.node.children import QUIET_SECONDS
from mq.node.membership import Left, NodeMembership, SendToCoordinator
from mq.process.supervision import Update
from mq.protocol import membership
from mq.protocol.membership import NodeIdentity, Register, ShardReports
from mq.transport.address import Address
from tests.simulation.coordinator import CoordinatorProcess
from tests.simulation.disk import SimulatedDisk
from tests.simulation.events import Process, Violation
from tests.simulation.network import Traffic
from tests.simulation.router import Router
from tests.simulation.shard import ROOT, Shard

_HANDOVER_SECONDS = 3.0
_RESTART_SECONDS = 0.5


@dataclass
class Folder:
    """What a data folder remembers from one start to the next."""

    id: str
    incarnation: int = 0
    cluster_id: str | None = None
    highest_revision: int = 0
    term_id: int = 0
    settled_revision: int = 0
    clean_epoch: int | None = None


class Node:
    def __init__(self, world, node_id):
        self.world = world
        self.id = node_id
        self.address = Address(f"node{node_id}", 1)
        self.coordinator_address = f"node{node_id}:2"
        self.disk = SimulatedDisk(world.random.getrandbits(32))
        self.disk_seconds = world.shape.disk_seconds
        """The longest wait for an I/O thread."""

        self.on_power_cut = None
        self.folder = self._new_folder()
        self.starts = []
        """The identity of each start of the router and shards."""

        self.plane = self.coordinator = self._active = None

    def __str__(self):
        return f"node {self.id}"

    @property
    def processes(self):
        plane = [self.plane, *self.plane.children] if self.plane else []
        return plane + ([self.coordinator] if self.coordinator else [])

    def start(self):
        """Start whatever is not running."""
        is_first = not self.processes
        if self.coordinator is None:
            self.coordinator = CoordinatorProcess(self)
        if self.plane is None:
            self.world.clock.note(self, "starts")
            self.disk.steps_left = None
            self.disk.failing_syncs = self.disk.failing_writes = False
            self.plane = DataPlane(self, self._next_registration(may_be_clean=is_first))
            if self._active:
                self.plane.call(self.plane.hint, self._active)

    def kill_plane(self):
        if plane := self.plane:
            self.plane = None
            for process in (plane, *plane.children):
                process.kill()
            self.disk.kill()
            if plane.is_stopping:  # Its supervisor restarts nothing any more.
                self.kill_coordinator()

    def kill_coordinator(self):
        if self.coordinator:
            self.coordinator.kill()
            self.coordinator = None

    def kill(self):
        self.kill_plane()
        self.kill_coordinator()
        self._active = None

    def crash(self):
        self.kill()
        self.disk.crash()

    def wipe(self):
        self.kill()
        self.disk.wipe()
        self.folder = self._new_folder()

    def hint(self, active):
        self._active = active
        if self.plane:
            self.plane.call(self.plane.hint, active)

    def hear(self, frame):
        if self.plane:
            self.plane.call(self.plane.receive, membership.decode_notice(frame))

    def pass_to_coordinator(self, peer, frame):
        if self.coordinator:
            self.coordinator.call(self.coordinator.receive, peer, frame)

    def _new_folder(self):
        return Folder(f"folder {next(self.world.serial_numbers)}")

    def _next_registration(self, *, may_be_clean):
        folder = self.folder
        folder.incarnation += 1
        self.starts.append(NodeIdentity(self.id, folder.id, folder.incarnation))
        return Register(
            self.starts[-1],
            folder.cluster_id,
            folder.highest_revision,
            folder.clean_epoch if may_be_clean else None,
            str(self.address),
            self.coordinator_address,
            tuple(f"node{self.id}:{3 + number}" for number in range(self.world.shape.shards)),
            rack=None,
            term_id=folder.term_id,
            settled_revision=folder.settled_revision,
        )


class DataPlane(Process):
    """The supervisor, for one start of the router and shards."""

    def __init__(self, node, registration):
        world = self._world = node.world
        super().__init__(world.clock, f"supervisor {node.id}")
        self.node = node
        replay_journals(node.disk, ROOT)
        self.router = Router(self)
        self.shards = [Shard(self, number) for number in range(world.shape.shards)]
        self.children = [self.router, *self.shards]
        self._membership = NodeMembership(registration)
        self._on_stopped = None
        self._ending = False
        self.wake_by(world.clock.now)

    @property
    def is_stopping(self):
        return self._on_stopped is not None

    def hint(self, active):
        self._carry_out(self._membership.hint(active, self.clock.now))

    def receive(self, notice):
        self._carry_out(self._membership.receive(notice, self.clock.now))

    def hear_report(self, report):
        self._carry_out(self._membership.report((report,)))

    def hear_status(self):
        revision = min(child.settled_revision for child in self.children)
        folder = self.node.folder
        folder.settled_revision = max(folder.settled_revision, revision)
        self._carry_out(self._membership.settled(revision, self.clock.now))

    def stop(self, on_stopped):
        """Hand over, sync and exit."""
        self._on_stopped = on_stopped
        self._carry_out(self._membership.leave(self.clock.now))
        self.after(_HANDOVER_SECONDS, self._begin_to_end)

    def end_turn(self):
        now = self.clock.now
        if now >= self._membership.due:
            quiet_since = now - QUIET_SECONDS
            healthy = all((child.paused_at or now) > quiet_since for child in self.children)
            disk_full = any(shard.storage.full for shard in self.shards)
            self._carry_out(self._membership.tick(now, healthy=healthy, disk_full=disk_full))
        self.wake_by(self._membership.due)

    def _carry_out(self, effects):
        for effect in effects:
            match effect:
                case SendToCoordinator():
                    self._send(effect)
                case Update():
                    self._take(effect)
                case Left():
                    self._begin_to_end()
                case _:
                    self._give_up(effect.reason)

    def _send(self, effect):
        target = self._world.coordinator_hosts[effect.address]
        peer, frame = b"%d" % self.node.id, membership.encode(effect.message)
        is_report = isinstance(effect.message, ShardReports)
        traffic = Traffic.REPORTS if is_report else Traffic.MEMBERSHIP
        self._world.network.send(
            self.node.id, target.id, traffic, target.pass_to_coordinator, peer, frame
        )

    def _take(self, update):
        folder = self.node.folder
        folder.cluster_id = update.change.cluster_id
        if update.change.revision > folder.highest_revision:
            folder.highest_revision, folder.term_id = update.change.revision, update.change.term_id
        folder.clean_epoch = None
        self.router.after(0, self.router.update, update)
        for shard in self.shards:
            shard.after(0, shard.host.update, update)

    def _give_up(self, reason):
        """Late messages from a wiped disk's last life can pass for a second node with its id."""
        node = self.node
        if node.folder.id in self._world.watcher.state.removals:
            self._world.coverage["removed nodes refused"] += 1
            if self._world.random.random() < 0.7:
                node.wipe()
        elif node.folder.id == node.starts[0].folder_id:
            raise Violation(f"{node} is refused: {reason}")
        self.clock.note(self, "is refused: %s", reason)
        node.kill()
        self.clock.after(_RESTART_SECONDS, node.start)

    def _begin_to_end(self):
        if not self._ending:
            self._ending = True
            if coordinator := self.node.coordinator:
                coordinator.after(0, coordinator.stop)
            for child in self.children:
                child.resume()
            self.after(4 * self._world.network.latency(), self._end)

    def _end(self):
        node = self.node
        for shard in self.shards:
            shard.call(shard.stop)
        if self.alive:
            durable = all(shard.stopped_durably for shard in self.shards)
            if durable and self._membership.node_epoch is not None:
                node.folder.clean_epoch = self._membership.node_epoch
            self.clock.note(node, "has stopped")
            node.kill()
            self._on_stopped()
