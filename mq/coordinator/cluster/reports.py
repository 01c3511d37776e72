"""What shards have reported and the coordinator has yet to act on. Nothing here is stored."""

from collections.abc import Mapping
from typing import NamedTuple

from mq.coordinator.cluster import elections
from mq.protocol.metadata import MetadataDelta, Node, Partition, PartitionId
from mq.protocol.replication import (
    CopyProgress,
    LogEnd,
    LostTail,
    ProposeIsr,
    RecordsDeleted,
    ReplicaFault,
    Report,
)
from mq.protocol.view import View


class ReplicaReport(NamedTuple):
    node_id: int
    node_epoch: int
    report: ProposeIsr | ReplicaFault | LostTail | RecordsDeleted


class ShardReports:
    """Keeps the latest of each kind from each replica, so the cluster's size bounds it."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._pending: dict[tuple[PartitionId, int, type], ReplicaReport] = {}
        self._ends: dict[PartitionId, dict[int, tuple[LogEnd, int]]] = {}
        self._with_new_ends: dict[PartitionId, None] = {}
        self.copies: dict[PartitionId, CopyProgress] = {}

    @property
    def has_pending(self) -> bool:
        return bool(self._pending or self._with_new_ends)

    def add(self, node: Node, report: Report) -> None:
        partition = self._view.partitions.get(report.partition)
        if partition is None or node.id not in partition.replicas:
            return
        if isinstance(report, CopyProgress):
            if partition.newcomers and node.id == partition.leader:
                self.copies[partition.id] = report
        elif not isinstance(report, LogEnd):
            pending = ReplicaReport(node.id, node.epoch, report)
            self._pending[partition.id, node.id, type(report)] = pending
        elif partition.leader is None and elections.still_holds(
            report, node.epoch, partition, node
        ):
            ends = self._ends.setdefault(partition.id, {})
            if ends.get(node.id) != (report, node.epoch):
                ends[node.id] = report, node.epoch
                self._with_new_ends[partition.id] = None

    def take_pending(self) -> list[ReplicaReport]:
        taken, self._pending = self._pending.values(), {}
        return [each for each in taken if each.report.partition in self._view.partitions]

    def take_partitions_with_new_ends(self) -> list[PartitionId]:
        taken, self._with_new_ends = self._with_new_ends, {}
        return [each for each in taken if each in self._view.partitions]

    def log_ends(self, partition: Partition, nodes: Mapping[int, Node]) -> elections.LogEnds:
        return {
            node_id: end
            for node_id, (end, node_epoch) in self._ends.get(partition.id, {}).items()
            if node_id in partition.replicas
            and elections.still_holds(end, node_epoch, partition, nodes[node_id])
        }

    def drop_obsolete(self, change: MetadataDelta) -> None:
        for partition in change.partitions:
            if partition.leader is not None:
                self._ends.pop(partition.id, None)
            if self.copies and not partition.newcomers:
                self.copies.pop(partition.id, None)
        if change.deleted_topics:
            known = self._view.partitions
            self._ends = {key: ends for key, ends in self._ends.items() if key in known}
            self.copies = {key: copy for key, copy in self.copies.items() if key in known}
