"""The journal and the tail: whatever is acknowledged opens again, wherever a crash falls."""

import copy
import itertools
from contextlib import suppress
from random import Random

import pytest

from mq.log import IoPool, Log, LogDamaged, TailRead, offline, replay_journals
from mq.log.journal.frames import BLOCK_BYTES, FrameReader
from mq.log.syncer import Syncer
from mq.protocol.errors import StorageFailed
from mq.protocol.metadata import PartitionId
from mq.records import RecordCursor, read_header
from tests.log.offline.test_repair import repair, verify
from tests.log.rig import ID, Rig
from tests.records.batches import build_batch
from tests.simulation.disk import PowerCut


def journalling(folder=None, *, segment_bytes=1 << 30, **options):
    """A log whose next batches go to the journal, and are in no segment."""
    rig = Rig(folder, **options)
    rig.open(flush_messages=1, replicas=(1,), segment_bytes=segment_bytes)
    rig.tick()
    rig.stored = []
    write(rig, 3)
    return rig


def write(rig, count, size=1000):
    for _ in range(count):
        rig.stored += rig.fill(1, size)
        rig.sync()
    assert rig.log.synced_offset == len(rig.stored)


def journal_files(rig):
    return rig.disk.files(rig.root / "journal")


def used_file(rig):
    return max(journal_files(rig), key=lambda path: len(rig.disk.contents(path)))


def reopened(rig):
    rig.disk.crash()
    rig.start()
    rig.log = rig.try_open()
    return rig.log


def test_one_sync_makes_a_turns_batches_of_all_partitions_durable():
    rig = journalling()
    ids = [PartitionId(8, number) for number in range(20)]
    logs = [rig.try_open(id) for id in ids]

    def turn(value):
        for log in logs:
            batch = build_batch([value])
            log.append(memoryview(batch), read_header(batch), 0, rig.now_ms)
        rig.sync()

    turn(b"begins a segment")
    syncs = rig.disk.syncs
    turn(b"small")
    assert rig.disk.syncs == syncs + 1
    assert {log.synced_offset for log in logs} == {2}
    rig.disk.crash()
    rig.start()
    assert {rig.try_open(id).end_offset for id in ids} == {2}
    assert journal_files(rig) == []


def test_a_large_batch_is_written_once():
    rig = journalling()
    before = rig.disk.contents(used_file(rig))
    write(rig, 1, size=200_000)
    assert rig.disk.contents(used_file(rig)) == before
    reopened(rig)
    assert rig.values() == rig.stored


def test_live_readers_get_from_memory_what_the_file_will_hold():
    rig, random = journalling(), Random(1)
    for _ in range(400):
        rig.append(*[random.randbytes(random.choice((1, 300, 5000)))] * random.randint(1, 3))
    end = rig.log.end_offset
    bytes_read, reads = rig.disk.bytes_read, {}
    for _ in range(500):
        offset = end - random.randint(1, 4)
        asked = offset, random.randint(offset + 1, end), random.choice((1, 6000, 1 << 20))
        assert isinstance(rig.log.plan_read(*asked), TailRead)
        reads[asked] = rig.read(*asked, wait=False)
    assert rig.disk.bytes_read == bytes_read
    rig.restart()
    for (offset, below, max_bytes), (data, next_offset) in reads.items():
        stored, stored_next = rig.read(offset, below)
        assert stored.startswith(data)
        if max_bytes == 1 << 20:
            assert (data, next_offset) == (stored, stored_next)


def test_a_power_cut_at_any_step_keeps_all_that_was_acknowledged_and_nothing_that_was_cut():
    """Through rolls, large batches, a truncation, a deletion, and files that are used again."""

    def work(rig, acknowledged):
        random = Random(1)
        for step in range(36):
            if step == 14:
                del acknowledged[-3:]
                rig.truncate(len(acknowledged))
                rig.cut = True
            if step == 26:
                acknowledged.clear()
                rig.storage.delete(ID)
                rig.open()
            value = b"%*d" % (random.choice((50, 50, 3000, 20_000, 140_000)), step)
            rig.append(value, epoch=int(step >= 14))
            rig.sync()
            acknowledged.append(value)
            rig.tick(600)

    for steps in itertools.count(0, 2):
        rig = journalling(seed=steps, segment_bytes=200_000, journal_file_ms=1000)
        rig.disk.steps_left = steps
        with suppress(PowerCut):
            work(rig, rig.stored)
            break
        assert isinstance(reopened(rig), Log), (steps, rig.log)
        values = rig.values()
        assert values[: len(rig.stored)] == rig.stored, steps
        assert not verify(rig).damage
    assert steps > 200


def test_a_replay_does_not_bring_back_what_was_truncated():
    rig = journalling()
    write(rig, 5)
    rig.truncate(4)
    rig.append(b"after")
    rig.sync()
    reopened(rig)
    assert rig.values() == [*rig.stored[:4], b"after"]


def test_a_replay_gives_a_new_log_nothing_of_a_deleted_one():
    rig = journalling()
    write(rig, 5)
    rig.storage.delete(ID)
    rig.open()
    rig.append(b"new")
    rig.sync()
    reopened(rig)
    assert rig.values() == [b"new"]


def test_a_power_cut_at_any_step_of_a_replay_loses_nothing():
    rig = journalling()
    write(rig, 6)
    rig.disk.crash()
    crashed = rig.disk
    for steps in itertools.count():
        rig.disk = copy.deepcopy(crashed)
        rig.disk.steps_left = steps
        with suppress(PowerCut):
            replay_journals(rig.disk, rig.root)
            break
        reopened(rig)
        assert rig.values() == rig.stored
    assert steps > 8


def test_no_flipped_bit_in_a_journal_loses_a_record_unnoticed():
    rig, random, outcomes = journalling(), Random(1), set()
    write(rig, 3, size=700)
    rig.disk.kill()
    killed, path = rig.disk, used_file(rig)
    contents = killed.contents(path)
    for position in random.sample([at for at, byte in enumerate(contents) if byte], 400):
        rig.disk = copy.deepcopy(killed)
        rig.disk.flip_bit(path, position)
        outcomes.add(type(reopened(rig)))
        if isinstance(rig.log, Log):
            assert rig.values() == rig.stored
        else:
            assert verify(rig).damage
    assert outcomes == {Log, LogDamaged}


def test_a_lost_sector_of_the_last_frame_is_damage_once_the_journal_has_been_idle():
    rig = journalling()
    write(rig, 2)
    rig.tick()
    path = used_file(rig)
    at = rig.disk.contents(path).rindex(b" " * 400)
    file = rig.disk.open(path)
    file.write(bytes(512), at - at % 512)
    file.sync()
    assert isinstance(reopened(rig), LogDamaged)


def test_a_damaged_entry_does_not_spoil_a_segment_that_has_its_batches():
    rig = journalling()
    write(rig, 3)
    rig.log.write_tail()
    rig.disk.write_out(rig.folder)
    rig.disk.flip_bit(path := used_file(rig), rig.disk.contents(path).rindex(b" " * 400))
    reopened(rig)
    assert rig.values() == rig.stored


def test_damage_that_hides_entries_stops_every_log_until_it_is_repaired():
    rig = journalling()
    write(rig, 3)
    rig.disk.flip_bit(used_file(rig), BLOCK_BYTES + 20)
    assert "journal was damaged" in str(reopened(rig))
    assert isinstance(reopened(rig), LogDamaged)
    assert [path.suffix for path in journal_files(rig)] == [".damaged"]
    repair(rig)
    assert rig.values() == rig.stored[:2] + rig.stored[3:]


@pytest.mark.parametrize("harm", ["head", "table", "page"])
def test_a_frame_that_is_beyond_reading_costs_no_later_one(harm):
    rig = journalling()
    write(rig, 6)
    path, lost = used_file(rig), rig.stored.pop(5)
    rig.disk.kill()
    at = rig.disk.contents(path).index(lost[-4:]) // BLOCK_BYTES * BLOCK_BYTES
    if harm == "page":
        rig.disk.spoil_page(path, at)
    else:
        rig.disk.flip_bit(path, at + (20 if harm == "head" else 40))
    assert isinstance(reopened(rig), LogDamaged)
    repair(rig)
    assert (rig.values(), rig.log.end_offset) == (rig.stored, 9)


def test_a_damaged_header_of_a_used_or_a_free_file_costs_nothing():
    rig = journalling()
    write(rig, 3)
    assert len(journal_files(rig)) == 2
    for path in journal_files(rig):
        rig.disk.flip_bit(path, 5)
    assert isinstance(reopened(rig), Log)
    assert rig.values() == rig.stored


def test_a_damaged_file_that_must_stay_does_not_undo_a_repair():
    rig, other = journalling(), PartitionId(8, 0)
    log = rig.try_open(other)
    for _ in range(2):
        batch = build_batch([b"other"])
        log.append(memoryview(batch), read_header(batch), 0, rig.now_ms)
        rig.sync()
    rig.disk.spoil_page(rig.root / "8-0" / "checkpoint", 0)
    rig.disk.flip_bit(used_file(rig), BLOCK_BYTES + 20)
    assert isinstance(reopened(rig), LogDamaged)
    repair(rig)
    assert isinstance(reopened(rig), Log)


def test_a_file_that_is_damaged_while_it_stays_lets_no_log_open_short():
    rig = journalling()
    write(rig, 4)
    rig.disk.crash()
    rig.disk.failing_writes = True
    rig.start()
    rig.disk.failing_writes = False
    rig.disk.flip_bit(used_file(rig), BLOCK_BYTES + 20)
    assert "restart the node" in str(rig.try_open())
    assert "journal was damaged" in str(reopened(rig))


@pytest.mark.parametrize("place", [30, -5], ids=["elsewhere", "in the tag"])
@pytest.mark.parametrize("later", [0, 3])
def test_a_log_with_a_damaged_checkpoint_gets_its_last_batches_and_no_cut_ones(place, later):
    rig = journalling()
    write(rig, 5)
    rig.truncate(4)
    del rig.stored[4:]
    write(rig, later, size=300)
    checkpoint = rig.folder / "checkpoint"
    rig.disk.flip_bit(checkpoint, place % len(rig.disk.contents(checkpoint)), 0)
    assert isinstance(reopened(rig), LogDamaged)
    repair(rig)
    assert rig.values() == rig.stored


def test_a_log_without_a_checkpoint_gets_the_batches_of_every_file(monkeypatch):
    rig = journalling(journal_file_ms=10)
    (segment,) = rig.files(".log")
    synced_bytes = len(rig.disk.contents(segment))
    monkeypatch.setattr(Syncer, "_submit", lambda *_: None)  # So no file is used again.
    for _ in range(2):
        rig.tick(20)
        write(rig, 2)
    by_age = sorted(journal_files(rig), key=lambda path: rig.disk.open(path).modified_ms())
    for number, path in enumerate(by_age):
        rig.disk.rename(path, path.with_stem(str(9 - number)))
    rig.disk.remove(rig.folder / "checkpoint")
    rig.disk.cut_file(segment, synced_bytes)
    monkeypatch.undo()
    rig.disk.kill()
    rig.start()
    repair(rig)
    assert rig.values() == rig.stored


def test_a_log_that_fails_leaves_its_batches_in_the_journal_for_the_next_start():
    rig = journalling()
    write(rig, 4)
    rig.disk.failing_writes = True
    rig.log.sync_segments()
    rig.sync()
    rig.disk.failing_writes = False
    assert isinstance(rig.failures[0], StorageFailed)
    for _ in range(30):
        rig.tick(3000)
    assert not rig.storage.close()
    reopened(rig)
    assert rig.values() == rig.stored


def test_a_log_that_cannot_take_its_batches_does_not_open_until_it_can():
    rig = journalling()
    write(rig, 4)
    rig.disk.crash()
    rig.disk.failing_writes = True
    rig.start()
    assert isinstance(rig.try_open(), StorageFailed)
    rig.disk.failing_writes = False
    rig.open()
    assert rig.values() == rig.stored
    write(rig, 2)
    reopened(rig)
    assert (rig.values(), journal_files(rig)) == (rig.stored, [])


def test_while_the_journal_cannot_be_written_logs_sync_their_own_segments(monkeypatch):
    rig = journalling()

    def fail(file, data, position, done):
        rig.threads.submit(lambda: None, lambda _: done(OSError(5, "Input/output error")))

    monkeypatch.setattr(rig.threads, "write_synced", fail)
    write(rig, 5)
    assert not rig.failures
    reopened(rig)
    assert rig.values() == rig.stored


def test_its_files_are_bounded_even_if_no_segment_is_synced_and_go_when_unused():
    rig = journalling(journal_file_bytes=32 << 10)
    write(rig, 200)
    assert len(journal_files(rig)) <= 4
    rig.threads.paused.add(IoPool.CHECKPOINT)
    write(rig, 200)
    assert len(journal_files(rig)) <= 4
    rig.threads.paused.clear()
    for _ in range(20):
        rig.tick(5000)
    assert journal_files(rig) == []


def test_a_clean_stop_leaves_no_journal():
    rig = journalling()
    rig.stop()
    assert journal_files(rig) == []


def test_a_log_without_memory_for_a_tail_writes_through():
    rig = journalling(tails_bytes=0)
    write(rig, 3)
    assert len(rig.disk.contents(rig.files(".log")[0])) == rig.log.size_bytes
    reopened(rig)
    assert rig.values() == rig.stored


def test_the_offline_tools_see_what_only_the_journal_has_and_change_nothing(tmp_path):
    rig = journalling(tmp_path)
    write(rig, 2, size=100)
    before = {path: path.read_bytes() for path in rig.root.rglob("*") if path.is_file()}
    assert len(before[rig.files(".log")[0]]) < rig.log.size_bytes

    log = offline.StoredLog(offline.ReplayedDisk(rig.root), rig.folder)
    report = offline.verify(log)
    assert (report.findings, report.synced_offset) == ([], len(rig.stored))
    batches = b"".join(piece.batch for piece in log.pieces(log.segments[0]))
    assert [record.value for record in RecordCursor(batches, "", 0, 0)] == rig.stored
    assert {path: path.read_bytes() for path in rig.root.rglob("*") if path.is_file()} == before
    rig.stop()
    rig.threads.close()


@pytest.mark.parametrize("seed", range(3))
def test_mangled_frames_never_give_an_entry_that_was_not_written(seed):
    rig, random = journalling(), Random(seed)
    write(rig, 5, size=300)
    contents = rig.disk.contents(used_file(rig))
    written = list(FrameReader(contents, 1))
    assert len(written) >= 5
    for _ in range(500):
        mangled, start = bytearray(contents), random.randrange(1, 8) * BLOCK_BYTES
        start += random.choice((0, 8, 16, 24, 76, random.randrange(600)))
        mangled[start : start + random.randrange(9)] = random.randbytes(random.randrange(9))
        found = FrameReader(bytes(mangled[: random.choice((None, start + 40))]), 1)
        assert all(entry in written for entry in found if entry.is_sound)
