"""Begins the running plan's moves, a few for each node at a time, and ends the plan.

All that it knows follows from the store, so a new coordinator goes on where the last one stopped.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from itertools import islice

from mq.coordinator.cluster import placement
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.state import ClusterState, MetadataEntry, PartitionNotes
from mq.coordinator.effects import Turn
from mq.coordinator.moves import plan as plan_module
from mq.coordinator.moves.move import IsDropping, added_by, begin, refusal
from mq.protocol.metadata import Partition, PartitionId

COPIES_PER_NODE = 4
"""A node receives this many new replicas at a time, and sends as many. They share the throttle."""

_LOOK_AHEAD = 32
"""The moves tried for one node in one pass. Those that cannot begin go to the back."""

_COPYLESS_PER_PASS = 500
_RETRY_SECONDS = 0.1


class MoveScheduler:
    def __init__(self, turn: Turn, state: ClusterState, is_dropping: IsDropping) -> None:
        self.due = -math.inf
        """When to call `decide`."""

        self._turn = turn
        self._state = state
        self._is_dropping = is_dropping
        self._queues: defaultdict[tuple[int, ...], OrderedDict[PartitionId, None]]
        self._queues = defaultdict(OrderedDict)
        """The moves that wait, by the first node that they add, if any. Some may be moot."""

        self._enqueue(state.notes.values())

    def follow(self, entry: MetadataEntry) -> None:
        """Call once the state has taken it in."""
        if self._state.running_plan:
            self._enqueue(entry.notes)
            self.due = -math.inf
        else:
            self._queues.clear()

    def decide(self, draft: Draft) -> None:
        plan = self._state.running_plan
        if plan is None:
            self.due = math.inf
            return
        self.due = self._turn.now + _RETRY_SECONDS
        traffic, slots = _Traffic(self._state), placement.SlotAllocator(self._state)
        for first_added, queue in list(self._queues.items()):
            if not self._can_take(first_added, traffic):
                continue
            for each in list(islice(queue, _LOOK_AHEAD if first_added else _COPYLESS_PER_PASS)):
                del queue[each]
                if not _waits(notes := draft.notes(each)):
                    continue
                partition = draft.partition(each)
                added = added_by(notes.planned, partition)
                if self._can_begin(partition, added, traffic):
                    begin(draft, partition, notes.planned, plan.throttle, slots)
                    traffic.add(partition, added)
                else:
                    queue[each] = None
            if not queue:
                del self._queues[first_added]
        plan_module.finish(draft, self._is_dropping)

    def _enqueue(self, written: Iterable[PartitionNotes]) -> None:
        for notes in filter(_waits, written):
            added = added_by(notes.planned, self._state.view.partitions[notes.id])
            self._queues[added[:1]][notes.id] = None

    def _can_begin(self, partition: Partition, added: tuple[int, ...], traffic: "_Traffic") -> bool:
        if not added:
            return True
        has_room = traffic.sent[partition.leader] < COPIES_PER_NODE
        return has_room and self._can_take(added, traffic)

    def _can_take(self, node_ids: tuple[int, ...], traffic: "_Traffic") -> bool:
        return all(
            traffic.received[node_id] < COPIES_PER_NODE
            and not refusal(self._state.view.nodes[node_id], self._is_dropping)
            for node_id in node_ids
        )


class _Traffic:
    """By node, the copies under way. One to a dead node is in nobody's way."""

    def __init__(self, state: ClusterState) -> None:
        self.sent: Counter[int | None] = Counter()
        self.received: Counter[int] = Counter()
        for partition_id in state.moving:
            partition = state.view.partitions[partition_id]
            self.add(partition, [n for n in partition.catching_up if state.view.nodes[n].alive])

    def add(self, partition: Partition, newcomers: Iterable[int]) -> None:
        for node_id in newcomers:
            self.sent[partition.leader] += 1
            self.received[node_id] += 1


def _waits(notes: PartitionNotes) -> bool:
    return bool(notes.planned) and notes.planned != notes.target
