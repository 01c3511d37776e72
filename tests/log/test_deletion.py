"""Deleting the records below an offset, on one log."""

import itertools
from contextlib import suppress

from mq.log.offline import StoredLog, verify
from tests.log.rig import Rig, in_transaction, label, marker, sequenced
from tests.simulation.disk import PowerCut


def filled(count=200, **settings):
    rig = Rig()
    rig.open(retention_ms=-1, **settings)
    values = rig.fill(count)
    rig.log.high_watermark = count
    return rig, values


def delete(rig, offset):
    rig.log.high_watermark = rig.log.end_offset
    rig.log.delete_below(offset)
    rig.tick()


def test_only_the_files_that_hold_nothing_else_go():
    rig, values = filled()
    before = rig.files(".log")
    delete(rig, 70)
    assert rig.files(".log") == before[1:]
    assert rig.log.base_offset < rig.log.start_offset == 70
    assert [record.value for record in rig.records()] == values[70:]


def test_the_start_never_falls():
    rig, _ = filled()
    delete(rig, 70)
    delete(rig, 3)
    assert rig.restart().start_offset == 70


def test_deleting_everything_leaves_no_batches_but_the_producers_and_the_end():
    rig, _ = filled()
    rig.append_batch(sequenced(5, 0))
    delete(rig, 201)
    log = rig.restart()
    assert (log.start_offset, log.end_offset, log.size_bytes) == (201, 201, 0)
    assert rig.check(sequenced(5, 0)) == 200


def test_files_go_even_if_the_topic_is_only_compacted_by_then():
    rig, _ = filled()
    rig.log.delete_below(200)
    rig.log.relabel(label(cleanup_policy="compact"))
    rig.tick()
    assert rig.log.size_bytes == 0


def test_a_power_cut_at_any_step_leaves_the_old_start_or_the_new():
    starts = set()
    for steps in itertools.count():
        rig, values = filled()
        rig.tick()
        rig.tick(4000)
        rig.disk.steps_left, is_done = steps, False
        with suppress(PowerCut):
            delete(rig, 150)
            is_done = True
        saved, rig.disk.steps_left = rig.log.saved_deleted_below, None
        start = rig.crash().start_offset
        assert start >= saved
        assert [record.value for record in rig.records()] == values[start:]
        starts.add(start)
        if is_done:
            break
    assert (starts, saved) == ({0, 150}, 150)


def test_a_cut_below_the_start_lets_the_offsets_be_used_again():
    rig, _ = filled(10)
    delete(rig, 8)
    rig.truncate(5)
    values = rig.fill(2)
    assert rig.restart().start_offset == 5
    assert [record.value for record in rig.records()] == values


def test_a_search_by_time_begins_at_the_start_even_inside_a_batch():
    rig = Rig()
    rig.open()
    rig.append(b"a", b"b", b"c", b"d", timestamp=[900, 10, 20, 30])
    rig.append(bytes(70_000), timestamp=40)
    rig.append(bytes(70_000), timestamp=800)
    delete(rig, 2)
    assert [rig.search(time) for time in (0, 25, 35, 700, 850)] == [2, 3, 4, 5, 6]


def test_an_open_transaction_keeps_its_files_and_still_holds_readers_back():
    rig = Rig()
    rig.open()
    rig.append(b"deleted", **in_transaction(5))
    values = rig.fill(100)
    rig.append(b"aborted", **in_transaction(5, sequence=1))
    delete(rig, 90)
    assert (rig.log.base_offset, rig.log.stable_offset) == (0, 90)

    rig.append_batch(marker(5, 0, commit=False))
    rig.log.high_watermark = rig.log.end_offset
    rig.tick(1000)
    assert rig.log.base_offset > 0
    assert [record.value for record in rig.records(committed=True)] == values[89:]


def test_compaction_brings_no_deleted_record_back():
    rig = Rig()
    rig.open(cleanup_policy="compact,delete", segment_bytes=2000)
    for key in (b"deleted", b"twice", b"twice", b"kept"):
        rig.append(key, keys=[key])
    rig.append(bytes(2000), keys=[b"filler"])
    delete(rig, 1)
    rig.tick(1000)
    assert rig.restart().cleaned_offset == 4
    assert [record.offset for record in rig.records()] == [2, 3, 4]


def test_verify_counts_from_the_start():
    rig = Rig()
    rig.open()
    rig.append(b"a")
    rig.append(b"b", b"c", b"d")
    delete(rig, 2)
    rig.stop()
    found = verify(StoredLog(rig.disk, rig.folder))
    assert (found.start_offset, found.records, found.findings) == (2, 2, [])
