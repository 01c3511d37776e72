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

REASSURE_SECONDS = 0.4
"""Answering every second heartbeat keeps a node from looking for another coordinator."""

RESEND_SECONDS = 0.2
SECONDS_PER_PARTITION = 20e-6
"""A message counts as lost after `RESEND_SECONDS`, and this much for each partition in it."""


@dataclass
class _Subscriber:
    peer: bytes
    settled: int = 0
    reassured_at: float = -math.inf
    resend_at: float = -math.inf
    """When the last catch-up or snapshot counts as lost."""


class MetadataPublisher:
    def __init__(
        self, turn: Turn, view: View, address: str, recent: Iterable[MetadataDelta]
    ) -> None:
        self._turn = turn
        self._view = view
        self._address = address
        self._links: dict[int, _Subscriber] = {}
        self._journal: deque[tuple[MetadataDelta, float]] = deque()
        """Each change, and when its first sending counts as lost."""

        self._journal_partitions = 0
        for change in recent:
            self._record(change, lost_at=-math.inf)

    def send(self, peer: bytes, body: NoticeBody) -> None:
        self._notify((peer,), body)

    def publish(self, change: MetadataDelta) -> None:
        self._record(change, self._lost_at([change]))
        self._notify(tuple(link.peer for link in self._links.values()), MetadataDeltas((change,)))

    def disconnect(self, node_id: int) -> None:
        self._links.pop(node_id, None)

    def admit(self, peer: bytes, identity: NodeIdentity) -> None:
        link = self._link(identity.node_id, peer)
        if self._turn.now >= link.resend_at:
            snapshot = self._view.snapshot()
            link.resend_at = self._lost_at([snapshot])
            self.send(peer, Admitted(identity, self._view.nodes[identity.node_id].epoch, snapshot))

    def catch_up(self, peer: bytes, heartbeat: Heartbeat) -> None:
        """Note how far the node is, and send what it has missed."""
        is_new = heartbeat.sender.node_id not in self._links
        link = self._link(heartbeat.sender.node_id, peer)
        link.settled = max(link.settled, heartbeat.settled)
        behind = self._view.revision - heartbeat.revision
        if not behind or self._turn.now < link.resend_at:
            return
        if behind > len(self._journal):
            changes = [self._view.snapshot()]
        else:
            missed = list(islice(self._journal, len(self._journal) - behind, None))
            if self._turn.now < missed[0][1] and not is_new:
                return
            changes = [change for change, _ in missed]
        link.resend_at = self._lost_at(changes)
        self.send(peer, MetadataDeltas(tuple(changes)))

    def reassure(self, node_id: int) -> None:
        """Show a node that has just been heard that the coordinator is at work."""
        link = self._links[node_id]
        if self._turn.now - link.reassured_at >= REASSURE_SECONDS:
            link.reassured_at = self._turn.now
            self.send(link.peer, MetadataDeltas())

    def settled_on(self, node_id: int) -> int:
        """The revision that the node is known to have acted on."""
        link = self._links.get(node_id)
        return link.settled if link else 0

    def settled_everywhere(self) -> int:
        """The revision that every live node has acted on."""
        settled = (self.settled_on(node.id) for node in self._view.nodes.values() if node.alive)
        return min(settled, default=self._view.revision)

    def _link(self, node_id: int, peer: bytes) -> _Subscriber:
        link = self._links.setdefault(node_id, _Subscriber(peer))
        link.peer = peer
        return link

    def _notify(self, peers: tuple[bytes, ...], body: NoticeBody) -> None:
        if peers:
            view = self._view
            notice = Notice(view.cluster_id, view.coordinator_epoch, self._address, body)
            self._turn.emit(Notify(peers, notice))

    def _lost_at(self, changes: list[MetadataDelta]) -> float:
        partitions = sum(len(change.partitions) for change in changes)
        return self._turn.now + RESEND_SECONDS + partitions * SECONDS_PER_PARTITION

    def _record(self, change: MetadataDelta, lost_at: float) -> None:
        self._journal.append((change, lost_at))
        self._journal_partitions += len(change.partitions)
        while len(self._journal) > 1 and (
            len(self._journal) > RECENT_CHANGES or self._journal_partitions > RECENT_PARTITIONS
        ):
            self._journal_partitions -= len(self._journal.popleft()[0].partitions)
