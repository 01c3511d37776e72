"""Nodes that start on a rebuilt store."""

from random import Random

import pytest

from mq.coordinator.offline.inventory import Inventory, LogExtent, ReplicaInventory
from mq.coordinator.offline.rebuild import rebuild
from mq.coordinator.store.metadata_log import HEAD_KEY
from mq.log.leader_epochs import EpochStart
from mq.protocol import checked_json
from mq.protocol.control import AddPartitions
from mq.protocol.metadata import PartitionId, ReplicaLabel
from mq.protocol.moves import RemoveNodes
from mq.protocol.replication import LogEnd
from tests.coordinator.moves.steering import finish, start
from tests.coordinator.rig import Rig


def inventory(rig, node_id):
    """Each replica has five records."""
    host = rig.hosts[node_id]
    view, copies = host.view, []
    for id, each in view.partitions.items():
        if node_id in each.replicas:
            places = id.number, each.replicas, each.min_isr
            label = ReplicaLabel(view.topics[id.topic_id], *places, view.cluster_id, view.revision)
            copies.append(ReplicaInventory(id, label, LogExtent((EpochStart(1, 0),), 5, 5, 0)))
    folder = view.cluster_id, node_id, host.folder_id, host.incarnation, view.revision
    return Inventory(*folder, view.coordinator_epoch, tuple(view.nodes.values()), (), tuple(copies))


def replace_store(rig, *inventories):
    rig.kill(*rig.hosts)
    head, chunks = rebuild(inventories, 0, Random(0)).contents()
    rig.store.values = {**chunks, HEAD_KEY: checked_json.encode(head)}


def test_a_node_that_has_run_since_its_inventory_is_refused():
    rig = Rig()
    outdated = inventory(rig, 2)
    rig.partition_on(2, 3)
    replace_store(rig, inventory(rig, 1), outdated, inventory(rig, 3))
    rig.hosts[1].incarnation += 3  # Starts that found no store.
    rig.restart(1, 3)
    rig.start(2)
    rig.until(lambda: rig.hosts[2].fatal or rig.hosts[2].node_epoch)
    assert "since the inventory" in (rig.hosts[2].fatal or "")

    rig.kill(3)
    rig.restart(3)


@pytest.fixture
def away():
    """A store rebuilt without node 2, and a partition that only that node holds."""
    rig = Rig(nodes=2)
    topic_id = rig.partition_on(1).topic_id
    rig.ask(AddPartitions(topic_id, 2))
    partition = PartitionId(topic_id, 1)
    rig.until(lambda: rig.hosts[1].view.partitions.get(partition))
    assert rig[partition].replicas == (2,)
    replace_store(rig, inventory(rig, 1))
    rig.restart(1)
    return rig, partition


def test_a_missing_node_that_returns_with_the_only_copy_has_lost_nothing(away):
    rig, partition = away
    rig.restart(2)
    rig.log_ends_at(2, partition, 1, 5)
    rig.until(lambda: rig[partition].leader == 2)
    assert rig.losses() == ()
    assert not any("empty disk" in line for line in rig.log)


@pytest.mark.parametrize("is_wiped", [True, False])
def test_a_missing_node_that_returns_without_the_only_copy_is_a_loss(away, is_wiped):
    rig, partition = away
    if is_wiped:
        rig.wipe(2)
    rig.restart(2)
    rig.report(2, LogEnd(partition, rig[partition].leader_epoch, None, 0, missing=not is_wiped))
    rig.until(lambda: rig[partition].leader == 2)
    (loss,) = rig.losses()
    assert "empty disk" in loss.cause


def test_a_repaired_log_is_not_called_an_empty_disk(away):
    rig, partition = away
    rig.restart(2)
    rig.report(2, LogEnd(partition, rig[partition].leader_epoch, 1, 5, missing=True))
    rig.until(lambda: rig[partition].leader == 2)
    (loss,) = rig.losses()
    assert "repaired" in loss.cause


def test_missing_nodes_that_were_removed_are_refused_and_their_ids_are_free():
    rig = Rig(nodes=3)
    rig.partition_on(1)
    replace_store(rig, inventory(rig, 1))
    rig.restart(1)
    start(rig, RemoveNodes((2, 3)))
    finish(rig)
    rig.add(3, name="successor")
    rig.until(lambda: rig.hosts["successor"].node_epoch)
    for node_id in (2, 3):
        old = rig.hosts[node_id]
        rig.start(node_id)
        rig.until(lambda old=old: old.fatal or old.node_epoch)
        assert "was removed" in (old.fatal or "")
    rig.kill("successor")
    rig.restart("successor")
