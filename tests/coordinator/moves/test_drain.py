import pytest

from mq.protocol.control import MoveReplicas
from mq.protocol.errors import Error, InvalidConfig
from mq.protocol.moves import DrainNode, UndrainNode
from tests.coordinator.moves.steering import catch_up, layout
from tests.coordinator.rig import Rig


def leaders(rig):
    return {each.id: each.leader for each in rig.view.partitions.values()}


def test_leaderships_leave_and_return_as_the_dry_runs_say_and_no_replica_moves():
    rig = Rig(3)
    rig.create(9)
    before, replicas = leaders(rig), layout(rig)
    foreseen = rig.ask(DrainNode(2, dry_run=True))
    assert (len(foreseen), leaders(rig), rig.view.nodes[2].drained) == (3, before, False)
    assert rig.ask(DrainNode(2)) == foreseen
    rig.run(5)
    assert 2 not in leaders(rig).values()
    assert rig.ask(UndrainNode(2, dry_run=True)) == rig.ask(UndrainNode(2))
    assert (leaders(rig), layout(rig)) == (before, replicas)


def test_a_drain_outlasts_a_restart_and_a_takeover():
    rig = Rig(3)
    rig.create(6)
    before = leaders(rig)
    rig.ask(DrainNode(1))
    rig.stop(1)
    rig.restart(1)
    catch_up(rig)
    rig.run(5)
    assert 1 not in leaders(rig).values()
    rig.ask(UndrainNode(1))
    assert leaders(rig) == before


def test_a_node_undrained_while_down_leads_again_once_it_is_in_sync():
    rig = Rig(3)
    p = rig.partition_on(2, 3, 1)
    rig.ask(DrainNode(2))
    rig.stop(2)
    assert rig.ask(UndrainNode(2)) == ()
    rig.restart(2)
    catch_up(rig)
    rig.until(lambda: rig[p].leader == 2)


def test_a_drain_that_would_leave_too_few_in_sync_is_refused():
    rig = Rig(3)
    rig.create(3)
    rig.ask(DrainNode(2))
    with pytest.raises(Error, match=r"below the minimum ISR.*undrain 2"):
        rig.ask(DrainNode(3))
    rig.ask(UndrainNode(2))
    rig.bury(2)
    with pytest.raises(Error, match=r"below the minimum ISR.*health --wait"):
        rig.ask(DrainNode(3))
    assert not rig.view.nodes[3].drained


def test_a_drained_node_leads_only_while_no_other_can():
    rig = Rig(3)
    p = rig.partition_on(2, 3, config={"min.insync.replicas": "1"})
    rig.ask(DrainNode(2))
    rig.bury(3)
    assert rig[p].leader == 2
    rig.restart(3)
    catch_up(rig)
    assert rig[p].leader == 3


def test_a_drained_node_gets_new_replicas_only_for_want_of_others_and_never_leads_them():
    rig = Rig(3)
    rig.ask(DrainNode(3))
    pairs, triples = (rig.view.partitions_of(rig.create(6, count)) for count in (2, 3))
    assert all(3 not in each.replicas for each in pairs)
    assert all(3 in each.replicas[1:] and each.leader != 3 for each in triples)
    with pytest.raises(InvalidConfig, match="Node 3 is drained"):
        rig.ask(MoveReplicas(pairs[0].id, (1, 3)))


def test_a_full_disk_does_not_count_among_those_that_a_drain_leaves():
    rig = Rig(3)
    p = rig.partition_on(1, 2, 3)
    rig.hosts[3].membership.tick(rig.now, healthy=True, disk_full=True)
    rig.until(lambda: rig.view.nodes[3].disk_full)
    assert 3 in rig[p].isr
    with pytest.raises(Error, match="Free disk space on node 3"):
        rig.ask(DrainNode(2))
    rig.ask(DrainNode(3))
