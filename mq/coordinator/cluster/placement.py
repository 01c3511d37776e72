"""Chooses the nodes for new partitions, and the slots that pin replicas to shards."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, filterfalse
from random import Random
from typing import NamedTuple

from mq.coordinator.cluster.state import ClusterState
from mq.protocol.metadata import Node, Partition


class _ReplicaCount(NamedTuple):
    """Orders nodes: a topic is spread evenly first, and the cluster second."""

    in_topic: int
    in_cluster: int
    chance: float
    node_id: int

    def plus(self, replicas: int, random: Random) -> "_ReplicaCount":
        return _ReplicaCount(
            self.in_topic + replicas, self.in_cluster + replicas, random.random(), self.node_id
        )


class SlotAllocator:
    """Hands out each node's lowest free slots.

    Preferred leaders and followers are numbered apart, so each kind spreads evenly over any number
    of shards. Followers count from 1, which keeps the first of each kind on different shards.
    """

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._free: dict[tuple[int, bool], Iterator[int]] = {}

    def take(self, node_id: int, *, preferred: bool) -> int:
        if (node_id, preferred) not in self._free:
            taken, first = self._taken(node_id, preferred), 0 if preferred else 1
            self._free[node_id, preferred] = filterfalse(taken.get, count(first))
        return next(self._free[node_id, preferred])

    def _taken(self, node_id: int, preferred: bool) -> Counter[int]:
        """A replica in a move counts as the kind that it will be."""
        state, load = self._state, self._state.loads[node_id]
        taken = (load.leader_slots if preferred else load.follower_slots).copy()
        for partition_id in filter(load.partitions.__contains__, state.moving):
            partition, target = (
                state.view.partitions[partition_id],
                state.notes[partition_id].target,
            )
            was = (partition.replicas[0] == node_id) == preferred
            will_be = node_id in target and (target[0] == node_id) == preferred
            taken[partition.slot_of(node_id)] += will_be - was
        return taken


def place(
    state: ClusterState,
    siblings: Sequence[Partition],
    partitions: int,
    replicas: int,
    random: Random,
) -> list[tuple[int, ...]]:
    """The replicas of each new partition of a topic that has `siblings`. Some node is alive."""
    pool = _pool(state, replicas)
    leaders = _choose_leaders(state, pool, siblings, partitions, random)
    held = Counter(node_id for sibling in siblings for node_id in sibling.replicas)
    led = Counter(leaders)
    racks: dict[str | None, list[_ReplicaCount]] = {}
    for node in pool:
        load = _ReplicaCount(held[node.id], len(state.loads[node.id].partitions), 0, node.id)
        heapq.heappush(racks.setdefault(node.rack, []), load.plus(led[node.id], random))
    nodes = state.view.nodes
    return [
        (leader, *_choose_followers(racks, nodes[leader], replicas - 1, random))
        for leader in leaders
    ]


def _pool(state: ClusterState, replicas: int) -> list[Node]:
    """The nodes that take replicas, and as few full, drained or dead ones as will do."""
    nodes = state.view.nodes.values()
    takers = [node for node in nodes if _has_room(node)]
    others = [node for node in nodes if not _has_room(node) and not node.removing]
    others.sort(
        key=lambda node: (not node.alive, node.disk_full, len(state.loads[node.id].partitions))
    )
    return takers + others[: max(0, replicas - len(takers))]


def _has_room(node: Node) -> bool:
    return node.takes_replicas and not node.disk_full


def _choose_leaders(
    state: ClusterState,
    pool: list[Node],
    siblings: Sequence[Partition],
    partitions: int,
    random: Random,
) -> list[int]:
    led = Counter(sibling.replicas[0] for sibling in siblings)
    live = [n.id for n in pool if n.takes_replicas] or [n.id for n in pool if n.alive]
    queue = sorted(
        _ReplicaCount(
            led[node_id], len(state.loads[node_id].leader_slots), random.random(), node_id
        )
        for node_id in live
    )
    return [heapq.heapreplace(queue, queue[0].plus(1, random)).node_id for _ in range(partitions)]


def _choose_followers(
    racks: dict[str | None, list[_ReplicaCount]], leader: Node, wanted: int, random: Random
) -> list[int]:
    """Each is the least loaded node of the racks that have the fewest copies so far."""
    copies = dict.fromkeys(racks, 0)
    copies[leader.rack] = 1
    drawn: list[tuple[str | None, _ReplicaCount]] = []
    followers: list[int] = []
    while len(followers) < wanted:
        _, _, rack = min((copies[name], queue[0], name) for name, queue in racks.items() if queue)
        load = heapq.heappop(racks[rack])
        if load.node_id != leader.id:
            followers.append(load.node_id)
            copies[rack] += 1
            load = load.plus(1, random)
        drawn.append((rack, load))
    for rack, load in drawn:
        heapq.heappush(racks[rack], load)
    # The first follower takes over from the leader, and that work should spread too.
    random.shuffle(followers)
    return followers
