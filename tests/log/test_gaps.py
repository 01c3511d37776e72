"""The fields outside a batch's CRC, in a log whose offsets jump."""

import itertools
from contextlib import suppress

import pytest
from msgspec import structs

from mq.log import LogDamaged, formats, offline
from mq.log.io.disk import replace_file
from mq.log.offline import Severity
from mq.records import RecordCursor, headers
from tests.log.rig import Rig, stamped
from tests.simulation.disk import PowerCut

OFFSETS = range(0, 1600, 16)
VALUES = [b"%1000d" % offset for offset in OFFSETS]
OUTSIDE_THE_CRC = {
    "offset in its gap": (7, 2),
    "offset far": (5, 0),
    "length": (11, 0),
    "epoch": (15, 0),
}


def copied(seed=0, **settings):
    """Two segments, with a gap after every batch."""
    rig = Rig(seed=seed)
    rig.open(retention_ms=-1, flush_messages=1, **settings)
    batches = [
        stamped([v], at, keys=[v[-4:]], timestamp=at) for at, v in zip(OFFSETS, VALUES, strict=True)
    ]
    rig.log.append_copied(memoryview(b"".join(batches)), rig.now_ms)
    rig.sync()
    return rig


def flip(rig, offset, at, bit):
    for path in rig.files(".log"):
        position = 0
        for header in headers(rig.disk.contents(path)):
            if header.base_offset == offset:
                rig.disk.flip_bit(path, position + at, bit)
                return
            position += header.size
    raise LookupError(offset)


def findings(rig):
    found = offline.verify(offline.StoredLog(rig.disk, rig.folder))
    return [(finding.harm, finding.offsets) for finding in found.findings]


def as_format_1(rig):
    rig.stop()
    path = rig.folder / "checkpoint"
    checkpoint = formats.CHECKPOINT.load(rig.disk, path)
    segments = tuple(structs.replace(s, gap_entries=0, gap_crc=0) for s in checkpoint.segments)
    for listed in rig.files(".gaps"):
        rig.disk.remove(listed)
    rig.disk.open(rig.folder / "gaps", create=True).close()
    checkpoint = structs.replace(checkpoint, segments=segments)
    replace_file(rig.disk, path, formats.CHECKPOINT.encode(checkpoint))
    rig.start()


@pytest.mark.parametrize("field", OUTSIDE_THE_CRC)
@pytest.mark.parametrize("upgraded", [False, True])
def test_no_reader_takes_a_changed_field(field, upgraded):
    rig = copied(cleanup_policy="compact")
    if upgraded:
        as_format_1(rig)
        rig.open()
    rig.restart()
    flip(rig, 160, *OUTSIDE_THE_CRC[field])

    data, next_offset = rig.read(0)
    assert [record.offset for record in RecordCursor(data, "orders", 0, 0)] == [*OFFSETS[:10]]
    for offset in (next_offset, 160):
        with pytest.raises(LogDamaged):
            rig.read(offset)
    with pytest.raises(LogDamaged):
        rig.search(160)
    assert findings(rig) == [(Severity.DAMAGED, range(160, 161))]
    rig.log.high_watermark = rig.log.end_offset
    rig.tick(2000)
    assert list(map(type, rig.failures)) == [LogDamaged]


def test_recovery_checks_the_jumps_that_were_synced_after_the_checkpoint():
    for seed in range(5):
        rig = copied(seed, segment_bytes=1 << 20)
        rig.crash()
        assert (rig.values(), findings(rig)) == (VALUES, [])
    rig = copied(segment_bytes=1 << 20)
    rig.disk.kill()
    flip(rig, 160, 7, 2)
    rig.start()
    assert isinstance(rig.try_open(), LogDamaged)
    assert findings(rig) == [(Severity.DAMAGED, range(160, 161))]


def test_a_gap_that_was_cut_off_does_not_count_against_the_batch_that_comes_there_next():
    rig = copied()
    rig.truncate(145)
    rig.append(b"next")
    rig.threads.drain()
    rig.crash()
    assert rig.values() == [*VALUES[:10], b"next"]


@pytest.mark.parametrize("also_a_batch", [False, True])
def test_a_lost_list_is_made_again_only_from_batches_that_give_the_same_one(also_a_batch):
    rig = copied()
    rig.restart()
    rig.disk.flip_bit(rig.files(".gaps")[0], 20)
    if also_a_batch:
        flip(rig, 160, 7, 2)
        with pytest.raises(LogDamaged):
            rig.read(0)
        assert findings(rig) == [(Severity.DAMAGED, range(0))]
    else:
        assert findings(rig) == [(Severity.REBUILDABLE, range(0))]
        assert rig.values() == VALUES
        rig.restart()
        assert findings(rig) == []


def test_a_power_cut_at_any_step_of_the_upgrade_loses_nothing():
    for steps in itertools.count():
        rig, is_done = copied(steps), False
        as_format_1(rig)
        rig.disk.steps_left = steps
        with suppress(PowerCut):
            is_done = bool(rig.open())
        rig.crash()
        assert rig.values() == VALUES
        if is_done:
            break
    assert steps > 5


def test_the_upgrade_lists_no_offset_that_is_out_of_order_and_keeps_the_rest_readable():
    rig = copied()
    as_format_1(rig)
    flip(rig, 160, 6, 0)
    rig.open()
    with pytest.raises(LogDamaged):
        rig.read(145)
    assert rig.values(OFFSETS[40]) == VALUES[40:]
