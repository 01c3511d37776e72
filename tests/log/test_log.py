"""Appending, reading, epochs and truncation."""

import tempfile
from pathlib import Path

import pytest

from mq.log import LogDamaged, ReadStale, WouldBlock
from mq.protocol.errors import CorruptRecord
from mq.records import headers
from tests.log.rig import ID, SEGMENT_BYTES, Rig, stamped


def test_records_come_back_from_any_offset_after_a_restart(rig):
    values = rig.fill(200)
    rig.restart()
    assert len(rig.files(".log")) == 4
    for offset in range(0, 200, 7):
        assert rig.values(offset) == values[offset:]


def test_a_read_begins_with_the_batch_that_holds_the_offset_and_ends_below_the_limit(rig):
    assert [rig.append(b"a", b"b", b"c") for _ in range(4)] == [0, 3, 6, 9]
    data, next_offset = rig.read(4, below=10)
    assert [header.base_offset for header in headers(data)] == [3, 6]
    assert next_offset == 9
    assert rig.read(9, below=10) == (b"", 9)
    assert rig.log.plan_read(9, 9, 1000) is None


def test_a_batch_larger_than_the_read_and_the_segment_is_served_whole(rig):
    rig.append(b"small")
    rig.append(bytes(3 << 20))
    rig.append(b"small")
    for _ in range(2):
        assert rig.read(1, max_bytes=1)[1] == 2
        assert rig.values() == [b"small", bytes(3 << 20), b"small"]
        rig.restart()


def test_a_read_of_the_tail_asks_for_no_more_room_than_it_fills(sim):
    for _ in range(100):
        sim.fill(1)
        read = sim.log.plan_read(sim.log.end_offset - 1, sim.log.end_offset, 4 << 20)
        assert read.into(bytearray(read.size), False).length == read.size
        read.close()


def test_a_read_that_may_not_wait_touches_neither_index_nor_device(sim):
    sim.fill(100)
    sim.restart()
    sim.disk.cold = True
    for _ in range(2):  # First without the index, then with it.
        bytes_read = sim.disk.bytes_read
        with pytest.raises(WouldBlock):
            sim.read(5, wait=False)
        assert sim.disk.bytes_read == bytes_read
        expected = sim.read(5)
    sim.disk.cold = False
    assert sim.read(5, wait=False) == expected


def test_a_read_that_may_not_wait_works_on_tmpfs():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        rig = Rig(Path(folder))
        rig.open()
        rig.append(b"a")
        assert rig.read(0, wait=False) == (stamped([b"a"], 0), 1)
        rig.stop()
        rig.threads.close()


def test_a_read_error_is_reported_as_damage(sim):
    sim.fill(1)
    sim.disk.failing_reads = True
    with pytest.raises(LogDamaged, match="offset 0"):
        sim.read(0)


def test_a_time_search_finds_the_first_record_even_when_times_go_back(rig):
    for times in ([10, 30], [20, 20], [25, 50], [5, 60]):
        rig.append(bytes(20_000), bytes(20_000), timestamp=times)
    for _ in range(2):
        assert [rig.search(time) for time in (0, 11, 30, 31, 51, 61)] == [0, 1, 1, 5, 7, 8]
        assert rig.search(51, below=6) == 6
        rig.restart()


def test_an_epoch_ends_where_the_next_begins(rig):
    assert rig.log.end_of_epoch(3) == (None, 0)
    assert rig.log.last_epoch is None
    rig.fill(2, epoch=2)
    rig.fill(3, epoch=5)
    log = rig.restart()
    ends = [log.end_of_epoch(epoch) for epoch in (1, 2, 4, 5, 9)]
    assert ends == [(None, 0), (2, 2), (2, 2), (5, 5), (5, 5)]
    assert log.last_epoch == 5


def test_copied_batches_may_leave_gaps(rig):
    batches = [stamped([b"a"], 5), stamped([b"b"], 20)]
    rig.log.append_copied(memoryview(b"".join(batches)), rig.now_ms)
    rig.restart()
    assert rig.read(0) == (b"".join(batches), 21)
    assert rig.read(10) == (batches[1], 21)
    assert rig.read(10, below=15) == (b"", 15)


def test_copied_batches_are_split_among_segments(rig):
    data = b"".join(stamped([bytes(1000)], offset) for offset in range(200))
    rig.log.append_copied(memoryview(data), rig.now_ms)
    assert len(rig.files(".log")) == len(data) // SEGMENT_BYTES + 1
    assert rig.read_all() == data


@pytest.mark.parametrize(
    "bad",
    [
        stamped([b"b"], 1, epoch=3),
        stamped([b"b"], 2, epoch=2),
        stamped([b"b"], 2, epoch=3)[:-1],
        stamped([b"b"], 2, epoch=3)[:-1] + b"!",
    ],
    ids=["offset goes back", "epoch goes back", "cut short", "wrong CRC"],
)
def test_one_bad_copied_batch_stores_nothing(sim, bad):
    sim.append(b"first", epoch=3)
    with pytest.raises(CorruptRecord):
        sim.log.append_copied(memoryview(stamped([b"a"], 1, epoch=3) + bad), sim.now_ms)
    assert sim.values() == [b"first"]


def test_truncation_cuts_to_a_batch_boundary(rig):
    values = rig.fill(100)
    rig.append(b"a", b"b", epoch=1)
    rig.fill(100, epoch=2)
    rig.log.high_watermark = 150
    rig.truncate(101)
    log = rig.log
    assert (log.end_offset, log.synced_offset, log.high_watermark) == (100, 100, 100)
    assert log.last_epoch == 0
    rig.append(b"new", epoch=3)
    rig.restart()
    assert rig.values() == [*values, b"new"]


def test_truncation_below_the_start_leaves_an_empty_log_there(rig):
    rig.open(retention_bytes=0)
    rig.fill(10)
    rig.fill(10, epoch=1)
    rig.log.high_watermark = 20
    rig.tick()
    rig.truncate(5)
    log = rig.restart()
    assert (log.start_offset, log.end_offset, log.high_watermark, log.last_epoch) == (5, 5, 5, 0)
    assert rig.append(b"new") == 5


@pytest.mark.parametrize("change", ["truncate", "delete"])
def test_a_read_planned_earlier_never_returns_later_bytes(rig, change):
    rig.append(b"old")
    read, search = rig.log.plan_read(0, 1, 1000), rig.log.plan_time_search(0, 1)
    if change == "truncate":
        rig.truncate(0)
    else:
        rig.storage.delete(ID)
        rig.open()
    rig.append(b"new")
    with pytest.raises(ReadStale):
        read.into(bytearray(read.size), True)
    with pytest.raises(ReadStale):
        search.run()
    read.close()
    search.close()


def test_a_bad_origin_fails_the_log_and_drops_nothing(sim):
    values = sim.fill(3)
    sim.log.restart_from(b"nonsense", pytest.fail)
    sim.threads.drain()
    assert [type(error) for error in sim.failures] == [CorruptRecord]
    sim.open()
    assert sim.values() == values
