"""Open transactions in producer state, the last stable offset, and the index of aborted ones."""

import pytest

from mq.log import WouldBlock, transaction_index
from tests.log.rig import HOUR_MS, Rig, in_transaction, marker, sequenced


def committed(rig):
    rig.log.high_watermark = rig.log.end_offset
    return [record.value for record in rig.records(committed=True) if len(record.value) < 100]


def abort_across_segments(rig):
    rig.append(b"aborted", **in_transaction(1))
    rig.append(b"plain")
    rig.fill(150)
    rig.append_batch(marker(1, 0, commit=False))
    rig.append(b"committed", **in_transaction(1, epoch=1))
    rig.append_batch(marker(1, 1, commit=True))
    rig.fill(150)


def test_the_stable_offset_waits_for_the_oldest_transaction_and_for_its_marker_to_commit(rig):
    rig.append(b"plain")
    rig.append(b"a", **in_transaction(1))
    rig.append(b"b", **in_transaction(2))
    rig.append_batch(marker(1, 0, commit=True))
    rig.log.high_watermark = 3
    assert rig.restart().stable_offset == 1
    rig.log.high_watermark = 4
    assert rig.log.stable_offset == 2


def test_cutting_off_a_marker_opens_its_transaction_again(sim):
    sim.append(b"a", **in_transaction(1))
    sim.fill(150)
    sim.append_batch(marker(1, 0, commit=False))
    sim.truncate(151)
    assert sim.log.producers.transactions == {1: 0}
    sim.append_batch(marker(1, 0, commit=True))
    assert committed(sim) == [b"a"]


def test_an_open_transaction_neither_expires_nor_is_taken_by_retention():
    rig = Rig()
    rig.open(retention_ms=1000)
    rig.append(b"a", **in_transaction(1))
    rig.log.high_watermark = 1
    for _ in range(3):
        rig.tick(HOUR_MS)
    assert rig.check(sequenced(1, sequence=1)) is None
    rig.append_batch(marker(1, 0, commit=True))
    assert (rig.log.stable_offset, rig.values()) == (0, [b"a"])


@pytest.mark.parametrize("harm", ["none", "remove", "flip_bit", "cut_file"])
def test_aborted_records_stay_hidden_after_a_restart_even_if_their_index_is_lost(sim, harm):
    abort_across_segments(sim)
    sim.stop()
    (index,) = sim.files(".aborted")
    saved = sim.disk.contents(index)
    if harm != "none":
        getattr(sim.disk, harm)(index)
    sim.start()
    sim.open()
    assert committed(sim) == [b"plain", b"committed"]
    assert sim.records()[0].value == b"aborted"
    sim.restart()
    assert sim.disk.contents(index) == saved


def test_an_index_that_is_not_in_memory_is_never_read_on_the_loop(sim):
    abort_across_segments(sim)
    sim.restart()
    sim.read(0)
    assert sim.read(0, wait=False)
    with pytest.raises(WouldBlock):
        sim.read(0, wait=False, committed=True)
    assert sim.read(0, committed=True) == sim.read(0, wait=False, committed=True)


def test_a_segment_rolls_before_its_index_of_aborts_outgrows_the_limit(sim, monkeypatch):
    monkeypatch.setattr(transaction_index, "MAX_ENTRIES", 4)
    for epoch in range(12):
        sim.append(b"a", **in_transaction(1, epoch))
        sim.append_batch(marker(1, epoch, commit=False))
    assert len(sim.files(".log")) == 3
    assert committed(sim) == []
