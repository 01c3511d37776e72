"""Keeps the faults within what mq promises to survive.

The promise: no committed record is lost while fewer than `min.insync.replicas` replicas of its
partition are harmed at one time. A replica is harmed when it loses bytes that it may have reported
to its leader, or its disk damages or refuses them. It is whole again once the damage is gone,
the store has heard of any restart, and it is either back in the ISR or counted on for nothing.

Every ISR that meets the minimum then has a member with all the records. Besides, every replica
may be damaged at once if no two are in the same batch and nothing else harms them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from mq.protocol.metadata import PartitionId
from tests.simulation.shape import LEDGER

_INTERNAL_MIN_ISR = 2


@dataclass(frozen=True)
class _Harm:
    partition_id: PartitionId
    node_id: int
    needs_start: int
    """The first of the node's starts, counted from 0, that the store must have heard of."""

    lingers: Callable[[], bool]


class Losses:
    def __init__(self, world):
        self._world = world
        self._watcher = world.watcher
        self._harms = []
        self._past_harms = []

    def held_by(self, node):
        partitions = self._watcher.view.partitions.values()
        return [partition for partition in partitions if node.id in partition.replicas]

    def unsynced_on(self, node):
        """The partitions that a power cut would harm.

        By default there are none, as a replica reports only what it has synced. Under any
        setting that goes for transactions, and for the coordinator's own topics.
        """
        if self._world.shape.flush_messages is None:
            return []
        return [
            partition
            for partition in self.held_by(node)
            if not self._is_always_synced(self._watcher.view.topics[partition.id.topic_id])
            and (log := self._watcher.log_of(partition, node.id))
            and log.synced_offset < log.end_offset
        ]

    def has_harm_in(self, partition):
        self._retire_harms()
        return any(harm.partition_id == partition.id for harm in self._harms)

    def can_bear(self, node, partitions):
        self._retire_harms()
        for partition in partitions:
            harmed = {harm.node_id for harm in self._harms if harm.partition_id == partition.id}
            if len(harmed | {node.id}) >= self._min_isr(partition):
                return False
        return True

    def note_loss(self, node, partitions):
        """The node has stopped, or soon will, and these replicas may come back shorter."""
        for partition in partitions:
            self._harms.append(_Harm(partition.id, node.id, len(node.starts), lambda: False))
            self._watcher.forget(partition.id, node.id)

    def note_damage(self, node, partition, lingers):
        self._harms.append(_Harm(partition.id, node.id, 0, lingers))

    def has_harmed(self, node_id):
        return any(harm.node_id == node_id for harm in self._harms + self._past_harms)

    def is_damaged(self, partition_id, node_id):
        return any(harm.lingers() for harm in self._of(partition_id, node_id))

    def is_unreported(self, partition_id, node_id):
        """Whether the replica has lost records, and the coordinator cannot know that yet."""
        return any(self._is_unreported(harm) for harm in self._of(partition_id, node_id))

    def _retire_harms(self):
        for harm in list(filter(self._is_over, self._harms)):
            self._harms.remove(harm)
            self._past_harms.append(harm)

    def _is_always_synced(self, topic):
        return topic.internal or topic.name == LEDGER

    def _min_isr(self, partition):
        lowest = self._world.shape.min_isr
        is_internal = self._watcher.view.topics[partition.id.topic_id].internal
        return min(lowest, _INTERNAL_MIN_ISR) if is_internal else lowest

    def _of(self, partition_id, node_id):
        return [h for h in self._harms if (h.partition_id, h.node_id) == (partition_id, node_id)]

    def _is_unreported(self, harm):
        registration = self._watcher.state.registrations.get(harm.node_id)
        starts = self._world.nodes[harm.node_id].starts
        return registration is not None and starts.index(registration.identity) < harm.needs_start

    def _is_over(self, harm):
        if harm.lingers() or self._is_unreported(harm):
            return False
        partition = self._watcher.view.partitions[harm.partition_id]
        if harm.node_id in partition.isr:
            return self._watcher.holds_all(partition, harm.node_id)
        return harm.node_id not in partition.eligible + partition.last_full_isr
