"""How internal topics come into being, and how they and others fill up as the cluster grows."""

import pytest

from mq.coordinator.cluster import nodes
from mq.coordinator.cluster.state import Registration
from mq.protocol.control import AddPartitions, AlterTopic, DeleteTopic, MoveReplicas
from mq.protocol.errors import InvalidConfig, Unavailable, UnknownGroup
from mq.protocol.groups import DescribeGroup, JoinGroup, ListGroups, MemberIdentity
from mq.protocol.metadata import PartitionId
from tests.coordinator.moves.steering import finish, grow
from tests.coordinator.rig import Rig

JOIN = JoinGroup(MemberIdentity("billing", "m1"), "host:1", ("orders",), 10_000, 10_000)


def offsets_partition(rig):
    rig.submit(JOIN)
    rig.until(lambda: "__offsets" in rig.view.topic_ids)
    return PartitionId(rig.view.topic_ids["__offsets"], 0)


def test_the_topic_is_made_only_when_a_group_needs_it():
    rig = Rig(4)
    assert rig.ask(ListGroups()) == ()
    with pytest.raises(UnknownGroup):
        rig.ask(DescribeGroup("billing"))
    rig.run(2)
    assert not rig.view.topics
    partition = rig[offsets_partition(rig)]
    config = rig.view.topics[partition.id.topic_id].config
    assert (len(partition.replicas), partition.min_isr) == (3, 2)
    assert (config.cleanup_policy, config.flush_messages) == ("compact", 1)


def test_replicas_grow_to_three_and_the_minimum_rises_only_after_the_join():
    rig = Rig(1)
    partition = offsets_partition(rig)
    for node_id in (2, 3, 4):
        rig.add(node_id)
        rig.until(lambda node_id=node_id: node_id in rig.view.nodes)
    rig.run(1)
    assert (rig[partition].replicas, rig[partition].min_isr) == ((1, 2, 3), 1)
    rig.propose(partition, 1, 2, 3)
    assert rig[partition].min_isr == 2


def join(rig, *node_ids):
    grow(rig, *node_ids)
    rig.run(1)


def test_the_first_node_of_a_cluster_makes_no_topic_with_one_replica_unasked():
    rig = Rig(0)
    rig.add(1, expects_peers=True)
    rig.until(lambda: rig.hosts[1].node_epoch)
    with pytest.raises(Unavailable, match="Only node 1 has joined"):
        rig.create()
    rig.submit(JOIN)
    rig.run(2)
    assert not rig.view.topics
    assert any("Only node 1 has joined" in line for line in rig.log)
    rig.create(replicas=1)
    join(rig, 2)
    assert rig[offsets_partition(rig)].min_isr == 2


def test_a_lone_node_that_the_first_release_admitted_goes_on_making_topics(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nodes, "Registration", lambda sender, **_: Registration(sender))
        rig = Rig(1)
    rig.hosts[1].expects_peers = True
    for _ in range(2):
        rig.stop(1)
        rig.restart(1)
        assert rig.create().fills_up


def test_a_lone_nodes_topics_fill_up_unless_a_user_has_chosen_their_replicas():
    rig = Rig(1)
    by_default, chosen, moved = rig.create(4), rig.create(replicas=1), rig.create()
    join(rig, 2)
    rig.ask(MoveReplicas(PartitionId(moved.id, 0), (1,)))
    join(rig, 3, 4)
    finish(rig)
    shapes = [
        {(len(each.replicas), each.min_isr) for each in rig.view.partitions_of(topic)}
        for topic in (by_default, chosen, moved)
    ]
    assert shapes == [{(3, 2)}, {(1, 1)}, {(1, 1)}]
    assert len({each.slot_of(2) for each in rig.view.partitions_of(by_default)}) == 4


def test_a_further_replica_goes_to_the_emptiest_node():
    rig = Rig(4)
    partition = offsets_partition(rig)
    rig.partition_on(1, 2, 3)
    rig.ask(MoveReplicas(partition, (1, 2)))
    finish(rig)
    rig.add(5)
    rig.until(lambda: 5 in rig.view.nodes)
    rig.run(2)
    assert rig[partition].replicas == (1, 2, 4)


def test_users_cannot_change_or_delete_it():
    rig = Rig(1)
    topic_id = offsets_partition(rig).topic_id
    for request in (DeleteTopic(topic_id), AlterTopic(topic_id, {}), AddPartitions(topic_id, 2)):
        with pytest.raises(InvalidConfig, match="is internal"):
            rig.ask(request)


def test_cluster_control_goes_on_while_the_state_log_gets_no_answer():
    rig = Rig(3)
    offsets_partition(rig)
    assert rig.create().partition_count == 1
    with pytest.raises(Unavailable, match="waiting for the topic __offsets"):
        rig.ask(JOIN)
    assert all(node.alive for node in rig.view.nodes.values())
