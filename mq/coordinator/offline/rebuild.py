"""Makes a cluster's state from the inventories of its nodes. There is no I/O here.

Every node comes out dead, and every partition without a leader. The copies that may lead stand as
its last full ISR, so the election is the one that follows any crash of a whole cluster, and goes by
what the logs hold when the nodes start.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from mq.coordinator.cluster import isr
from mq.coordinator.cluster.placement import SlotAllocator
from mq.coordinator.cluster.state import (
    REMEMBERED_LOSSES,
    UNKNOWN_FOLDER,
    ClusterState,
    MetadataEntry,
    PartitionNotes,
    Registration,
    TermStart,
)
from mq.coordinator.offline import candidates
from mq.coordinator.offline.inventory import Inventory, ReplicaInventory
from mq.coordinator.store.metadata_log import FORMAT, Head, LeaseHolder, chunk_key, encode_entry
from mq.protocol.control import Election, PossibleLoss
from mq.protocol.errors import Error
from mq.protocol.membership import NodeIdentity
from mq.protocol.metadata import MetadataDelta, Partition, PartitionId, ReplicaLabel, Topic
from mq.protocol.view import REMEMBERED_DELETIONS

REVISION_LEAP = 1_000_000
EPOCH_LEAP = 10_000
"""Disks show only what was written to them. Clients and missing nodes may have seen more."""


@dataclass
class Rebuilt:
    entry: MetadataEntry
    missing_nodes: list[int]
    losses: list[str] = field(default_factory=list)
    """Where acknowledged records may be gone."""

    remarks: list[str] = field(default_factory=list)

    def contents(self) -> tuple[Head, dict[str, bytes]]:
        """What the store must hold."""
        change, chunks = self.entry.change, encode_entry(self.entry)
        node = change.nodes[0]
        holder = LeaseHolder(node.id, "", node.coordinator_address)
        head = Head(FORMAT, change.cluster_id, holder, change.coordinator_epoch, released=True)
        head = replace(head, revision=change.revision, end=len(chunks))
        return head, {chunk_key(number): chunk for number, chunk in enumerate(chunks)}


def rebuild(inventories: Sequence[Inventory], now_ms: int, random: Random) -> Rebuilt:
    _check_one_cluster(inventories)
    return _Builder(inventories, now_ms).build(random)


def _check_one_cluster(inventories: Sequence[Inventory]) -> None:
    first = inventories[0]
    for other in inventories:
        if other.cluster_id != first.cluster_id:
            raise Error(
                f"Node {first.node_id} belongs to cluster {first.cluster_id}, and node "
                f"{other.node_id} to {other.cluster_id}. Leave out the one that is foreign."
            )
    node_id, count = Counter(each.node_id for each in inventories).most_common(1)[0]
    if count > 1:
        revisions = ", ".join(str(each.revision) for each in inventories if each.node_id == node_id)
        raise Error(
            f"Node {node_id} is given {count} times, as of revisions {revisions}. "
            "Give only the data folder that it will start on."
        )


def _highest_epoch(inventories: Sequence[Inventory]) -> int:
    reaches = (copy.reach for each in inventories for copy in each.copies if copy.reach)
    of_leaders = [reach.epochs[-1].epoch for reach in reaches if reach.epochs]
    labels = (copy.label for each in inventories for copy in each.copies if copy.label)
    of_leaders += [label.topic.growths[-1].leader_epoch for label in labels if label.topic.growths]
    return max(of_leaders + [each.coordinator_epoch for each in inventories])


class _Builder:
    def __init__(self, inventories: Sequence[Inventory], now_ms: int) -> None:
        self._now_ms = now_ms
        self._given = {each.node_id: each for each in sorted(inventories, key=lambda i: i.revision)}
        self._latest = list(self._given.values())[-1]
        self._deleted = {id: None for each in self._given.values() for id in each.deleted_topics}
        self._losses: list[str] = []
        self._remarks: list[str] = []
        self._stored_losses: list[PossibleLoss] = []
        self._notes: list[PartitionNotes] = []
        self._slots = SlotAllocator(ClusterState())
        self._copies: dict[PartitionId, dict[int, ReplicaInventory]] = defaultdict(dict)
        self._labels: dict[PartitionId, ReplicaLabel] = {}
        """The latest of each partition."""

        for inventory in self._given.values():
            self._take_in(inventory)
        self._known = {node.id: node for each in self._given.values() for node in each.nodes}
        current = {node.id for node in self._latest.nodes}
        self._remarks += [
            f"Node {id} has been removed from the cluster, so its folder does not count."
            for id in sorted(self._given.keys() - current)
        ]
        self._nodes = [self._known[id] for id in sorted(current)]
        self._missing = sorted(current - self._given.keys())
        self._current = current
        self._epoch = _highest_epoch(inventories) + EPOCH_LEAP
        """The coordinator's and every partition's. Nodes remember the coordinator's, so a later
        rebuild leaps over these leader epochs too, even if no batch that it finds has them."""

    def build(self, random: Random) -> Rebuilt:
        seen = [self._latest.revision, *(label.revision for label in self._labels.values())]
        revision, term_id = max(seen) + REVISION_LEAP, random.getrandbits(53)
        topics = self._topics()
        partitions = [each for topic in topics for each in self._partitions_of(topic)]
        # Each node epoch took a revision, so none was as high as this.
        nodes = tuple(
            replace(node, epoch=revision, alive=False, removing=False) for node in self._nodes
        )
        change = MetadataDelta(
            self._latest.cluster_id,
            base=None,
            revision=revision,
            coordinator=nodes[0].id,
            coordinator_epoch=self._epoch,
            nodes=nodes,
            topics=tuple(topics),
            partitions=tuple(partitions),
            deleted_topics=tuple(self._deleted)[-REMEMBERED_DELETIONS:],
            term_id=term_id,
        )
        entry = MetadataEntry(
            change,
            registrations=tuple(self._registration(node.id) for node in nodes),
            notes=tuple(self._notes),
            losses=tuple(self._stored_losses[-REMEMBERED_LOSSES:]),
            terms=(TermStart(revision, term_id),),
        )
        return Rebuilt(entry, self._missing, self._losses, self._remarks)

    def _take_in(self, inventory: Inventory) -> None:
        foreign, deleted = 0, set()
        for copy in inventory.copies:
            label = copy.label
            if label and (label.cluster_id, label.topic.id, label.number) != (
                inventory.cluster_id,
                *copy.id,
            ):
                foreign += 1
            elif copy.id.topic_id in self._deleted:
                deleted.add(label.topic.name if label else str(copy.id.topic_id))
            else:
                self._copies[copy.id][inventory.node_id] = copy
                if label and label.revision >= self._labels.get(copy.id, label).revision:
                    self._labels[copy.id] = label
        node = f"Node {inventory.node_id}"
        if foreign:
            self._remarks.append(
                f"{node} has folders that were copied from another cluster or partition, "
                f"{foreign} in all. They do not count."
            )
        self._remarks += [
            f"{node} still has files of a deleted topic {name!r}, and will erase them."
            for name in sorted(deleted)
        ]

    def _registration(self, node_id: int) -> Registration:
        if (given := self._given.get(node_id)) is None:
            return Registration(NodeIdentity(node_id, UNKNOWN_FOLDER, 0), left=True)
        identity = NodeIdentity(node_id, given.folder_id, given.incarnation)
        return Registration(identity, left=True, inventory_revision=given.revision)

    def _topics(self) -> list[Topic]:
        by_id = {
            label.topic.id: label
            for label in sorted(self._labels.values(), key=lambda label: label.revision)
        }
        by_name: dict[str, Topic] = {}
        for label in sorted(by_id.values(), key=lambda label: -label.revision):
            if by_name.setdefault(label.topic.name, label.topic) is not label.topic:
                self._remarks.append(
                    f"Topic {label.topic.name!r} was deleted and made again. The older one is left "
                    f"out, and its folders, {label.topic.id}-*, stay until you delete them."
                )
        labels = (copy.label for held in self._copies.values() for copy in held.values())
        disputed = {
            each.topic.id for each in labels if each and each.topic != by_id[each.topic.id].topic
        }
        self._remarks += [
            f"The labels of {name!r} differ in settings or partitions. The latest count."
            for name, topic in by_name.items()
            if topic.id in disputed
        ]
        self._losses += [
            f"No label of the folders {id}-* can be read, so their topic is left out."
            for id in sorted({id.topic_id for id in self._copies} - by_id.keys())
        ]
        return sorted(by_name.values(), key=lambda topic: topic.name)

    def _partitions_of(self, topic: Topic) -> list[Partition]:
        ids = [PartitionId(topic.id, number) for number in range(topic.partition_count)]
        labels = [self._labels[id] for id in ids if id in self._labels]
        usual = min(labels, key=lambda label: len(label.replicas))
        if larger := sum(len(label.replicas) > len(usual.replicas) for label in labels):
            self._remarks.append(
                f"{larger} of the partitions of {topic.name!r} were being moved. They keep both "
                "the old replicas and the new."
            )
        return [self._partition(topic, id, usual) for id in ids]

    def _partition(self, topic: Topic, id: PartitionId, usual: ReplicaLabel) -> Partition:
        held, label = self._copies.get(id, {}), self._labels.get(id)
        # A node erases what it is no replica of, so all that may hold an unlabelled copy count.
        choices = label.replicas if label else (), (*held, *self._missing), usual.replicas
        replicas = next(
            (kept for nodes in choices if (kept := tuple(n for n in nodes if n in self._current))),
            (self._nodes[0].id,),
        )
        default = isr.min_isr_for(topic.config, len(replicas))
        min_isr = label.min_isr if label and label.topic.config == topic.config else default
        if min_isr != default:  # A default rises only once the newcomers of a move have joined.
            self._notes.append(PartitionNotes(id, target=replicas))
        copies = {node_id: held[node_id] for node_id in replicas if node_id in held}
        promised = min(min_isr, label.min_isr) if label else 1
        chosen = self._candidates(topic, id.number, replicas, copies, promised)
        readable = {node_id: copy.reach for node_id, copy in copies.items() if copy.reach}
        return Partition(
            id,
            version=1,
            replicas=replicas,
            slots=tuple(self._slots.take(n, preferred=n == replicas[0]) for n in replicas),
            leader=None,
            leader_epoch=self._epoch,
            isr=(),
            min_isr=min_isr,
            last_full_isr=chosen,
            deletion=candidates.deletion(readable, chosen[0]) if readable else None,
        )

    def _candidates(
        self,
        topic: Topic,
        number: int,
        replicas: tuple[int, ...],
        copies: dict[int, ReplicaInventory],
        min_isr: int,
    ) -> tuple[int, ...]:
        readable = {node_id: copy.reach for node_id, copy in copies.items() if copy.reach}
        unknown = [n for n in replicas if n not in readable or copies[n].is_partial]
        if not readable:
            self._losses.append(
                f"{topic.name}/{number} has no copy that opens. It waits for "
                f"{_named(replicas)}, and is empty unless one of them has it."
            )
            return replicas
        chosen = candidates.choose(readable, len(unknown), min_isr)
        causes = [
            f"node {node_id} has other records at offsets {lost[0]} to {lost[-1]}, and drops them"
            for node_id, lost in chosen.dropped.items()
        ]
        if len(unknown) >= min_isr:
            causes.append(f"records may have reached only {_named(unknown)}, with no whole copy")
        for cause in causes:
            self._losses.append(f"{topic.name}/{number}: {cause}.")
            election = Election(topic.name, number, chosen.nodes[0])
            cause = f"when the store was rebuilt, {cause}"
            self._stored_losses.append(PossibleLoss(election, self._now_ms, cause))
        return chosen.nodes


def _named(node_ids: Sequence[int]) -> str:
    return f"node{'s' if len(node_ids) > 1 else ''} {', '.join(map(str, node_ids))}"
