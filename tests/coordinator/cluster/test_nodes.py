"""Registration, liveness, leaving, and how metadata reaches nodes. Times are virtual."""

import copy

import pytest

from mq.coordinator.cluster.publisher import RECENT_CHANGES
from mq.protocol.control import AlterTopic, DeleteTopic
from tests.coordinator.rig import Rig


@pytest.fixture
def rig():
    return Rig()


def test_a_quiet_cluster_changes_nothing(rig):
    rig.create(partitions=6)
    revision = rig.view.revision
    rig.run(30)
    assert rig.view.revision == revision


def test_a_node_with_a_hung_child_is_dead_until_it_recovers(rig):
    epoch = rig.hosts[2].node_epoch
    rig.hosts[2].healthy = False
    assert 1.7 < rig.until(lambda: not rig.view.nodes[2].alive) < 2.1
    rig.hosts[2].healthy = True
    rig.until(lambda: rig.view.nodes[2].alive)
    assert rig.view.nodes[2].epoch == epoch


@pytest.mark.parametrize("phase", [0, 0.1, 0.2, 0.3, 0.4])
def test_a_leader_that_also_coordinated_is_replaced_within_three_seconds(rig, phase):
    p = rig.partition_on(1, 2, 3)
    rig.run(phase)
    rig.kill(1)
    assert rig.until(lambda: rig[p].leader == 2) < 2.7
    assert [node.alive for node in rig.view.nodes.values()] == [False, True, True]


def test_a_leaving_node_hands_over_at_once(rig):
    p = rig.partition_on(1, 2, 3)
    began = rig.now
    rig.stop(1)
    assert rig[p].leader == 2
    rig.until(lambda: rig.active)
    assert rig.now - began < 0.35


def test_no_late_heartbeat_revives_a_node_that_left(rig):
    ghost = copy.deepcopy(rig.hosts[2].membership)
    rig.stop(2)
    rig.hosts[2].membership = ghost
    rig.run(1)
    assert not rig.view.nodes[2].alive


def test_a_registration_whose_answer_is_lost_takes_one_epoch(rig):
    host = rig.hosts[2]
    host.hears = False
    rig.start_data_plane(2)
    rig.run(3)
    host.hears = True
    rig.until(lambda: host.node_epoch)
    assert (host.node_epoch, rig.view.nodes[2].alive) == (2, True)


def test_a_stale_process_is_told_to_stop_and_takes_no_role(rig):
    stale = rig.hosts[2]
    rig.add(2, name="later", folder_id=stale.folder_id, incarnation=stale.incarnation)
    rig.until(lambda: stale.fatal)
    assert "A later start of node 2" in stale.fatal
    assert all(node.epoch == 1 for update in stale.updates for node in update.change.nodes)


def test_a_copy_of_a_data_folder_does_not_share_its_epoch(rig):
    twin = rig.add(2, name="twin", folder_id=rig.hosts[2].folder_id)
    rig.until(lambda: twin.fatal)
    assert (twin.updates, rig.hosts[2].fatal) == ([], None)


def test_a_backup_from_before_the_latest_start_does_not_pass_for_that_start(rig):
    rig.restart(2)
    rig.hosts[2].incarnation -= 1
    rig.start(2)
    rig.until(lambda: rig.hosts[2].fatal)
    assert rig.hosts[2].updates == []


@pytest.mark.parametrize("finds_a_coordinator", [True, False])
def test_a_restored_store_is_refused_even_once_it_is_ahead_again(rig, finds_a_coordinator):
    rig.bury(3)
    rig.run(1)
    backup = dict(rig.store.values)
    rig.restart(1)
    rig.create()
    rig.kill(1, 2)

    rig.store.values = backup
    rig.restart(3)
    rig.run(10)
    while rig.view.revision <= rig.hosts[1].highest_revision:
        rig.create()
    if not finds_a_coordinator:
        rig.stop(3)
    writes = len(rig.store.swaps)
    rig.start(1)
    rig.until(lambda: rig.hosts[1].fatal)

    assert "rolled back and written again" in rig.hosts[1].fatal
    assert rig.hosts[1].updates == []
    assert finds_a_coordinator or len(rig.store.swaps) == writes


def test_a_second_node_with_one_id_is_refused_by_name(rig):
    twin = rig.add(2, name="twin")
    rig.until(lambda: twin.fatal)
    assert "Two nodes have the id 2" in twin.fatal
    assert rig.hosts[2].address in twin.fatal
    assert rig.view.nodes[2].epoch == 1


def test_a_new_disk_is_accepted_once_the_old_one_has_expired(rig):
    rig.wipe(2)
    rig.start(2)
    assert rig.until(lambda: rig.hosts[2].node_epoch) > 1.7
    assert any("Node 2 is back with an empty disk" in line for line in rig.log)


@pytest.mark.parametrize(
    ("folder", "cause"),
    [({"cluster_id": "other"}, "cluster other"), ({"highest_revision": 99}, "rolled back")],
)
def test_the_coordinator_refuses_a_node_that_remembers_another_history(rig, folder, cause):
    host = rig.hosts[2]
    vars(host).update(folder)
    rig.start_data_plane(2)
    rig.until(lambda: host.fatal)
    assert cause in host.fatal
    assert rig.view.nodes[2].epoch == 1


def test_a_coordinator_that_hears_nobody_lets_another_try(rig):
    rig.hosts[1].cut_off = True
    rig.until(lambda: not rig.view.nodes[1].alive)
    rig.run(10)
    assert rig.active.node_id != 1
    assert [line for line in rig.log if "is dead" in line] == [
        "Node 1 is dead: it has fallen silent"
    ]


def test_a_coordinator_resigns_only_once_when_most_nodes_are_really_dead(rig):
    rig.bury(2, 3)
    rig.run(10)
    assert rig.view.coordinator_epoch == 2


def test_a_pause_of_the_whole_cluster_expires_nobody(rig):
    rig.now += 60
    rig.run(5)
    assert not any("is dead" in line or "silent" in line for line in rig.log)


def test_a_node_finds_the_successor_without_its_own_coordinator(rig):
    rig.hosts[3].coordinator = None
    rig.bury(1)
    rig.run(5)
    assert rig.hosts[3].view.coordinator == 2
    assert not any("Node 3 is dead" in line for line in rig.log)


@pytest.mark.parametrize(("missed", "snapshots"), [(3, 0), (RECENT_CHANGES + 1, 1)])
def test_a_node_catches_up_by_changes_or_when_far_behind_by_a_snapshot(rig, missed, snapshots):
    doomed, topic = rig.create(), rig.create()
    host = rig.hosts[2]
    host.hears, host.updates = False, []
    rig.submit(DeleteTopic(doomed.id))
    for number in range(missed):
        rig.submit(AlterTopic(topic.id, {"retention.ms": str(number)}))
    host.hears = True
    rig.until(lambda: host.view.revision == rig.view.revision)
    assert host.view.snapshot() == rig.hosts[1].view.snapshot()
    assert doomed.id in host.view.deleted_topics
    assert sum(update.change.base is None for update in host.updates) == snapshots


def test_a_takeover_reaches_nodes_as_a_change(rig):
    rig.create(partitions=6)
    rig.hosts[3].updates.clear()
    rig.bury(1)
    assert rig.hosts[3].view.coordinator_epoch == 2
    assert all(update.change.base is not None for update in rig.hosts[3].updates)


@pytest.mark.parametrize("seed", range(5))
def test_views_converge_over_a_network_that_loses_and_repeats(seed):
    rig = Rig(seed=seed)
    rig.copies = lambda: rig.random.choice([0, 1, 1, 2])
    for node_id in (2, 3, 1):
        rig.create(partitions=3)
        rig.restart(node_id)
    rig.stop(2)
    rig.restart(2)
    rig.copies = lambda: 1
    rig.run(5)
    first, *others = (host.view.snapshot() for host in rig.hosts.values())
    assert others == [first, first]
    assert [node.alive for node in first.nodes] == [True] * 3


def test_a_failover_of_thousands_is_one_write_and_a_few_lines(rig):
    rig.create(partitions=3000)
    rig.store.swaps.clear()
    rig.log.clear()
    rig.bury(2)
    assert {partition.leader for partition in rig.view.partitions.values()} == {1, 3}
    assert sum(len(writes) > 1 for writes in rig.store.swaps) == 1
    assert len(rig.log) == 3
