"""Each batch is stored once and in order, whatever happens to the log."""

import pytest

from mq.protocol.errors import Fenced, OutOfSequence, UnknownProducer
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from tests.log.rig import HOUR_MS, Rig, sequenced


def test_a_retry_of_any_batch_in_flight_gets_its_first_offset(sim):
    for number in range(MAX_BATCHES_IN_FLIGHT + 1):
        sim.append_batch(sequenced(9, 2 * number, count=2))
    for number in range(1, MAX_BATCHES_IN_FLIGHT + 1):
        assert sim.check(sequenced(9, 2 * number, count=2)) == 2 * number
    for stranger in (sequenced(9, 0, count=2), sequenced(9, 2, count=1)):
        with pytest.raises(OutOfSequence):
            sim.check(stranger)


def test_a_batch_cannot_overtake_a_failed_one_even_the_very_first(sim):
    with pytest.raises(OutOfSequence, match="1 where 0"):
        sim.check(sequenced(9, 1))
    sim.append_batch(sequenced(9, 0))
    with pytest.raises(OutOfSequence, match="2 where 1"):
        sim.check(sequenced(9, 2))


def test_only_a_producer_that_is_not_remembered_may_resume_from_any_sequence(sim):
    with pytest.raises(UnknownProducer):
        sim.check(sequenced(9, 7))
    assert sim.check(sequenced(9, 7), resumes=True) is None
    sim.append_batch(sequenced(9, 7))
    assert sim.check(sequenced(9, 7), resumes=True) == 0
    for gap in (sequenced(9, 9), sequenced(9, 8, epoch=1)):
        with pytest.raises(OutOfSequence, match="is next"):
            sim.check(gap, resumes=True)


def test_a_new_epoch_starts_at_zero_and_fences_the_old(sim):
    sim.append_batch(sequenced(9, 0))
    with pytest.raises(OutOfSequence):
        sim.check(sequenced(9, 1, epoch=1))
    assert sim.check(sequenced(9, 0, epoch=1)) is None
    sim.append_batch(sequenced(9, 0, epoch=1))
    with pytest.raises(Fenced):
        sim.check(sequenced(9, 1))


def test_sequences_wrap(sim):
    last = sequenced(9, 2**31 - 2, count=3)
    sim.append_batch(last)
    assert sim.check(sequenced(9, 1)) is None
    assert sim.check(last) == 0


@pytest.fixture
def emptied(sim):
    """A log whose five batches retention has taken."""
    sim.open(retention_bytes=0)
    for sequence in range(5):
        sim.append_batch(sequenced(9, sequence), epoch=4)
    sim.log.high_watermark = 5
    sim.tick()
    assert sim.log.start_offset == 5
    return sim


def test_producer_state_and_epochs_outlive_retention_and_a_crash(emptied):
    assert emptied.crash().end_of_epoch(4) == (4, 5)
    assert emptied.check(sequenced(9, 3)) == 3


def test_a_follower_that_starts_mid_log_is_sent_producer_state_and_epochs(emptied):
    emptied.append_batch(sequenced(9, 5), epoch=6)
    follower = Rig()
    follower.open()
    follower.fill(100)
    follower.restart_from(emptied.log.origin())
    log = follower.crash()
    assert (log.start_offset, log.end_offset, log.size_bytes, log.last_epoch) == (5, 5, 0, 4)
    assert follower.check(sequenced(9, 4)) == 4
    assert follower.check(sequenced(9, 5)) is None
    log.append_copied(memoryview(emptied.read_all()), follower.now_ms)
    assert follower.check(sequenced(9, 5)) == 5
    assert log.origin() == emptied.log.origin()


def test_a_short_truncation_rebuilds_producer_state_without_reading_the_segment(sim):
    sim.open(segment_bytes=1 << 30)
    for sequence in range(100):
        sim.append_batch(sequenced(9, sequence, size=40_000))
    sim.truncate(100 - MAX_BATCHES_IN_FLIGHT)
    assert sim.disk.bytes_read < 100_000
    assert sim.check(sequenced(9, 84)) is None
    assert sim.check(sequenced(9, 68)) == 68


def test_a_producer_is_forgotten_only_after_an_idle_hour(sim):
    sim.append_batch(sequenced(8, 0))
    sim.append_batch(sequenced(9, 0))
    sim.tick(HOUR_MS - 1000)
    assert sim.check(sequenced(8, 0)) == 0
    sim.append_batch(sequenced(9, 1))
    sim.tick(61_000)
    assert sim.check(sequenced(9, 1)) == 2
    with pytest.raises(OutOfSequence):
        sim.check(sequenced(8, 1))


def test_a_recovered_producer_gets_a_whole_hour(sim):
    sim.append_batch(sequenced(9, 0))
    sim.disk.kill()
    sim.start()
    sim.open()
    sim.tick(5 * HOUR_MS)
    sim.tick(HOUR_MS - 1000)
    assert sim.check(sequenced(9, 0)) == 0
    sim.tick(61_000)
    assert sim.check(sequenced(9, 0)) is None
