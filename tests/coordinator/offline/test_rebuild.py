"""What a rebuild concludes from inventories that disagree."""

from random import Random

import pytest
from msgspec.structs import replace

from mq.coordinator.cluster.state import ClusterState
from mq.coordinator.offline.inventory import Inventory, LogExtent, ReplicaInventory
from mq.coordinator.offline.rebuild import rebuild
from mq.coordinator.store.metadata_log import decode_entries
from mq.log.leader_epochs import EpochStart
from mq.protocol.errors import Error
from mq.protocol.metadata import Growth, Node, PartitionId, ReplicaLabel, Topic
from mq.protocol.settings import TopicConfig

ORDERS = Topic(7, "orders", 1, TopicConfig())
FIRST = PartitionId(7, 0)


def copy(
    end=5, epochs=((1, 0),), mark=0, *, topic=ORDERS, number=0, replicas=(1, 2, 3), **label_fields
):
    fields = {"min_isr": 2, "cluster_id": "ours", "revision": 5} | label_fields
    reach = LogExtent(tuple(EpochStart(*each) for each in epochs), end, mark, 0)
    return ReplicaInventory(
        PartitionId(topic.id, number), ReplicaLabel(topic, number, replicas, **fields), reach
    )


def node(node_id, *copies, revision=20, deleted=(), knows=(1, 2, 3)):
    nodes = tuple(Node(each, 4, True, "a:1", "a:2", ("a:3",)) for each in knows)
    return Inventory("ours", node_id, f"f{node_id}", 2, revision, 6, nodes, deleted, copies)


def build(*inventories):
    """The result, and the state that a coordinator reads from it."""
    built, state = rebuild(inventories, 0, Random(0)), ClusterState()
    for entry in decode_entries(*built.contents()):
        state.apply(entry)
    return built, state


def candidates_among(*copies):
    built, state = build(*(node(n, each) for n, each in enumerate(copies, 1) if each))
    return state.view.partitions[FIRST].last_full_isr, built.losses


def test_every_epoch_and_the_revision_are_above_those_on_disk():
    _, state = build(node(1, copy()), node(2, copy(9, ((1, 0), (40, 5)))), node(3, revision=90))
    view = state.view
    assert view.partitions[FIRST].leader_epoch > 40
    assert view.coordinator_epoch > 6
    assert min(each.epoch for each in view.nodes.values()) > 4
    assert view.revision > 90
    assert not state.has_forked_from(90, term_id=123)


def test_a_second_rebuild_uses_no_epoch_of_the_first_even_where_no_given_disk_shows_it():
    wide = replace(ORDERS, partition_count=2)
    given = node(1, copy(9, ((50_000, 0),), topic=wide))
    first = build(given)[1].view
    ran = replace(given, revision=first.revision + 9, coordinator_epoch=first.coordinator_epoch + 1)
    second = build(ran)[1].view
    highest = max(each.leader_epoch for each in first.partitions.values())
    assert min(each.leader_epoch for each in second.partitions.values()) > highest + 1000


def test_a_copy_that_lags_cannot_lead():
    assert candidates_among(copy(3), copy(9), copy(8)) == ((2, 3), [])


def test_a_copy_that_missed_a_deletion_of_records_cannot_lead_unless_it_alone_has_the_rest():
    trimmed = replace(copy(9), reach=replace(copy(9).reach, deleted_below=4))
    assert candidates_among(copy(9), trimmed, trimmed) == ((2, 3), [])
    assert candidates_among(copy(12), copy(12), trimmed) == ((1, 2), [])


def test_a_deletion_that_any_copy_has_saved_is_stored_for_the_leader():
    trimmed = replace(copy(9), reach=replace(copy(9).reach, deleted_below=4))
    _, state = build(node(1, copy(12)), node(2, copy(12)), node(3, trimmed))
    assert state.view.partitions[FIRST].deletion == (4, 1)


def test_a_longer_tail_of_an_older_epoch_does_not_lead():
    later = copy(7, ((1, 0), (2, 5)))
    assert candidates_among(copy(50), later, later) == ((2, 3), [])


def test_a_late_epoch_on_one_copy_does_not_beat_an_older_tail_that_may_be_committed():
    assert candidates_among(copy(9), copy(6, ((1, 0), (2, 5))), copy(9)) == ((1, 3), [])


def test_what_a_high_watermark_has_passed_is_kept():
    candidates, _ = candidates_among(copy(9, mark=9), copy(6, ((1, 0), (2, 5))), None)
    assert candidates == (1,)


def test_tails_that_conflict_while_a_node_is_missing_are_a_possible_loss():
    candidates, (loss,) = candidates_among(copy(9), copy(6, ((1, 0), (2, 5))), None)
    assert candidates == (2,)
    assert "node 1 has other records at offsets 5 to 8" in loss


def test_a_missing_node_is_named_and_costs_nothing_while_it_cannot_have_acknowledged_alone():
    built, state = build(node(1, copy(9)), node(2, copy(5)))
    assert (built.missing_nodes, built.losses) == ([3], [])
    partition = state.view.partitions[FIRST]
    assert (partition.replicas, partition.last_full_isr) == ((1, 2, 3), (1,))


@pytest.mark.parametrize(
    "second", [None, replace(copy(), reach=None), replace(copy(), is_partial=True)]
)
def test_two_replicas_without_a_whole_copy_are_a_possible_loss_that_the_store_keeps(second):
    built, state = build(node(1, copy()), node(2, *filter(None, [second])))
    assert "only nodes 2, 3" in built.losses[0]
    assert len(state.losses) == 1


def test_the_latest_label_decides_the_settings_and_the_partitions():
    grown = Topic(7, "orders", 2, TopicConfig(retention_ms=5000))
    copies = [copy(topic=grown, number=number, revision=9) for number in (0, 1)]
    built, state = build(node(1, copy(), revision=30), node(2, *copies), node(3, *copies))
    assert state.view.topics == {7: grown}
    assert "differ" in built.remarks[0]


def test_a_growth_is_kept_and_new_batches_fall_behind_its_boundary():
    grown = Topic(7, "orders", 2, TopicConfig(), (Growth(1, 50_000),))
    copies = [copy(topic=grown, number=number) for number in (0, 1)]
    _, state = build(*(node(node_id, *copies) for node_id in (1, 2, 3)))
    assert state.view.topics == {7: grown}
    assert state.view.partitions[FIRST].leader_epoch > 50_000


def test_a_partition_with_no_copy_waits_for_the_missing_node_which_so_keeps_its_files():
    wide = replace(ORDERS, partition_count=2)
    built, state = build(node(1, copy(topic=wide, replicas=(1,), min_isr=1)), node(2))
    assert state.view.partitions[PartitionId(7, 1)].replicas == (3,)
    assert "orders/1 has no copy" in built.losses[0]


def test_a_topic_that_was_deleted_while_a_node_was_away_stays_deleted():
    _, state = build(node(1, copy(), revision=6), node(2, deleted=(7,)), node(3, deleted=(7,)))
    assert (state.view.topics, list(state.view.deleted_topics)) == ({}, [7])


def test_of_two_topics_with_one_name_the_later_counts_and_no_files_are_given_up():
    again = copy(topic=replace(ORDERS, id=3), revision=9)
    _, state = build(node(1, copy()), node(2, again), node(3, again))
    assert (list(state.view.topics), state.view.deleted_topics) == ([3], {})


def test_half_a_move_keeps_every_replica_and_the_minimum_isr_until_the_newcomer_has_joined():
    moving = {"replicas": (1, 2), "min_isr": 1}
    built, state = build(node(1, copy(9, **moving)), node(2, copy(2, **moving)), node(3))
    partition = state.view.partitions[FIRST]
    assert (partition.replicas, partition.min_isr, partition.last_full_isr) == ((1, 2), 1, (1,))
    assert (state.notes[FIRST].target, built.losses) == ((1, 2), [])


def test_a_copy_that_a_finished_move_dropped_does_not_count():
    moved = copy(9, replicas=(2, 3), revision=9)
    _, state = build(node(1, copy(50)), node(2, moved), node(3, moved))
    partition = state.view.partitions[FIRST]
    assert partition.replicas == partition.last_full_isr == (2, 3)


def test_a_copy_whose_label_is_lost_still_counts():
    assert candidates_among(replace(copy(9, mark=9), label=None), copy(), copy()) == ((1,), [])


def test_a_partition_folder_from_another_cluster_is_left_out():
    built, state = build(node(1, copy(cluster_id="theirs")), node(2), node(3))
    assert not state.view.topics
    assert "another cluster" in built.remarks[0]


@pytest.mark.parametrize(
    ("other", "reason"), [(replace(node(2), cluster_id="theirs"), "foreign"), (node(1), "2 times")]
)
def test_folders_that_cannot_be_one_cluster_are_refused(other, reason):
    with pytest.raises(Error, match=reason):
        build(node(1), other)
