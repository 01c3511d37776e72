"""Applies the rules of `isr.py` and `elections.py` to a draft, and to what shards report."""

from collections.abc import Mapping
from logging import WARNING
from typing import NamedTuple

from msgspec.structs import replace

from mq.coordinator.cluster import elections, isr, log_lines
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.moves import move
from mq.protocol.control import Election
from mq.protocol.metadata import Deletion, MetadataDelta, Node, Partition, PartitionId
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
    """What shards have reported and the coordinator has yet to act on. None of it is stored.

    It keeps only the latest report of each kind from each replica, so the cluster's size bounds it.
    """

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


def apply_reports(draft: Draft, reports: ShardReports) -> None:
    """Act on what shards have reported since the last draft."""
    faults = []
    for node_id, node_epoch, report in reports.take_pending():
        if node_id not in draft.nodes or node_epoch != draft.nodes[node_id].epoch:
            continue
        partition = draft.partition(report.partition)
        if isinstance(report, ProposeIsr):
            if isr.is_current(report, partition):
                accepted = isr.is_acceptable(report, node_id, partition, draft.nodes)
                draft.put(isr.after_proposal(partition, report) if accepted else partition)
        elif isinstance(report, LostTail):
            if report.leader_epoch == partition.leader_epoch:
                fate = f"drops offsets {report.first_offset} to {report.end_offset - 1}"
                _lose_early_acks(draft, partition.id, node_id, fate)
        elif isinstance(report, RecordsDeleted):
            _store_deletion(draft, partition, node_id, report)
        elif _act_on_fault(draft, partition, node_id, report):
            name = draft.state.view.name_of(partition.id)
            faults.append(f"Node {node_id}'s replica of {name} failed: {report.cause[:300]!r}")
    draft.lines += log_lines.summarized(WARNING, faults, str, "replicas have failed")
    draft.unsettled.update(dict.fromkeys(reports.take_partitions_with_new_ends()))


def note_emptied(draft: Draft, partition_id: PartitionId, node_id: int) -> None:
    _lose_early_acks(draft, partition_id, node_id, "has lost its copy")
    notes = draft.notes(partition_id)
    if node_id in draft.partition(partition_id).last_full_isr and node_id not in notes.emptied:
        draft.put_notes(replace(notes, emptied=(*notes.emptied, node_id)))


def note_rebooted(draft: Draft, partition_id: PartitionId, node_id: int) -> None:
    if draft.topic(partition_id.topic_id).config.flush_messages == 1:
        return
    _lose_early_acks(draft, partition_id, node_id, "has lost power")
    notes = draft.notes(partition_id)
    if node_id in draft.partition(partition_id).last_full_isr and node_id not in notes.rebooted:
        draft.put_notes(replace(notes, rebooted=(*notes.rebooted, node_id)))


def note_restarted(draft: Draft, partition_id: PartitionId, node_id: int) -> None:
    if (notes := draft.notes(partition_id)).offline == node_id:
        draft.put_notes(replace(notes, offline=None))


def usable_replicas(draft: Draft, partition: Partition) -> list[int]:
    offline = draft.notes(partition.id).offline
    return [each for each in partition.replicas if draft.nodes[each].alive and each != offline]


def settle(draft: Draft, reports: ShardReports) -> None:
    """Hold the elections, and end the moves, that the draft has made possible."""
    unfit = {node.id for node in draft.nodes.values() if any(elections.unfitness(node))}
    for partition_id in list(draft.unsettled):
        partition = draft.partition(partition_id)
        if partition.leader is None:
            _elect(draft, partition, reports)
        notes = draft.notes(partition_id)
        if notes.target:
            move.end_if_ready(draft, draft.partition(partition_id), notes.target)
        for node_id in partition.early_acks:
            if node_id not in draft.partition(partition_id).replicas:
                _lose_early_acks(draft, partition_id, node_id, "is no longer a replica")
        if unfit and draft.partition(partition_id).leader in unfit:
            draft.elect_better_leader(partition_id)
        if notes.offline is not None and draft.partition(partition_id).leader is not None:
            draft.put_notes(replace(draft.notes(partition_id), offline=None))
        if notes.emptied or notes.rebooted:
            _forget_refilled(draft, draft.partition(partition_id))
    draft.unsettled.clear()


def elect_accepting_loss(
    draft: Draft, partition: Partition, reports: ShardReports, cause: str
) -> Election | None:
    """Elect the furthest live replica, provided that there is one and all have reported."""
    ends = reports.log_ends(partition, draft.nodes)
    live = usable_replicas(draft, partition)
    if not live or any(node_id not in ends for node_id in live):
        return None
    leader = elections.furthest(live, ends, live, draft.notes(partition.id).emptied)
    draft.put(elections.led_despite_loss(_cut(draft, partition, ends[leader]), leader))
    return draft.report_loss(partition.id, leader, cause)


def _store_deletion(
    draft: Draft, partition: Partition, node_id: int, report: RecordsDeleted
) -> None:
    new, old = Deletion(report.below, report.leader_epoch), partition.deletion
    is_late = old and old.leader_epoch == new.leader_epoch and old.offset >= new.offset
    if (node_id, report.leader_epoch) == (partition.leader, partition.leader_epoch) and not is_late:
        draft.put(replace(partition, deletion=new))


def _lose_early_acks(draft: Draft, partition_id: PartitionId, node_id: int, fate: str) -> None:
    partition = draft.partition(partition_id)
    if node_id in partition.early_acks:
        others = tuple(each for each in partition.early_acks if each != node_id)
        draft.put(replace(partition, early_acks=others))
        cause = f"node {node_id} took writes with acks=1 as leader, and {fate}"
        leader = node_id if partition.leader is None else partition.leader
        draft.report_loss(partition_id, leader, cause)


def _act_on_fault(draft: Draft, partition: Partition, node_id: int, fault: ReplicaFault) -> bool:
    if fault.leader_epoch != partition.leader_epoch:
        return False
    if partition.has_successor(node_id):
        draft.put(isr.after_fault(partition, node_id))
        note_emptied(draft, partition.id, node_id)
        return True
    if fault.offline and partition.leader == node_id:
        # It stays eligible, so the partition waits: for a repair, or for the loss to be accepted.
        draft.put(isr.without(partition, (node_id,)))
        draft.put_notes(replace(draft.notes(partition.id), offline=node_id))
        return True
    return False


def _elect(draft: Draft, partition: Partition, reports: ShardReports) -> None:
    ends, notes = reports.log_ends(partition, draft.nodes), draft.notes(partition.id)
    if any(node_id == notes.offline and not end.damaged for node_id, end in ends.items()):
        draft.put_notes(replace(notes, offline=None))  # A peer has patched its log.
    live = usable_replicas(draft, partition)
    leader = elections.complete_replica(partition, live)
    if leader is not None:
        draft.put(elections.led_by(partition, leader))
        return
    for node_id, end in ends.items():
        # A node that died before it had made a new partition's folder has lost nothing.
        is_new = partition.created > draft.registrations[node_id].settled_revision
        if end.missing and not (is_new and end.end_offset == 0):
            note_emptied(draft, partition.id, node_id)
    any_heard = not ends.keys().isdisjoint(partition.last_full_isr)
    if any_heard and not elections.awaited(partition, ends):
        emptied = draft.notes(partition.id).emptied
        best = elections.furthest(partition.last_full_isr, ends, live, emptied)
        if best in live and _recover(draft, partition, best, reports):
            return
    if draft.topic(partition.id.topic_id).config.unclean_leader_election_enable:
        elect_accepting_loss(draft, partition, reports, "unclean.leader.election.enable is on")


def _recover(draft: Draft, partition: Partition, best: int, reports: ShardReports) -> bool:
    """All of the last full ISR have reported their logs, and this live one reaches furthest.

    False if the records may survive only in a log that does not open. Another leader would have it
    replaced, where an operator might repair it.
    """
    ends, notes = reports.log_ends(partition, draft.nodes), draft.notes(partition.id)
    intact = [n for n, end in ends.items() if not end.damaged and n not in notes.emptied]
    cause = f"node {best}, the best of the last full ISR, came back with {_harm(ends[best])}"
    damaged = [
        node_id for node_id in partition.last_full_isr if node_id in ends and ends[node_id].damaged
    ]
    if set(intact).isdisjoint(partition.last_full_isr):
        if damaged and len(partition.replicas) > 1:
            return False
        elect_accepting_loss(draft, partition, reports, cause)
        return True
    # It has all that an intact member has. An outsider may not, however high its epoch.
    if best not in intact or draft.topic(partition.id.topic_id).config.flush_messages != 1:
        partition = _cut(draft, partition, ends[best])
    draft.put(elections.led_by(partition, best))
    for node_id in damaged:
        note_emptied(draft, partition.id, node_id)
    if best not in intact:
        draft.report_loss(partition.id, best, cause)
    elif set(intact).intersection(partition.last_full_isr) <= set(notes.rebooted):
        cause = "every replica in sync lost power, and flush.messages lets records wait for a sync"
        draft.report_loss(partition.id, best, cause)
    return True


def _cut(draft: Draft, partition: Partition, end: LogEnd) -> Partition:
    return elections.with_cut(partition, end, draft.state.view.revision + 1)


def _harm(end: LogEnd) -> str:
    if end.damaged:
        return "a damaged log"
    if end.last_epoch is None:
        return "an empty disk, or without this partition's folder"
    return "a log that was repaired, or had not been copied again in full"


def _forget_refilled(draft: Draft, partition: Partition) -> None:
    notes = draft.notes(partition.id)
    lacking = set(partition.last_full_isr).difference(partition.isr)
    emptied = tuple(node_id for node_id in notes.emptied if node_id in lacking)
    rebooted = tuple(node_id for node_id in notes.rebooted if node_id in lacking)
    draft.put_notes(replace(notes, emptied=emptied, rebooted=rebooted))
