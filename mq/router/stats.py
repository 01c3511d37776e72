"""Counts unhealthy partitions as the metadata changes, so that a report need not visit them all."""

from collections import Counter
from typing import NamedTuple

from mq.protocol.metadata import MetadataDelta, Partition
from mq.protocol.stats import ClusterCounts
from mq.protocol.view import View


class _Condition(NamedTuple):
    offline: bool = False
    under_replicated: bool = False
    below_min_isr: bool = False


class ClusterCounter:
    def __init__(self, view: View) -> None:
        self._view = view
        self._conditions: Counter[_Condition] = Counter()
        self._elections = self._shrinks = self._expansions = 0

    def before_apply(self, change: MetadataDelta) -> None:
        """Call just before the view applies the change."""
        view, is_snapshot = self._view, change.base is None
        if is_snapshot:
            self._conditions.clear()
        else:
            for topic_id in view.topics.keys() & change.deleted_topics:
                deleted = view.partitions_of(view.topics[topic_id])
                self._conditions.subtract(map(_condition_of, deleted))
        for new in change.partitions:
            self._conditions[_condition_of(new)] += 1
            if old := view.partitions.get(new.id):
                self._conditions[_condition_of(old)] -= not is_snapshot
                self._elections += new.leader not in (None, old.leader)
                self._shrinks += not set(old.isr).issubset(new.isr)
                self._expansions += not set(new.isr).issubset(old.isr)

    def counts(self) -> ClusterCounts:
        nodes, conditions = self._view.nodes.values(), self._conditions.items()
        return ClusterCounts(
            nodes=len(nodes),
            dead_nodes=sum(not node.alive for node in nodes),
            partitions=len(self._view.partitions),
            offline=sum(n for condition, n in conditions if condition.offline),
            under_replicated=sum(n for condition, n in conditions if condition.under_replicated),
            below_min_isr=sum(n for condition, n in conditions if condition.below_min_isr),
            elections=self._elections,
            isr_shrinks=self._shrinks,
            isr_expansions=self._expansions,
            full_nodes=sum(node.alive and node.disk_full for node in nodes),
        )


def _condition_of(partition: Partition) -> _Condition:
    if partition.leader is None:
        return _Condition(offline=True)
    in_sync = len(partition.isr)
    expected = len(partition.replicas) - len(partition.catching_up)
    return _Condition(False, in_sync < expected, in_sync < partition.min_isr)
