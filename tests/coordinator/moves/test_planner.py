"""What plans come to on clusters of many shapes, with each move carried out at once."""

from collections import Counter
from random import Random

import pytest

from mq.coordinator.cluster import isr, partitions, placement, topics
from mq.coordinator.cluster.draft import Draft
from mq.coordinator.cluster.partitions import ShardReports
from mq.coordinator.cluster.state import ClusterState
from mq.coordinator.moves import move, planner
from mq.protocol.control import CreateTopic
from mq.protocol.metadata import Node
from mq.protocol.moves import Rebalance, RemoveNodes


class Model:
    def __init__(self, racks, shards=1):
        self.state, self.view = (state := ClusterState()), state.view
        self.steps = 0
        self._shards = shards
        self.add(racks)

    def add(self, racks):
        draft = Draft(self.state, 0)
        for node_id, rack in enumerate(racks, len(draft.nodes) + 1):
            draft.nodes[node_id] = Node(node_id, 1, True, "", "", ("",) * self._shards, rack)
        self._store(draft)

    def create(self, count, replicas=3):
        draft, number = Draft(self.state, 0), len(self.view.topics) + 1
        topics.create(draft, CreateTopic(number, f"t{number}", count, replicas, {}), Random(number))
        self._store(draft)

    def plan(self, goal):
        steps = planner.plan(Draft(self.state, 0), goal)
        try:
            while True:
                next(steps)
                self.steps += 1
        except StopIteration as end:
            return end.value

    def carry_out(self, goal):
        """Returns the number of copies. A few moves overlap, as they do in a cluster."""
        moves, copies = list(self.plan(goal).items()), 0
        for first in range(0, len(moves), 4):
            for each, target in moves[first : first + 4]:
                draft = Draft(self.state, 0)
                copies += len(move.added_by(target, draft.partition(each)))
                move.begin(
                    draft, draft.partition(each), target, 1, placement.SlotAllocator(self.state)
                )
                self._store(draft)
            draft = Draft(self.state, 0)
            for moving in map(draft.partition, self.state.moving):
                draft.put(isr.with_isr(moving, moving.replicas))
            self._store(draft)
        return copies

    def replicas(self, nodes=None):
        return [len(self.state.loads[node_id].partitions) for node_id in nodes or self.view.nodes]

    def leaders(self, nodes=None):
        led = Counter(each.leader for each in self.view.partitions.values())
        return [led[node_id] for node_id in nodes or self.view.nodes]

    def rack_counts(self):
        nodes = self.view.nodes
        return {len({nodes[n].rack for n in p.replicas}) for p in self.view.partitions.values()}

    def _store(self, draft):
        partitions.settle(draft, ShardReports(self.view))
        if entry := draft.entry():
            self.state.apply(entry)


def spread(counts):
    return max(counts) - min(counts)


@pytest.mark.parametrize("seed", range(25))
def test_a_rebalance_is_even_within_one_by_the_fewest_copies_and_a_removal_keeps_it_so(seed):
    random = Random(seed)
    model = Model([None] * random.randint(3, 7), shards=random.randint(1, 3))
    for _ in range(random.randint(1, 4)):
        model.create(random.randint(1, 30))
    model.add([None] * random.randint(1, 4))
    before = sorted(model.replicas())
    copies = model.carry_out(Rebalance())
    after = sorted(model.replicas())
    assert (spread(after), spread(model.leaders())) in {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert copies == sum(max(0, new - old) for old, new in zip(before, after, strict=True))
    assert model.plan(Rebalance()) == {}

    (held,), staying = model.replicas([2]), model.view.nodes.keys() - {2}
    assert model.carry_out(RemoveNodes((2,))) == held
    assert model.replicas([2]) == [0]
    assert max(spread(model.replicas(staying)), spread(model.leaders(staying))) <= 1


def test_racks_come_before_evenness_and_each_rack_is_even_within_itself():
    model = Model("aabbcc")
    model.create(60)
    model.add("aa")
    model.carry_out(Rebalance())
    assert model.rack_counts() == {3}
    assert model.replicas() == [15, 15, 30, 30, 30, 30, 15, 15]
    assert spread(model.leaders()) <= 1
    model.carry_out(RemoveNodes((3,)))
    assert (model.rack_counts(), model.replicas([4])) == ({3}, [60])


def test_a_rebalance_spreads_partitions_into_a_new_rack():
    model = Model("aabb")
    model.create(20)
    model.add("cc")
    assert model.carry_out(Rebalance()) == 20
    assert (model.rack_counts(), spread(model.replicas())) == ({3}, 0)


def test_the_shards_of_each_node_stay_even():
    model = Model([None] * 4, shards=4)
    model.create(240)
    model.add([None] * 2)
    model.carry_out(Rebalance())
    for node_id in model.view.nodes:
        held = [model.view.partitions[each] for each in model.state.loads[node_id].partitions]
        shards = Counter((p.leader == node_id, model.view.shard_of(p, node_id)) for p in held)
        for leads in (True, False):
            assert spread([shards[leads, shard] for shard in range(4)]) <= 2, (node_id, shards)


def test_a_new_node_gets_some_of_every_topic():
    model = Model([None] * 3)
    for _ in range(4):
        model.create(40)
    model.add([None])
    model.carry_out(Rebalance())
    taken = Counter(each.topic_id for each in model.state.loads[4].partitions)
    assert min(taken[topic_id] for topic_id in model.view.topics) >= 20


def test_the_steps_of_a_plan_grow_no_faster_than_the_partitions():
    steps = []
    for count in (500, 4000):
        model = Model("abc" * 10)
        model.create(count)
        model.add("aab")
        model.plan(Rebalance())
        steps.append(model.steps / count)
    assert steps[1] <= steps[0]
