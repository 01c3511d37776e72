"""Crashes and damage."""

from contextlib import suppress

import pytest

from mq.log import LogDamaged, replace_file
from mq.log.io.disk import read_file
from tests.log.rig import ID, Rig, label, sequenced, stamped
from tests.simulation.disk import PowerCut

BATCH_BYTES = len(stamped([bytes(1000)], 0))


def crashes(operation):
    """A rig for each step of the operation, at which its power failed, and one that finished."""
    for steps in range(200):
        for seed in range(4):
            rig = Rig(seed=1000 * steps + seed)
            rig.open()
            for sequence in range(8):
                rig.append_batch(sequenced(9, sequence, size=20_000), epoch=sequence // 4)
            rig.restart()
            rig.before = rig.values()
            rig.disk.steps_left = steps
            rig.finished = False
            with suppress(PowerCut):
                operation(rig)
                rig.threads.drain()
                rig.finished = True
            rig.disk.crash()
            rig.start()
            yield rig
        if rig.finished:
            assert steps > 3
            return
    pytest.fail("the operation never ends")


def test_a_crash_while_appending_and_rolling_keeps_all_that_was_synced():
    def append(rig):
        for sequence in range(8, 14):
            rig.append_batch(sequenced(9, sequence, size=20_000), epoch=2)
            rig.log.sync()
            for _ in range(3):
                rig.threads.step()

    for rig in crashes(append):
        synced_offset = rig.synced_offset
        end = rig.open().end_offset
        assert end >= (14 if rig.finished else synced_offset)
        assert rig.values() == [b"x" * 20_000] * end
        assert rig.check(sequenced(9, end - 1)) == end - 1


@pytest.mark.parametrize("offset", [0, 3, 4, 7])
def test_a_crash_while_truncating_leaves_the_old_log_or_the_cut_one(offset):
    for rig in crashes(lambda rig: rig.truncate(offset)):
        end = rig.open().end_offset
        assert end == offset or (end == 8 and not rig.finished)
        assert rig.values() == rig.before[:end]
        assert rig.check(sequenced(9, end)) is None


@pytest.mark.parametrize("start", [3, 50])
def test_a_crash_while_restarting_from_an_origin_leaves_the_old_log_or_the_new(start):
    leader = Rig()
    leader.open(retention_bytes=0)
    leader.append_batch(sequenced(5, 0, count=start), epoch=7)
    leader.log.high_watermark = start
    leader.tick()
    origin = leader.log.origin()
    for rig in crashes(lambda rig: rig.restart_from(origin)):
        if rig.open().start_offset == 0:
            assert not rig.finished
            assert rig.values() == rig.before
        else:
            assert (rig.log.end_offset, rig.log.origin()) == (start, origin)
            assert not rig.files(".log") or rig.disk.contents(*rig.files(".log")) == b""


@pytest.mark.parametrize(("retention_bytes", "start"), [(30_000, 6), (0, 8)])
def test_a_crash_during_retention_keeps_the_rest(retention_bytes, start):
    def expire(rig):
        rig.log.relabel(label(retention_bytes=retention_bytes))
        rig.log.high_watermark = 8
        rig.tick()

    for rig in crashes(expire):
        log = rig.open()
        assert log.start_offset == start or (log.start_offset == 0 and not rig.finished)
        assert rig.values() == rig.before[log.start_offset :]
        assert rig.check(sequenced(9, 1)) == 1


def test_a_crash_while_deleting_and_creating_leaves_the_whole_log_or_nothing():
    def recreate(rig):
        rig.storage.delete(ID)
        rig.open()

    for rig in crashes(recreate):
        rig.open()
        assert rig.values() == [] or (rig.values() == rig.before and not rig.finished)
        rig.tick()
        assert rig.disk.names(rig.root) == ["7-0"]


def test_a_crash_while_replacing_a_small_file_leaves_the_old_bytes_or_the_new():
    for rig in crashes(lambda rig: replace_file(rig.disk, rig.folder / "label", b"new")):
        data = read_file(rig.disk, rig.folder / "label")
        assert data == b"new" or (data.endswith(b"}\n") and not rig.finished)


def killed(rig):
    rig.disk.kill()
    rig.start()
    return rig.try_open()


def test_a_kill_loses_nothing_that_was_written(sim):
    values = sim.fill(200)
    sim.log = killed(sim)
    assert sim.log.synced_offset == 200
    sim.crash()
    assert sim.values() == values


def test_recovery_reads_only_what_follows_the_recovery_point(sim):
    sim.open(segment_bytes=4 << 20)
    sim.fill(150, size=50_000)
    sim.tick(4000)
    sim.fill(2)
    sim.disk.bytes_read = 0
    assert killed(sim).end_offset == 152
    assert sim.disk.bytes_read < 10_000


def test_a_segment_torn_between_batches_is_not_taken_for_a_gap(sim):
    sim.log.append_copied(memoryview(stamped([bytes(1000)], 5)), sim.now_ms)
    sim.fill(100)
    sim.disk.cut_file(sim.files(".log")[0], 3 * BATCH_BYTES)
    assert killed(sim).end_offset == 8


DAMAGE = {
    "first segment missing": (".log", 0, lambda disk, path: disk.remove(path)),
    "middle segment missing": (".log", 1, lambda disk, path: disk.remove(path)),
    "last segment missing": (".log", -1, lambda disk, path: disk.remove(path)),
    "full segment cut": (".log", 0, lambda disk, path: disk.cut_file(path)),
    "last segment cut": (".log", -1, lambda disk, path: disk.cut_file(path, BATCH_BYTES)),
    "checkpoint missing": ("checkpoint", 0, lambda disk, path: disk.remove(path)),
    "checkpoint flipped": ("checkpoint", 0, lambda disk, path: disk.flip_bit(path)),
}


@pytest.mark.parametrize(("suffix", "number", "harm"), DAMAGE.values(), ids=DAMAGE)
def test_damage_before_the_recovery_point_is_named_and_no_byte_is_changed(
    sim, suffix, number, harm
):
    sim.fill(150)
    sim.stop()
    path = sim.files(suffix)[number]
    harm(sim.disk, path)
    before = {path: sim.disk.contents(path) for path in sim.disk.files()}
    sim.label = label(retention_ms=5)
    error = killed(sim)
    assert isinstance(error, LogDamaged)
    assert str(path) in str(error)
    assert {path: sim.disk.contents(path) for path in sim.disk.files()} == before


@pytest.mark.parametrize("position", [*range(61), 500])
def test_a_flipped_bit_is_never_served_and_reads_go_on_past_it(sim, position):
    values = sim.fill(50)
    sim.restart()
    (path,) = sim.files(".log")
    sound = sim.disk.contents(path)
    sim.disk.flip_bit(path, 3 * BATCH_BYTES + position, bit=position % 8)
    assert sim.read(0) == (sound[: 3 * BATCH_BYTES], 3)
    with pytest.raises(LogDamaged, match=f"{path} at offset 3"):
        sim.read(3)
    with suppress(LogDamaged):  # Damaged framing hides batches until the next index entry.
        assert sim.values(4) == values[4:]
    assert sim.values(4 if position > 26 else 35) == values[4 if position > 26 else 35 :]


@pytest.mark.parametrize("harm", ["remove", "flip_bit", "cut_file"])
def test_indexes_and_the_label_are_rebuilt(sim, harm):
    values = sim.fill(170)
    sim.stop()
    sound = {path: sim.disk.contents(path) for path in sim.files(".index") + sim.files("label")}
    assert len(sound) == 4
    for path in sound:
        getattr(sim.disk, harm)(path)
    sim.log = killed(sim)
    assert sim.values(40) == values[40:]
    sim.stop()
    assert {path: sim.disk.contents(path) for path in sound} == sound


def test_recovery_reads_from_the_device_even_the_page_that_holds_the_recovery_point(sim):
    sim.fill(2)
    sim.restart()
    sim.fill(1)
    dropped = sim.disk.bytes_dropped
    killed(sim)
    assert sim.disk.bytes_dropped - dropped == 3 * BATCH_BYTES


@pytest.mark.parametrize("damaged", range(4))
@pytest.mark.parametrize("bit", range(3))
def test_recovery_takes_no_epoch_from_a_batch_alone(damaged, bit):
    """The CRC leaves the epoch out, and elections rank logs by it."""
    epochs = [1, 1, 3, 3]
    rig = Rig()
    rig.open()
    batches = [sequenced(9, sequence) for sequence in range(4)]
    for batch, epoch in zip(batches, epochs, strict=True):
        rig.append_batch(batch, epoch=epoch)
    (segment,) = rig.files(".log")
    rig.disk.flip_bit(segment, position=damaged * len(batches[0]) + 15, bit=bit)
    if not isinstance(log := killed(rig), LogDamaged):
        assert (log.end_offset, log.last_epoch) == (damaged, [None, *epochs][damaged])


def test_a_stop_with_no_room_for_a_checkpoint_is_not_clean():
    rig = Rig(reserve_bytes=0)
    rig.open()
    rig.append(b"synced, but not in a checkpoint")
    rig.disk.capacity_bytes = rig.disk.used_bytes()
    assert not rig.storage.close()
