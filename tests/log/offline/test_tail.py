"""A bad batch after the known recovery point: torn by a power cut, or damaged since."""

from random import Random

import pytest

from mq.log import Log, LogDamaged, replay_journals
from mq.log.offline import Severity
from tests.log.offline.test_repair import files, places, repair, verify
from tests.log.rig import Rig, stamped
from tests.log.test_recovery_point import reopened

FIELDS = {"offset": 7, "length": 10, "magic": 16, "crc": 18, "delta": 26, "count": 60, "value": 500}


def killed_with(count):
    """Batches of one record each, in segments of 61. No checkpoint lists them."""
    rig = Rig()
    rig.open(replicas=(1,))
    values = rig.fill(count, epoch=2)
    rig.disk.kill()
    return rig, values


def overwrite(rig, path, position, data):
    rig.disk.open(path).write(data, position)


@pytest.mark.parametrize("offset", [2, 60, 69], ids=["early", "last of a segment", "last"])
@pytest.mark.parametrize("field", FIELDS)
def test_a_flipped_bit_is_never_cut_and_a_repair_drops_one_batch(field, offset):
    rig, values = killed_with(70)
    path, position, _ = places(rig)[offset]
    rig.disk.flip_bit(path, position + FIELDS[field], 0)
    before = files(rig)
    error = reopened(rig)
    assert isinstance(error, LogDamaged)
    assert f"{path} at offset {offset}" in str(error)
    assert files(rig) == before

    (finding,) = repair(rig).findings
    assert (finding.harm, finding.first_offset) == (Severity.DAMAGED, offset)
    assert rig.values() == values[:offset] + values[offset + 1 :]
    assert rig.log.end_offset >= 70


@pytest.mark.parametrize("bit", [0, 1], ids=["raised", "lowered"])
def test_an_epoch_that_later_batches_contradict_is_damage(bit):
    rig, _ = killed_with(5)
    path, position, _ = places(rig)[2]
    rig.disk.flip_bit(path, position + 15, bit)
    assert isinstance(reopened(rig), LogDamaged)
    assert verify(rig).damage


def test_what_is_torn_after_the_damage_is_still_cut_by_the_next_start():
    rig, values = killed_with(20)
    found = places(rig)
    rig.disk.flip_bit(found[3][0], found[3][1] + 500)
    overwrite(rig, found[10][0], found[10][1], bytes(4096))
    assert [finding.harm for finding in repair(rig).findings] == [
        Severity.DAMAGED,
        Severity.TORN_TAIL,
    ]
    assert rig.values() == values[:3] + values[4:10]


@pytest.mark.parametrize("harm", ["zeros", "short", "flip"])
def test_a_lone_replica_knows_all_that_it_acknowledged_even_after_a_power_cut(harm):
    for seed in range(5):
        rig = Rig(seed=seed)
        rig.open(flush_messages=1, replicas=(1,))
        for _ in range(5):
            rig.fill(1)
            rig.threads.drain()
        rig.disk.crash()
        replay_journals(rig.disk, rig.root)
        path, position, _ = places(rig)[4]
        rig.disk.crash()
        if harm == "zeros":
            overwrite(rig, path, position, bytes(1024))
        elif harm == "short":
            rig.disk.cut_file(path, position)
        else:
            rig.disk.flip_bit(path, position + 500)
        assert isinstance(reopened(rig), LogDamaged)
        assert verify(rig).damage


def test_whatever_a_power_cut_leaves_opens_unaided_and_verify_agrees():
    cut_sound_batches = 0
    for seed in range(300):
        rig, random = Rig(seed=seed), Random(seed)
        replicas = random.choice(((1,), (1, 2)))
        rig.open(replicas=replicas, flush_messages=random.choice((-1, 1)))
        offset = epoch = 0
        for _ in range(random.randint(2, 25)):
            size = random.choice((10, 430, 3000, 20_000))
            inner = stamped([b"a value may be a batch"], offset + 1, epoch)
            value = random.choice((bytes(size), random.randbytes(size), inner + b"x" * size))
            epoch += random.random() < 0.15
            offset += random.random() < 0.1 and len(replicas) > 1
            rig.log.append_copied(memoryview(stamped([value], offset, epoch)), rig.now_ms)
            offset += 1
            if random.random() < 0.1:
                rig.threads.drain()
        written, synced = rig.read_all(), rig.log.synced_offset
        rig.disk.crash()
        found = verify(rig)
        assert not found.damage, seed
        rig.log = reopened(rig)
        assert isinstance(rig.log, Log), seed
        assert synced <= rig.log.end_offset == found.end_offset
        assert written.startswith(rig.read_all())
        cut_sound_batches += any((each.size_bytes or 0) > 21_000 for each in found.findings)
    assert cut_sound_batches
