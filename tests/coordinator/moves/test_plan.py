"""Rebalances, removals and changes of replica count, from the request to the last move."""

from collections import Counter

import pytest

from mq.coordinator import active
from mq.coordinator.moves.plan import COPIES_PER_NODE
from mq.coordinator.store import metadata_log
from mq.protocol.control import AlterTopic, DeleteTopic, MoveReplicas
from mq.protocol.errors import Busy, Error, InvalidConfig, UnknownTopic
from mq.protocol.moves import (
    CancelPlan,
    DrainNode,
    PlanState,
    Rebalance,
    RemoveNodes,
    SetReplicas,
    StartPlan,
    ThrottleMoves,
)
from mq.protocol.replication import CopyProgress
from tests.coordinator.internal_topics.test_creation import offsets_partition
from tests.coordinator.moves.steering import (
    assert_even,
    catch_up,
    finish,
    grow,
    layout,
    start,
    status,
)
from tests.coordinator.rig import Rig


@pytest.fixture
def grown():
    """Three nodes with 24 partitions, and an empty fourth."""
    rig = Rig(3)
    rig.create(24)
    grow(rig, 4)
    return rig


def moving(rig):
    return [each for each in rig.view.partitions.values() if each.newcomers]


def cancel(rig):
    rig.ask(CancelPlan(status(rig).plan.id))


def test_a_rebalance_does_what_its_dry_run_says(grown):
    revision = grown.view.revision
    foreseen = start(grown, Rebalance(), dry_run=True)
    assert (grown.view.revision, status(grown).plan) == (revision, None)
    assert start(grown, Rebalance()) == foreseen
    finish(grown)
    assert_even(grown)
    replicas = {each.number: nodes for each, nodes in layout(grown).items()}
    assert all(replicas[move.partition] == move.target for move in foreseen)
    assert status(grown).plan.moves_done == len(foreseen)
    assert start(grown, Rebalance()) == ()


def test_a_node_gets_a_few_copies_at_a_time(grown):
    start(grown, Rebalance())
    grown.run(2)
    assert len(moving(grown)) == COPIES_PER_NODE


def test_a_plan_goes_on_after_a_takeover_and_a_snapshot(grown, monkeypatch):
    monkeypatch.setattr(metadata_log, "BACKLOG_ALLOWANCE", 0)
    moves = start(grown, Rebalance(), throttle=1000)
    catch_up(grown)
    grown.bury(1)
    grown.restart(1)
    plan = status(grown).plan
    assert (plan.state, plan.moves, plan.throttle) == (PlanState.RUNNING, len(moves), 1000)
    finish(grown)
    grown.run(4)
    assert_even(grown)


def test_the_lease_is_renewed_while_a_long_plan_is_worked_out(grown, monkeypatch):
    monkeypatch.setattr(active, "STEPS_PER_RENEWAL", 10)
    writes = len(grown.store.swaps)
    start(grown, Rebalance(), dry_run=True)
    assert len(grown.store.swaps) > writes + 5


def test_a_failover_does_not_wait_for_a_long_plan(grown, monkeypatch):
    def slow_store(call):
        grown.now += 0.1
        return grown.store.answer(call)

    monkeypatch.setattr(active, "STEPS_PER_RENEWAL", 1)
    grown.active.store = slow_store
    with pytest.raises(Busy, match="A node has failed"):
        start(grown, Rebalance())


def test_the_same_goal_joins_the_running_plan_and_another_is_refused(grown):
    moves = start(grown, Rebalance(), throttle=1000)
    grown.run(1)
    catch_up(grown)
    assert set(start(grown, Rebalance(), throttle=5)) < set(moves)
    assert status(grown).plan.throttle == 1000
    with pytest.raises(Error, match="The rebalance is under way"):
        start(grown, RemoveNodes((2,)))


def test_a_new_throttle_reaches_the_moves_under_way_and_the_later_ones(grown):
    start(grown, Rebalance(), throttle=1000)
    assert {each.throttle for each in moving(grown)} == {1000}
    grown.ask(ThrottleMoves(7))
    assert {each.throttle for each in moving(grown)} == {7}
    catch_up(grown)
    grown.run(1)
    assert {each.throttle for each in moving(grown)} == {7}


def test_cancelling_undoes_the_moves_under_way_and_a_late_repeat_starts_nothing(grown):
    before, request = layout(grown), StartPlan(1 << 40, RemoveNodes((2,)), None)
    grown.ask(request)
    grown.run(1)
    assert moving(grown)
    cancel(grown)
    grown.ask(request)
    grown.run(1)
    assert {p: set(nodes) for p, nodes in layout(grown).items()} == {p: {1, 2, 3} for p in before}
    assert not grown.view.nodes[2].removing
    assert (status(grown).plan.state, status(grown).at_rest) == (PlanState.CANCELLED, True)


def test_cancelling_keeps_a_new_replica_for_as_long_as_the_minimum_needs_it():
    rig = Rig(4)
    p = rig.partition_on(1, 2, 3)
    rig.bury(2, 3)
    start(rig, RemoveNodes((3,)))
    catch_up(rig)
    cancel(rig)
    assert rig[p].isr == (1, 4)
    rig.restart(2, 3)
    finish(rig)
    assert rig[p].replicas == (1, 2, 3)


def test_a_plan_ends_when_its_topic_is_deleted(grown):
    start(grown, Rebalance())
    grown.ask(DeleteTopic(*grown.view.topics))
    grown.until(lambda: status(grown).plan.state is PlanState.DONE)


def test_what_holds_a_move_up_is_named(grown):
    start(grown, Rebalance(), throttle=1000)
    first = moving(grown)[0]
    grown.report(first.leader, CopyProgress(first.id, 900, 300, outpaced=True, throttled=True))
    (obstacle,) = status(grown).obstacles
    assert "written faster than the throttle" in obstacle
    assert (900, 300) in [(move.copy_bytes, move.copied_bytes) for move in status(grown).moves]
    grown.hosts[4].membership.tick(grown.now, healthy=True, disk_full=True)
    grown.run(1)
    (obstacle,) = status(grown).obstacles
    assert "disk of node 4 is full" in obstacle
    grown.bury(4)
    (obstacle,) = status(grown).obstacles
    assert "Node 4 is down" in obstacle


def test_a_rebalance_needs_every_node(grown):
    grown.ask(DrainNode(4))
    with pytest.raises(Error, match="undrain 4"):
        start(grown, Rebalance())
    grown.bury(2)
    with pytest.raises(Error, match="remove 2"):
        start(grown, Rebalance())


@pytest.mark.parametrize("victim", [1, 2], ids=["the coordinator's", "another"])
def test_a_live_node_is_emptied_forgotten_and_told_to_stop(grown, victim):
    offsets_partition(grown)
    start(grown, Rebalance())
    finish(grown)
    start(grown, RemoveNodes((victim,)))
    assert all(victim not in each.replicas for each in grown.view.partitions_of(grown.create(6)))
    finish(grown)
    assert victim not in grown.view.nodes
    assert all(len(nodes) == 3 and victim not in nodes for nodes in layout(grown).values())
    grown.until(lambda: grown.hosts[victim].fatal)
    assert f"Node {victim} was removed" in grown.hosts[victim].fatal
    assert start(grown, RemoveNodes((victim,))) == ()


def test_a_removed_node_is_refused_before_it_hears_anything_and_its_id_is_free(grown):
    grown.bury(2)
    start(grown, RemoveNodes((2,)))
    finish(grown)
    grown.add(2, name="successor")
    grown.until(lambda: grown.hosts["successor"].node_epoch)
    assert grown.hosts["successor"].node_epoch == 2
    grown.start(2)
    grown.until(lambda: grown.hosts[2].fatal)
    assert ("was removed" in grown.hosts[2].fatal, grown.hosts[2].updates) == (True, [])


def test_two_dead_nodes_are_removed_together():
    rig = Rig(5)
    rig.create(10)
    rig.bury(4, 5)
    start(rig, RemoveNodes((4, 5)))
    finish(rig)
    assert sorted(rig.view.nodes) == [1, 2, 3]
    assert_even(rig)


def test_an_internal_topic_shrinks_with_the_cluster_and_a_users_topic_does_not():
    rig = Rig(3)
    offsets, topic = offsets_partition(rig), rig.create()
    with pytest.raises(InvalidConfig, match=f"mq topic alter {topic.name} -r 2"):
        start(rig, RemoveNodes((3,)))
    rig.ask(DeleteTopic(topic.id))
    start(rig, RemoveNodes((3,)))
    finish(rig)
    assert sorted(rig[offsets].replicas) == sorted(rig.view.nodes) == [1, 2]


def test_the_node_with_the_only_copy_is_not_removed_while_it_is_down():
    rig = Rig(3)
    rig.partition_on(3)
    rig.bury(3)
    with pytest.raises(Error, match="no leader to copy from"):
        start(rig, RemoveNodes((3,)))


@pytest.mark.parametrize("nodes", [(9,), (1, 2, 3)])
def test_an_unknown_node_or_the_last_one_is_not_removed(nodes):
    with pytest.raises(InvalidConfig):
        start(Rig(3), RemoveNodes(nodes))


def test_the_replica_count_rises_and_falls_evenly_and_leaders_stay():
    rig = Rig(4)
    topic = rig.create(12, 1)
    leaders = [each.leader for each in rig.view.partitions_of(topic)]
    for count, min_isr in ((3, 2), (2, 2), (1, 1)):
        start(rig, SetReplicas(topic.name, count))
        finish(rig)
        partitions = rig.view.partitions_of(topic)
        assert {(len(each.replicas), each.min_isr) for each in partitions} == {(count, min_isr)}
        assert [each.leader for each in partitions] == leaders
        held = Counter(node_id for each in partitions for node_id in each.replicas).values()
        assert max(held) - min(held) <= 1


def test_a_lower_count_drops_the_replica_that_is_out_of_sync():
    rig = Rig(3)
    p = rig.partition_on(2, 3, 1)
    rig.bury(2)
    start(rig, SetReplicas(rig.view.topics[p.topic_id].name, 2))
    finish(rig)
    assert rig[p].replicas == (3, 1)


def test_the_replica_count_never_falls_below_the_minimum_isr(grown):
    topic = grown.create(30, 3, {"min.insync.replicas": "2"})
    with pytest.raises(InvalidConfig, match=r"min\.insync\.replicas is 2"):
        start(grown, SetReplicas(topic.name, 1))
    with pytest.raises(InvalidConfig, match="the cluster has 4"):
        start(grown, SetReplicas(topic.name, 5))
    with pytest.raises(UnknownTopic):
        start(grown, SetReplicas("absent", 2))
    start(grown, SetReplicas(topic.name, 4))
    with pytest.raises(InvalidConfig, match=r"min\.insync\.replicas is 4"):
        grown.ask(AlterTopic(topic.id, {"min.insync.replicas": "4"}))


def test_a_node_paused_through_a_takeover_gets_no_replica_back_until_it_has_dropped_it():
    """Its old shard would remove the folder that its new shard is opening."""
    rig = Rig(4)
    p = rig.partition_on(2, 3, 4)
    rig.hosts[4].paused, rig.hosts[4].settles = True, False
    rig.until(lambda: not rig.view.nodes[4].alive)
    rig.ask(MoveReplicas(p, (2, 3)))
    rig.bury(1)
    with pytest.raises(Busy, match="Node 4 is down"):
        rig.ask(MoveReplicas(p, (2, 3, 4)))
    rig.hosts[4].paused = False
    rig.until(lambda: rig.view.nodes[4].alive)
    with pytest.raises(Busy, match="has yet to apply an earlier move"):
        rig.ask(MoveReplicas(p, (2, 3, 4)))
    rig.hosts[4].settles = True
    rig.run(0.5)
    rig.ask(MoveReplicas(p, (2, 3, 4)))


def test_an_internal_topic_grows_again_after_a_cancelled_plan_has_undone_that():
    rig = Rig(1)
    offsets = offsets_partition(rig)
    grow(rig, 2, 3)
    rig.until(lambda: len(rig[offsets].replicas) == 3)
    start(rig, Rebalance())
    cancel(rig)
    rig.run(3)
    finish(rig)
    assert (len(rig[offsets].isr), rig[offsets].min_isr) == (3, 2)


@pytest.mark.parametrize("short", [(1,), (3, 2), (4, 5)])
@pytest.mark.parametrize("partitions", [3, 4, 5])
def test_a_rebalance_counts_the_replicas_that_an_internal_topic_has_yet_to_gain(short, partitions):
    rig = Rig(5)
    rig.create(partitions)
    offsets = offsets_partition(rig)
    rig.ask(MoveReplicas(offsets, short))
    finish(rig)
    start(rig, Rebalance())
    finish(rig)
    ended_with = layout(rig)
    rig.run(3)
    finish(rig)
    assert layout(rig) == ended_with
    assert (len(rig[offsets].isr), rig[offsets].min_isr) == (3, 2)
    assert_even(rig)


@pytest.mark.parametrize("drained", [2, 3])
def test_every_node_that_a_waiting_move_adds_is_named_if_it_holds_that_up(drained):
    rig = Rig(1)
    topic = rig.create(COPIES_PER_NODE // 2 + 1, 1)
    grow(rig, 2, 3)
    start(rig, SetReplicas(topic.name, 3))
    rig.ask(DrainNode(drained))
    catch_up(rig)
    rig.run(1)
    (obstacle,) = status(rig).obstacles
    assert f"undrain {drained}" in obstacle


@pytest.mark.parametrize("drained", [1, 2, 3])
def test_a_lower_count_drops_the_replica_whose_node_is_about_to_be_stopped(drained):
    rig = Rig(3)
    p = rig.partition_on(1, 2, 3)
    rig.ask(DrainNode(drained))
    start(rig, SetReplicas(rig.view.topics[p.topic_id].name, 2))
    finish(rig)
    assert set(rig[p].replicas) == {1, 2, 3} - {drained}
