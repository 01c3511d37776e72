"""Brings stored changes to the nodes, and knows how far each has acted on them."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from mq.coordinator.effects import Notify, Turn
from mq.protocol.membership import (
    Admitted,
    Heartbeat,
    MetadataDeltas,
    NodeIdentity,
    Notice,
    NoticeBody,
)
from mq.protocol.metadata import MetadataDelta
from mq.protocol.view import View

RECENT_CHANGES = 256
RECENT_PARTITIONS = 50_000
"""A node that is further behind than either gets a snapshot."""

ACKNOWLEDGE_SECONDS = 0.4
"""Acknowledging every second heartbeat keeps a node from looking for another coordinator."""

RESEND_SECONDS = 0.2
SECONDS_PER_PARTITION = 20e-6
"""A message counts as lost after `RESEND_SECONDS`, and this much for each partition in it."""


@dataclass
class _Subscriber:
    peer: bytes
    settled: int = 0
    acknowledged_at: float = -math.inf
    resend_at: float = -math.inf
    """When the last catch-up or snapshot counts as lost."""


class MetadataPublisher:
    def __init__(
        self, turn: Turn, view: View, address: str, recent: Iterable[MetadataDelta]
    ) -> None:
        self._turn = turn
        self._view = view
        self._address = address
        self._subscribers: dict[int, _Subscriber] = {}
        self._recent: deque[tuple[MetadataDelta, float]] = deque()
        """Each change, and when its first sending counts as lost."""

        self._recent_partitions = 0
        for change in recent:
            self._record(change, lost_at=-math.inf)

    def send(self, peer: bytes, body: NoticeBody) -> None:
        self._notify((peer,), body)

    def publish(self, change: MetadataDelta) -> None:
        self._record(change, self._lost_at([change]))
        self._notify(
            tuple(subscriber.peer for subscriber in self._subscribers.values()),
            MetadataDeltas((change,)),
        )

    def disconnect(self, node_id: int) -> None:
        self._subscribers.pop(node_id, None)

    def admit(self, peer: bytes, identity: NodeIdentity) -> None:
        subscriber = self._subscriber(identity.node_id, peer)
        if self._turn.now >= subscriber.resend_at:
            snapshot = self._view.snapshot()
            subscriber.resend_at = self._lost_at([snapshot])
            self.send(peer, Admitted(identity, self._view.nodes[identity.node_id].epoch, snapshot))

    def catch_up(self, peer: bytes, heartbeat: Heartbeat) -> None:
        """Note how far the node is, and send what it has missed."""
        is_new = heartbeat.sender.node_id not in self._subscribers
        subscriber = self._subscriber(heartbeat.sender.node_id, peer)
        subscriber.settled = max(subscriber.settled, heartbeat.settled)
        behind = self._view.revision - heartbeat.revision
        if not behind or self._turn.now < subscriber.resend_at:
            return
        if behind > len(self._recent):
            changes = [self._view.snapshot()]
        else:
            missed = list(islice(self._recent, len(self._recent) - behind, None))
            if self._turn.now < missed[0][1] and not is_new:
                return
            changes = [change for change, _ in missed]
        subscriber.resend_at = self._lost_at(changes)
        self.send(peer, MetadataDeltas(tuple(changes)))

    def acknowledge_heartbeat(self, node_id: int) -> None:
        """Show a node that has just been heard that the coordinator is at work."""
        subscriber = self._subscribers[node_id]
        if self._turn.now - subscriber.acknowledged_at >= ACKNOWLEDGE_SECONDS:
            subscriber.acknowledged_at = self._turn.now
            self.send(subscriber.peer, MetadataDeltas())

    def settled_on(self, node_id: int) -> int:
        """The revision that the node is known to have acted on."""
        subscriber = self._subscribers.get(node_id)
        return subscriber.settled if subscriber else 0

    def settled_everywhere(self) -> int:
        """The revision that every live node has acted on."""
        settled = (self.settled_on(node.id) for node in self._view.nodes.values() if node.alive)
        return min(settled, default=self._view.revision)

    def _subscriber(self, node_id: int, peer: bytes) -> _Subscriber:
        subscriber = self._subscribers.setdefault(node_id, _Subscriber(peer))
        subscriber.peer = peer
        return subscriber

    def _notify(self, peers: tuple[bytes, ...], body: NoticeBody) -> None:
        if peers:
            view = self._view
            notice = Notice(view.cluster_id, view.coordinator_epoch, self._address, body)
            self._turn.emit(Notify(peers, notice))

    def _lost_at(self, changes: list[MetadataDelta]) -> float:
        partitions = sum(len(change.partitions) for change in changes)
        return self._turn.now + RESEND_SECONDS + partitions * SECONDS_PER_PARTITION

    def _record(self, change: MetadataDelta, lost_at: float) -> None:
        self._recent.append((change, lost_at))
        self._recent_partitions += len(change.partitions)
        while len(self._recent) > 1 and (
            len(self._recent) > RECENT_CHANGES or self._recent_partitions > RECENT_PARTITIONS
        ):
            self._recent_partitions -= len(self._recent.popleft()[0].partitions)
