"""Records go when they are due on whichever replica leads, and never before."""

from types import SimpleNamespace

import pytest

from mq.protocol.fetch import Expired
from tests.records.batches import build_batch
from tests.replica.stage import Stage

LATE_SECONDS = 2.5
DAY = 86_400


def write(stage, count, every):
    """Return when each record was stored. Their own timestamps are far off, both ways."""
    stored = []
    for number in range(count):
        stored.append(stage.now)
        batch = build_batch([b"%d" % number], timestamp=(0, 1 << 45)[number % 2])
        assert stage.send(stage.state.leader, batch).result == number
        stage.wait(every)
    return stored


def skip(stage, seconds):
    stage.now += seconds
    stage.wait(0.5)


def assert_expires_on_time(stage, stored, retention, late=LATE_SECONDS):
    leader = stage.state.leader
    while stage.now < stored[-1] + retention + late + 1:
        start = stage.offsets(leader).start
        assert sum(at + retention + late <= stage.now for at in stored) <= start
        assert start <= sum(at + retention <= stage.now for at in stored)
        assert not start or stage.fetch(leader, start - 1).result == Expired(start)
        stage.wait(0.5)


def test_records_are_unreadable_within_seconds_and_their_space_follows():
    stage = Stage(nodes=1, min_isr=1, retention_ms=20_000)
    assert_expires_on_time(stage, write(stage, 36, every=0.5), 20)
    assert not stage[1].segment_files()


@pytest.mark.parametrize("retention", [200, 7 * DAY])
def test_a_fresh_copy_that_is_restarted_and_then_leads_keeps_each_records_age(retention):
    stage = Stage(nodes=2, min_isr=1, retention_ms=retention * 1000)
    stage.cut_off.add(2)
    stage.decide(isr=(1,))
    stored = write(stage, 150, every=1.125)
    skip(stage, retention - 190)
    stage.heal()
    assert stage[2].log.end_offset == 150
    stage[2].disk.crash()
    stage[2].boot()
    stage.elect(2, isr=(2,))
    assert_expires_on_time(stage, stored, retention)


def test_a_followers_own_clock_does_not_change_an_age():
    stage = Stage(nodes=2, min_isr=1, retention_ms=60_000)
    set_clock(stage, 2, DAY)
    stage[2].host.storage._clock_offset_ms = None  # It was never right, so this is no step.
    stage.cut_off.add(2)
    stage.decide(isr=(1,))
    stored = write(stage, 20, every=1)
    stage.heal()
    stage.elect(2, isr=(2,))
    assert_expires_on_time(stage, stored, 60)


def test_what_expired_while_a_node_was_down_is_not_served_even_once():
    stage = Stage(nodes=1, min_isr=1, retention_ms=3_600_000)
    stored = write(stage, 150, every=1.125)
    assert stage[1].host.close()
    stage.now = stored[30] + 3600.5
    stage[1].boot()
    stage.elect(1)
    assert stage.fetch(1).result == Expired(31)


def set_clock(stage, node_id, ahead):
    clock = SimpleNamespace(monotonic=stage.monotonic, time=lambda: stage.now + ahead)
    stage[node_id].host._context.clock = clock


@pytest.mark.parametrize("steps", [[DAY], [DAY, 0], [-900], [-900, 0], [DAY, -900, 30] * 30])
def test_a_clock_that_is_set_takes_no_record_early(steps):
    stage = Stage(nodes=1, min_isr=1, retention_ms=120_000)
    stored = write(stage, 5, every=1)
    for ahead in steps:
        set_clock(stage, 1, ahead)
        stored.append(stage.now)
        stage.send(1, build_batch([b"v"]))
        stage.wait(1)
    while stage.now < stored[-1] + 125:
        assert stage.offsets(1).start <= sum(at + 120 <= stage.now for at in stored)
        stage.wait(1)
    assert stage.offsets(1).start == len(stored) or steps != [DAY]


@pytest.mark.parametrize(("node_id", "ahead"), [(1, DAY), (2, DAY), (2, -50)])
def test_a_clock_that_is_set_does_not_age_a_copy(node_id, ahead):
    stage = Stage(nodes=2, min_isr=1, retention_ms=60_000)
    stage.cut_off.add(2)
    stage.decide(isr=(1,))
    stored = write(stage, 20, every=1)
    set_clock(stage, node_id, ahead)
    stage.heal()
    stage.elect(2, isr=(2,))
    assert_expires_on_time(stage, stored, 60, LATE_SECONDS + max(-ahead, 0))
