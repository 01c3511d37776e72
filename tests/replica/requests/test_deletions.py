"""A deletion is answered only once no replica that may lead could bring its records back."""

import msgspec
import pytest
from msgspec.structs import replace

from mq.protocol.control import DeleteRecords
from mq.protocol.errors import (
    Failure,
    InvalidConfig,
    InvalidTopic,
    NotEnoughReplicas,
    NotLeader,
    OffsetOutOfRange,
    Unavailable,
)
from mq.protocol.fetch import Expired
from mq.protocol.wire import Kind
from tests.log.rig import in_transaction
from tests.replica.stage import LAG_SECONDS, PARTITION, Stage


def delete(stage, node_id, offset):
    """The result is the new start, or the type of an error."""
    request = DeleteRecords(((PARTITION, offset),))

    def decode(body):
        (result,) = request.decode_reply(body)
        return type(result.error()) if isinstance(result, Failure) else result

    call = stage.call(node_id, Kind.CONTROL, msgspec.json.encode(request), decode)
    stage.wait(1)
    return call


@pytest.fixture
def stage():
    stage = Stage()
    stage.produce(1, b"a", b"b", b"c")
    return stage


def test_readers_begin_at_the_new_start_inside_a_batch(stage):
    assert delete(stage, 1, 2).result == 2
    assert stage.fetch(1, 1).result == Expired(2)
    assert stage.fetch(1, 2).result == [b"c"]
    offsets = stage.offsets(1, timestamp_ms=0)
    assert (offsets.start, offsets.at_time) == (2, 2)
    assert delete(stage, 1, 1).result == 2
    assert delete(stage, 1, None).result == 3


@pytest.mark.parametrize("slow", [1, 3])
def test_the_reply_waits_for_every_disk_and_survives_a_power_cut_of_all(stage, slow):
    stage.slow_disks.add(slow)
    call = delete(stage, 1, 2)
    assert call.result is None
    stage.slow_disks.clear()
    stage.settle()
    assert call.result == 2
    for shard in stage.shards.values():
        shard.disk.crash()
        shard.boot()
    stage.elect(slow)
    assert stage.fetch(slow).result == Expired(2)


def test_a_replica_that_was_away_rejoins_only_once_it_has_saved_the_deletion(stage):
    stage.cut_off.add(3)
    stage.decide(isr=(1, 2))
    stage.elect(1)
    assert delete(stage, 1, 2).result == 2
    stage[1].reports.clear()
    stage.slow_disks.add(3)
    stage.heal()
    assert stage[1].reports == []
    stage.slow_disks.clear()
    stage.wait(1)
    assert 3 in stage[1].reports[-1].isr


def test_a_follower_that_confirms_nothing_leaves_the_isr_of_an_idle_partition(stage):
    stage.cut_off.add(3)
    call = delete(stage, 1, 2)
    stage.wait(LAG_SECONDS)
    assert (call.result, stage[1].reports[-1].isr) == (None, (1, 2))
    stage.decide(isr=(1, 2))
    assert call.result == 2


def test_a_new_replica_gets_the_start_and_the_producers_from_before_it():
    stage = Stage(segment_bytes=64 << 10)
    stage.cut_off.add(3)
    stage.decide(isr=(1, 2))
    sent = {"producer_id": 5, "producer_epoch": 0, "base_sequence": 0}
    stage.produce(1, bytes(70_000), **sent)
    stage.produce(1, b"a", b"b")
    assert delete(stage, 1, 2).result == 2
    stage.heal()
    stage.elect(3, isr=(1, 2, 3))
    assert (stage[3].log.base_offset, stage.fetch(3, 1).result) == (1, Expired(2))
    assert stage.produce(3, bytes(70_000), **sent).result == 0


def test_a_replica_without_a_leader_reports_the_deletion_with_its_end(stage):
    assert delete(stage, 1, 2).result == 2
    stage.elect(None)
    assert stage[2].reports[-1].deleted_below == 2


def test_nothing_above_the_high_watermark_is_deleted(stage):
    stage.cut_off.add(3)
    stage.produce(1, b"uncommitted", wait_for_isr=False)
    assert delete(stage, 1, 4).result is OffsetOutOfRange
    assert stage[1].log.start_offset == 0


def test_a_new_leader_that_does_not_know_its_end_asks_for_a_retry(stage):
    stage.cut_off.update((1, 3))
    stage.elect(2)
    assert delete(stage, 2, None).result is Unavailable


def test_too_few_replicas_refuse_a_deletion_and_do_not_confirm_one(stage):
    stage.cut_off.add(1)
    call = delete(stage, 1, 1)
    stage.decide(isr=(1,), eligible=(2,))
    assert delete(stage, 1, 2).result is NotEnoughReplicas
    stage.wait(4)
    assert call.result is Unavailable


def test_a_change_of_leader_ends_the_wait(stage):
    stage.cut_off.add(3)
    call = delete(stage, 1, 2)
    stage.elect(2)
    assert call.result is delete(stage, 1, 2).result is NotLeader


def test_a_waiting_reader_hears_that_a_deletion_has_passed_an_open_transaction():
    stage = Stage()
    stage.add_partition(1, 5)
    stage.produce(1, b"a", b"b", **in_transaction(5))
    waiting = stage.fetch(1, committed=True, wait_ms=4000)
    assert delete(stage, 1, 1).result == stage.offsets(1).stable == 1
    assert waiting.result == Expired(1)


def test_compacted_and_internal_topics_are_refused():
    stage = Stage(cleanup_policy="compact")
    assert delete(stage, 1, 0).result is InvalidConfig
    stage.topic = replace(stage.topic, name="__offsets")
    stage.elect(1)
    assert delete(stage, 1, 0).result is InvalidTopic


def test_the_reply_waits_for_the_store(stage):
    stage.stores_deletions = False
    call = delete(stage, 1, 2)
    assert call.result is None
    stage.stores_deletions = True
    stage.wait(1)
    assert call.result == 2


@pytest.mark.parametrize(("offset", "start"), [(2, 2), (4, 3)])
def test_a_leader_that_missed_a_deletion_applies_it_but_not_to_later_records(stage, offset, start):
    stage.cut_off.add(3)
    stage.decide(isr=(1, 2))
    stage.produce(1, b"d")
    assert delete(stage, 1, offset).result == offset
    stage.elect(3, isr=(3,), min_isr=1)
    assert stage.fetch(3).result == Expired(start)
    assert stage.produce(3, b"later").result == 3
    stage.elect(3)
    assert stage.fetch(3, 3).result == [b"later"]


def test_a_leader_takes_on_a_deletion_that_only_a_follower_remembers(stage):
    stage.cut_off.add(3)
    stage.decide(isr=(1, 2))
    assert delete(stage, 1, 2).result == 2
    stage.elect(3, isr=(3,), min_isr=1, deletion=None)
    stage.heal()
    assert stage.fetch(3).result == Expired(2)
