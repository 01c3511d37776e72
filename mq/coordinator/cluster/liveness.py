"""Which nodes have fallen silent, and whether the fault may be the coordinator's own."""

import math
from collections.abc import Iterable

from mq.protocol.membership import NodeIdentity
from mq.protocol.metadata import Node

SESSION_SECONDS = 2.0
"""A node that is silent for this long is dead."""

PREDECESSOR_GRACE = 0.75
"""For the node whose coordinator lost the lease, which has been silent for a whole lease."""

RECENT_SECONDS = 1.0
"""Every healthy node within reach is heard in this long."""

_MAX_CLAIMS = 1024


class Liveness:
    """Follows the nodes that the store has as alive."""

    def __init__(self, own_node: int, predecessor: int | None, now: float) -> None:
        self._own_node = own_node
        self._deadlines: dict[int, float] = {}
        self._heard_at: dict[int, float] = {}
        self._claimed_at: dict[NodeIdentity, float] = {}
        self._predecessor = predecessor if predecessor != own_node else None
        self._grace_ends = now + PREDECESSOR_GRACE

    def follow(self, changed: Iterable[Node], now: float) -> None:
        for node in changed:
            if node.alive:
                self._deadlines[node.id] = now + SESSION_SECONDS
            else:
                self._deadlines.pop(node.id, None)

    def forget(self, node_id: int) -> None:
        self._deadlines.pop(node_id, None)
        self._heard_at.pop(node_id, None)

    def renew_session(self, node_id: int, now: float) -> None:
        self._heard_at[node_id] = now
        if node_id in self._deadlines:
            self._deadlines[node_id] = now + SESSION_SECONDS
        if node_id == self._predecessor:
            self._predecessor = None

    def extend_sessions(self, now: float) -> None:
        """The coordinator was paused or without its store: silence until now proves nothing."""
        self._grace_ends = max(self._grace_ends, now + PREDECESSOR_GRACE)
        for node_id, deadline in self._deadlines.items():
            self._deadlines[node_id] = max(deadline, now + RECENT_SECONDS)

    def next_expiry(self, now: float) -> float:
        soonest = min(self._deadlines.values(), default=math.inf)
        if self._predecessor in self._deadlines and now < self._grace_ends:
            return min(soonest, self._grace_ends)
        return soonest

    def expired(self, now: float) -> list[int]:
        out_of_grace = (
            self._predecessor in self._deadlines
            and now >= self._grace_ends
            and not self.may_be_cut_off(now)
        )
        return [
            node_id
            for node_id, deadline in self._deadlines.items()
            if now >= deadline or (out_of_grace and node_id == self._predecessor)
        ]

    def may_be_cut_off(self, now: float) -> bool:
        """Whether most live nodes are unheard, so that a coordinator among them might do better."""
        unheard = sum(
            node_id != self._own_node and now - self._last_heard(node_id) > RECENT_SECONDS
            for node_id in self._deadlines
        )
        return 2 * unheard > len(self._deadlines)

    def outlasts(self, claimant: NodeIdentity, now: float) -> bool:
        """Whether the node whose id another data folder claims has been heard well after that.

        A heartbeat just after the claim may be the last of a node whose disk was then replaced.
        """
        claimed_at = self._claimed_at.setdefault(claimant, now)
        if len(self._claimed_at) > _MAX_CLAIMS:
            del self._claimed_at[next(iter(self._claimed_at))]
        return self._last_heard(claimant.node_id) > claimed_at + RECENT_SECONDS

    def _last_heard(self, node_id: int) -> float:
        return self._heard_at.get(node_id, -math.inf)
