"""Who leads after nodes die and return. Node 1 coordinates, and holds no replica."""

import pytest

from mq.coordinator.cluster.draft import Draft
from mq.protocol.control import (
    AcknowledgeLosses,
    AlterTopic,
    ElectAcceptingLoss,
    Election,
    MoveReplicas,
)
from mq.protocol.errors import Unavailable
from mq.protocol.replication import LogEnd, LostTail, RecordsDeleted, ReplicaFault
from tests.coordinator.rig import Rig


@pytest.fixture
def rig():
    return Rig(nodes=7)


def crash_all(rig):
    """A partition whose last full ISR is 2 and 3, both killed. Node 4 had fallen behind."""
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2, 3)
    rig.bury(2, 3)
    return p


def test_a_dead_leader_is_replaced_from_the_isr(rig):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2, 4)
    epoch = rig[p].leader_epoch
    rig.bury(2)
    assert (rig[p].leader, rig[p].isr) == (4, (4,))
    assert rig[p].leader_epoch > epoch


def test_an_eligible_replica_leads_when_the_isr_is_gone(rig):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2, 4)
    rig.propose(p, 2)
    rig.bury(2)
    assert (rig[p].leader, rig[p].isr, rig[p].eligible) == (4, (4,), (2,))


def test_a_replica_that_fell_behind_never_leads_by_default(rig):
    p = crash_all(rig)
    rig.log_ends_at(4, p, 1, 100)
    rig.run(5)
    assert rig[p].leader is None


def test_a_leader_back_from_a_clean_stop_leads_at_once_in_a_new_epoch(rig):
    p = rig.partition_on(2)
    epoch = rig[p].leader_epoch
    rig.stop(2)
    assert rig[p].leader is None
    rig.restart(2)
    assert rig[p].leader == 2
    assert rig[p].leader_epoch > epoch


def test_a_leader_that_restarts_cleanly_unnoticed_gets_a_new_epoch(rig):
    p = rig.partition_on(2, 3)
    epoch = rig[p].leader_epoch
    rig.hosts[2].clean_epoch = rig.hosts[2].node_epoch
    rig.restart(2)
    assert (rig[p].leader, rig[p].isr, rig[p].leader_epoch) == (2, (2, 3), epoch + 1)


def test_an_unclean_return_is_stored_with_its_consequences_before_the_node_hears(rig):
    p = rig.partition_on(2, 3)
    rig.restart(2)
    first = rig.hosts[2].updates[0].change
    (partition,) = first.partitions
    assert first.base is None
    assert (partition.id, partition.leader, partition.isr, partition.eligible) == (p, 3, (3,), ())


def test_a_clean_stop_in_an_earlier_epoch_does_not_count(rig):
    p = rig.partition_on(2)
    rig.stop(2)
    rig.restart(2)
    rig.restart(2)
    assert (rig[p].leader, rig[p].eligible) == (None, ())


def test_with_nobody_eligible_all_of_the_last_full_isr_is_awaited(rig):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, 1, 50)
    rig.log_ends_at(4, p, 1, 10)
    rig.run(5)
    assert rig[p].leader is None
    rig.log_ends_at(3, p, 1, 60)
    assert (rig[p].leader, rig.losses()) == (3, ())


def test_an_eligible_node_is_awaited_before_logs_are_compared(rig):
    p = crash_all(rig)
    rig.restart(2)
    rig.log_ends_at(2, p, 1, 50)
    assert (rig[p].leader, rig[p].eligible) == (None, (3,))


def test_a_later_epoch_beats_a_longer_log(rig):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, 1, 900)
    rig.log_ends_at(3, p, 2, 60)
    assert rig[p].leader == 3


@pytest.mark.parametrize(("saved_by", "other"), [(2, 3), (3, 2)])
def test_of_equal_logs_the_one_that_has_saved_a_deletion_leads(rig, saved_by, other):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(saved_by, p, 1, 60, deleted_below=40)
    rig.log_ends_at(other, p, 1, 60)
    assert rig[p].leader == saved_by


def test_a_longer_log_beats_a_saved_deletion(rig):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, 1, 60, deleted_below=40)
    rig.log_ends_at(3, p, 1, 61)
    assert rig[p].leader == 3


def test_a_log_end_from_before_a_restart_does_not_count(rig):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, 1, 900)
    rig.restart(2)
    rig.log_ends_at(3, p, 1, 60)
    assert rig[p].leader is None
    rig.log_ends_at(2, p, 1, 10)
    assert rig[p].leader == 3


def test_a_log_end_from_an_earlier_leader_epoch_does_not_count(rig):
    p = rig.partition_on(2)
    rig.restart(2)
    rig.report(2, LogEnd(p, rig[p].leader_epoch - 1, 1, 5))
    assert rig[p].leader is None


def test_the_furthest_log_is_awaited_if_its_node_dies_after_reporting(rig):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, 1, 900)
    rig.hosts[2].healthy = False
    rig.until(lambda: not rig.view.nodes[2].alive)
    rig.log_ends_at(3, p, 1, 60)
    assert rig[p].leader is None
    rig.hosts[2].healthy = True
    rig.until(lambda: rig[p].leader == 2)


@pytest.mark.parametrize("end", [(None, 0), (1, 60)])
def test_an_empty_disk_that_returns_last_does_not_lead(rig, end):
    p = crash_all(rig)
    rig.wipe(2)
    rig.restart(3, 2)
    rig.log_ends_at(3, p, *end)
    rig.log_ends_at(2, p, None, 0)
    assert (rig[p].leader, rig.losses()) == (3, ())


def test_an_intact_member_of_the_last_full_isr_keeps_outsiders_from_leading(rig):
    p = crash_all(rig)
    rig.wipe(2)
    rig.restart(3, 2)
    rig.log_ends_at(4, p, 2, 10)
    rig.log_ends_at(3, p, 1, 60)
    rig.log_ends_at(2, p, 1, 70)
    assert (rig[p].leader, set(rig[p].last_full_isr)) == (2, {2, 3})
    assert len(rig.losses()) == 1


def test_a_damaged_log_ranks_last(rig):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, 9, 900, damaged=True)
    rig.log_ends_at(3, p, 1, 60)
    assert (rig[p].leader, rig.losses()) == (3, ())


def test_electing_an_empty_disk_is_reported_even_by_a_successor(rig):
    p = rig.partition_on(2)
    rig.wipe(2)
    rig.restart(2)
    rig.bury(1)
    rig.log_ends_at(2, p, None, 0)
    (loss,) = rig.losses()
    assert rig[p].leader == loss.election.leader == 2
    assert "empty disk" in loss.cause
    assert any("may have lost acknowledged records" in line for line in rig.log)

    rig.restart(2)
    rig.log_ends_at(2, p, 5, 10)
    assert (rig[p].leader, rig.losses()) == (2, (loss,))


def test_electing_a_damaged_log_is_reported(rig):
    p = rig.partition_on(2)
    rig.restart(2)
    rig.log_ends_at(2, p, None, 0, damaged=True)
    assert "damaged" in rig.losses()[0].cause


def last_replica_goes_offline(rig):
    p = rig.partition_on(2, 3, config={"min.insync.replicas": "1"})
    rig.propose(p, 2)
    rig.report(2, ReplicaFault(p, rig[p].leader_epoch, "the checkpoint is missing", offline=True))
    rig.log_ends_at(2, p, None, 0, damaged=True)
    rig.log_ends_at(3, p, 1, 60)
    return p


def test_the_last_replica_that_cannot_use_its_log_is_awaited_until_it_is_restarted(rig):
    p = last_replica_goes_offline(rig)
    rig.bury(1)
    assert (rig[p].leader, rig[p].eligible) == (None, (2,))
    assert any("the checkpoint is missing" in line for line in rig.log)
    rig.stop(2)
    rig.restart(2)
    assert (rig[p].leader, rig.losses()) == (2, ())


def test_the_last_replica_leads_again_without_a_restart_once_a_peer_has_patched_it(rig):
    p = last_replica_goes_offline(rig)
    rig.log_ends_at(2, p, 1, 100)
    assert (rig[p].leader, rig.losses()) == (2, ())


def test_an_operator_may_give_up_on_the_last_replica_that_cannot_use_its_log(rig):
    p = last_replica_goes_offline(rig)
    rig.ask(ElectAcceptingLoss((p,)))
    assert (rig[p].leader, rig[p].eligible, len(rig.losses())) == (3, (), 1)


def test_a_lagging_replica_does_not_replace_a_log_that_may_yet_be_repaired(rig):
    p = rig.partition_on(2, 3, config={"min.insync.replicas": "1"})
    rig.propose(p, 2)
    rig.restart(2)
    rig.log_ends_at(3, p, 1, 60)
    rig.log_ends_at(2, p, None, 0, damaged=True)
    assert rig[p].leader is None
    rig.restart(2)
    rig.log_ends_at(2, p, 1, 100)
    assert (rig[p].leader, rig.losses()) == (2, ())


def test_a_damaged_log_that_lost_an_election_no_longer_counts_as_intact(rig):
    p = crash_all(rig)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, None, 0, damaged=True)
    rig.log_ends_at(3, p, 1, 60)
    rig.wipe(3)
    rig.restart(3)
    for node_id, last_epoch, end_offset in [(2, 1, 20), (3, None, 0), (4, 1, 10)]:
        rig.log_ends_at(node_id, p, last_epoch, end_offset)
    assert (rig[p].leader, len(rig.losses())) == (2, 1)


def test_a_lagging_replica_leads_rather_than_an_empty_disk(rig):
    p = rig.partition_on(2, 3, config={"min.insync.replicas": "1"})
    rig.propose(p, 2)
    rig.wipe(2)
    rig.restart(2)
    rig.log_ends_at(2, p, None, 0)
    rig.log_ends_at(3, p, 1, 60)
    assert (rig[p].leader, len(rig.losses())) == (3, 1)


def test_switching_on_unclean_election_elects_a_live_replica_and_reports_it(rig):
    p = crash_all(rig)
    rig.log_ends_at(4, p, 1, 10)
    rig.ask(AlterTopic(p.topic_id, {"unclean.leader.election.enable": "true"}))
    assert (rig[p].leader, rig[p].eligible, rig[p].last_full_isr) == (4, (), (4,))
    assert "unclean" in rig.losses()[0].cause


def test_an_operator_may_accept_the_loss(rig):
    p = crash_all(rig)
    healthy = rig.partition_on(5, 6)
    with pytest.raises(Unavailable):
        rig.ask(ElectAcceptingLoss((p,)))
    rig.log_ends_at(4, p, 1, 10)
    election = Election(rig.view.topics[p.topic_id].name, 0, 4)
    assert rig.ask(ElectAcceptingLoss((p, healthy, p))) == (election,)
    assert rig.ask(ElectAcceptingLoss((p,))) == ()
    assert [loss.election for loss in rig.losses()] == [election]


def test_leadership_returns_to_the_preferred_node_a_while_after_it_rejoins(rig):
    p = rig.partition_on(2, 3, 4)
    rig.restart(2)
    rig.run(5)
    assert rig[p].leader == 3
    rig.propose(p, 3, 4, 2)
    assert 2 < rig.until(lambda: rig[p].leader == 2) < 4


def test_a_single_node_leads_again_at_once_after_a_kill():
    rig = Rig(nodes=1)
    p = rig.partition_on(1)
    began = rig.now
    rig.restart(1)
    rig.log_ends_at(1, p, 1, 10)
    assert (rig[p].leader, rig.losses()) == (1, ())
    assert rig.now - began < 0.1


def test_a_deletion_is_stored_on_the_leaders_word_and_outlasts_any_election(rig):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2, 3)
    epoch = rig[p].leader_epoch
    for node_id, in_epoch, below in ((2, epoch, 40), (2, epoch, 30), (3, epoch, 50), (2, -1, 50)):
        rig.report(node_id, RecordsDeleted(p, in_epoch, below))
    rig.bury(2, 3)
    rig.restart(2, 3)
    rig.log_ends_at(2, p, 1, 60, deleted_below=40)
    rig.log_ends_at(3, p, 1, 61)
    assert (rig[p].leader, rig[p].deletion, rig[p].cuts) == (3, (40, epoch), ())


def test_a_loss_is_not_acknowledged_unseen_when_the_clock_goes_back(rig, monkeypatch):
    def lose_a_disk(node_id):
        p = rig.partition_on(node_id)
        rig.wipe(node_id)
        rig.restart(node_id)
        rig.log_ends_at(node_id, p, None, 0)

    lose_a_disk(2)
    (seen,) = rig.losses()
    monkeypatch.setattr("mq.coordinator.active.Draft", lambda state, _: Draft(state, 1))
    lose_a_disk(3)
    rig.ask(AcknowledgeLosses(seen.timestamp_ms))
    assert [loss.acknowledged for loss in rig.losses()] == [True, False]


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_leader_that_acknowledged_alone_is_compared_before_a_move_drops_it(rig, is_lost):
    p = rig.partition_on(2, 3, 4)
    rig.propose(p, 2, 3, 4, early_acks=(2,))
    rig.ask(MoveReplicas(p, (3, 4)))
    assert (rig[p].leader, rig[p].replicas, rig.losses()) == (3, (2, 3, 4), ())
    if is_lost:
        rig.report(2, LostTail(p, rig[p].leader_epoch, 5, 7))
    else:
        rig.propose(p, 2, 3, 4, early_acks=())
    assert rig[p].replicas == (3, 4)
    assert ["drops offsets 5 to 6" in loss.cause for loss in rig.losses()] == [True] * is_lost
