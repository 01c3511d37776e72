"""One start of a node's router, Kafka listener and shards, and its membership of the cluster.

They live and die together: what one had in a ring or promised to another cannot be rebuilt.
"""

import time
from concurrent.futures import Future
from enum import Enum, auto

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


class PlaneState(Enum):
    """Each state leads to the next, and `kill` leads from any to KILLED.

    | State            | It waits until                  | Because                                |
    |------------------|---------------------------------|----------------------------------------|
    | SAVING_START     | node.json has this incarnation  | no message may carry it before         |
    |                  | and the journals are replayed   | no log may open before                 |
    | REGISTERING      | the coordinator admits the node | no child has a role before             |
    | SAVING_ADMISSION | node.json says that it writes   | a crash must not pass for a clean stop |
    | OPENING_LOGS     | every child has acted on the    | only then can the node serve           |
    |                  | first metadata                  |                                        |
    """

    SAVING_START = auto()
    REGISTERING = auto()
    SAVING_ADMISSION = auto()
    OPENING_LOGS = auto()
    SERVING = auto()
    KILLED = auto()


class DataPlane:
    """The supervisor's thread runs all of it. Only the saves run on the data folder's thread."""

    def __init__(
        self,
        launcher: Launcher,
        folder: DataFolder,
        coordinators: CoordinatorConnections,
        *,
        is_first: bool,
    ) -> None:
        self.state = PlaneState.SAVING_START
        self.left = False
        """Whether the node has handed over its leaderships, after `leave`."""

        self._folder = folder
        self._coordinators = coordinators
        self._save = folder.begin_incarnation()
        self._held: list[Update] = []
        """The updates that came during SAVING_ADMISSION."""

        self._membership = NodeMembership(launcher.registration(may_be_clean=is_first))
        self.fronts, self.shards = launcher.fronts_and_shards(self._hear)
        self.children = [*self.fronts, *self.shards]

    @property
    def node_epoch(self) -> int | None:
        """Known once the cluster has admitted the node."""
        return self._membership.node_epoch

    @property
    def due(self) -> float:
        return self._membership.due

    @property
    def waits_for_disk(self) -> bool:
        return self.state in (PlaneState.SAVING_START, PlaneState.SAVING_ADMISSION)

    def step(self) -> None:
        """Call after every turn of the loop."""
        if self.state is PlaneState.KILLED:
            return
        self._advance()
        now = time.monotonic()
        responsive = all(child.responsive for child in self.children)
        healthy = self.state is not PlaneState.SAVING_START and responsive
        disk_full = any(shard.disk_full for shard in self.shards)
        self._apply(self._membership.tick(now, healthy=healthy, disk_full=disk_full))
        settled = min(child.revision for child in self.children)
        self._folder.remember_settled(settled)
        self._apply(self._membership.settled(settled, now))

    def connect_to_standbys(self) -> None:
        """So that the first heartbeat after a takeover is not lost."""
        for node in self._membership.view.nodes.values():
            if node.alive:
                self._coordinators.keep_open(node.coordinator_address)

    def hint(self, active: ActiveCoordinator) -> None:
        self._apply(self._membership.hint(active, time.monotonic()))

    def receive(self, notice: Notice) -> None:
        self._apply(self._membership.receive(notice, time.monotonic()))

    def leave(self) -> None:
        self._apply(self._membership.leave(time.monotonic()))

    def failure(self) -> str | None:
        return next(filter(None, (child.failure() for child in self.children)), None)

    def kill(self) -> None:
        self.state = PlaneState.KILLED
        self._held.clear()
        for child in self.children:
            child.kill()

    def _advance(self) -> None:
        match self.state:
            case PlaneState.SAVING_START if _succeeded(self._save):
                self.state = PlaneState.REGISTERING
            case PlaneState.SAVING_ADMISSION if _succeeded(self._save):
                self.state = PlaneState.OPENING_LOGS
                self._release_updates()
            case PlaneState.OPENING_LOGS if not any(child.starting for child in self.children):
                self.state = PlaneState.SERVING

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
        if self.state is PlaneState.KILLED:
            return
        for effect in effects:
            match effect:
                case SendToCoordinator():
                    self._coordinators.send(effect.address, effect.message)
                case Update():
                    self._take(effect)
                case Left():
                    self.left = True
                case Fatal():
                    raise InvalidConfig(effect.reason)

    def _take(self, update: Update) -> None:
        if self.state is PlaneState.REGISTERING:
            self.state = PlaneState.SAVING_ADMISSION
            self._save = self._folder.begin_writing(self._membership.view)
        self._folder.remember(self._membership.view)
        self._held.append(update)
        if self.state in (PlaneState.OPENING_LOGS, PlaneState.SERVING):
            self._release_updates()

    def _release_updates(self) -> None:
        for update in self._held:
            for child in self.children:
                child.send(update)
        self._held.clear()


def _succeeded(save: Future[None]) -> bool:
    """Raises the error of a save that failed."""
    return save.done() and save.result() is None
