"""Topic requests, and where replicas are placed."""

from collections import Counter

import pytest

from mq.coordinator.cluster import topics
from mq.coordinator.cluster.admin import MAX_OPEN_REQUESTS
from mq.protocol.control import AddPartitions, AlterTopic, CreateTopic, DeleteTopic, Done
from mq.protocol.errors import Busy, InvalidConfig, InvalidRequest, TopicExists, UnknownTopic
from tests.coordinator.rig import Rig

ORDERS = CreateTopic(1 << 40, "orders", 4, None, {})


@pytest.fixture
def rig():
    return Rig()


def spread(items, among):
    counts = Counter(items)
    return max(counts[each] for each in among) - min(counts[each] for each in among)


@pytest.mark.parametrize(("nodes", "replicas", "min_isr"), [(1, 1, 1), (2, 2, 2), (4, 3, 2)])
def test_defaults_follow_the_size_of_the_cluster(nodes, replicas, min_isr):
    rig = Rig(nodes)
    (partition,) = rig.view.partitions_of(rig.create())
    assert (len(partition.replicas), partition.min_isr) == (replicas, min_isr)
    assert (partition.isr, partition.leader) == (partition.replicas, partition.replicas[0])


def test_every_request_is_safe_to_repeat(rig):
    for request in (
        ORDERS,
        AlterTopic(ORDERS.id, {"retention.ms": "1h"}),
        AddPartitions(ORDERS.id, 7),
        DeleteTopic(ORDERS.id),
    ):
        before = rig.view.revision
        assert rig.ask(request) == Done()
        revision = rig.view.revision
        assert rig.ask(request) == rig.ask(ORDERS) == Done()
        assert rig.view.revision == revision > before
    assert (rig.view.topics, rig.view.partitions) == ({}, {})


@pytest.mark.parametrize(
    ("request_", "error", "words"),
    [
        (CreateTopic(7, "orders", 1, None, {}), TopicExists, "exists already"),
        (CreateTopic(ORDERS.id, "other", 1, None, {}), InvalidRequest, "has the id"),
        (CreateTopic(7, "../x", 1, None, {}), InvalidConfig, "not a topic name"),
        (CreateTopic(7, "__offsets", 1, None, {}), InvalidConfig, "kept for mq"),
        (CreateTopic(7, "t", 0, None, {}), InvalidConfig, "1 to 10,000"),
        (CreateTopic(7, "t", 10**18, None, {}), InvalidConfig, "1 to 10,000"),
        (CreateTopic(7, "t", 1, 0, {}), InvalidConfig, "0 replicas"),
        (CreateTopic(7, "t", 1, 4, {}), InvalidConfig, "the cluster has 3"),
        (CreateTopic(7, "t", 1, 1, {"min.insync.replicas": "2"}), InvalidConfig, "above"),
        (CreateTopic(7, "t", 1, 1, {"retention.mss": "2"}), InvalidConfig, "Did you mean"),
        (AlterTopic(ORDERS.id, {"min.insync.replicas": "4"}), InvalidConfig, "above"),
        (AddPartitions(ORDERS.id, 3), InvalidConfig, "none can be removed"),
        (AlterTopic(7, {}), UnknownTopic, "No topic"),
        (DeleteTopic(7), UnknownTopic, "No topic"),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(rig, request_, error, words):
    rig.ask(ORDERS)
    revision = rig.view.revision
    with pytest.raises(error, match=words):
        rig.ask(request_)
    assert rig.view.revision == revision


def test_the_cluster_has_a_limit_on_partitions(rig, monkeypatch):
    monkeypatch.setattr(topics, "MAX_CLUSTER_PARTITIONS", 6)
    rig.ask(ORDERS)
    with pytest.raises(InvalidConfig, match="limit of 6"):
        rig.create(partitions=3)


def test_the_answer_waits_for_every_live_node(rig):
    rig.hosts[3].settles = False
    caller = rig.submit(ORDERS)
    rig.run(5)
    assert caller not in rig.replies
    rig.bury(3)
    rig.until(lambda: rig.replies.get(caller) == Done())


def test_open_requests_are_bounded_in_number_and_time(rig):
    rig.hosts[3].settles = False
    callers = [rig.submit(ORDERS) for _ in range(MAX_OPEN_REQUESTS)]
    with pytest.raises(Busy):
        rig.ask(ORDERS)
    rig.until(lambda: callers[-1] in rig.replies, seconds=60)
    assert all(rig.replies[caller].retriable for caller in callers)


@pytest.mark.parametrize("nodes", [3, 4, 7])
@pytest.mark.parametrize("sizes", [[84], [1] * 42, [5, 9, 2, 11]])
def test_leaders_and_replicas_are_even(nodes, sizes):
    rig = Rig(nodes)
    for size in sizes:
        rig.create(partitions=size)
    placed = [partition.replicas for partition in rig.view.partitions.values()]
    assert all(len(set(replicas)) == 3 for replicas in placed)
    assert spread((replicas[0] for replicas in placed), rig.hosts) <= 1
    assert spread((node for replicas in placed for node in replicas), rig.hosts) <= 2


def test_added_partitions_even_out_the_topic(rig):
    rig.ask(ORDERS)
    before = dict(rig.view.partitions)
    rig.ask(AddPartitions(ORDERS.id, 6))
    for id, old in before.items():
        new = rig.view.partitions[id]
        assert (new.replicas, new.slots, new.leader) == (old.replicas, old.slots, old.leader)
    assert rig.view.topics[ORDERS.id].growths == ((len(before), 2),)
    assert {each.leader_epoch for each in rig.view.partitions.values()} == {2}
    assert spread((each.leader for each in rig.view.partitions.values()), rig.hosts) == 0


@pytest.mark.parametrize(("racks", "distinct"), [("aabbcc", 3), ("aaaabc", 3), ("aaabb", 2)])
def test_replicas_spread_over_racks(racks, distinct):
    rig = Rig(len(racks), racks=racks)
    for partition in rig.view.partitions_of(rig.create(partitions=30)):
        assert len({racks[node - 1] for node in partition.replicas}) == distinct


def test_dead_nodes_get_replicas_only_when_needed(rig):
    rig.bury(3)
    for partition in rig.view.partitions_of(rig.create(partitions=6, replicas=2)):
        assert sorted(partition.replicas) == [1, 2]
    for partition in rig.view.partitions_of(rig.create(partitions=6)):
        assert (sorted(partition.replicas), sorted(partition.isr)) == ([1, 2, 3], [1, 2])


@pytest.mark.parametrize("shards", [2, 3, 4, 7])
def test_leaders_and_followers_each_spread_over_any_number_of_shards(rig, shards):
    doomed = rig.create(partitions=7)
    rig.create(partitions=20)
    rig.ask(DeleteTopic(doomed.id))
    rig.create(partitions=16)
    for leads in (True, False):
        held = [each for each in rig.view.partitions.values() if (each.leader == 2) == leads]
        assert spread((each.slot_of(2) % shards for each in held), range(shards)) <= 1


def test_a_nodes_first_leader_and_first_follower_are_on_different_shards():
    rig = Rig(nodes=2)
    partitions = rig.view.partitions_of(rig.create(partitions=2))
    assert {partition.slot_of(1) % 2 for partition in partitions} == {0, 1}
