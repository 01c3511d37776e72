"""How closely a log holds to its retention, and when compaction comes at the latest."""

import os
import random
from contextlib import suppress

import pytest
from msgspec import structs

from mq.log import append_times, formats, offline
from mq.log.io.disk import read_file, replace_file, write_file
from mq.protocol.settings import TopicConfig
from tests.log.offline.test_repair import harm, repair, verify
from tests.log.rig import HOUR_MS, Rig, in_transaction, label, marker, sequenced
from tests.simulation.disk import PowerCut

MIB = 1 << 20
DAY_MS = 24 * HOUR_MS
LARGE = {"segment_bytes": 1 << 30}


def commit(rig):
    rig.log.high_watermark = rig.log.end_offset


def wait(rig, seconds):
    for _ in range(seconds * 2):
        rig.tick(500)


def trickle(rig, count, every_ms=1000):
    for _ in range(count):
        rig.append(b"a")
        commit(rig)
        rig.tick(every_ms)


def stored_bytes(rig):
    return sum(len(read_file(rig.disk, path)) for path in rig.files(".log"))


def preview(rig, **settings):
    planned = rig.log.plan_retention(TopicConfig(**settings), rig.now_ms)
    try:
        return planned.run()
    finally:
        planned.close()


@pytest.mark.parametrize("each_second", [30, 400, 9500])
def test_retention_by_size_is_held_closely_in_few_segments(each_second):
    rig, values = Rig(), []
    rig.open(retention_bytes=MIB, **LARGE)
    while len(values) < 3000:
        values += rig.fill(each_second)
        commit(rig)
        rig.tick(1000)
        assert len(rig.files(".log")) <= 11
    wait(rig, 6)
    assert MIB <= stored_bytes(rig) <= 1.25 * MIB
    assert rig.crash().end_offset == len(values)
    assert rig.values() == values[rig.log.start_offset :]


def test_a_trimmed_log_knows_its_producers_and_aborts_wherever_the_power_fails():
    for steps in range(40):
        rig = Rig(seed=steps)
        rig.open(**LARGE)
        rig.append_batch(sequenced(5, 0))
        rig.append(b"aborted", **in_transaction(6))
        values = rig.fill(40, size=10_000)
        rig.append(b"aborted", **in_transaction(6, sequence=1))
        rig.append_batch(marker(6, 0, commit=False))
        commit(rig)
        wait(rig, 4)
        start = preview(rig, retention_bytes=100_000)
        rig.label = label(retention_bytes=100_000, **LARGE)
        rig.log.relabel(rig.label)
        rig.disk.steps_left = steps
        with suppress(PowerCut):
            wait(rig, 6)
        rig.disk.steps_left = None
        rig.crash()
        wait(rig, 6)
        assert rig.log.base_offset == start == 32
        assert [record.value for record in rig.records(committed=True)] == values[30:]
        assert 5 in formats.ORIGIN.decode(rig.log.origin()).producers
        assert len(rig.files(".log")) == 1


def test_one_batch_above_the_limit_stays_and_is_not_tried_again_and_again():
    rig = Rig()
    rig.open(retention_bytes=1000, **LARGE)
    values = rig.fill(1, size=500_000)
    commit(rig)
    wait(rig, 10)
    bytes_read = rig.disk.bytes_read
    wait(rig, 10)
    assert rig.disk.bytes_read == bytes_read
    assert rig.values() == values


def test_space_follows_expiry_in_a_bounded_number_of_segments():
    rig = Rig()
    rig.open(retention_ms=160_000, **LARGE)
    for _ in range(40):
        trickle(rig, 10)
        assert rig.log.start_offset - rig.log.base_offset <= 11
        assert len(rig.files(".log")) <= 18
    assert 159 <= rig.log.end_offset - rig.log.start_offset <= 161


def test_a_lowered_retention_hides_at_once_and_frees_the_active_segments_space():
    rig = Rig()
    rig.open(retention_ms=-1, **LARGE)
    trickle(rig, 300)
    assert preview(rig, retention_ms=100_000) == 201
    rig.log.relabel(label(retention_ms=100_000, **LARGE))
    wait(rig, 1)
    assert rig.log.start_offset == 202
    wait(rig, 5)
    assert rig.log.base_offset > 200
    start = rig.log.start_offset
    rig.restart()  # With the label that keeps everything.
    assert rig.log.start_offset == start


def test_times_survive_cuts_and_their_files_go_with_the_records(monkeypatch):
    monkeypatch.setattr(append_times, "FILE_BLOCKS", 2)
    rig = Rig()
    rig.open(retention_ms=HOUR_MS, **LARGE)
    trickle(rig, 400)
    rig.truncate(100)
    trickle(rig, 300)
    rig.restart()
    assert [preview(rig, retention_ms=s * 1000) for s in (650, 400, 100)] == [51, 100, 301]
    assert len(rig.files(".times")) == 3
    rig.tick(HOUR_MS)
    wait(rig, 5)
    assert len(rig.files(".times")) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_damaged_times_take_nothing_early(seed, caplog):
    rig = Rig()
    rig.open(retention_ms=HOUR_MS, **LARGE)
    trickle(rig, 200)
    rig.restart()
    (path,) = rig.files(".times")
    data = bytearray(read_file(rig.disk, path))
    data[random.Random(seed).randrange(len(data))] ^= 0x80
    assert not verify(rig).findings
    write_file(rig.disk, path, bytes(data))
    assert [(each.harm, each.file) for each in verify(rig).findings] == [
        (offline.Severity.LATE_EXPIRY, str(path))
    ]
    rig.restart()
    rig.tick(HOUR_MS - 201_000)
    for due in range(1, 201):
        wait(rig, 1)
        assert due - 66 <= rig.log.start_offset <= due
    assert "is damaged or missing" in caplog.text


def test_a_log_without_times_loses_nothing_early():
    rig = Rig()
    rig.open(retention_ms=HOUR_MS, **LARGE)
    trickle(rig, 50)
    rig.stop()
    path = rig.folder / "checkpoint"
    saved = structs.replace(
        formats.CHECKPOINT.load(rig.disk, path), times=append_times.SavedTimes()
    )
    replace_file(rig.disk, path, formats.CHECKPOINT.encode(saved))
    rig.start()
    rig.open()
    trickle(rig, 1)
    rig.tick(HOUR_MS - 52_000)
    for due in range(1, 52):
        wait(rig, 1)
        assert rig.log.start_offset <= due
    wait(rig, 1)
    assert rig.log.start_offset == 51


def test_a_repair_does_not_make_batches_as_old_as_the_checkpoint_before_them():
    rig = Rig()
    rig.open(retention_ms=HOUR_MS, flush_messages=1, replicas=(1,), **LARGE)
    rig.fill(1)
    rig.restart()
    rig.now_ms += HOUR_MS - 1000
    values = rig.fill(3)
    rig.threads.drain()
    rig.disk.kill()
    harm(rig, 1)
    repair(rig)
    commit(rig)
    wait(rig, 5)
    assert rig.values()[-2:] == values[1:]


def test_what_a_kill_left_without_a_checkpoint_is_as_old_as_its_file(tmp_path):
    rig = Rig(tmp_path)
    rig.open(retention_ms=HOUR_MS)
    rig.fill(3)
    rig.log.close()
    os.utime(*rig.files(".log"), times=(0, rig.now_ms / 1000))
    rig.now_ms += HOUR_MS - 1000
    rig.open()
    commit(rig)
    rig.tick()
    assert rig.log.start_offset == 0
    wait(rig, 2)
    assert rig.log.start_offset == 3


@pytest.mark.parametrize(
    ("settings", "lag_ms"),
    [
        ({}, DAY_MS),
        ({"max.compaction.lag.ms": "1h"}, HOUR_MS),
        ({"max.compaction.lag.ms": "1h", "min.compaction.lag.ms": "10min"}, HOUR_MS),
    ],
)
def test_a_deleted_value_goes_on_time_despite_the_ratio_and_the_active_segment(settings, lag_ms):
    rig = Rig()
    config = TopicConfig(cleanup_policy="compact").altered(settings)
    rig.open(**structs.asdict(config))
    for number in range(100):
        rig.append(b"secret" if number == 7 else bytes(1000), keys=[b"%d" % number])
    commit(rig)
    for _ in range(16):
        rig.tick(DAY_MS // 2)
    rig.append(None, keys=[b"7"])
    commit(rig)
    for _ in range(59):
        rig.tick(lag_ms // 60)
    assert b"secret" in rig.values()
    rig.tick(lag_ms // 60)
    wait(rig, 2)
    assert not any(b"secret" in read_file(rig.disk, path) for path in rig.files(".log"))
    assert len(rig.records()) == 100


def test_a_clock_that_is_set_forward_shortens_no_wait_of_compaction():
    rig, ahead_ms = Rig(), 0
    rig.open(cleanup_policy="compact", min_compaction_lag_ms=HOUR_MS, segment_ms=1000)
    for value in (b"old", None):
        rig.append(value, keys=[b"k"])
    rig.append(b"last", keys=[b"other"])
    commit(rig)
    for waited_ms, values in ((HOUR_MS, [b"old", None, b"last"]), (DAY_MS, [None, b"last"])):
        wait(rig, 3)
        rig.log.cleaned_by_all = rig.log.cleaned_offset
        rig.storage.observe_clock(rig.now_ms, rig.now_ms - ahead_ms)
        rig.now_ms, ahead_ms = rig.now_ms + 7 * DAY_MS, ahead_ms + 7 * DAY_MS
        rig.storage.observe_clock(rig.now_ms, rig.now_ms - ahead_ms)
        wait(rig, 3)
        assert rig.values() == values
        rig.tick(waited_ms)
    wait(rig, 3)
    assert rig.values() == [b"last"]
