"""When a record is acknowledged, and when consumers see it."""

from mq.protocol.control import NoOffsets
from mq.protocol.errors import (
    DiskFull,
    NotEnoughReplicas,
    NotLeader,
    OutOfSequence,
    Unavailable,
)
from mq.protocol.fetch import Refused
from mq.replica.leader import ACKNOWLEDGE_SECONDS
from tests.replica.stage import Stage

FIRST = {"producer_id": 5, "producer_epoch": 0, "base_sequence": 0}
SECOND = FIRST | {"base_sequence": 1}


def test_a_record_is_acknowledged_and_visible_only_once_the_whole_isr_has_it():
    stage = Stage()
    stage.cut_off.add(3)
    poll = stage.fetch(1, wait_ms=5000)
    send = stage.produce(1, b"a")
    assert (send.result, poll.result) == (None, None)
    assert stage.offsets(1).end == 0

    stage.heal()

    assert (send.result, poll.result) == (0, [b"a"])


def test_acks_1_is_answered_once_the_store_knows_of_it_but_stays_invisible_until_replicated():
    stage = Stage()
    stage.cut_off.add(3)
    first = stage.produce(1, b"a", wait_for_isr=False)
    assert (first.result, stage[1].reports[-1].early_acks) == (None, (1,))
    stage.decide(early_acks=(1,))
    assert first.result == 0
    assert stage.fetch(1).result == []


def test_a_fetch_with_no_records_ends_empty_at_its_deadline():
    stage = Stage()
    poll = stage.fetch(1, wait_ms=500)
    stage.wait(0.375)
    assert poll.result is None
    stage.wait(0.125)
    assert poll.result == []


def test_below_the_minimum_isr_nothing_is_committed_and_acks_all_is_refused():
    stage = Stage()
    stage.cut_off.update((2, 3))
    waiting = stage.produce(1, b"a")
    stage.decide(isr=(1,), eligible=(2, 3))
    refused = stage.produce(1, b"b")

    assert isinstance(waiting.result, NotEnoughReplicas)
    assert waiting.result.maybe_written
    assert isinstance(refused.result, NotEnoughReplicas)
    assert not refused.result.maybe_written
    stage.decide(early_acks=(1,))
    assert stage.produce(1, b"c", wait_for_isr=False).result == 1
    assert stage.fetch(1).result == []


def test_a_wait_for_replicas_ends_with_an_error_that_invites_a_retry():
    stage = Stage()
    stage.cut_off.add(3)
    send = stage.produce(1, b"a")
    stage.wait(ACKNOWLEDGE_SECONDS)
    assert isinstance(send.result, Unavailable)
    assert send.result.maybe_written


def test_a_deposed_leader_tells_everybody_who_waits():
    stage = Stage()
    stage.cut_off.add(1)
    poll = stage.fetch(1, wait_ms=5000)
    send = stage.produce(1, b"a")
    stage.elect(2, isr=(2, 3))
    assert isinstance(send.result, NotLeader)
    assert send.result.maybe_written
    assert isinstance(poll.result.failure.error(), NotLeader)


def test_a_fetch_from_another_leader_epoch_is_refused():
    stage = Stage()
    stage.produce(1, b"a")
    stage.elect(1)
    assert isinstance(stage.fetch(1, leader_epoch=0).result, Refused)
    assert isinstance(stage.fetch(1, leader_epoch=2).result, Refused)
    assert stage.fetch(1, leader_epoch=1).result == [b"a"]


def test_a_follower_in_an_older_leader_epoch_is_no_progress():
    stage = Stage()
    stage.elect(1, tell=[1, 2])
    send = stage.produce(1, b"a")
    stage.wait(1)
    assert send.result is None
    stage.decide()
    assert send.result == 0


def test_a_new_leader_names_no_end_offset_below_its_predecessors():
    stage = Stage()
    stage.produce(1, b"a")
    assert stage.offsets(1).end == 1
    stage.cut_off.update((1, 3))
    stage.elect(2, isr=(2, 3))
    assert stage[2].log.high_watermark == 0
    assert isinstance(stage.offsets(2), NoOffsets)
    stage.heal()
    assert stage.offsets(2).end == 1


def test_a_retry_gets_its_first_offset_but_only_once_that_is_committed():
    stage = Stage()
    stage.produce(1, b"other")
    stage.cut_off.add(3)
    stage.produce(1, b"a", **FIRST)
    retry = stage.produce(1, b"a", **FIRST)
    assert retry.result is None
    stage.heal()
    assert retry.result == 1
    assert stage.fetch(1).result == [b"other", b"a"]


def test_a_new_leader_recognises_a_retry_of_what_its_predecessor_stored():
    stage = Stage()
    stage.produce(1, b"a", **FIRST)
    stage.elect(2)
    assert stage.produce(2, b"a", **FIRST).result == 0
    assert stage.produce(2, b"b", **SECOND).result == 1


def test_a_pipelined_batch_cannot_overtake_a_refused_first_one():
    stage = Stage()
    stage.decide(isr=(1,))
    assert isinstance(stage.produce(1, b"a", **FIRST).result, NotEnoughReplicas)
    stage.decide(isr=(1, 2))
    assert isinstance(stage.produce(1, b"b", **SECOND).result, OutOfSequence)


def test_every_replica_syncs_before_the_acknowledgement():
    for slow in (1, 2):
        stage = Stage()
        stage.slow_disks.add(slow)
        send = stage.produce(1, b"a")
        stage.wait(1)
        assert send.result is None
        stage.slow_disks.clear()
        stage.settle()
        assert send.result == 0


def test_with_flush_messages_off_the_page_cache_is_enough():
    stage = Stage(flush_messages=-1)
    stage.slow_disks.update((1, 2, 3))
    assert stage.produce(1, b"a").result == 0


def test_acks_1_waits_for_the_leaders_sync():
    stage = Stage()
    stage.slow_disks.add(1)
    send = stage.produce(1, b"a", wait_for_isr=False)
    assert send.result is None
    stage.slow_disks.clear()
    stage.settle()
    assert send.result == 0


def test_a_full_disk_refuses_writes_serves_reads_and_recovers_unaided():
    stage = Stage(nodes=1, min_isr=1)
    stage.produce(1, b"a", **FIRST)
    stage[1].disk.capacity_bytes = 1 << 20
    stage.wait(3)
    assert isinstance(stage.produce(1, b"b", **SECOND).result, DiskFull)
    assert stage.produce(1, b"a", **FIRST).result == 0
    assert stage.fetch(1).result == [b"a"]
    stage[1].disk.capacity_bytes = None
    stage.wait(3)
    assert stage.produce(1, b"b", **SECOND).result == 1
