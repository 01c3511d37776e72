from fractions import Fraction

import pytest

from mq.sizing.cluster import NodeCapacity, PlannedWorkload, size_cluster
from mq.sizing.costs import Costs

DAY, GB, TB = 86_400, 10**9, 10**12
COSTS = Costs(router_microseconds=6, shard_microseconds=20, write_amplification=1.5)


def size(rate=10**6, message=1000, kept=7 * DAY, readers=1, headroom=0, lose=0, **node):
    workload = PlannedWorkload(
        messages_per_second=Fraction(rate),
        message_bytes=Fraction(message),
        retention_seconds=Fraction(kept),
        replicas=3,
        readers=readers,
    )
    capacities = {name: Fraction(value) for name, value in ({"disk_bytes": 20 * TB} | node).items()}
    return size_cluster(workload, NodeCapacity(**capacities), Fraction(headroom, 100), lose, COSTS)


def test_a_million_kilobytes_a_second_for_a_week_need_91_nodes_of_20_tb():
    sizing = size(headroom=30, lose=1)
    assert (sizing.retained_bytes, sizing.stored_bytes) == (604.8e12, 1814.4e12)
    assert (sizing.bare_nodes, sizing.nodes, sizing.bound_by) == (91, 132, "disk space")
    assert 0.69 < sizing.limits[0].load / (20 * TB) <= 0.7


@pytest.mark.parametrize(
    ("given", "nodes", "limit"),
    [
        ({"disk_bytes_per_second": GB // 4}, 18, "disk writes"),
        ({"nic_bytes_per_second": GB // 8, "readers": 0}, 24, "network in"),
        ({"nic_bytes_per_second": GB // 8, "readers": 5}, 56, "network out"),
        ({"messages_per_second": 600_000}, 5, "processing"),
        ({"cores": 4, "readers": 2}, 7, "CPU"),
        ({"cores": 4, "readers": 0, "message": 100}, 4, "CPU"),
        ({"cores": 8, "readers": 2, "message": 2000}, 7, "CPU"),
        ({}, 3, "replicas"),
    ],
)
def test_the_limit_that_binds_is_named(given, nodes, limit):
    sizing = size(kept=60, **given)
    assert (sizing.bare_nodes, sizing.bare_bound_by, sizing.bound_by) == (nodes, limit, limit)


def test_framing_can_make_another_limit_bind_for_small_messages():
    sizing = size(message=10, disk_bytes=2 * TB, messages_per_second=200_000)
    assert (sizing.bare_nodes, sizing.bare_bound_by) == (15, "processing")
    assert (sizing.nodes, sizing.bound_by) == (19, "disk space")


def test_three_nodes_do_for_a_small_load_with_one_of_them_lost():
    assert size(rate=100, headroom=30, lose=1).nodes == 3


def test_a_node_is_left_however_many_are_lost():
    assert size(rate=100, lose=5).nodes == 6
