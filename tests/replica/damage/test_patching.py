"""Damaged batches come back from a peer, while every replica keeps its role."""

import itertools
from contextlib import suppress

import pytest

from mq.log import offline
from mq.protocol.errors import CorruptRecord, NotLeader
from mq.protocol.replication import LogEnd, ReplicaFault
from mq.records import headers
from tests.log.rig import in_transaction, marker
from tests.replica.stage import PARTITION, ROOT, Stage
from tests.simulation.disk import PAGE_BYTES, PowerCut

SEGMENT_BYTES = 64 << 10
FOLDER = ROOT / "7-0"
OFFSET, LENGTH, EPOCH, CRC, LAST_DELTA, VALUE = 7, 11, 15, 18, 26, 100


def filled(count=200, **settings):
    stage = Stage(segment_bytes=SEGMENT_BYTES, **settings)
    values = [b"%1000d" % number for number in range(count)]
    for value in values:
        stage.produce(1, value, keys=[value[-4:]])
    for shard in stage.shards.values():
        forget_tail(shard)
    return stage, values


def forget_tail(shard):
    """As after an idle second: the newest batches are in their file, and not in memory."""
    if (log := shard.log) and not log.is_closed and log.write_tail():
        log._drop_tail()


def place(shard, offset):
    for path in sorted(shard.disk.files(FOLDER)):
        position = 0
        for header in headers(shard.disk.contents(path)) if path.suffix == ".log" else ():
            if header.base_offset == offset:
                return path, position
            position += header.size
    raise LookupError(offset)


def flip(shard, offset, at=VALUE):
    path, position = place(shard, offset)
    shard.disk.flip_bit(path, position + at, 0)


def damage_in(shard):
    return offline.verify(offline.StoredLog(shard.disk, FOLDER)).damage


def faults(stage):
    reports = (report for shard in stage.shards.values() for report in shard.reports)
    return [report for report in reports if isinstance(report, ReplicaFault)]


def consume(stage, committed=False):
    """Every value, read as the SDK does: it asks again after `NotLeader`."""
    values, offset, leader = [], 0, stage.state.leader
    for _ in range(200):
        if offset == stage[leader].log.high_watermark:
            return values
        section = stage.fetch(leader, offset, committed=committed, max_bytes=20_000)
        if isinstance(section.result, list):
            values += section.result
            offset = stage.next_offset
        elif isinstance(error := section.result.failure.error(), NotLeader):
            stage.wait(0.25)
        else:
            raise error
    raise AssertionError(f"the reader is stuck at offset {offset}")


@pytest.mark.parametrize("at", [OFFSET, LENGTH, EPOCH, CRC, LAST_DELTA, VALUE])
@pytest.mark.parametrize("offsets", [(10, 100, 190), (7, 6, 5)])
def test_three_replicas_with_one_bad_batch_each_all_heal_and_keep_their_roles(offsets, at):
    stage, values = filled()
    stage.wait(4)
    for node_id, offset in enumerate(offsets, 1):
        flip(stage[node_id], offset, at)

    assert consume(stage) == values
    assert stage.produce(1, b"more").result == 200
    stage.wait(4)
    assert [damage_in(shard) for shard in stage.shards.values()] == [[], [], []]
    assert not faults(stage)
    assert not any(shard.host.replicas.get(PARTITION).fault for shard in stage.shards.values())


@pytest.mark.parametrize("policy", ["delete", "compact"])
def test_three_replicas_with_an_unreadable_page_each_all_heal_and_keep_their_roles(policy):
    stage, values = filled(cleanup_policy=policy)
    stage.wait(4)
    for node_id, offset in enumerate((10, 100, 190), 1):
        stage[node_id].disk.spoil_page(*place(stage[node_id], offset))

    assert consume(stage) == values
    stage.wait(4)
    assert [damage_in(shard) for shard in stage.shards.values()] == [[], [], []]
    assert not faults(stage)


def test_an_unreadable_page_is_patched_though_a_sound_batch_has_its_last_zeros_there():
    stage = Stage()
    values = [bytes(PAGE_BYTES), *(b"%1000d" % number for number in range(10))]
    for value in values:
        stage.produce(1, value)
    stage[1].disk.spoil_page(*place(stage[1], 1))
    assert consume(stage) == values
    assert (damage_in(stage[1]), faults(stage)) == ([], [])


def test_an_unreadable_index_is_made_again():
    stage, values = filled()
    stage.wait(4)
    stage[1].disk.kill()
    stage[1].disk.spoil_page(place(stage[1], 0)[0].with_suffix(".index"), 0)
    stage[1].boot()
    stage.elect(1)
    assert consume(stage) == values
    stage.wait(4)
    assert not faults(stage)


def test_a_leader_whose_disk_reads_nothing_steps_down_without_trying_every_page(monkeypatch):
    stage = Stage()
    for _ in range(8):
        stage.produce(1, bytes(500_000))
    path, _ = place(stage[1], 0)
    file, tries = type(stage[1].disk.open(path)), itertools.count()
    read_into = file.read_into
    monkeypatch.setattr(file, "read_into", lambda *given: (next(tries), read_into(*given))[1])
    stage[1].disk.failing_reads = stage[1].disk.cold = True
    stage.fetch(1)
    stage.wait(0.25)
    assert faults(stage)
    assert next(tries) < 4_000_000 // PAGE_BYTES


def test_a_batch_that_is_lost_everywhere_does_not_end_the_search_for_other_damage():
    stage, _ = filled()
    stage.wait(4)
    flip(stage[2], 150)
    for shard in stage.shards.values():
        flip(shard, 10)
    with pytest.raises(CorruptRecord, match="offset 10"):
        consume(stage)
    stage.wait(10)
    assert [len(damage_in(shard)) for shard in stage.shards.values()] == [1, 1, 1]


def test_a_sole_leader_is_patched_by_the_follower_that_its_damage_keeps_from_catching_up():
    stage, values = filled(100, min_isr=1)
    stage.cut_off = {3}
    values.append(b"last" * 30)
    stage.decide(isr=(1, 2))
    stage.produce(1, values[-1])
    stage.decide(isr=(1,))
    forget_tail(stage[1])
    flip(stage[1], 100)
    stage.heal()
    stage.wait(2)
    assert stage[3].log.end_offset == 101
    assert consume(stage) == values


def test_a_batch_that_is_damaged_everywhere_is_named_and_no_replica_gives_up_its_copy():
    stage, values = filled(20)
    for shard in stage.shards.values():
        flip(shard, 10)
    with pytest.raises(CorruptRecord, match="offset 10"):
        consume(stage)
    assert "offset 10" in str(stage[1].host.replicas.get(PARTITION).fault)
    assert (faults(stage), stage.produce(1, b"more").result) == ([], 20)

    flip(stage[3], 10)
    stage.wait(3)
    assert consume(stage) == [*values, b"more"]


def test_a_batch_of_another_leader_epoch_is_no_patch():
    stage, _ = filled(1, min_isr=1)
    stage.cut_off = {1}
    stage.produce(1, b"lost" * 30)
    stage.elect(2, isr=(2,), tell=(2, 3))
    stage.cut_off = {1, 3}
    stage.produce(2, b"kept" * 30)
    assert [stage[n].log.end_offset for n in (1, 2, 3)] == [2, 2, 1]
    stage.decide(tell=(2, 3))
    forget_tail(stage[2])
    flip(stage[2], 1)
    stage.cut_off = set()  # Node 1 still takes itself for the leader, and has cut nothing.
    stage[3].host.stop()
    with pytest.raises(CorruptRecord):
        consume(stage)


def test_logs_that_do_not_open_patch_each_other():
    stage, values = filled(20)
    for node_id, offset in enumerate((5, 10, 15), 1):
        stage[node_id].disk.kill()
        flip(stage[node_id], offset)
        stage[node_id].boot()
    stage.elect(None, isr=(), last_full_isr=(1, 2, 3))
    stage.wait(3)
    assert {shard.reports[-1] for shard in stage.shards.values()} == {LogEnd(PARTITION, 1, 0, 20)}
    stage.elect(1, isr=(1, 2, 3))
    assert consume(stage) == values


def test_a_copy_that_was_set_aside_still_serves_patches():
    stage, values = filled(100, min_isr=1)
    stage.wait(4)
    stage[2].disk.kill()
    stage[2].disk.flip_bit(FOLDER / "checkpoint")
    stage[2].boot()
    stage.cut_off = {3}
    flip(stage[1], 10)
    stage.elect(1, isr=(1,))
    stage.elect(1, isr=(1,))
    stage.wait(5)
    assert stage[2].log.end_offset == 100
    assert consume(stage) == values


def table(compacted_on):
    """Offsets 0 and 1 hold three keys each. Two are replaced later, and offset 2 is aborted."""
    stage = Stage(segment_bytes=SEGMENT_BYTES, cleanup_policy="compact", delete_retention_ms=0)
    for node_id in set(stage.shards) - compacted_on:
        stage[node_id].log._cleaner.hold()
    stage.produce(1, b"old a", b"old b", b"c" * 50, keys=[b"a", b"b", b"c"])
    for producer_id, commit in (1, False), (2, True):
        stage.add_partition(1, producer_id)
        value = b"committed" if commit else b"aborted"
        stage.produce(1, value, keys=[value], **in_transaction(producer_id))
        stage.coordinator_produce(1, marker(producer_id, 0, commit=commit))
    stage.produce(1, b"new a", None, keys=[b"a", b"b"])
    for number in range(80):
        stage.produce(1, b"%1000d" % number, keys=[b"%d" % number])
    stage.wait(4)
    return stage


def zero_the_start(shard):
    """As a bad sector would: four batches are gone at once."""
    path, position = place(shard, 6)
    file = shard.disk.open(path)
    file.write(bytes(position), 0)
    file.sync()


def short_values(stage):
    return [value for value in consume(stage, committed=True) if value is None or len(value) < 99]


@pytest.mark.parametrize("compacted_on", [{1}, {2, 3}])
def test_a_peer_that_has_compacted_otherwise_patches_and_nothing_comes_back(compacted_on):
    stage = table(compacted_on)
    assert {n for n in stage.shards if stage[n].log.cleaned_offset} == compacted_on
    zero_the_start(stage[1])
    assert set(short_values(stage)) - {b"old a", b"old b"} == {
        b"c" * 50,
        b"committed",
        b"new a",
        None,
    }
    for shard in stage.shards.values():
        shard.log.patcher.release()
    stage.wait(10)
    assert short_values(stage) == [b"c" * 50, b"committed", b"new a"]
    assert (damage_in(stage[1]), faults(stage)) == ([], [])


@pytest.mark.parametrize("compacted_on", [set(), {2, 3}], ids=["overwrite", "rewrite"])
def test_a_power_cut_at_any_step_of_a_patch_loses_nothing(compacted_on):
    for steps in itertools.count():
        stage = table(compacted_on)
        flip(stage[1], 0)
        stage[1].disk.steps_left, is_done = steps, False
        with suppress(PowerCut):
            is_done = bool(consume(stage))
        stage[1].disk.crash()
        stage[1].boot()
        stage.elect(1)
        stage.wait(3)
        assert {b"c" * 50, b"committed", b"new a"} <= set(short_values(stage))
        assert len(consume(stage)) >= 83
        assert damage_in(stage[1]) == []
        if is_done:
            break
    assert steps > 1
