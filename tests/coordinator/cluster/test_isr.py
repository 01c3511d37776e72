"""Who is in the ISR and the eligible set, through proposals, faults, settings and moves."""

import pytest

from mq.protocol.control import AlterTopic, MoveReplicas
from mq.protocol.errors import Busy, InvalidConfig
from mq.protocol.replication import ProposeIsr, ReplicaFault
from tests.coordinator.rig import Rig


@pytest.fixture
def rig():
    return Rig(nodes=5)


def test_a_proposal_applies_only_at_the_version_it_names(rig):
    p = rig.partition_on(2, 3, 4)
    version = rig[p].version
    rig.propose(p, 2, 3)
    assert (rig[p].isr, rig[p].version) == ((2, 3), version + 1)
    rig.propose(p, 2, 3, 4, version=version)
    assert (rig[p].isr, rig[p].version) == ((2, 3), version + 1)


@pytest.mark.parametrize("isr", [(3, 4), (), (2, 2), (2, 5), (2, 99)])
def test_a_refused_proposal_still_raises_the_version(rig, isr):
    p = rig.partition_on(2, 3, 4)
    before = rig[p]
    rig.report(2, ProposeIsr(p, before.version, isr, {5: 1, 99: 1}))
    assert (rig[p].isr, rig[p].version) == (before.isr, before.version + 1)


def test_only_the_leader_changes_the_isr(rig):
    p = rig.partition_on(2, 3, 4)
    rig.report(3, ProposeIsr(p, rig[p].version, (2, 3), {}))
    assert rig[p].isr == (2, 3, 4)


def test_progress_from_before_a_restart_does_not_admit_a_follower(rig):
    p = rig.partition_on(2, 3, 4)
    old_epoch = rig.hosts[4].node_epoch
    rig.restart(4)
    rig.propose(p, 2, 3, 4, joining={4: old_epoch})
    assert rig[p].isr == (2, 3)
    rig.propose(p, 2, 3, 4)
    assert rig[p].isr == (2, 3, 4)


def test_a_dead_node_does_not_join(rig):
    p = rig.partition_on(2, 3, 4)
    rig.bury(4)
    rig.propose(p, 2, 3, 4)
    assert rig[p].isr == (2, 3)


def test_only_those_who_leave_the_isr_below_its_minimum_stay_eligible(rig):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2, 3)
    assert (rig[p].eligible, rig[p].last_full_isr) == ((), ())
    rig.propose(p, 2)
    assert (rig[p].eligible, rig[p].last_full_isr) == ((3,), (2, 3))


def test_restoring_the_minimum_clears_the_eligible_set(rig):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2)
    assert rig[p].eligible == (3, 4)
    rig.propose(p, 2, 4)
    assert (rig[p].eligible, rig[p].last_full_isr) == ((), ())


@pytest.mark.parametrize(("minimum", "last_full"), [("1", ()), ("3", (2, 3, 4))])
def test_changing_the_minimum_clears_the_eligible_set(rig, minimum, last_full):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2)
    rig.ask(AlterTopic(p.topic_id, {"retention.ms": "1d"}))
    assert rig[p].eligible == (3, 4)
    rig.ask(AlterTopic(p.topic_id, {"min.insync.replicas": minimum}))
    assert (rig[p].min_isr, rig[p].eligible, rig[p].last_full_isr) == (int(minimum), (), last_full)


def test_a_damaged_leader_steps_down(rig):
    p = rig.partition_on(2, 3, 4)
    rig.report(2, ReplicaFault(p, rig[p].leader_epoch, "a bad CRC\x1b[2J"))
    assert (rig[p].leader, rig[p].isr) == (3, (3, 4))
    assert any("a bad CRC\\x1b" in line for line in rig.log)


def test_a_fault_outside_the_isr_still_voids_the_leaders_record_of_progress(rig):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2, 3)
    epoch = rig[p].leader_epoch
    for _ in range(2):
        rig.report(4, ReplicaFault(p, epoch, "a bad CRC"))
        assert (rig[p].leader, rig[p].leader_epoch) == (2, epoch + 1)


def test_a_damaged_replica_is_not_eligible_unless_it_is_the_last(rig):
    p = rig.partition_on(2, 3)
    rig.report(3, ReplicaFault(p, rig[p].leader_epoch, "a bad CRC"))
    before = rig[p]
    assert (before.isr, before.eligible) == ((2,), ())
    rig.report(2, ReplicaFault(p, before.leader_epoch, "a bad CRC"))
    assert rig[p] == before


def test_a_move_drops_the_old_replica_in_one_write_after_the_new_one_joins(rig):
    p = rig.partition_on(2, 3, 4)
    rig.ask(MoveReplicas(p, (5, 3, 4)))
    during = rig[p]
    assert (during.replicas, during.isr, during.leader) == ((2, 3, 4, 5), (2, 3, 4), 2)
    revision = rig.view.revision
    rig.propose(p, 2, 3, 4, 5)
    assert rig.view.revision == revision + 1
    assert (rig[p].replicas, rig[p].isr, rig[p].leader) == ((5, 3, 4), (5, 3, 4), 5)
    assert rig[p].leader_epoch > during.leader_epoch
    assert all(rig[p].slot_of(node) == during.slot_of(node) for node in (3, 4, 5))


def test_dropping_a_follower_raises_the_leader_epoch_and_ends_its_eligibility(rig):
    p = rig.partition_on(2, 3)
    rig.bury(3)
    before = rig[p]
    rig.ask(MoveReplicas(p, (2,)))
    assert (before.eligible, rig[p].eligible, rig[p].min_isr) == ((3,), (), 1)
    assert rig[p].leader_epoch > before.leader_epoch


def test_a_default_minimum_rises_only_after_the_join(rig):
    p = rig.partition_on(2)
    rig.ask(MoveReplicas(p, (2, 3)))
    rig.ask(AlterTopic(p.topic_id, {"min.insync.replicas": "1"}))
    rig.ask(AlterTopic(p.topic_id, {"min.insync.replicas": None}))
    assert rig[p].min_isr == 1
    rig.propose(p, 2, 3)
    assert rig[p].min_isr == 2


def test_a_move_survives_a_takeover(rig):
    p = rig.partition_on(2, 3, 4)
    rig.ask(MoveReplicas(p, (2, 3, 5)))
    rig.bury(1)
    rig.propose(p, 2, 3, 4, 5)
    assert rig[p].replicas == (2, 3, 5)


def test_moving_back_cancels_a_move(rig):
    p = rig.partition_on(2, 3, 4)
    rig.ask(MoveReplicas(p, (2, 3, 5)))
    rig.ask(MoveReplicas(p, (2, 3, 4)))
    assert rig[p].replicas == (2, 3, 4)


def test_a_node_gets_no_new_replica_while_it_may_be_removing_an_old_one(rig):
    p = rig.partition_on(2, 3, 4)
    rig.hosts[4].settles = False
    rig.submit(MoveReplicas(p, (2, 3)))
    with pytest.raises(Busy):
        rig.ask(MoveReplicas(p, (2, 3, 4)))
    rig.hosts[4].settles = True
    rig.run(0.1)
    rig.ask(MoveReplicas(p, (2, 3, 4)))
    assert rig[p].replicas == (2, 3, 4)


def test_a_node_that_is_down_cannot_bring_an_old_copy_back_to_a_compacted_partition(rig):
    p = rig.partition_on(2, 3, 4, config={"cleanup.policy": "compact"})
    rig.bury(4)
    rig.ask(MoveReplicas(p, (2, 3)))
    rig.bury(1)
    with pytest.raises(Busy, match="Node 4 is down"):
        rig.ask(MoveReplicas(p, (2, 3, 4)))


@pytest.mark.parametrize("target", [(), (2, 2, 3), (2, 99), (2,)])
def test_an_impossible_move_is_refused(rig, target):
    p = rig.partition_on(2, 3, config={"min.insync.replicas": "2"})
    with pytest.raises(InvalidConfig):
        rig.ask(MoveReplicas(p, target))
    assert rig[p].replicas == (2, 3)
