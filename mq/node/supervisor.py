"""Keeps a node's processes running, and stops them in the order that loses nothing.

`Supervisor.run` goes through three phases, each a method. A signal leads to the last.

| Phase           | Ends when             | If the data plane or the coordinator fails      |
|-----------------|-----------------------|-------------------------------------------------|
| `_start`        | the data plane serves | the node exits                                  |
| `_keep_running` | a signal comes        | it is killed, and started again once it is gone |
| `_stop`         | every child is gone   | a shard's failure makes the stop unclean        |

The states of the data plane itself are `PlaneState`.
"""

import logging
import time
from collections.abc import Callable, Sequence

from mq.node.children import LONGEST_SLEEP_SECONDS, Child, Restarts
from mq.node.coordinator_connections import CoordinatorConnections
from mq.node.data_plane import DataPlane, PlaneState
from mq.node.folder import DataFolder
from mq.node.launcher import Launcher
from mq.node.signals import StopSignals
from mq.node.systemd import Systemd
from mq.process.supervision import ActiveCoordinator, Fatal, FromChild, Stop
from mq.protocol.errors import InvalidConfig, Unavailable

logger = logging.getLogger(__name__)

_HANDOVER_SECONDS = 3.0
_SHARD_STOP_SECONDS = 30.0
_OTHER_STOP_SECONDS = 3.0
_EXPLAIN_AFTER_SECONDS = 3.0
_EXPLAIN_EVERY_SECONDS = 15.0
_SECONDS_BETWEEN_EXPORTERS = 2.0

_POLL_SECONDS = 0.005
"""The longest sleep while a process exits or the folder is written; neither wakes the loop."""


class Supervisor:
    def __init__(
        self, launcher: Launcher, folder: DataFolder, signals: StopSignals, systemd: Systemd
    ) -> None:
        self._launcher = launcher
        self._folder = folder
        self._signals = signals
        self._systemd = systemd
        self._loop = launcher.loop
        self._clock = launcher.clock
        self._active: ActiveCoordinator | None = None
        self._coordinators = CoordinatorConnections(
            self._loop, launcher.key, lambda notice: self._plane.receive(notice)
        )
        self._exporter: Child | None = None
        self._exporter_due = 0.0
        self._plane_restarts = Restarts(self._clock.now())
        self._coordinator_restarts = Restarts(self._clock.now())
        self._explain_at = self._clock.now() + _EXPLAIN_AFTER_SECONDS

    def run(self, on_ready: Callable[[], None]) -> None:
        """Returns after a clean stop. However it ends, no child is left."""
        try:
            self._coordinator = self._launcher.coordinator(self._hear_coordinator)
            self._plane = DataPlane(self._launcher, self._folder, self._coordinators, is_first=True)
            self._loop.every(1.0, lambda: self._plane.connect_to_standbys())
            self._loop.every(1.0, self._folder.keep_up)
            if self._launcher.serves_metrics:
                self._keep_exporter()
                self._loop.every(LONGEST_SLEEP_SECONDS, self._keep_exporter)
            if self._start():
                self._systemd.ready()
                on_ready()
                self._keep_running()
            self._stop()
        finally:
            self._launcher.kill_all()
            self._coordinators.close()

    def _start(self) -> bool:
        while self._plane.state is not PlaneState.SERVING and not self._signals.count:
            self._turn()
            self._explain_wait()
            if cause := self._plane.failure() or self._coordinator.failure():
                raise Unavailable(
                    f"The node could not start: {cause}. The log above has the cause."
                )
        return not self._signals.count

    def _keep_running(self) -> None:
        while not self._signals.count:
            self._keep_data_plane()
            self._keep_coordinator()
            self._explain_wait()
            self._turn()

    def _keep_data_plane(self) -> None:
        now, restarts = self._clock.now(), self._plane_restarts
        if restarts.due is None and (cause := self._plane.failure()):
            self._plane.kill()
            self._explain_at = now + _EXPLAIN_AFTER_SECONDS
            restarts.schedule(cause, now)
            logger.error("Restarting the router and shards: %s.", cause)
        if _may_restart(restarts, self._plane.children, now):
            restarts.done(now)
            self._plane = DataPlane(
                self._launcher, self._folder, self._coordinators, is_first=False
            )
            if self._active:
                self._plane.hint(self._active)

    def _keep_coordinator(self) -> None:
        now, restarts = self._clock.now(), self._coordinator_restarts
        if restarts.due is None and (cause := self._coordinator.failure()):
            self._coordinator.kill()
            restarts.schedule(cause, now)
            logger.error("Restarting the coordinator: %s.", cause)
        if _may_restart(restarts, [self._coordinator], now):
            restarts.done(now)
            self._coordinator = self._launcher.coordinator(self._hear_coordinator)

    def _keep_exporter(self) -> None:
        """The node goes on without it. It is killed last of all, so that probes see the stop."""
        if self._exporter and (cause := self._exporter.failure()):
            logger.error("Restarting the exporter: %s.", cause)
            self._exporter.kill()
            self._exporter = None
        if self._exporter is None and (now := self._clock.now()) >= self._exporter_due:
            self._exporter_due = now + _SECONDS_BETWEEN_EXPORTERS
            try:
                self._exporter = self._launcher.exporter()
            except Unavailable as error:
                logger.error("%s", error)

    def _stop(self) -> None:
        logger.info("Stopping. A second signal kills the node.")
        self._systemd.stopping()
        plane = self._plane
        plane.leave()
        self._wait(lambda: plane.left or plane.failure() is not None, _HANDOVER_SECONDS)
        if not plane.left:
            logger.warning("Stopping without a handover: clients will wait for an election.")
        self._wait(lambda: not plane.waits_for_disk, _SHARD_STOP_SECONDS)
        # The coordinator gives up its lease now, so that a standby takes over while logs sync.
        self._coordinator.send(Stop())
        self._end(plane.shards, _SHARD_STOP_SECONDS)
        # The router and the Kafka listener go last, to pass on the shards' last replies.
        self._end([*plane.fronts, self._coordinator], _OTHER_STOP_SECONDS)
        if plane.node_epoch is None:
            return
        for shard in plane.shards:
            if shard.exit_code != 0:
                raise Unavailable(
                    f"The stop was not clean: {shard.failure() or f'{shard.name} did not finish'}. "
                    "The next start recovers as after a crash."
                )
        self._folder.record_clean_stop(plane.node_epoch)
        logger.info("Stopped cleanly.")

    def _end(self, children: Sequence[Child], seconds: float) -> None:
        for child in children:
            child.send(Stop())
        self._wait(lambda: all(child.gone for child in children), seconds)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = self._clock.now() + seconds
        while not condition() and self._clock.now() < deadline:
            if self._signals.count > 1:
                raise Unavailable(
                    "Killed by a second signal. The next start recovers as after a crash."
                )
            self._turn()

    def _turn(self) -> None:
        timeout = LONGEST_SLEEP_SECONDS
        if self._plane.state is not PlaneState.KILLED:
            timeout = min(timeout, self._plane.due - time.monotonic())
            if self._plane.waits_for_disk:
                timeout = _POLL_SECONDS
        restarting = self._plane_restarts.due or self._coordinator_restarts.due
        if restarting or any(child.exiting for child in self._launcher.alive()):
            timeout = _POLL_SECONDS
        self._loop.turn(timeout)
        self._clock.now()
        self._plane.step()
        admitted = self._plane.node_epoch is not None
        serving = self._plane.state is PlaneState.SERVING
        recovering = admitted and not (serving or self._signals.count)
        self._systemd.report(self._status(), recovering=recovering)

    def _hear_coordinator(self, message: FromChild) -> None:
        if isinstance(message, Fatal):
            raise InvalidConfig(message.reason)
        assert isinstance(message, ActiveCoordinator), f"the coordinator sent {message}"
        self._active = message
        self._plane.hint(message)

    def _explain_wait(self) -> None:
        if self._plane.state is PlaneState.SERVING or self._clock.now() < self._explain_at:
            return
        self._explain_at = self._clock.now() + _EXPLAIN_EVERY_SECONDS
        logger.warning("%s", self._status())

    def _status(self) -> str:
        if self._signals.count:
            return "Stopping."
        match self._plane.state:
            case PlaneState.SERVING:
                return f"Serving as node {self._folder.record.node_id}."
            case PlaneState.KILLED:
                return "Waiting for killed processes to end. A disk may be holding them."
            case PlaneState.SAVING_ADMISSION | PlaneState.OPENING_LOGS:
                return "Waiting for the shards to open their logs."
        if self._active:
            return (
                f"Waiting for the coordinator at {self._active.address} to admit this node. If "
                "this lasts, check that the address can be reached from here, and that the store "
                "is up."
            )
        return f"Waiting for the store {self._launcher.store} to name a coordinator."


def _may_restart(restarts: Restarts, old: Sequence[Child], now: float) -> bool:
    """A killed process can still be in the middle of a write, so it must be gone first."""
    return restarts.due is not None and now >= restarts.due and all(child.gone for child in old)
