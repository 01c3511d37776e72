"""Damage to batches that `flush.messages` has synced, and no checkpoint lists yet."""

import copy
import itertools
from contextlib import suppress

import pytest

from mq.log import IoPool, LogDamaged, offline, replay_journals
from mq.log.offline import Severity, StoredLog
from tests.log.offline.test_repair import committed, files, harm, places, repair, verify
from tests.log.rig import Rig, in_transaction, marker, sequenced
from tests.simulation.disk import PowerCut

SIZE = 20_000


def flushing(seed=0):
    rig = Rig(seed=seed)
    rig.open(flush_messages=1, replicas=(1,))
    return rig


def reopened(rig):
    rig.disk.kill()
    rig.start()
    return rig.try_open()


def ahead_of_its_checkpoint():
    """Two batches in the checkpoint, seven more synced in three segments, and one not synced."""
    rig = flushing()
    for sequence in range(10):
        rig.append_batch(sequenced(9, sequence, size=SIZE), epoch=1 + sequence // 4)
        if sequence == 1:
            rig.restart()
            rig.threads.paused.add(IoPool.CHECKPOINT)
        if sequence < 9:
            rig.threads.drain()
    assert rig.log.synced_offset == 9
    rig.log.write_tail()
    rig.disk.kill()
    replay_journals(rig.disk, rig.root)
    return rig


@pytest.mark.parametrize("offset", range(2, 9))
def test_it_is_never_cut_and_a_repair_drops_only_the_damaged_batch(offset):
    rig = ahead_of_its_checkpoint()
    path = places(rig)[offset][0]
    harm(rig, offset)
    before = files(rig)
    error = reopened(rig)
    assert isinstance(error, LogDamaged)
    assert f"{path} at offset {offset}" in str(error)
    assert files(rig) == before

    found = repair(rig)
    (finding,) = found.findings
    assert (finding.harm, finding.offsets) == (Severity.DAMAGED, range(offset, offset + 1))
    assert found.synced_offset == 9
    assert [record.offset for record in rig.records()] == [n for n in range(10) if n != offset]
    assert [rig.log.end_of_epoch(epoch).end_offset for epoch in (1, 2, 3)] == [4, 8, 10]
    assert rig.check(sequenced(9, 9)) == 9


@pytest.mark.parametrize("number", range(3))
def test_a_missing_segment_is_damage_too(number):
    rig = ahead_of_its_checkpoint()
    rig.disk.remove(rig.files(".log")[number])
    assert isinstance(reopened(rig), LogDamaged)
    repair(rig)
    assert [record.offset for record in rig.records()] == [n for n in range(10) if n // 3 != number]


def test_what_follows_the_last_sync_is_still_a_torn_tail():
    rig = ahead_of_its_checkpoint()
    assert not verify(rig).findings
    harm(rig, 9)
    assert [finding.harm for finding in verify(rig).findings] == [Severity.TORN_TAIL]
    assert reopened(rig).end_offset == 9


def test_a_tail_that_recovery_has_synced_counts_as_synced():
    rig = ahead_of_its_checkpoint()
    assert reopened(rig).synced_offset == 10
    harm(rig, 9)
    assert isinstance(reopened(rig), LogDamaged)


def test_a_damaged_synced_file_is_ignored():
    rig = ahead_of_its_checkpoint()
    rig.disk.flip_bit(rig.folder / "synced", 40)
    assert not verify(rig).findings
    assert reopened(rig).end_offset == 10


def test_a_log_whose_checkpoint_and_end_are_lost_opens_after_one_repair():
    rig = ahead_of_its_checkpoint()
    for path in [rig.folder / "checkpoint", *rig.files(".log")[2:]]:
        rig.disk.remove(path)
    repair(rig)
    assert rig.log.end_offset == 6


@pytest.mark.parametrize("fault", ["kill", "crash"])
def test_a_truncation_lowers_the_recovery_point_wherever_it_is_interrupted(fault):
    for steps in itertools.count():
        rig = flushing(seed=steps)
        rig.fill(8)
        rig.threads.drain()
        rig.disk.open(rig.folder / "synced").sync()
        rig.disk.steps_left, finished = steps, False
        with suppress(PowerCut):
            rig.truncate(3)
            finished = True
        getattr(rig.disk, fault)()
        assert not verify(rig).damage
        rig.start()
        assert rig.open().end_offset in ([3] if finished else [3, 8])
        if finished:
            break


def test_a_power_cut_during_a_repair_leaves_a_log_that_a_second_repair_mends():
    rig = ahead_of_its_checkpoint()
    for path in rig.disk.files():
        rig.disk.open(path).sync()
    rig.disk.sync_folder(rig.folder)
    harm(rig, 4)
    damaged, found = rig.disk, verify(rig)
    for steps in itertools.count():
        rig.disk = copy.deepcopy(damaged)
        rig.disk.steps_left = steps
        with suppress(PowerCut):
            offline.repair(StoredLog(rig.disk, rig.folder), found)
            break
        rig.disk.crash()
        if (again := verify(rig)).damage:
            offline.repair(StoredLog(rig.disk, rig.folder), again)
        rig.start()
        rig.open()
        assert [record.offset for record in rig.records()] == [0, 1, 2, 3, 5, 6, 7, 8, 9]


def test_a_damaged_abort_that_no_list_has_yet_is_not_taken_for_a_commit():
    rig = flushing()
    for epoch, value in enumerate([b"aborted", b"committed"]):
        rig.append(value, **in_transaction(9, epoch))
        rig.append_batch(marker(9, epoch, commit=bool(epoch)))
    rig.threads.drain()
    rig.disk.kill()
    harm(rig, 1)
    (lost,) = repair(rig).lost_markers
    assert (lost.commit, lost.is_certain) == (False, False)
    rig.log.high_watermark = 3
    assert rig.log.stable_offset == 2
    rig.log.high_watermark = 4
    assert committed(rig) == [b"committed"]


def test_a_marker_that_the_checkpoint_knows_of_keeps_its_outcome():
    rig = flushing()
    rig.append(b"committed", **in_transaction(9))
    rig.append_batch(marker(9, 0, commit=True))
    rig.restart()
    rig.append(b"later")
    rig.threads.drain()
    rig.disk.kill()
    harm(rig, 1)
    (lost,) = repair(rig).lost_markers
    assert (lost.offset, lost.commit, lost.is_certain) == (1, True, True)
