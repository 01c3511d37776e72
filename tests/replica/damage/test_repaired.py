"""A replica from which a repair has dropped batches."""

from mq.log import offline
from tests.replica.stage import Stage


def repair_first_batch(shard):
    (segment,) = shard.segment_files()
    shard.disk.kill()
    shard.disk.flip_bit(segment, position=65)
    log = offline.StoredLog(shard.disk, segment.parent)
    offline.repair(log, offline.verify(log))
    shard.boot()


def stage_with_node_1_repaired():
    stage = Stage()
    stage.produce(1, b"a" * 100)
    stage.produce(1, b"b")
    stage.wait(5)
    repair_first_batch(stage[1])
    return stage


def test_it_serves_nothing_while_a_whole_replica_may_lead_and_then_copies_that():
    stage = stage_with_node_1_repaired()
    stage.elect(1, isr=(1, 2, 3))
    assert "repair" in stage[1].reports[-1].cause
    assert not isinstance(stage.fetch(1).result, list)

    stage.elect(2, isr=(2, 3))
    stage.elect(1, isr=(1, 2, 3))
    assert stage.fetch(1).result == [b"a" * 100, b"b"]


def test_it_does_not_pass_for_whole_when_logs_are_compared():
    stage = stage_with_node_1_repaired()
    stage.elect(None, isr=())
    assert [stage[node].reports[-1].missing for node in (1, 2)] == [True, False]
