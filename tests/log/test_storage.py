"""Syncs, retention, a full or failing disk, folders, and the bounds on what a shard uses."""

import os
import sys
import threading
from contextlib import suppress

import pytest

from mq.log import IoPool, LocalIoThreads, Log
from mq.log.formats import LABEL
from mq.log.io.disk import read_file
from mq.protocol.errors import DiskFull, StorageFailed
from mq.protocol.metadata import PartitionId
from tests.log.rig import HOUR_MS, ID, SEGMENT_BYTES, Rig, label

MIB = 1 << 20


def test_a_log_is_synced_every_few_seconds_at_a_roll_and_at_a_stop(sim):
    sim.fill(1)
    for _ in range(12):
        assert sim.log.synced_offset == 0
        sim.tick()
    assert sim.crash().end_offset == 1
    sim.fill(70)
    sim.threads.drain()
    assert sim.crash().end_offset >= 61
    end = sim.append(b"last") + 1
    sim.stop()
    assert sim.crash().end_offset == end


def test_a_clock_set_back_does_not_put_off_the_sync(sim):
    sim.tick()
    sim.fill(1)
    sim.tick(-HOUR_MS)
    assert sim.log.synced_offset == 1


def test_one_fsync_covers_all_that_came_during_the_last(sim):
    sim.open(flush_messages=1)
    for _ in range(3):  # The journal gets its files.
        sim.append(b"first")
        sim.sync()
    syncs = sim.disk.syncs
    sim.fill(20)
    sim.sync()
    assert sim.disk.syncs - syncs == 2
    assert sim.synced_offset == 23
    assert sim.crash().end_offset == 23


def test_flush_messages_counts_records(sim):
    sim.open(flush_messages=3)
    for values, synced_offset in [([b"a", b"b"], 0), ([b"c"], 3), ([b"d"], 3)]:
        sim.append(*values)
        sim.threads.drain()
        assert sim.synced_offset == synced_offset


def test_group_commit_waits_for_no_other_work(sim):
    sim.open(flush_messages=1)
    sim.threads.paused = set(IoPool) - {IoPool.SYNC}
    for _ in range(3):
        sim.fill(70)
        sim.tick(4000)
        assert sim.synced_offset == sim.log.end_offset


def test_the_loop_neither_syncs_nor_reads_nor_deletes(sim):
    sim.open(retention_bytes=0, flush_messages=1)
    sim.threads.paused = set(IoPool)
    syncs, bytes_read = sim.disk.syncs, sim.disk.bytes_read
    sim.fill(200)
    sim.log.high_watermark = 200
    sim.tick(5000)
    sim.log.relabel(label())
    sim.storage.delete(ID)
    assert (sim.disk.syncs, sim.disk.bytes_read) == (syncs, bytes_read)
    assert len(sim.files(".log")) == sim.disk.open_files == 4


@pytest.mark.parametrize("size", [1000, 3 * MIB], ids=["fsync", "write-behind"])
def test_a_failed_sync_kills_the_log_and_is_not_retried(size):
    rig = Rig(hot_tail_bytes=0)
    rig.open(segment_bytes=1 << 30, flush_messages=1 if size == 1000 else -1)
    rig.disk.failing_syncs = True
    rig.fill(1, size)
    rig.threads.drain()
    assert [type(error) for error in rig.failures] == [StorageFailed]
    rig.disk.failing_syncs = False
    syncs = rig.disk.syncs
    with pytest.raises(StorageFailed):
        rig.fill(1)
    rig.log.sync()
    rig.tick(5000)
    assert not rig.storage.close()
    assert (rig.disk.syncs, rig.log.synced_offset, len(rig.failures)) == (syncs, 0, 1)


def test_a_failed_write_kills_the_log(sim):
    sim.disk.failing_writes = True
    with pytest.raises(StorageFailed):
        sim.fill(1)
    sim.threads.drain()
    assert [type(error) for error in sim.failures] == [StorageFailed]


def test_full_begins_at_the_reserve_and_clears_unaided():
    rig = Rig(capacity_bytes=MIB, reserve_bytes=MIB // 2)
    rig.open(retention_ms=HOUR_MS)
    rig.tick()
    while not rig.storage.full:
        rig.fill(1)
    assert abs(rig.disk.free_bytes() - MIB // 2) < 2000
    rig.log.high_watermark = rig.log.end_offset
    rig.tick()
    assert rig.storage.full
    rig.tick(HOUR_MS)
    rig.tick()
    assert not rig.storage.full


def test_with_no_byte_free_the_log_stays_whole_and_retention_goes_on():
    rig = Rig(capacity_bytes=MIB, reserve_bytes=MIB // 4, ballast_bytes=MIB // 16)
    rig.open(retention_ms=HOUR_MS)
    rig.tick()
    values = rig.fill(100)
    rig.threads.drain()
    rig.disk.capacity_bytes = rig.disk.used_bytes() + 500
    with suppress(DiskFull):
        while len(values) < 200:  # First the log uses the space that it had set aside.
            values += rig.fill(1)
    assert rig.storage.full
    assert rig.values() == values
    rig.disk.capacity_bytes = rig.disk.used_bytes()
    rig.log.high_watermark = len(values)
    for elapsed_ms in (HOUR_MS, 250, 4000):
        rig.tick(elapsed_ms)
    assert not rig.files(".log")
    assert rig.append(b"again") == len(values)
    assert not rig.failures


def test_a_log_cannot_be_created_on_a_full_disk_until_there_is_room():
    rig = Rig(capacity_bytes=10)
    assert isinstance(rig.try_open(), DiskFull)
    rig.disk.capacity_bytes = None
    assert rig.open().end_offset == 0


def test_retention_by_size_keeps_at_least_the_limit(rig):
    rig.open(retention_bytes=100_000)
    values = rig.fill(400)
    rig.log.high_watermark = 400
    rig.tick()
    assert 100_000 <= rig.log.size_bytes < 100_000 + SEGMENT_BYTES
    assert rig.values() == values[rig.log.start_offset :]
    assert len(rig.files(".log")) == 2
    assert rig.disk.names(rig.root) == ["7-0"]


def test_retention_by_time_takes_the_active_segment_but_only_below_the_high_watermark(rig):
    rig.open(retention_ms=HOUR_MS)
    rig.fill(100)
    rig.log.high_watermark = 99
    rig.tick(HOUR_MS - 1000)
    assert rig.log.start_offset == 0
    rig.tick(1000)
    assert (rig.log.base_offset, rig.log.start_offset) == (61, 99)
    rig.log.high_watermark = 100
    rig.tick(1000)
    assert (rig.log.start_offset, rig.log.size_bytes, rig.files(".log")) == (100, 0, [])
    assert rig.restart().end_offset == 100


def test_a_trickle_of_records_does_not_keep_old_ones(sim):
    sim.open(retention_ms=10_000)
    for _ in range(60):
        sim.log.high_watermark = sim.append(b"a") + 1
        sim.tick(1000)
    assert sim.log.end_offset - sim.log.start_offset == 9


def test_segment_ms_rolls_and_age_survives_a_restart(sim):
    sim.open(segment_ms=60_000, retention_ms=-1)
    sim.fill(1)
    sim.tick(59_000)
    sim.restart()
    sim.fill(1)
    sim.tick(1000)
    sim.fill(1)
    assert [int(path.stem) for path in sim.files(".log")] == [0, 2]


def test_a_new_label_takes_effect_and_is_written_only_if_it_differs(sim):
    sim.fill(1)
    sim.log.high_watermark = 1
    steps = sim.disk.steps
    sim.log.relabel(label())
    sim.threads.drain()
    assert sim.disk.steps == steps
    sim.log.relabel(label(retention_ms=0))
    sim.tick()
    assert sim.log.start_offset == 1
    assert LABEL.decode(read_file(sim.disk, sim.folder / "label")) == label(retention_ms=0)


def test_operations_on_a_partition_take_effect_in_call_order(rig):
    rig.fill(3)
    opened = []
    rig.storage.open(ID, rig.label, opened.append)
    rig.storage.delete(ID)
    rig.storage.open(ID, rig.label, opened.append)
    rig.threads.drain()
    assert [log.end_offset for log in opened] == [3, 0]
    rig.log = opened[0]
    with pytest.raises(StorageFailed):
        rig.fill(1)


def test_set_aside_keeps_the_first_copy_and_the_latest_until_discarded(rig):
    for value in (b"first", b"second", b"third"):
        rig.append(value)
        rig.storage.set_aside(ID)
        assert rig.open().end_offset == 0
    segment = f"{0:020}.log"
    assert b"first" in read_file(rig.disk, rig.root / "7-0.aside" / segment)
    assert b"third" in read_file(rig.disk, rig.root / "7-0.aside-latest" / segment)
    rig.restart()
    rig.storage.discard_set_aside(ID)
    rig.threads.drain()
    assert rig.disk.names(rig.root) == ["7-0"]


def test_a_partition_that_is_only_set_aside_is_listed_and_can_be_deleted(rig):
    rig.storage.set_aside(ID)
    rig.stop()
    rig.start()
    assert rig.storage.stored() == [ID]
    rig.storage.delete(ID)
    assert rig.storage.moving_folders
    rig.threads.drain()
    assert not rig.storage.moving_folders
    assert rig.disk.names(rig.root) == []


def test_open_files_are_bounded_and_idle_logs_cost_a_tick_nothing():
    rig = Rig(max_open_files=8)
    for number in range(200):
        rig.log = rig.try_open(PartitionId(1, number))
        assert isinstance(rig.log, Log)
        rig.fill(1)
    rig.now_ms += 4000
    rig.storage.tick(rig.now_ms)
    while rig.threads.step():
        assert rig.disk.open_files <= 8 + 1
    rig.tick(4000)
    calls = []
    sys.setprofile(lambda *_: calls.append(1))
    rig.tick(4000)
    sys.setprofile(None)
    assert len(calls) < 200


def test_pages_are_dropped_behind_the_hot_tail_and_behind_cold_readers():
    rig = Rig(hot_tail_bytes=4 * MIB, max_backlog_bytes=6 * MIB)
    rig.open(segment_bytes=1 << 30)
    rig.fill(20, size=MIB // 2)
    assert rig.storage.congested
    rig.threads.drain()
    assert not rig.storage.congested
    assert (rig.disk.bytes_dropped, rig.log.synced_offset) == (6 * MIB, 0)
    rig.read_all(13)
    rig.threads.drain()
    assert rig.disk.bytes_dropped == 6 * MIB
    rig.read_all(0)
    rig.threads.drain()
    assert rig.disk.bytes_dropped == 12 * MIB


def test_the_hot_tail_stretches_for_a_lagging_reader_within_a_bound_and_shrinks_after_it():
    rig = Rig(hot_tail_bytes=4 * MIB)
    rig.open(segment_bytes=10 * MIB)

    def cached_after_writing(batches):
        for _ in range(batches):
            rig.fill(1, size=MIB)
            rig.threads.drain()
        return (rig.log.size_bytes - rig.disk.bytes_dropped) // MIB

    cached_after_writing(3)
    for offset in range(36):  # The reader goes half as fast as the writer.
        rig.read(offset)
        cached = cached_after_writing(2)
        if offset < 24:
            assert cached >= rig.log.end_offset - offset - 1
        assert cached <= 34
    assert cached_after_writing(80) <= 24


def test_write_behind_keeps_emptying_the_device_cache_but_claims_no_durability():
    rig = Rig(hot_tail_bytes=0)
    rig.open(segment_bytes=1 << 30)
    syncs = rig.disk.syncs
    rig.fill(50, size=MIB)
    rig.threads.drain()
    assert (rig.disk.syncs - syncs, rig.log.synced_offset) == (2, 0)


def test_erasing_takes_larger_steps_as_its_backlog_grows(tmp_path, monkeypatch):
    truncate, steps = os.ftruncate, []
    monkeypatch.setattr(os, "ftruncate", lambda *args: steps.append(truncate(*args)))
    rig = Rig(tmp_path)
    for size, expected_steps in [(16 * MIB, 4), (4096 * MIB, 64)]:
        steps.clear()
        with (rig.root / "left.trash").open("wb") as sparse:
            sparse.truncate(size)
        rig.start()
        rig.tick()
        assert (len(steps), rig.disk.names(rig.root)) == (expected_steps, [])
    rig.threads.close()


def test_rolling_faster_than_the_disk_syncs_is_congestion(sim):
    sim.fill(70, size=SEGMENT_BYTES)
    assert sim.storage.congested
    sim.threads.drain()
    assert not sim.storage.congested


def test_a_blocked_pool_delays_no_other_and_results_reach_the_calling_thread():
    threads, released, outcomes = LocalIoThreads(), threading.Event(), {}

    def keep(name):
        return lambda finished: outcomes.update({name: (finished, threading.current_thread())})

    threads.submit(lambda: released.wait(60), keep("blocked"), IoPool.ERASE)
    threads.submit(lambda: 1 / 0, keep("failed"))
    threads.submit(released.set, keep("quick"), IoPool.SYNC)
    threads.drain()
    threads.close()
    assert outcomes["blocked"][0].result() is True
    with pytest.raises(ZeroDivisionError):
        outcomes["failed"][0].result()
    assert {thread for _, thread in outcomes.values()} == {threading.current_thread()}
