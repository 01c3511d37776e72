"""One start of a node's router, Kafka listener and shards, and its membership of the cluster.

They live and die together: what one had in a ring or promised to another cannot be rebuilt.
"""

import time
from concurrent.futures import Future

from mq.node.coordinator_connections import CoordinatorConnections
from mq.node.folder import DataFolder
from mq.node.launcher import Launcher
from mq.node.membership import Effect, Left, NodeMembership, SendToCoordinator
from mq.process.supervision import (
    ActiveCoordinator,
    Fatal,
    FromChild,
    KafkaReport,
    ReplicaReports,
    Update,
)
from mq.protocol.errors import InvalidConfig
from mq.protocol.membership import Notice


class DataPlane:
    def __init__(
        self,
        launcher: Launcher,
        folder: DataFolder,
        links: CoordinatorConnections,
        *,
        is_first: bool,
    ) -> None:
        self.left = False
        self._folder = folder
        self._links = links
        self._killed = False
        self._incarnation_saved = folder.begin_incarnation()
        self._writing_allowed: Future[None] | None = None
        self._held: list[Update] = []
        self._membership = NodeMembership(launcher.registration(may_be_clean=is_first))
        self.fronts, self.shards = launcher.fronts_and_shards(self._hear)
        self.children = [*self.fronts, *self.shards]

    @property
    def node_epoch(self) -> int | None:
        """Known once the cluster has admitted the node."""
        return self._membership.node_epoch

    @property
    def ready(self) -> bool:
        return not (self._killed or any(child.starting for child in self.children))

    @property
    def due(self) -> float:
        return self._membership.due

    @property
    def waits_for_disk(self) -> bool:
        return bool(self._held) or not self._incarnation_saved.done()

    def step(self) -> None:
        """Call after every turn of the loop."""
        if self._killed:
            return
        if self._held and _succeeded(self._writing_allowed):
            self._release_updates()
        now = time.monotonic()
        responsive = all(child.responsive for child in self.children)
        healthy = _succeeded(self._incarnation_saved) and responsive
        disk_full = any(shard.disk_full for shard in self.shards)
        self._apply(self._membership.tick(now, healthy=healthy, disk_full=disk_full))
        settled = min(child.revision for child in self.children)
        self._folder.remember_settled(settled)
        self._apply(self._membership.settled(settled, now))

    def connect_to_standbys(self) -> None:
        """So that the first heartbeat after a takeover is not lost."""
        for node in self._membership.view.nodes.values():
            if node.alive:
                self._links.keep_open(node.coordinator_address)

    def hint(self, active: ActiveCoordinator) -> None:
        self._apply(self._membership.hint(active, time.monotonic()))

    def receive(self, notice: Notice) -> None:
        self._apply(self._membership.receive(notice, time.monotonic()))

    def leave(self) -> None:
        self._apply(self._membership.leave(time.monotonic()))

    def failure(self) -> str | None:
        return next(filter(None, (child.failure() for child in self.children)), None)

    def kill(self) -> None:
        self._killed = True
        self._held.clear()
        for child in self.children:
            child.kill()

    def _hear(self, message: FromChild) -> None:
        if isinstance(message, ReplicaReports):
            self._apply(self._membership.report(message.reports))
        elif isinstance(message, KafkaReport):
            router, _ = self.fronts
            router.send(message)
        else:
            assert isinstance(message, Fatal), f"a child of the data plane sent {message}"
            self._apply([message])

    def _apply(self, effects: list[Effect]) -> None:
        if self._killed:
            return
        for effect in effects:
            match effect:
                case SendToCoordinator():
                    self._links.send(effect.address, effect.message)
                case Update():
                    self._take(effect)
                case Left():
                    self.left = True
                case Fatal():
                    raise InvalidConfig(effect.reason)

    def _take(self, update: Update) -> None:
        if not self._writing_allowed:
            self._writing_allowed = self._folder.begin_writing(self._membership.view)
        self._folder.remember(self._membership.view)
        self._held.append(update)
        if _succeeded(self._writing_allowed):
            self._release_updates()

    def _release_updates(self) -> None:
        for update in self._held:
            for child in self.children:
                child.send(update)
        self._held.clear()


def _succeeded(save: Future[None] | None) -> bool:
    """Raises the error of a save that failed."""
    return save is not None and save.done() and save.result() is None
