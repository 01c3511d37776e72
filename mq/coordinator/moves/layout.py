"""A scratch copy of where some partitions' replicas are, and how a planner evens it out.

Levelling goes on until no node has two more replicas, or leaders, than it need have. The fullest
node gives one to the emptiest that can take it, so nothing moves that need not. Where no direct
step is allowed it looks for a chain: A gives to B, and B gives another to C.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Generator, Iterator
from itertools import islice
from typing import NamedTuple, Protocol

from mq.coordinator.cluster.state import ClusterState
from mq.protocol.metadata import Partition

_CANDIDATES = 16
"""Leaderships compared for one step. More would hardly make the shards more even."""


class ReplicaKind(NamedTuple):
    """Sorts a node's replicas: by whether they are preferred leaders, and by shard."""

    leads: bool
    shard: int | None
    """`None` for replicas that are yet to be copied, so that redirecting them costs nothing."""


class Layout:
    """Partitions are known by their number in `partitions`. The others only add to the counts."""

    def __init__(self, state: ClusterState, takers: Collection[int]) -> None:
        """`takers` are the nodes that may get replicas."""
        nodes = self._nodes = state.view.nodes
        self.takers = sorted(takers)
        self.rack_of = {node.id: node.rack for node in nodes.values()}
        self.partitions: list[Partition] = []
        self.targets: list[tuple[int, ...]] = []
        self.replica_counts = {n: len(state.loads[n].partitions) for n in nodes}
        self.leader_counts = {n: state.loads[n].leader_slots.total() for n in nodes}
        self.by_kind: dict[int, defaultdict[ReplicaKind, OrderedDict[int, None]]] = {
            node_id: defaultdict(OrderedDict) for node_id in nodes
        }
        self._racks = {self.rack_of[node_id] for node_id in takers}

    def add(self, partition: Partition, target: tuple[int, ...]) -> int:
        """Take in a partition that is to have these replicas so far, and return its number."""
        for node_id in partition.replicas:
            self.replica_counts[node_id] -= 1
        self.leader_counts[partition.replicas[0]] -= 1
        self.partitions.append(partition)
        self.targets.append(())
        number = len(self.targets) - 1
        self.set(number, target)
        return number

    def set(self, number: int, target: tuple[int, ...]) -> None:
        old, self.targets[number] = self.targets[number], target
        for rank, node_id in enumerate(old):
            if target[rank : rank + 1] != (node_id,):
                del self.by_kind[node_id][ReplicaKind(not rank, self.shard_of(number, node_id))][
                    number
                ]
                self.replica_counts[node_id] -= 1
                self.leader_counts[node_id] -= not rank
        for rank, node_id in enumerate(target):
            if old[rank : rank + 1] != (node_id,):
                self.by_kind[node_id][ReplicaKind(not rank, self.shard_of(number, node_id))][
                    number
                ] = None
                self.replica_counts[node_id] += 1
                self.leader_counts[node_id] += not rank

    def swap(self, number: int, one: int, other: int) -> None:
        """Put each of two nodes in the place of the other, if that has one."""
        places = {one: other, other: one}
        self.set(number, tuple([places.get(each, each) for each in self.targets[number]]))

    def shard_of(self, number: int, node_id: int) -> int | None:
        partition = self.partitions[number]
        if node_id not in partition.replicas:
            return None
        return self._nodes[node_id].shard_for(partition.slot_of(node_id))

    def best_taker(self, replicas: Collection[int]) -> int | None:
        """The emptiest further node, in the racks that have the fewest of these replicas."""
        copies, counts = self.copies_by_rack(replicas), self.replica_counts
        free = (node_id for node_id in self.takers if node_id not in replicas)
        return min(free, key=lambda n: (copies.get(self.rack_of[n], 0), counts[n]), default=None)

    def copies_by_rack(self, replicas: Collection[int]) -> Counter[str | None]:
        return Counter([self.rack_of[node_id] for node_id in replicas])

    def may_spread_further(self, number: int) -> bool:
        """Whether one rack has two copies more than another."""
        racks = [self.rack_of[node_id] for node_id in self.targets[number]]
        if len(self._racks) == 1 or len(set(racks)) == len(racks):
            return False
        copies = [racks.count(rack) for rack in self._racks]
        return max(copies) - min(copies) > 1

    def keeps_spread(self, number: int, donor: int, taker: int) -> bool:
        """Whether the partition is in racks at least as evenly once its replica has moved."""
        source, destination = self.rack_of[donor], self.rack_of[taker]
        if source == destination:
            return True
        racks = [self.rack_of[node_id] for node_id in self.targets[number]]
        return racks.count(destination) < racks.count(source)


class _Step(NamedTuple):
    number: int
    giver: int
    taker: int


class _Leveller(Protocol):
    counts: dict[int, int]

    def find(self, donor: int, taker: int) -> int | None:
        """A partition in which the donor's place may go to the taker."""

    def give(self, number: int, donor: int, taker: int) -> None: ...


def level_replicas(layout: Layout, *, only_new: bool) -> Iterator[None]:
    """Yields at each step. With `only_new`, it redirects copies but causes no further one."""
    return _level(layout.takers, _Replicas(layout, only_new))


def level_leaders(layout: Layout) -> Iterator[None]:
    """Yields at each step. It only reorders replicas."""
    leaders = _Leaders(layout)
    for number in range(len(layout.targets)):
        leaders.note(number)
        yield
    yield from _level(layout.takers, leaders)


def _level(nodes: list[int], leveller: _Leveller) -> Iterator[None]:
    counts, order = leveller.counts, list(nodes)
    while order:
        order.sort(key=counts.__getitem__)
        donor = order[-1]
        if counts[donor] - counts[order[0]] <= 1:
            return
        steps: dict[int, _Step | None] = {donor: None}
        step = yield from _search(steps, order, leveller)
        if step is None:  # All that it reaches are about as full, and reach nobody else.
            order = [node_id for node_id in order if node_id not in steps]
        while step:
            leveller.give(step.number, step.giver, step.taker)
            if (step := steps[step.giver]) is None:
                break
            # The step just made may have changed the partition that was found for this one.
            if (number := leveller.find(step.giver, step.taker)) is None:
                order.remove(donor)
                break
            step = step._replace(number=number)


def _search(
    steps: dict[int, _Step | None], order: list[int], leveller: _Leveller
) -> Generator[None, None, _Step | None]:
    """The last step to a node with two fewer than the donor, which alone is in `steps` at first.

    It adds each node that it reaches there, with the step that leads to it.
    """
    (donor,) = frontier = deque(steps)
    while frontier:
        giver = frontier.popleft()
        for taker in order:
            if taker in steps:
                continue
            yield
            if (number := leveller.find(giver, taker)) is not None:
                steps[taker] = _Step(number, giver, taker)
                if leveller.counts[taker] <= leveller.counts[donor] - 2:
                    return steps[taker]
                frontier.append(taker)
    return None


class _Replicas:
    def __init__(self, layout: Layout, only_new: bool) -> None:
        self.counts = layout.replica_counts
        self._layout = layout
        self._only_new = only_new
        self._closed_racks: defaultdict[int, set[str | None]] = defaultdict(set)
        """By node, the racks to which none of its replicas may go."""

    def find(self, donor: int, taker: int) -> int | None:
        layout = self._layout
        rack, is_closed = layout.rack_of[taker], True
        if rack in self._closed_racks[donor]:
            return None
        for kind in self._kinds_in_turn(donor, taker):
            numbers = layout.by_kind[donor][kind]
            for _ in range(len(numbers)):
                number = next(iter(numbers))
                if layout.keeps_spread(number, donor, taker):
                    if taker not in layout.targets[number]:
                        return number
                    is_closed = False
                numbers.move_to_end(number)  # So that the next search need not pass it again.
        if is_closed:
            self._closed_racks[donor].add(rack)
        return None

    def give(self, number: int, donor: int, taker: int) -> None:
        self._layout.swap(number, donor, taker)
        for node_id in self._layout.targets[number]:
            if node_id == taker or self._layout.rack_of[donor] != self._layout.rack_of[taker]:
                self._closed_racks[node_id].clear()

    def _kinds_in_turn(self, donor: int, taker: int) -> list[ReplicaKind]:
        """First what is free to move, then the kind that evens out leaders too, by shard."""
        by_kind, leaders = self._layout.by_kind[donor], self._layout.leader_counts
        surplus = self.counts[donor] - self.counts[taker]
        leader_surplus = leaders[donor] - leaders[taker]
        # Leaders go in proportion, so that every donor gives up its share of them.
        leads = (
            leader_surplus > 1 and leader_surplus * self.counts[donor] >= surplus * leaders[donor]
        )
        movable = [
            s for s, held in by_kind.items() if held and (s.shard is None or not self._only_new)
        ]
        return sorted(
            movable, key=lambda s: (s.shard is not None, s.leads != leads, -len(by_kind[s]))
        )


class _Leaders:
    def __init__(self, layout: Layout) -> None:
        self.counts = layout.leader_counts
        self._layout = layout
        self._followed: defaultdict[tuple[int, int], dict[int, None]] = defaultdict(dict)
        """By leader and follower, the partitions that they share."""

    def note(self, number: int) -> None:
        leader, *followers = self._layout.targets[number]
        for follower in followers:
            self._followed[leader, follower][number] = None

    def find(self, donor: int, taker: int) -> int | None:
        """From the donor's fullest shard to the taker's emptiest."""
        layout = self._layout

        def leaders_beside(number: int, node_id: int) -> int:
            shard = layout.shard_of(number, node_id)
            return 0 if shard is None else len(layout.by_kind[node_id][ReplicaKind(True, shard)])

        return min(
            islice(reversed(self._followed.get((donor, taker), {})), _CANDIDATES),
            key=lambda number: leaders_beside(number, taker) - leaders_beside(number, donor),
            default=None,
        )

    def give(self, number: int, donor: int, taker: int) -> None:
        for follower in self._layout.targets[number][1:]:
            del self._followed[donor, follower][number]
        self._layout.swap(number, donor, taker)
        self.note(number)
