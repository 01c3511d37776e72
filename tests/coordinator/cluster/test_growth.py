"""The pause before a topic grows, and new partitions whose node dies."""

import msgspec
import pytest

from mq.coordinator.leader_requests import LeaderRequests
from mq.protocol.control import AddPartitions, AlterTopic, CreateTopic, Done, Offsets
from mq.protocol.errors import InvalidPartitionCount, Unavailable
from mq.protocol.metadata import PartitionId
from tests.coordinator.rig import Rig

COMPACT = {"cleanup.policy": "compact"}


@pytest.fixture
def rig():
    return Rig()


def stall_in_the_pause(rig, topic):
    """Ask for a growth, whose pause a node other than the coordinator's never acts on."""
    late = next(host for host in rig.hosts.values() if host is not rig.active)
    late.settles = False
    caller = rig.submit(AddPartitions(topic.id, 2))
    rig.run(1)
    paused = rig.view.topics[topic.id]
    assert (paused.is_about_to_grow, paused.partition_count) == (True, 1)
    return late, caller


def test_a_topic_grows_once_every_replica_has_paused(rig):
    topic = rig.create()
    late, caller = stall_in_the_pause(rig, topic)
    late.settles = True
    rig.until(lambda: caller in rig.replies)
    grown = rig.view.topics[topic.id]
    assert (rig.replies[caller], grown.is_about_to_grow, grown.partition_count) == (
        Done(),
        False,
        2,
    )


def test_a_node_that_stays_behind_ends_the_pause_and_causes_no_other(rig):
    topic = rig.create()
    late, caller = stall_in_the_pause(rig, topic)
    rig.until(lambda: caller in rig.replies)
    assert f"node {late.node_id} is behind" in str(rig.replies[caller])
    assert rig.view.topics[topic.id] == topic
    revision = rig.view.revision
    with pytest.raises(Unavailable):
        rig.ask(AddPartitions(topic.id, 2))
    assert rig.view.revision == revision


def test_the_next_coordinator_ends_the_pause(rig):
    topic = rig.create()
    stall_in_the_pause(rig, topic)
    rig.kill(rig.active.node_id)
    rig.until(lambda: rig.view.topics[topic.id] == topic)


def test_a_topic_does_not_grow_while_a_partition_has_no_leader(rig):
    partition = rig.partition_on(2)
    rig.bury(2)
    with pytest.raises(Unavailable, match="has no leader"):
        rig.ask(AddPartitions(partition.topic_id, 2))


@pytest.fixture
def log_ends(monkeypatch):
    """Where the leader's log ends at each question. Nothing in it is committed."""
    ends = []

    def send(leaders, partition, kind, body, done):
        epoch_end = partition.leader_epoch, ends.pop(0)
        done(msgspec.json.encode([Offsets(0, 0, 0, 0, epoch_end=epoch_end)]))

    monkeypatch.setattr(LeaderRequests, "send", send)
    return ends


def test_a_record_that_comes_just_before_the_pause_keeps_a_compacted_topic_as_it_is(rig, log_ends):
    topic = rig.create(config=COMPACT)
    log_ends += [0, 1]
    with pytest.raises(InvalidPartitionCount, match="holds records"):
        rig.ask(AddPartitions(topic.id, 2))
    rig.until(lambda: rig.view.topics[topic.id] == topic)


def test_compaction_that_is_asked_for_amid_a_growth_is_judged_after_it(rig, log_ends):
    topic = rig.create()
    late, _ = stall_in_the_pause(rig, topic)
    log_ends += [1, 1]
    caller = rig.submit(AlterTopic(topic.id, COMPACT))
    late.settles = True
    rig.until(lambda: caller in rig.replies)
    assert "only just grown" in str(rig.replies[caller])


@pytest.mark.parametrize("had_folder", [False, True])
def test_a_missing_folder_is_a_loss_only_if_the_node_has_had_it(rig, had_folder):
    rig.hosts[2].settles = had_folder
    rig.submit(CreateTopic(7, "orders", 1, 1, {}, placement=((2,),)))
    rig.run(0.1)
    rig.bury(2)
    rig.restart(2)
    rig.log_ends_at(2, PartitionId(7, 0), None, 0, missing=True)
    assert (rig[PartitionId(7, 0)].leader, len(rig.losses())) == (2, had_folder)
