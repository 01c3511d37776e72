"""Reads that say where their batches lie, and what becomes of a file that is shared."""

import itertools
import os
import random
import socket
from contextlib import closing, suppress

import pytest

from mq.log import LogDamaged, WouldBlock
from mq.log.io.disk import MAX_PIPES
from mq.protocol.errors import DiskFull
from mq.records import drop_all_records, headers
from tests.log.rig import ID, Rig, stamped
from tests.simulation.disk import PowerCut

LARGE_SEGMENTS = {"segment_bytes": 1 << 30}


@pytest.fixture
def real(tmp_path):
    rig = Rig(tmp_path)
    rig.open(**LARGE_SEGMENTS)
    yield rig
    rig.storage.close()
    rig.threads.close()


def locate(rig, offset, below=None, max_bytes=1 << 20, wait=True):
    """The bytes that the listener would send, and the next offset."""
    with closing(rig.log.plan_read(offset, below or rig.log.end_offset, max_bytes)) as read:
        found = read.locate(buffer := bytearray(read.size), wait, True)
        if found.descriptor is None:
            return buffer[: found.length], found.next_offset
        return os.pread(found.descriptor, found.length, found.position), found.next_offset


def spoil(rig, position):
    with next(rig.folder.glob("*.log")).open("r+b") as file:
        file.seek(position)
        file.write(b"?")


def test_a_located_range_holds_what_a_read_gives_and_nothing_at_or_above_its_bound(real):
    rng = random.Random(1)
    for _ in range(300):
        real.append(*[bytes(rng.choice((10, 3000, 20_000)))] * rng.randint(1, 3))
    end = real.log.end_offset
    for _ in range(1000):
        offset = rng.randrange(end)
        below = min(offset + rng.choice((1, 3, 20, end)), end)
        max_bytes = rng.choice((1, 5000, 100_000))
        assert locate(real, offset, below, max_bytes) == real.read(offset, below, max_bytes)


def test_batches_that_come_from_the_disk_are_checked_and_never_on_the_loop(real):
    real.fill(100)
    sound, _ = real.read(0, 50)
    real.restart()
    spoil(real, len(sound) + 500)
    with pytest.raises(WouldBlock):
        locate(real, 0, wait=False)
    assert locate(real, 0) == (sound, 50)
    with pytest.raises(LogDamaged):
        locate(real, 50)


def test_the_hot_tail_is_checked_too_though_its_pages_are_in_memory(real):
    real.fill(100)
    spoil(real, 500)
    with pytest.raises(LogDamaged):
        locate(real, 0, wait=False)


def drop_pages(rig):
    """Returns whether the first is gone."""
    with closing(rig.disk.open(next(rig.folder.glob("*.log")))) as file:
        file.sync()
        file.drop_cached(0, file.size())
        return not file.read_cached_into(memoryview(bytearray(1)), 0)


def test_checked_pages_cannot_leave_memory_while_they_are_shared(real):
    real.fill(100)
    if not drop_pages(real):
        pytest.skip("this file system has no disk behind its pages")
    with closing(real.log.plan_read(0, 100, 1 << 20)) as read:
        assert read.locate(bytearray(read.size), True, True).descriptor is not None
        assert not drop_pages(real)
    assert drop_pages(real)


def test_batches_are_copied_while_no_more_pages_can_be_pinned(real):
    real.fill(50)
    reads = [real.log.plan_read(0, 50, 1 << 20) for _ in range(MAX_PIPES + 1)]
    found = [read.locate(buffer := bytearray(read.size), True, True) for read in reads]
    assert [each.descriptor is None for each in found] == [False] * MAX_PIPES + [True]
    assert buffer[: found[-1].length] == real.read_all()
    for read in reads:
        read.close()
    assert locate(real, 0) == real.read(0)


def test_a_cut_below_what_was_shared_leaves_the_sender_its_bytes(real):
    real.fill(100)
    kept, before = real.read(0, 40)[0], real.read_all()
    real.log.sendfile_below = 100
    with closing(real.log.plan_read(0, 100, 1 << 20)) as read:
        found = read.locate(bytearray(read.size), True, True)
        real.truncate(40)
        real.fill(60, epoch=1)
        assert os.pread(found.descriptor, found.length, found.position) == before
    real.restart()
    assert (real.read(0, 40)[0], real.log.end_offset) == (kept, 100)


def test_a_power_cut_at_any_step_of_a_cut_into_a_shared_file_leaves_the_old_log_or_the_new():
    ends = set()
    for steps in itertools.count():
        rig = Rig(seed=steps)
        rig.open()
        values = rig.fill(100)
        rig.restart().sendfile_below = 100
        rig.disk.steps_left, is_done = steps, False
        with suppress(PowerCut):
            rig.truncate(40)
            is_done = True
        end = rig.crash().end_offset
        assert rig.values() == values[:end]
        assert len(rig.files(".log")) == {40: 1, 100: 2}[end]
        ends.add(end)
        if is_done:
            break
    assert (ends, end) == ({40, 100}, 40)


def test_a_cut_into_a_shared_file_ends_at_the_next_opening_if_there_is_no_room_for_a_copy(sim):
    values = sim.fill(50)
    sim.restart().sendfile_below = 50
    sim.disk.capacity_bytes = sim.disk.used_bytes() + 10_000
    sim.log.truncate(40, lambda: None)
    sim.threads.drain()
    assert list(map(type, sim.failures)) == [DiskFull]
    sim.open()
    assert sim.values() == values[:40]


@pytest.mark.parametrize("may_share", [True, False])
def test_a_copy_of_a_compacted_log_gives_no_empty_batch_even_if_its_offsets_never_jump(
    sim, may_share
):
    emptied = drop_all_records(stamped([b"replaced"], 1))
    batches = stamped([b"a"], 0) + emptied + stamped([b"b"], 2)
    sim.log.append_copied(memoryview(batches), sim.now_ms)
    with closing(sim.log.plan_read(0, 3, 1 << 20)) as read:
        found = read.locate(buffer := bytearray(read.size), True, may_share)
    assert (found.descriptor, found.next_offset) == (None, 3)
    assert [header.base_offset for header in headers(buffer[: found.length])] == [0, 2]


def test_erasing_a_file_does_not_change_the_pages_that_a_socket_still_holds(real):
    real.append(b"x" * 100)
    path = next(real.folder.glob("*.log"))
    size = (300 << 20) + 64 * 1000  # In 64 equal steps, the first cut would be inside a page.
    position = size // 64 - 100
    sending, receiving = socket.socketpair()
    with sending, receiving, path.open("r+b", buffering=0) as file:
        file.truncate(size)
        os.pwrite(file.fileno(), b"x" * 200, position)
        os.sendfile(sending.fileno(), file.fileno(), position, 200)
        real.storage.delete(ID)
        real.threads.drain()
        assert os.fstat(file.fileno()).st_size == 0
        assert receiving.recv(200) == b"x" * 200
