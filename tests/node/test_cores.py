import pytest

from mq.node.cores import plan_cores
from mq.protocol.errors import InvalidConfig


def plan(allowed, cpus=None, shards=None, ring_room=1000):
    planned = plan_cores(cpus, shards, allowed, ring_room)
    return set(planned.router), [set(cores) for cores in planned.shards]


@pytest.mark.parametrize(("cores", "shards"), [(1, 1), (2, 1), (3, 2), (16, 15), (128, 32)])
def test_there_is_a_shard_for_each_core_but_one_up_to_a_bound(cores, shards):
    assert len(plan(range(cores))[1]) == shards


@pytest.mark.parametrize(("ring_room", "shards"), [(2, 2), (0, 1)])
def test_the_default_shards_fit_in_shared_memory(ring_room, shards):
    assert len(plan(range(16), ring_room=ring_room)[1]) == shards


def test_a_node_that_fills_its_affinity_mask_is_pinned_within_it():
    assert plan({4, 5, 8, 9}) == ({4}, [{5}, {8}, {9}])


def test_a_small_machine_or_a_node_that_leaves_cores_free_is_not_pinned():
    assert plan({0, 1}) == ({0, 1}, [{0, 1}])
    assert plan({0, 1, 2, 3}, shards=1) == ({0, 1, 2, 3}, [{0, 1, 2, 3}])


def test_given_cpus_are_always_pinned():
    assert plan(range(8), cpus=[2, 3]) == ({2}, [{3}])
    assert plan(range(8), cpus=[2, 3, 4], shards=1) == ({2, 3}, [{4}])
    assert plan(range(8), cpus=[2, 3], shards=3) == ({2, 3}, [{2}, {3}, {2}])


def test_a_core_outside_the_affinity_mask_is_refused():
    with pytest.raises(InvalidConfig, match=r"core 2, which .* Choose from 0,1"):
        plan({0, 1}, cpus=[1, 2])
