"""How a leader changes its ISR: only through the coordinator."""

from mq.process.supervision import Update
from mq.protocol.metadata import MetadataDelta, Node
from mq.protocol.replication import ProposeIsr
from tests.replica.stage import LAG_SECONDS, PARTITION, Stage


def without_node_3():
    stage = Stage()
    stage.cut_off.add(3)
    stage.decide(isr=(1, 2))
    stage.produce(1, b"a")
    stage[1].reports.clear()
    stage.decide()
    return stage


def test_an_idle_follower_that_says_nothing_does_not_lag():
    stage = Stage()
    stage.cut_off.add(3)
    stage.wait(3 * LAG_SECONDS)
    assert stage[1].reports == []


def test_a_lagging_follower_counts_until_its_removal_is_stored():
    stage = Stage()
    stage.cut_off.add(3)
    send = stage.produce(1, b"a")
    stage.wait(LAG_SECONDS + 1)
    assert stage[1].reports[-1] == ProposeIsr(PARTITION, stage.state.version, (1, 2), {})
    assert send.result is None
    stage.decide(isr=(1, 2))
    assert send.result == 0


def test_a_follower_that_catches_up_is_proposed_under_its_node_epoch():
    stage = without_node_3()
    stage.heal()
    assert stage[1].reports[-1] == ProposeIsr(PARTITION, stage.state.version, (1, 2, 3), {3: 1})


def test_a_proposed_follower_counts_for_as_long_as_the_proposal_could_succeed():
    stage = without_node_3()
    stage.heal()
    stage.cut_off.add(3)
    send = stage.produce(1, b"b")
    stage.wait(LAG_SECONDS + 1)
    assert send.result is None
    assert len(stage[1].reports) > 1, "an unanswered proposal is repeated"
    stage.decide()
    assert send.result == 1


def test_progress_from_before_a_restart_admits_nobody():
    stage = without_node_3()
    stage.heal()
    stage.cut_off.add(3)
    stage[3].disk.wipe()
    stage[3].boot()
    stage[1].reports.clear()
    stage.decide()
    stage.wait(1)
    assert stage[1].reports == []
    stage.heal()
    assert stage[1].reports[-1].joining == {3: 2}


def test_a_follower_at_the_high_watermark_but_short_of_the_epochs_start_stays_out():
    stage = without_node_3()
    stage.cut_off.add(1)
    stage.elect(2, isr=(2,), eligible=(1,))
    assert stage[2].log.high_watermark == stage[3].log.end_offset == 0
    stage[3].disk.capacity_bytes = 0  # It can ask, but not copy.
    stage.cut_off.remove(3)
    stage.wait(2.5)
    assert stage[2].reports == []
    stage[3].disk.capacity_bytes = None
    stage.wait(3)
    assert stage[2].reports[-1].isr == (2, 3)


def test_an_idle_partition_costs_no_ticks_while_a_replica_is_dead_and_proposes_it_once_alive():
    stage = without_node_3()
    host = stage[1].host

    def tell_whether_node_3_is(alive):
        node = Node(3, stage[3].epoch, alive, "", "", ("",))
        base = host.settled_revision
        host.update(Update(stage[1].epoch, MetadataDelta("cluster", base, base + 1, 1, 1, (node,))))
        stage.wait(0.25)

    tell_whether_node_3_is(alive=False)
    stage.heal()
    assert (stage[3].log.end_offset, stage[1].reports) == (1, [])
    assert host.replicas.get(PARTITION).is_idle

    tell_whether_node_3_is(alive=True)
    assert stage[1].reports[-1].isr == (1, 2, 3)
