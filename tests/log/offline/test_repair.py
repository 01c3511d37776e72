"""Surveys and repairs on the simulated disk, checked by opening the log as a shard does."""

import copy
import errno
import itertools
from itertools import product
from random import Random

import pytest

from mq.log import Log, offline
from mq.log.io.disk import read_around_errors
from mq.log.offline import Severity, StoredLog
from mq.records import headers
from tests.log.rig import Rig, in_transaction, marker, sequenced, stamped
from tests.simulation.disk import PowerCut


def verify(rig):
    return offline.verify(StoredLog(rig.disk, rig.folder))


def repair(rig):
    offline.repair(StoredLog(rig.disk, rig.folder), found := verify(rig))
    assert not verify(rig).damage
    rig.start()
    rig.open()
    return found


def places(rig):
    """The file, position and header of each batch, by offset."""
    found = {}
    for path in rig.files(".log"):
        position = 0
        for header in headers(rig.disk.contents(path)):
            found[header.base_offset] = path, position, header
            position += header.size
    return found


def harm(rig, offset, at=62):
    path, position, _ = places(rig)[offset]
    rig.disk.flip_bit(path, position + at, 0)


def stopped_log():
    """200 records in four segments and three epochs."""
    rig = Rig()
    rig.open()
    values = rig.fill(70, epoch=1) + rig.fill(70, epoch=3) + rig.fill(60, epoch=4)
    rig.stop()
    return rig, values


def files(rig):
    return {path: rig.disk.contents(path) for path in rig.disk.files()}


def test_verifying_a_sound_log_finds_nothing_and_changes_nothing():
    rig, _ = stopped_log()
    before = files(rig)
    found = verify(rig)
    assert (found.findings, found.records, found.end_offset) == ([], 200, 200)
    assert files(rig) == before


@pytest.mark.parametrize("at", [0, 7, 8, 10, 11, 15, 16, 17, 26, 57, 500])
@pytest.mark.parametrize("offset", [0, 70, 199])
def test_one_flipped_bit_costs_one_batch_and_neither_an_epoch_nor_the_end(offset, at):
    rig, values = stopped_log()
    path, position, header = places(rig)[offset]
    rig.disk.flip_bit(path, position + at, Random(at).randrange(8))
    damaged = rig.disk.contents(path)

    (finding,) = repair(rig).findings

    assert (finding.harm, finding.file) == (Severity.DAMAGED, str(path))
    assert (finding.position, finding.size_bytes) == (position, header.size)
    assert finding.offsets == range(offset, offset + 1)
    assert rig.values() == values[:offset] + values[offset + 1 :]
    assert [rig.log.end_of_epoch(epoch).end_offset for epoch in (1, 3, 4)] == [70, 140, 200]
    assert rig.log.was_repaired
    assert rig.disk.contents(rig.root / "7-0.before-repair-1" / path.name) == damaged
    assert rig.append(b"next", epoch=5) == 200


def test_the_same_cut_is_a_torn_tail_after_the_recovery_point_and_damage_before_it():
    rig, _ = stopped_log()
    rig.start()
    rig.open()
    rig.fill(2, epoch=5)
    rig.disk.kill()
    path, position, _ = places(rig)[201]
    rig.disk.cut_file(path, position + 100)
    (torn,) = verify(rig).findings
    assert (torn.harm, torn.position, torn.first_offset) == (Severity.TORN_TAIL, position, 201)
    assert (verify(rig).synced_offset, verify(rig).end_offset) == (200, 201)

    rig.disk.cut_file(path, places(rig)[198][1] + 100)
    (cut,) = verify(rig).findings
    assert (cut.harm, cut.offsets) == (Severity.DAMAGED, range(198, 200))


def test_batches_of_an_epoch_whose_file_is_gone_are_a_torn_tail():
    rig = Rig()
    rig.open()
    rig.fill(3, epoch=2)
    rig.disk.kill()
    rig.disk.remove(*rig.files(".epoch-2"))
    (finding,) = verify(rig).findings
    assert finding.harm is Severity.TORN_TAIL
    assert "epoch 2" in finding.problem


def test_a_repair_keeps_what_follows_the_recovery_point():
    rig, values = stopped_log()
    rig.start()
    rig.open()
    values += rig.fill(3, epoch=5)
    rig.disk.kill()
    harm(rig, 199)
    repair(rig)
    assert rig.values() == values[:199] + values[200:]


@pytest.mark.parametrize("suffix", [".index", "label"])
def test_what_the_node_makes_again_is_not_damage(suffix):
    rig, _ = stopped_log()
    rig.disk.flip_bit(rig.files(suffix)[0], 20, 0)
    assert [finding.harm for finding in verify(rig).findings] == [Severity.REBUILDABLE]


@pytest.mark.parametrize("loses_checkpoint", [False, True])
def test_a_missing_segment_becomes_a_gap(loses_checkpoint):
    rig, values = stopped_log()
    _, second, third, _ = rig.files(".log")
    rig.disk.remove(second)
    if loses_checkpoint:
        rig.disk.remove(rig.folder / "checkpoint")
    repair(rig)
    assert rig.values() == values[: int(second.stem)] + values[int(third.stem) :]


@pytest.mark.parametrize("suffix", ["checkpoint", ".producers"])
def test_lost_state_is_made_again_from_the_batches(suffix):
    rig = Rig()
    rig.open()
    for sequence in range(30):
        rig.append_batch(sequenced(5, sequence, size=5000), epoch=1 + sequence // 10)
    values = rig.values()
    rig.stop()
    rig.disk.flip_bit(rig.files(suffix)[0], 40, 0)
    repair(rig)
    assert rig.values() == values
    assert rig.check(sequenced(5, 29, size=5000)) == 29
    assert rig.log.end_of_epoch(2) == (2, 20)


def test_a_batch_inside_a_damaged_records_value_is_not_taken_for_one_of_the_log():
    rig = Rig()
    rig.open()
    rig.append(bytes(stamped([b"smuggled"], 1)))
    rig.append(b"true")
    rig.stop()
    harm(rig, 0, at=20)
    repair(rig)
    assert rig.values() == [b"true"]


def test_a_raised_offset_in_a_log_with_gaps_costs_only_its_batch():
    rig = Rig()
    rig.open()
    batches = [stamped([b"%d" % offset], offset) for offset in range(0, 400, 2)]
    rig.log.append_copied(memoryview(b"".join(batches)), rig.now_ms)
    rig.stop()
    path, position, _ = places(rig)[10]
    rig.disk.flip_bit(path, position + 7, 7)
    repair(rig)
    assert rig.values() == [b"%d" % n for n in range(0, 400, 2) if n != 10]


def test_damage_in_a_compacted_log_costs_only_its_batch():
    rig = Rig()
    rig.open(cleanup_policy="compact", min_cleanable_dirty_ratio=0.01)
    for number in range(300):
        rig.append(b"%1000d" % number, keys=[b"%d" % (number if number % 7 == 0 else -1)])
    rig.log.high_watermark = 300
    for _ in range(20):
        rig.tick(1000)
    before = {record.offset: record.value for record in rig.records()}
    rig.stop()
    assert len(before) < 150
    assert not verify(rig).findings
    harm(rig, 14)
    repair(rig)
    del before[14]
    assert {record.offset: record.value for record in rig.records()} == before


def two_transactions(first_commits):
    """The first ends at offset 1, and the second the other way."""
    rig = Rig()
    rig.open()
    for epoch, value in enumerate([b"first", b"second"]):
        rig.append(value, **in_transaction(9, epoch))
        rig.append_batch(marker(9, epoch, commit=first_commits != epoch))
    rig.log.high_watermark = 4
    rig.stop()
    return rig


def committed(rig):
    assert rig.log.stable_offset == rig.log.end_offset
    return [record.value for record in rig.records(committed=True)]


@pytest.mark.parametrize("offset", [1, 3])
@pytest.mark.parametrize("first_commits", [True, False])
def test_a_damaged_marker_is_written_again_with_its_outcome(first_commits, offset):
    rig = two_transactions(first_commits)
    harm(rig, offset)
    (lost,) = repair(rig).lost_markers
    assert (lost.offset, lost.producer_id, lost.is_certain) == (offset, 9, True)
    assert committed(rig) == [b"first" if first_commits else b"second"]


@pytest.mark.parametrize("harmed", [[1], [3], [1, 3], [1, 2], [1, 3, 5]])
def test_transactions_that_share_an_epoch_keep_their_outcomes(harmed):
    for outcomes in product([True, False], repeat=3):
        rig = Rig()
        rig.open()
        for round, commit in enumerate(outcomes):
            rig.append(b"%d" % (2 * round), **in_transaction(9, 0, round))
            rig.append_batch(marker(9, 0, commit=commit, round=round))
        rig.log.high_watermark = 6
        rig.stop()
        for offset in reversed(harmed):
            harm(rig, offset)
        repair(rig)
        kept = [2 * round for round, commit in enumerate(outcomes) if commit]
        assert committed(rig) == [b"%d" % at for at in kept if at not in harmed], outcomes


def test_a_transaction_whose_outcome_is_lost_too_is_aborted_and_reported():
    rig = two_transactions(first_commits=False)
    harm(rig, 1)
    rig.disk.remove(*rig.files(".aborted"))
    (lost,) = repair(rig).lost_markers
    assert (lost.commit, lost.is_certain) == (False, False)
    assert committed(rig) == [b"second"]


def test_a_follower_that_ends_inside_a_corrupt_range_copies_on():
    rig, values = stopped_log()
    whole = b"".join(map(rig.disk.contents, rig.files(".log")))
    follower = Rig()
    follower.open()
    follower.log.append_copied(memoryview(whole[: sum(h.size for h in headers(whole)[:68])]), 0)
    for offset in range(75, 64, -1):
        harm(rig, offset)
    repair(rig)
    follower.log.append_copied(memoryview(rig.read_all(68)), 0)
    assert follower.values() == values[:68] + values[76:]
    assert follower.log.end_of_epoch(1) == rig.log.end_of_epoch(1)


@pytest.mark.parametrize("loses_checkpoint", [False, True])
def test_a_power_cut_at_any_step_leaves_a_log_that_a_second_repair_mends(loses_checkpoint):
    rig, values = stopped_log()
    harm(rig, 10)
    harm(rig, 190)
    if loses_checkpoint:
        rig.disk.flip_bit(rig.folder / "checkpoint", 40, 0)
    damaged, found = rig.disk, verify(rig)
    for steps in itertools.count():
        rig.disk = copy.deepcopy(damaged)
        rig.disk.steps_left = steps
        try:
            offline.repair(StoredLog(rig.disk, rig.folder), found)
            break
        except PowerCut:
            rig.disk.steps_left = None
            rig.disk.crash()
        if (again := verify(rig)).damage:
            offline.repair(StoredLog(rig.disk, rig.folder), again)
        rig.start()
        assert isinstance(rig.open(), Log)
        assert rig.log.was_repaired
        assert rig.values() == values[:10] + values[11:190] + values[191:]
    assert steps > 20


def test_a_page_that_the_device_cannot_read_costs_only_that_page():
    class BadSector:
        def size(self):
            return 12_288

        def read_into(self, buffer, position):
            if position < 8192 and position + len(buffer) > 4096:
                raise OSError(errno.EIO, "Input/output error")
            buffer[:] = b"x" * len(buffer)
            return len(buffer)

    assert read_around_errors(BadSector(), 96, 20_000) == b"x" * 4000 + bytes(4096) + b"x" * 4096
