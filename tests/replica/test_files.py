"""What becomes of a replica's files: damage, a failing disk, deletion."""

import traceback

from mq.log import LogDamaged
from mq.protocol.errors import CorruptRecord, NotLeader, StorageFailed
from mq.protocol.replication import LogEnd, ReplicaFault
from tests.replica.stage import PARTITION, ROOT, Stage


def flip_a_bit(shard):
    (segment,) = shard.segment_files()
    shard.disk.flip_bit(segment, position=65)
    return segment


def lose_the_segment(stage, shard):
    """No patch can help an open log whose file is gone."""
    shard.host.close()
    shard.boot()
    stage.decide()
    shard.disk.remove(*shard.segment_files())


def test_a_leader_that_no_patch_helps_steps_down_and_keeps_its_old_files_until_back_in_the_isr():
    stage = Stage()
    stage.produce(1, b"a" * 100)
    lose_the_segment(stage, stage[1])

    assert isinstance(stage.fetch(1).result.failure.error(), NotLeader)
    assert isinstance(stage[1].reports[-1], ReplicaFault)
    assert isinstance(stage.produce(1, b"b").result, NotLeader)

    stage.elect(2, isr=(2, 3))
    assert stage[1].log.end_offset == 1
    assert stage[1].disk.names(ROOT).count("7-0.aside") == 1

    stage.elect(1, isr=(1, 2, 3))
    stage.wait(1)
    assert stage[1].disk.names(ROOT).count("7-0.aside") == 0
    assert stage.fetch(1).result == [b"a" * 100]


def leave_node_1_with_a_tail_to_cut(stage):
    stage.produce(1, b"a" * 100)
    stage.cut_off = {1}
    stage.produce(1, b"uncommitted")
    stage.elect(2, isr=(2, 3))
    stage.produce(2, b"b")


def test_damage_that_a_truncation_meets_is_repaired_too():
    stage = Stage()
    leave_node_1_with_a_tail_to_cut(stage)
    flip_a_bit(stage[1])
    stage.heal()
    assert isinstance(stage[1].reports[-1], ReplicaFault)

    stage.elect(2)
    stage.elect(1, isr=(1, 2, 3))
    assert stage.fetch(1).result == [b"a" * 100, b"b"]


def test_a_truncation_that_meets_a_full_disk_goes_on_once_there_is_room():
    stage = Stage()
    leave_node_1_with_a_tail_to_cut(stage)
    stage[1].disk.capacity_bytes = 0
    stage.heal()
    stage[1].disk.capacity_bytes = None
    stage.wait(2)

    stage.elect(1, isr=(1, 2, 3))
    assert stage.fetch(1).result == [b"a" * 100, b"b"]


def test_a_late_word_of_damage_does_not_condemn_the_fresh_copy():
    stage = Stage()
    stage.produce(1, b"a" * 100)
    lose_the_segment(stage, stage[1])
    old_leader = stage[1].host.replicas.leader(PARTITION)
    stage.fetch(1)
    stage.elect(2, isr=(2, 3))

    old_leader.read_failed(LogDamaged("A slow read of the old files has ended."))
    stage.elect(1, isr=(1, 2, 3))
    assert stage.fetch(1).result == [b"a" * 100]


def test_the_last_replica_that_may_lead_names_the_damage_and_keeps_the_bytes():
    stage = Stage(nodes=1, min_isr=1)
    stage.produce(1, b"a" * 100)
    stage.produce(1, b"b")
    segment = flip_a_bit(stage[1])
    damaged = stage[1].disk.contents(segment)

    error = stage.fetch(1).result.failure.error()
    stage.wait(5)

    assert isinstance(error, CorruptRecord)
    assert str(segment) in str(error)
    assert "offset 0" in str(error)
    assert stage[1].disk.contents(segment) == damaged
    assert stage.fetch(1, offset=1).result == [b"b"]


def test_a_log_cut_short_of_its_synced_point_serves_nothing_and_ranks_last():
    stage = Stage(nodes=1, min_isr=1)
    stage.produce(1, b"a" * 100)
    stage.wait(5)
    stage[1].disk.cut_file(*stage[1].segment_files(), size=10)
    stage[1].disk.kill()
    stage[1].boot()
    stage.elect(None, isr=(), last_full_isr=(1,))
    assert stage[1].reports[-1] == LogEnd(PARTITION, 1, None, 0, damaged=True)
    stage.elect(1, isr=(1,))
    assert isinstance(stage.produce(1, b"b").result, CorruptRecord)


def test_a_failed_sync_takes_the_partition_offline_for_good():
    stage = Stage(nodes=1, min_isr=1, flush_messages=1)
    stage[1].disk.failing_syncs = True
    assert stage.produce(1, b"a").result.maybe_written
    stage[1].disk.failing_syncs = False
    stage.wait(5)
    assert isinstance(stage.produce(1, b"b").result, StorageFailed)
    assert not stage[1].host.close()


def test_the_last_replica_that_may_lead_says_when_its_log_is_offline():
    stage = Stage(min_isr=1, flush_messages=1)
    stage.cut_off = {2, 3}
    stage.decide(isr=(1,))
    stage[1].disk.failing_syncs = True
    stage.produce(1, b"a")
    assert stage[1].reports[-1].offline


def test_a_leaderless_replica_reports_how_far_it_reaches():
    stage = Stage()
    stage.produce(1, b"a", b"b")
    stage.elect(None, isr=())
    assert stage[2].reports[-1] == LogEnd(PARTITION, 1, last_epoch=0, end_offset=2)


def test_files_go_only_on_a_recorded_decision():
    stage = Stage()
    stage.produce(1, b"a")
    stage.publish()
    stage.wait(1)
    assert all(shard.segment_files() for shard in stage.shards.values())

    stage.publish(deleted_topics=(PARTITION.topic_id,))
    stage.wait(1)
    assert not any(shard.segment_files() for shard in stage.shards.values())


def test_a_node_deletes_a_replica_that_was_dropped_while_it_was_away():
    stage = Stage()
    stage.produce(1, b"a")
    stage[3].disk.kill()
    stage[3].boot()
    stage.elect(1, replicas=(1, 2), slots=(0, 0), isr=(1, 2))
    stage.wait(1)
    assert not stage[3].segment_files()
    assert stage[2].segment_files()


def test_an_offline_partition_keeps_nothing_of_the_requests_that_it_refuses():
    stage = Stage(nodes=1, min_isr=1, flush_messages=1)
    stage[1].disk.failing_syncs = True
    stage.produce(1, b"a")
    fault = stage[1].host.replicas.get(PARTITION).fault

    def frames_held():
        assert isinstance(stage.produce(1, b"b").result, StorageFailed)
        return len(traceback.extract_tb(fault.__traceback__))

    assert frames_held() == frames_held() == frames_held()
