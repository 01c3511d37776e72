"""A partition's boundary, and the batches that were placed before its topic grew."""

import pytest
from msgspec.structs import replace

from mq.protocol.errors import NotLeader, StalePlacement, Unavailable
from mq.protocol.metadata import Growth
from mq.records import BatchBuilder, set_producer
from tests.replica.stage import LAG_SECONDS, Stage

FIRST = {"producer_id": 5, "producer_epoch": 0, "base_sequence": 0}


def grow(stage, total, tell=None):
    topic, epoch = stage.topic, stage.state.leader_epoch + 1
    growths = (*topic.growths, Growth(topic.partition_count, epoch))
    stage.topic = replace(topic, partition_count=total, growths=growths)
    stage.decide(tell, leader_epoch=epoch)
    return epoch


def test_a_leader_takes_only_what_was_placed_for_its_number_of_partitions():
    stage = Stage()
    assert type(stage.produce(1, b"early", placed_for=2).result) is NotLeader
    assert stage.produce(1, b"old", placed_for=1).result == 0
    epoch = grow(stage, 2)
    assert type(stage.produce(1, b"late", placed_for=1).result) is StalePlacement
    assert stage.produce(1, b"new", placed_for=2).result == 1
    assert stage.produce(1, b"from kafka").result == 2
    assert stage.offsets(1).boundaries == ((epoch, 1),)


@pytest.mark.parametrize("policy", ["delete", "compact"])
def test_a_topic_that_is_about_to_grow_takes_no_writes(policy):
    stage = Stage()
    config = stage.topic.config.altered({"cleanup.policy": policy})
    stage.topic = replace(stage.topic, is_about_to_grow=True, config=config)
    stage.decide()
    builder = BatchBuilder(1000)
    builder.append(b"value", b"key", (), 0)
    batch = builder.finish(None)
    set_producer(batch, -1, -1, -1)
    assert type(stage.send(1, batch, placed_for=1).result) is Unavailable
    from_kafka = stage.send(1, batch).result
    assert type(from_kafka) is (Unavailable if config.compacts else int)
    stage.topic = replace(stage.topic, is_about_to_grow=False)
    stage.decide()
    assert type(stage.send(1, batch, placed_for=1).result) is int


def test_a_retry_from_before_the_growth_gets_its_offset():
    stage = Stage()
    assert stage.produce(1, b"a", placed_for=1, **FIRST).result == 0
    grow(stage, 2)
    assert stage.produce(1, b"a", placed_for=1, **FIRST).result == 0


def test_a_write_that_waits_for_followers_is_acknowledged_across_the_growth():
    stage = Stage()
    stage.cut_off = {2}
    waiting = stage.produce(1, b"a")
    grow(stage, 2)
    assert waiting.result is None
    stage.heal()
    assert waiting.result == 0


def test_no_refusal_is_final_while_a_replica_that_may_lead_could_have_the_batch():
    stage = Stage()
    stage.cut_off = {2}
    stage.produce(1, b"a", placed_for=1, **FIRST)
    stage.cut_off = {1, 3}
    stage.elect(2, isr=(2, 3))
    epoch = grow(stage, 2)
    assert type(stage.produce(2, b"a", placed_for=1, **FIRST).result) is Unavailable
    assert stage.offsets(2).boundaries == ()
    stage.elect(3)
    stage.heal()
    assert stage.produce(3, b"a", placed_for=1, **FIRST).result == 0
    assert stage.offsets(3).boundaries == ((epoch, 1),)


def test_a_silent_follower_of_an_idle_partition_does_not_keep_the_boundary_open():
    stage = Stage()
    stage.produce(1, b"a")
    stage.cut_off = {3}
    epoch = grow(stage, 2)
    assert stage.offsets(1).boundaries == ()
    stage.wait(LAG_SECONDS + 0.5)
    stage.offsets(1)
    assert stage[1].reports[-1].isr == (1, 2)
    stage.decide(isr=(1, 2))
    assert stage.offsets(1).boundaries == ((epoch, 1),)


def test_boundaries_outlast_elections_and_a_power_cut():
    stage = Stage()
    stage.produce(1, b"a", b"b")
    grow(stage, 2)
    second = grow(stage, 3)
    stage.produce(1, b"c")
    third = grow(stage, 5)
    stage[2].disk.crash()
    stage[2].boot()
    stage.elect(2)
    stage.heal()
    assert stage.offsets(2).boundaries == ((second, 2), (third, 3))
