"""Throttles the copying of partitions to a move's new replicas, and reports its progress.

A throttle is for a whole node, whose shards and peers share no memory. They all have the metadata,
though, so each gives a new replica an equal share: of what its leader's node may send, or of what
its own node may receive, whichever is less.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass

from mq.protocol.metadata import MetadataDelta, PartitionId
from mq.protocol.replication import CopyProgress
from mq.replica.context import ShardContext
from mq.replica.leader import Leader
from mq.replica.partition import HostedReplicas

logger = logging.getLogger(__name__)

BURST_SECONDS = 0.5
"""A new replica may save up this much of its share, which bridges late ticks."""

REPORT_SECONDS = 0.5
LAG_CHECK_SECONDS = 3.0
"""A new replica that has gained nothing on the writers in this long is outpaced."""


@dataclass(slots=True)
class _NewReplica:
    credited_at: float
    checked_at: float
    lag_at_check: float = math.inf
    end_at_check: int = 0
    credit_bytes: float = 0.0
    """Below zero after a batch larger than the credit, as batches are whole."""

    was_throttled: bool = False
    outpaced: bool = False
    throttled: bool = False


class ReplicationThrottle:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._moving: dict[PartitionId, None] = {}
        """The partitions with a new replica to fill, in the whole cluster."""

        self._received: Counter[int] = Counter()
        self._new_replicas: dict[tuple[PartitionId, int], _NewReplica] = {}
        """Those that this node fills, by partition and node id."""

        self._report_at = 0.0

    @property
    def is_active(self) -> bool:
        return bool(self._new_replicas)

    def apply(self, change: MetadataDelta) -> None:
        """Find the new replicas, after the view has taken in the change."""
        view, now = self._context.view, self._context.clock.monotonic()
        concerned = self._moving | {each.id: None for each in change.partitions if each.newcomers}
        states = [s for each in concerned if (s := view.partitions.get(each)) and s.newcomers]
        self._moving = {state.id: None for state in states}
        copying = [(s, n) for s in states for n in s.catching_up if view.nodes[n].alive]
        self._received = Counter(node_id for _, node_id in copying)
        ours = [(s.id, node_id) for s, node_id in copying if s.leader == self._context.me.node]
        self._new_replicas = {
            key: self._new_replicas.get(key) or _NewReplica(now, now) for key in ours
        }

    def allowance_bytes(self, leader: Leader, node_id: int, now: float) -> int | None:
        """What a follower may be sent now, or `None` if there is no limit.

        Nothing that producers wait for is held back: a replica that is in the ISR or proposed for
        it, and one that an ISR below the minimum needs.
        """
        state = leader.state
        if (
            state.throttle is None
            or (replica := self._new_replicas.get((state.id, node_id))) is None
        ):
            return None
        if node_id in leader.awaited or not leader.meets_min_isr:
            return None
        share = state.throttle / max(len(self._new_replicas), self._received[node_id])
        earned = share * (now - replica.credited_at)
        replica.credit_bytes = min(replica.credit_bytes + earned, max(share * BURST_SECONDS, 1))
        replica.credited_at = now
        replica.was_throttled |= replica.credit_bytes < 1
        return max(int(replica.credit_bytes), 0)

    def charge(self, partition: PartitionId, node_id: int, sent_bytes: int) -> None:
        """Count what was sent under an allowance."""
        if replica := self._new_replicas.get((partition, node_id)):
            replica.credit_bytes -= sent_bytes

    def tick(self, now: float) -> None:
        if now < self._report_at:
            return
        self._report_at = now + REPORT_SECONDS
        for partition in dict.fromkeys(partition for partition, _ in self._new_replicas):
            if leader := self._replicas.leader(partition):
                self._context.effects.append(self._progress(leader, now))

    def _progress(self, leader: Leader, now: float) -> CopyProgress:
        """Bytes are estimated from offsets, as if all records were of one size."""
        state, log = leader.state, leader.log
        records, copied_bytes, outpaced = log.end_offset - log.base_offset, 0, []
        for node_id in state.newcomers:
            lag = log.end_offset - max(leader.end_offset_of(node_id), log.base_offset)
            copied_bytes += log.size_bytes * (records - lag) // max(records, 1)
            if replica := self._new_replicas.get((state.id, node_id)):
                self._check_lag(replica, leader, lag, now)
                outpaced += [replica] * replica.outpaced
        copy_bytes = log.size_bytes * len(state.newcomers)
        throttled = any(replica.throttled for replica in outpaced)
        return CopyProgress(state.id, copy_bytes, copied_bytes, bool(outpaced), throttled)

    def _check_lag(self, replica: _NewReplica, leader: Leader, lag: int, now: float) -> None:
        if now < replica.checked_at + LAG_CHECK_SECONDS and replica.lag_at_check < math.inf:
            return
        end_offset = leader.log.end_offset
        # Without writes, a throttled replica only waits out a large batch.
        is_excused = replica.was_throttled and end_offset == replica.end_at_check
        outpaced = lag >= max(replica.lag_at_check, 1) and not is_excused
        if outpaced and not replica.outpaced:
            name = self._context.view.name_of(leader.state.id)
            logger.warning("The copy of %s to a new replica gains no ground", name)
        replica.outpaced, replica.throttled, replica.was_throttled = (
            outpaced,
            replica.was_throttled,
            False,
        )
        replica.checked_at, replica.lag_at_check, replica.end_at_check = now, lag, end_offset
