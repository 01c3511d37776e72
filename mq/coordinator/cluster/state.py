"""The stored state of a cluster, and the entries that alone change it."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mq.protocol.control import PossibleLoss
from mq.protocol.membership import NodeIdentity
from mq.protocol.metadata import MetadataDelta, Partition, PartitionId
from mq.protocol.moves import Goal, PlanState
from mq.protocol.view import View

REMEMBERED_LOSSES = 1000
REMEMBERED_TERMS = 1000
REMEMBERED_REMOVALS = 10_000

UNKNOWN_FOLDER = ""
"""The folder id of a node that was missing when the store was rebuilt, until it is back."""


class TermStart(NamedTuple):
    revision: int
    term_id: int


class Registration(Struct, frozen=True, omit_defaults=True):
    """What only the coordinator knows about a node."""

    identity: NodeIdentity
    left: bool = False
    """It asked to leave, so no heartbeat revives it in this epoch."""

    replaced: NodeIdentity | None = None
    """The last start on the data folder that this one took over from."""

    inventory_revision: int | None = None
    """From a rebuild until the node is back: the latest that its inventory had seen."""

    expects_peers: bool | None = None
    """`None` in a store that release 0.1.0 or a rebuild made. Such a cluster is not new."""

    settled_revision: int = 0
    """As in its `Register`."""


class Removal(Struct, frozen=True):
    """A data folder of a node that was removed. It may never join again."""

    folder_id: str
    node_id: int
    node_epoch: int
    """The last. A new node that takes the id counts on from there."""


class MovePlan(Struct, frozen=True, omit_defaults=True):
    """The latest rebalance, removal or change of replica count. Its moves are in
    `PartitionNotes`."""

    id: int
    goal: Goal
    moves: int
    throttle: int | None
    state: PlanState = PlanState.RUNNING
    cancelled: int = 0
    """The moves that were left when it was cancelled."""


class MoveState(Enum):
    """`moves/move.py` has the transitions."""

    IDLE = auto()
    WAITING = auto()
    MOVING = auto()


class PartitionNotes(Struct, frozen=True, omit_defaults=True):
    """What only the coordinator knows about a partition."""

    id: PartitionId
    target: tuple[int, ...] = ()
    """During a move, the replicas that it will end with."""

    planned: tuple[int, ...] = ()
    """The replicas that the running plan gives it. That move waits until this is the `target`."""

    emptied: tuple[int, ...] = ()
    """The members of `last_full_isr` that have since lost their copy."""

    rebooted: tuple[int, ...] = ()
    """Those that have since lost their page cache, where records are acknowledged from it."""

    offline: int | None = None
    """The last replica that may lead, from when it cannot use its log until its node restarts."""

    @property
    def move_state(self) -> MoveState:
        if self.planned and self.planned != self.target:
            return MoveState.WAITING
        return MoveState.MOVING if self.target else MoveState.IDLE


class MetadataEntry(Struct, frozen=True, omit_defaults=True):
    """Decisions that take effect together. Nodes see `change` alone."""

    change: MetadataDelta
    registrations: tuple[Registration, ...] = msgspec.field(default=(), name="members")
    notes: tuple[PartitionNotes, ...] = ()
    losses: tuple[PossibleLoss, ...] = ()
    terms: tuple[TermStart, ...] = ()
    plan: MovePlan | None = None
    removals: tuple[Removal, ...] = ()
    acknowledged_ms: int | None = None
    """The losses stored before this entry are acknowledged, up to this time."""


@dataclass
class NodeLoad:
    """The replicas on one node."""

    partitions: dict[PartitionId, None] = field(default_factory=dict)
    leader_slots: Counter[int] = field(default_factory=Counter)
    """Those of the partitions that prefer this node as their leader."""

    follower_slots: Counter[int] = field(default_factory=Counter)


class ClusterState:
    def __init__(self) -> None:
        self.view = View()
        self.registrations: dict[int, Registration] = {}
        self.notes: dict[PartitionId, PartitionNotes] = {}
        self.losses: deque[PossibleLoss] = deque(maxlen=REMEMBERED_LOSSES)
        self.terms: deque[TermStart] = deque(maxlen=REMEMBERED_TERMS)
        self.loads: defaultdict[int, NodeLoad] = defaultdict(NodeLoad)
        self.plan: MovePlan | None = None
        self.removals: dict[str, Removal] = {}
        """By folder id, the oldest first."""

        self.moving: dict[PartitionId, None] = {}
        """The partitions whose notes have a `target`."""

        self.planned: dict[PartitionId, None] = {}
        """Those whose notes have `planned` replicas."""

    @property
    def running_plan(self) -> MovePlan | None:
        return self.plan if self.plan and self.plan.state is PlanState.RUNNING else None

    def apply(self, entry: MetadataEntry) -> None:
        change = entry.change
        assert change.base is not None or not self.view.revision, "a snapshot comes only first"
        for topic_id in change.deleted_topics:
            if topic := self.view.topics.get(topic_id):
                for partition in self.view.partitions_of(topic):
                    self._unload(partition)
                    self._note(PartitionNotes(partition.id))
        for partition in change.partitions:
            old = self.view.partitions.get(partition.id)
            if old is None or old.replicas != partition.replicas:
                if old:
                    self._unload(old)
                self._load(partition)
        self.view.apply(change)
        self.registrations.update(
            (registration.identity.node_id, registration) for registration in entry.registrations
        )
        for notes in entry.notes:
            self._note(notes)
        for node_id in change.removed_nodes:
            del self.registrations[node_id]
        self.removals.update((removal.folder_id, removal) for removal in entry.removals)
        while len(self.removals) > REMEMBERED_REMOVALS:
            del self.removals[next(iter(self.removals))]
        self.plan = entry.plan or self.plan
        if (through_ms := entry.acknowledged_ms) is not None:
            marked = [
                replace(loss, acknowledged=True) if loss.timestamp_ms <= through_ms else loss
                for loss in self.losses
            ]
            self.losses = deque(marked, maxlen=REMEMBERED_LOSSES)
        self.losses.extend(entry.losses)
        self.terms.extend(entry.terms)

    def has_forked_from(self, revision: int, term_id: int) -> bool:
        """Whether this history has another revision of that number, as far as it remembers."""
        ours = next((term for term in reversed(self.terms) if term.revision <= revision), None)
        return ours is not None and ours.term_id != term_id

    def snapshot(self) -> MetadataEntry:
        return MetadataEntry(
            self.view.snapshot(),
            tuple(self.registrations.values()),
            tuple(self.notes.values()),
            tuple(self.losses),
            tuple(self.terms),
            self.plan,
            tuple(self.removals.values()),
        )

    def _note(self, notes: PartitionNotes) -> None:
        if notes != PartitionNotes(notes.id):
            self.notes[notes.id] = notes
        else:
            self.notes.pop(notes.id, None)
        for index, replicas in ((self.moving, notes.target), (self.planned, notes.planned)):
            if replicas:
                index[notes.id] = None
            else:
                index.pop(notes.id, None)

    def _load(self, partition: Partition) -> None:
        for rank, node_id in enumerate(partition.replicas):
            load = self.loads[node_id]
            load.partitions[partition.id] = None
            slots, slot = load.follower_slots if rank else load.leader_slots, partition.slots[rank]
            slots[slot] = slots.get(slot, 0) + 1

    def _unload(self, partition: Partition) -> None:
        for rank, node_id in enumerate(partition.replicas):
            load = self.loads[node_id]
            del load.partitions[partition.id]
            slots, slot = load.follower_slots if rank else load.leader_slots, partition.slots[rank]
            slots[slot] -= 1
            if not slots[slot]:
                slots.pop(slot)
