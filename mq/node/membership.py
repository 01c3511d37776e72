"""A node's side of cluster control: it registers, sends heartbeats and receives the metadata.

There is no I/O here. One instance serves one start of the node's router and shards. Its caller:

1. Calls `hint` whenever the node's own coordinator process learns who is active.
2. Calls `tick` at `due` or sooner, and `receive` with each notice from a coordinator.
3. Carries out the effects that each call returns, in order. For an `Update`, it has the data folder
   remember the cluster id and the revision, and passes the update on to the children.
4. Calls `settled` when all children have acted on a revision, and `report` with shards' reports.
5. To stop, calls `leave` and waits for `Left`, up to a deadline.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from mq.process.supervision import ActiveCoordinator, Fatal, Update
from mq.protocol.membership import (
    Admitted,
    Dismissed,
    Heartbeat,
    MetadataDeltas,
    NodeRefused,
    Notice,
    Register,
    ShardReports,
    ToCoordinator,
)
from mq.protocol.metadata import MetadataDelta
from mq.protocol.replication import Report
from mq.protocol.view import View

HEARTBEAT_INTERVAL = 0.25

URGENT_INTERVAL = 0.04
"""Between attempts to register or leave. The first is often lost, as nothing is connected yet."""

COORDINATOR_SILENCE = 0.7
"""After this long without a notice, heartbeats go to every node's coordinator."""

ROOM_SECONDS = 3.0
"""A disk counts as full until it has had room for this long, so that leaders do not go to and fro
with space that comes and goes."""


@dataclass(frozen=True)
class SendToCoordinator:
    """Send from a DEALER connected to `address`, or drop it. Notices come back on that socket."""

    address: str
    message: ToCoordinator


@dataclass(frozen=True)
class Left:
    """The handover is stored and published, and its `Update` has been emitted."""


Effect = SendToCoordinator | Update | Left | Fatal


class MembershipState(Enum):
    """
    | MembershipState       | The node sends            | Until                      | Then    |
    |-------------|---------------------------|----------------------------|---------|
    | REGISTERING | `Register`, often         | it is `Admitted`           | MEMBER  |
    |             |                           | `leave`                    | ENDED   |
    | MEMBER      | heartbeats                | `leave`                    | LEAVING |
    | LEAVING     | leaving heartbeats, often | it is `Dismissed`          | ENDED   |
    | ENDED       | nothing                   |                            |         |

    A refusal ends it from any state, with a `Fatal`. So does a foreign or rolled-back store while
    it registers. A node whose children are not all healthy sends nothing, unless it is leaving.
    """

    REGISTERING = auto()
    MEMBER = auto()
    LEAVING = auto()
    ENDED = auto()


class NodeMembership:
    def __init__(self, registration: Register) -> None:
        self.view = View()
        self.node_epoch: int | None = None
        """Known once the node's return is stored."""

        self.due = 0.0
        """When `tick` next has work. Any event may bring it forward."""

        self._state = MembershipState.REGISTERING
        self._registration = registration
        self._coordinator: ActiveCoordinator | None = None
        self._heard_at = 0.0
        self._healthy = False
        self._full_until = -math.inf
        self._settled = 0

    def tick(self, now: float, *, healthy: bool, disk_full: bool = False) -> list[Effect]:
        """Call at `due` or more often. A node whose children are not all healthy falls silent."""
        self._healthy = healthy
        if disk_full:
            self._full_until = now + ROOM_SECONDS
        return self._send_heartbeat(now) if now >= self.due else []

    def hint(self, active: ActiveCoordinator, now: float) -> list[Effect]:
        """The node's own coordinator process has read who holds the lease."""
        return self._send_heartbeat(now) if self._follow(active) else []

    def settled(self, revision: int, now: float) -> list[Effect]:
        """The router and every shard have acted on the metadata up to `revision`."""
        if revision <= self._settled:
            return []
        self._settled = revision
        return self._send_heartbeat(now)

    def report(self, reports: tuple[Report, ...]) -> list[Effect]:
        """Forward what a shard of this start has reported."""
        if (
            self.node_epoch is None
            or self._coordinator is None
            or self._state is MembershipState.ENDED
        ):
            return []
        sender = self._registration.sender
        message = ShardReports(sender, self.view.cluster_id, self.node_epoch, reports)
        return [SendToCoordinator(self._coordinator.address, message)]

    def leave(self, now: float) -> list[Effect]:
        """Ask for a handover. With no coordinator `Left` never comes, so set a deadline."""
        if self._state is MembershipState.REGISTERING:
            return self._end(Left())
        if self._state is MembershipState.MEMBER:
            self._state = MembershipState.LEAVING
        return self._send_heartbeat(now)

    def receive(self, notice: Notice, now: float) -> list[Effect]:
        body = notice.body
        if self._state is MembershipState.ENDED or not self._is_meant_for_us(notice):
            return []
        if self._cluster_id() not in (None, notice.cluster_id):
            return self._reject_foreign(notice)
        if self._coordinator and notice.coordinator_epoch < self._coordinator.epoch:
            return []
        self._follow(ActiveCoordinator(notice.coordinator_address, notice.coordinator_epoch))
        self._heard_at = now
        match body:
            case Admitted():
                return self._enter(body)
            case MetadataDeltas():
                return self._apply(body.changes)
            case Dismissed():
                return self._end(Left()) if self.view.revision >= body.revision else []
            case NodeRefused():
                return self._end(Fatal(body.reason))

    def _cluster_id(self) -> str | None:
        return self.view.cluster_id or self._registration.cluster_id

    def _is_meant_for_us(self, notice: Notice) -> bool:
        if isinstance(notice.body, MetadataDeltas):
            return self._state is not MembershipState.REGISTERING
        return notice.body.recipient == self._registration.sender

    def _reject_foreign(self, notice: Notice) -> list[Effect]:
        if self._state is not MembershipState.REGISTERING:
            return []  # Another cluster has taken over the address of a node that is gone.
        return self._end(
            Fatal(
                f"This data folder belongs to cluster {self._cluster_id()}, but the coordinator "
                f"at {notice.coordinator_address} runs cluster {notice.cluster_id}. "
                "Point --store at this folder's own cluster, or use an empty data folder."
            )
        )

    def _follow(self, active: ActiveCoordinator) -> bool:
        is_newer = self._coordinator is None or active.epoch > self._coordinator.epoch
        if is_newer:
            self._coordinator = active
        return is_newer

    def _enter(self, admitted: Admitted) -> list[Effect]:
        if self._state is not MembershipState.REGISTERING:
            return []
        revision, highest = admitted.snapshot.revision, self._registration.highest_revision
        if revision < highest:
            return self._end(
                Fatal(
                    f"The store was rolled back: it is at revision {revision}, and this data "
                    f"folder has seen {highest}. Point --store at the cluster's current store."
                )
            )
        self._state, self.node_epoch = MembershipState.MEMBER, admitted.node_epoch
        return self._apply((admitted.snapshot,))

    def _apply(self, changes: tuple[MetadataDelta, ...]) -> list[Effect]:
        """Take what follows the view. The next heartbeat reveals a gap, which is then filled."""
        assert self.node_epoch is not None
        effects: list[Effect] = []
        for change in changes:
            if change.revision > self.view.revision and change.base in (None, self.view.revision):
                if self._is_superseded_by(change):
                    break  # The next heartbeat is refused, with the reason.
                self.view.apply(change)
                effects.append(Update(self.node_epoch, change))
        return effects

    def _is_superseded_by(self, change: MetadataDelta) -> bool:
        """Shards must not take the roles that the metadata gives to a later start of this node."""
        node_id = self._registration.sender.node_id
        return any(node.id == node_id and node.epoch != self.node_epoch for node in change.nodes)

    def _send_heartbeat(self, now: float) -> list[Effect]:
        """Until the node is admitted, its registration stands for one."""
        leaving = self._state is MembershipState.LEAVING
        urgent = leaving or self._state is MembershipState.REGISTERING
        self.due = now + (URGENT_INTERVAL if urgent else HEARTBEAT_INTERVAL)
        if (
            self._state is MembershipState.ENDED
            or self._coordinator is None
            or not (self._healthy or leaving)
        ):
            return []
        if self.node_epoch is None:
            return [SendToCoordinator(self._coordinator.address, self._registration)]
        heartbeat = Heartbeat(
            self._registration.sender,
            self.view.cluster_id,
            self.node_epoch,
            self.view.revision,
            self._settled,
            leaving,
            disk_full=now < self._full_until,
        )
        addresses = [self._coordinator.address]
        if now - self._heard_at > COORDINATOR_SILENCE:
            addresses += [node.coordinator_address for node in self.view.nodes.values()]
        return [SendToCoordinator(address, heartbeat) for address in dict.fromkeys(addresses)]

    def _end(self, last: Left | Fatal) -> list[Effect]:
        self._state = MembershipState.ENDED
        return [last]
