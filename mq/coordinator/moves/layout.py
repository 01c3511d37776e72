"""A scratch copy of where some partitions' replicas are, which a planner rearranges."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from mq.coordinator.cluster.state import ClusterState
from mq.protocol.metadata import Partition


class ReplicaKind(NamedTuple):
    """The replicas of one kind on one shard of a node."""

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
