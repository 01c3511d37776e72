"""Decisions that are not stored yet: a layer over the state, which becomes one entry."""

from logging import INFO

from msgspec.structs import replace

from mq.coordinator.cluster import elections
from mq.coordinator.cluster.state import (
    REMEMBERED_LOSSES,
    ClusterState,
    MetadataEntry,
    PartitionNotes,
    Registration,
    Removal,
)
from mq.coordinator.effects import LogLine
from mq.protocol.control import Election, PossibleLoss
from mq.protocol.metadata import MetadataDelta, Partition, PartitionId, Topic
from mq.protocol.principals import Principal


class Draft:
    def __init__(self, state: ClusterState, timestamp_ms: int) -> None:
        self.state = state
        self.nodes = dict(state.view.nodes)
        self.registrations = dict(state.registrations)
        self.topics: dict[int, Topic] = {}
        self.deleted_topics: list[int] = []
        self.principals: list[Principal] = []
        self.plan = state.plan
        self.removals: list[Removal] = []
        self.unsettled: dict[PartitionId, None] = {}
        """The partitions to look at again, for an election or the end of a move."""

        self.lines: list[LogLine] = []
        """For the log, once the draft is stored."""

        self._partitions: dict[PartitionId, Partition] = {}
        self._notes: dict[PartitionId, PartitionNotes] = {}
        self._losses: list[PossibleLoss] = []
        self._acknowledged_ms: int | None = None
        self.timestamp_ms = timestamp_ms

    def live_nodes(self) -> set[int]:
        return {node.id for node in self.nodes.values() if node.alive}

    def topic(self, topic_id: int) -> Topic:
        return self.topics.get(topic_id) or self.state.view.topics[topic_id]

    def partition(self, partition_id: PartitionId) -> Partition:
        return self._partitions.get(partition_id) or self.state.view.partitions[partition_id]

    def partitions_on(self, node_id: int) -> list[Partition]:
        """Those that the stored state has there."""
        return [self.partition(held) for held in self.state.loads[node_id].partitions]

    def notes(self, partition_id: PartitionId) -> PartitionNotes:
        written = self._notes.get(partition_id) or self.state.notes.get(partition_id)
        return written or PartitionNotes(partition_id)

    def destination(self, partition_id: PartitionId) -> tuple[int, ...]:
        """Its replicas, once any move that is under way has ended."""
        return self.notes(partition_id).target or self.partition(partition_id).replicas

    def put(self, partition: Partition) -> None:
        """Store the partition under its next version, even if nothing else differs."""
        stored = self.state.view.partitions.get(partition.id)
        version = stored.version + 1 if stored else 1
        self._partitions[partition.id] = replace(partition, version=version)
        self.unsettled[partition.id] = None

    def update(self, partition: Partition) -> None:
        """Store the partition if it differs."""
        if partition != self.partition(partition.id):
            self.put(partition)
        self.unsettled[partition.id] = None

    def elect_better_leader(self, partition_id: PartitionId) -> None:
        """Hand the partition to its preferred leader, or away from an unfit node, if possible."""
        partition = self.partition(partition_id)
        if (successor := elections.better_leader(partition, self.nodes)) is not None:
            self.put(elections.led_by(partition, successor))

    def put_notes(self, notes: PartitionNotes) -> None:
        if notes != self.notes(notes.id):
            self._notes[notes.id] = notes

    def put_registration(self, registration: Registration) -> None:
        self.registrations[registration.identity.node_id] = registration

    def log(self, level: int, text: str) -> None:
        self.lines.append(LogLine(level, text))

    def report_loss(self, partition: PartitionId, leader: int, cause: str) -> Election:
        election = Election(self.topic(partition.topic_id).name, partition.number, leader)
        # Later than all that an operator can have seen, even by a predecessor's clock.
        latest_ms = self.state.losses[-1].timestamp_ms if self.state.losses else -1
        self._losses.append(PossibleLoss(election, max(self.timestamp_ms, latest_ms + 1), cause))
        return election

    def acknowledge_losses(self, through_ms: int) -> None:
        covered = (loss for loss in self.state.losses if loss.timestamp_ms <= through_ms)
        if count := sum(not loss.acknowledged for loss in covered):
            self._acknowledged_ms = through_ms
            self.log(INFO, f"An operator has acknowledged possible losses: {count:,}")

    def entry(self) -> MetadataEntry | None:
        """What was decided, if anything."""
        state, view = self.state, self.state.view
        nothing = MetadataDelta(
            view.cluster_id,
            base=view.revision,
            revision=view.revision + 1,
            coordinator=view.coordinator,
            coordinator_epoch=view.coordinator_epoch,
            term_id=view.term_id,
        )
        change = replace(
            nothing,
            nodes=tuple(node for key, node in self.nodes.items() if node != view.nodes.get(key)),
            topics=tuple(self.topics.values()),
            partitions=tuple(self._partitions.values()),
            deleted_topics=tuple(self.deleted_topics),
            principals=tuple(self.principals),
            removed_nodes=tuple(sorted(view.nodes.keys() - self.nodes.keys())),
        )
        registrations = tuple(
            new for key, new in self.registrations.items() if new != state.registrations.get(key)
        )
        losses = tuple(self._losses[-REMEMBERED_LOSSES:])
        plan = None if self.plan == state.plan else self.plan
        notes, removals = tuple(self._notes.values()), tuple(self.removals)
        entry = MetadataEntry(change, registrations, notes, losses, plan=plan, removals=removals)
        entry = replace(entry, acknowledged_ms=self._acknowledged_ms)
        return None if entry == MetadataEntry(nothing) else entry
