"""What compaction keeps, when it runs, and what it does about crashes, damage and a full disk."""

import itertools
from contextlib import closing, suppress

import pytest

from mq.log import IoPool, LogDamaged, ReadStale
from mq.records import BYTES_PER_KEY
from tests.log.rig import HOUR_MS, ID, Rig, in_transaction, label, marker
from tests.simulation.disk import PowerCut

COMPACT = {"cleanup_policy": "compact", "segment_bytes": 2000}
FILLER = b"filler"


def compacted(**limits):
    rig = Rig(**limits)
    rig.open(**COMPACT)
    return rig


def put(rig, key, value, **options):
    return rig.append(value, keys=[key], **options)


def put_rounds(rig, rounds, keys=10):
    for number, key in itertools.product(range(rounds), range(keys)):
        put(rig, b"%d" % key, b"%200d" % number)


def close_segment(rig):
    """Commit everything, with all but one record in full segments."""
    put(rig, FILLER, bytes(2000))
    rig.log.high_watermark = rig.log.end_offset


def clean(rig):
    close_segment(rig)
    for _ in range(3):
        rig.tick(1000)


def table(rig, **options):
    return [(r.key, r.value) for r in rig.records(**options) if r.key != FILLER]


def test_records_are_left_alone_for_the_minimum_lag_and_then_compacted_unprompted():
    rig = Rig()
    rig.open(**COMPACT, min_compaction_lag_ms=10 * HOUR_MS)
    put_rounds(rig, 3)
    clean(rig)
    rig.tick(9 * HOUR_MS)
    assert len(table(rig)) == 30
    rig.tick(HOUR_MS)
    assert len(table(rig)) == 10


def test_the_latest_record_of_each_key_stays_at_its_offset_in_one_merged_segment(rig):
    rig.open(**COMPACT)
    for number in range(200):
        put(rig, b"%d" % (number % 3), b"%100d" % number, timestamp=number)
    clean(rig)
    for _ in range(2):
        assert [(r.offset, int(r.value)) for r in rig.records()[:-1]] == [
            (n, n) for n in (197, 198, 199)
        ]
        assert (rig.log.start_offset, rig.log.cleaned_offset) == (0, 200)
        assert rig.search(50) == 197
        assert len(rig.files(".log")) == 2
        rig.restart()


def test_a_search_by_time_passes_a_segment_whose_latest_record_was_compacted_away():
    rig = compacted()
    put(rig, b"b", b"replaced", timestamp=50, producer_id=5, producer_epoch=0, base_sequence=0)
    put(rig, b"b", b"latest", timestamp=20)
    clean(rig)
    put(rig, b"c", b"later", timestamp=60)
    assert (b"b", b"replaced") not in table(rig)
    with closing(rig.log.plan_time_search(40, rig.log.end_offset)) as search:
        assert (search.run(), search.record) == (3, (60, 0))


def test_more_keys_than_the_table_holds_take_several_passes():
    rig = compacted(compaction_bytes=4 * BYTES_PER_KEY)
    for number in range(2):
        rig.append(*[b"%d" % number] * 30, keys=[b"%d" % key for key in range(30)])
    close_segment(rig)
    rig.tick()
    assert rig.log.cleaned_offset == 4
    for _ in range(14):
        rig.tick()
    assert table(rig) == [(b"%d" % key, b"1") for key in range(30)]


def test_a_record_that_is_not_committed_supersedes_nothing():
    rig = compacted()
    put_rounds(rig, 1)
    close_segment(rig)
    put_rounds(rig, 3)
    rig.tick(1000)
    rig.truncate(11)
    assert len(table(rig)) == 10


def test_compaction_begins_when_the_high_watermark_lets_it():
    rig = compacted()
    put_rounds(rig, 3)
    rig.tick(HOUR_MS)
    rig.tick(HOUR_MS)
    assert rig.log.cleaned_offset == 0
    rig.log.high_watermark = rig.log.end_offset
    rig.tick(1000)
    assert rig.log.cleaned_offset > 0


def test_the_active_segment_is_due_after_segment_ms():
    rig = Rig()
    rig.open(**COMPACT, segment_ms=60_000)
    put_rounds(rig, 2, keys=2)
    rig.log.high_watermark = 4
    rig.tick(59_000)
    assert len(table(rig)) == 4
    rig.tick(1000)
    assert len(table(rig)) == 2


def test_a_log_is_left_alone_until_enough_of_it_is_new():
    rig = compacted()
    put_rounds(rig, 1, keys=100)
    clean(rig)
    put_rounds(rig, 1)
    clean(rig)
    assert len(table(rig)) == 110
    rig.log.relabel(label(**COMPACT, min_cleanable_dirty_ratio=0.05))
    rig.tick()
    assert len(table(rig)) == 100


def test_records_from_before_the_policy_stay_if_they_have_no_key(sim):
    for value in (b"a", None, b"a"):
        sim.append(value)
    sim.log.relabel(label(**COMPACT, delete_retention_ms=0))
    clean(sim)
    sim.log.cleaned_by_all = sim.log.cleaned_offset
    clean(sim)
    assert table(sim) == [(None, b"a"), (None, None), (None, b"a")]


@pytest.mark.parametrize("last", ["age", "replicas"])
def test_a_tombstone_goes_once_it_is_old_and_every_replica_has_cleaned_past_it(last):
    rig = Rig()
    rig.open(**COMPACT, delete_retention_ms=HOUR_MS)
    put(rig, b"k", b"v")
    put(rig, b"k", None)
    rig.tick(2 * HOUR_MS)
    clean(rig)
    rig.restart()
    rig.log.cleaned_by_all = 2 if last == "age" else 1
    rig.tick(HOUR_MS - 10_000 if last == "age" else 2 * HOUR_MS)
    assert table(rig) == [(b"k", None)]
    rig.log.cleaned_by_all = 2
    rig.tick(10_000)
    assert table(rig) == []


def test_old_tombstones_go_though_new_ones_keep_coming():
    rig = Rig()
    rig.open(**COMPACT, delete_retention_ms=300_000, min_cleanable_dirty_ratio=0)
    for number in range(150):
        put(rig, b"%d" % number, None)
        clean(rig)
        rig.log.cleaned_by_all = rig.log.cleaned_offset
    assert 100 <= len(table(rig)) <= 115


def test_retention_applies_only_with_delete_in_the_policy_and_merging_does_not_put_it_off():
    kept = {}
    for policy in ("compact", "compact,delete"):
        rig = Rig()
        settings = {"cleanup_policy": policy, "min_cleanable_dirty_ratio": 0}
        rig.open(**COMPACT | settings, retention_ms=HOUR_MS)
        for number in range(12):
            put(rig, b"%d" % number, b"v")
            clean(rig)
            rig.tick(HOUR_MS // 3)
        kept[policy] = len(table(rig))
    assert kept["compact"] == 12
    assert 2 <= kept["compact,delete"] <= 6


def test_aborted_records_go_and_shadow_nothing_and_an_open_transaction_holds_compaction_back():
    rig = compacted()
    put(rig, b"k", b"old")
    put(rig, b"k", b"committed", **in_transaction(1))
    put(rig, b"k", b"aborted", **in_transaction(2))
    rig.append_batch(marker(1, 0, commit=True))
    clean(rig)
    assert (len(table(rig)), rig.log.cleaned_offset) == (3, 0)
    rig.append_batch(marker(2, 0, commit=False))
    clean(rig)
    assert table(rig) == [(b"k", b"committed")]


def test_a_crash_at_any_step_leaves_a_log_that_opens_whole():
    for steps in itertools.count():
        rig = compacted(seed=steps)
        put_rounds(rig, 2, keys=12)
        close_segment(rig)
        before = rig.records()
        rig.restart()
        rig.disk.steps_left = steps
        with suppress(PowerCut):
            rig.tick()
        was_cut = rig.disk.steps_left == 0
        rig.crash()
        after = rig.records()
        assert after[-13:] == before[-13:]
        assert all(record in before for record in after)
        rig.tick()
        assert rig.records() == before[-13:]
        assert sum(len(rig.disk.contents(path)) for path in rig.files(".log")) == rig.log.size_bytes
        if not was_cut:
            break
    assert steps > 20


@pytest.mark.parametrize("event", ["truncate", "restart_from", "delete", "close", "policy"])
def test_a_pass_gives_way_at_any_step(event):
    for steps in range(30):
        rig = compacted(seed=steps)
        origin = rig.log.origin()
        put_rounds(rig, 2, keys=12)
        close_segment(rig)
        rig.restart()
        rig.storage.tick(rig.now_ms)
        for _ in range(steps):
            rig.threads.step()
        if event == "truncate":
            rig.truncate(24)
        elif event == "restart_from":
            rig.restart_from(origin)
        elif event == "delete":
            rig.storage.delete(ID)
            rig.open()
        elif event == "policy":
            rig.log.relabel(label())
        rig.restart()
        latest = {b"%d" % key: b"%200d" % 1 for key in range(12)}
        assert dict(table(rig)) == ({} if event in ("restart_from", "delete") else latest)
        rig.stop()
        assert (rig.failures, rig.disk.open_files) == ([], 0)


def test_a_read_planned_before_the_swap_is_told_to_plan_again():
    rig = compacted()
    put_rounds(rig, 2)
    read = rig.log.plan_read(0, 20, 1 << 20)
    clean(rig)
    with pytest.raises(ReadStale):
        read.into(bytearray(read.size), True)


@pytest.mark.parametrize("position", [7, 15, 100], ids=["offset", "epoch", "value"])
def test_damage_is_reported_and_never_compacted_away(position):
    rig = compacted()
    put_rounds(rig, 3)
    first = rig.files(".log")[0]
    rig.disk.flip_bit(first, position, bit=0)
    damaged = rig.disk.contents(first)
    clean(rig)
    (error,) = rig.failures
    assert isinstance(error, LogDamaged)
    assert f"{first} at offset 0" in str(error)
    assert (rig.disk.contents(first), rig.log.cleaned_offset) == (damaged, 0)
    assert len(rig.values(20)) == 11


def test_compaction_uses_the_reserve_and_waits_when_even_that_is_gone():
    rig = compacted(reserve_bytes=1 << 20)
    put_rounds(rig, 10)
    close_segment(rig)
    rig.restart()
    rig.disk.capacity_bytes = rig.disk.used_bytes()
    rig.tick()
    assert (len(table(rig)), rig.failures) == (100, [])
    rig.disk.capacity_bytes += 20_000
    rig.tick(10_000)
    assert rig.storage.full
    assert len(table(rig)) == 10


def test_the_loop_reads_nothing_for_compaction():
    rig = compacted()
    put_rounds(rig, 10)
    rig.threads.paused = {IoPool.COMPACTION}
    bytes_read = rig.disk.bytes_read
    clean(rig)
    assert rig.disk.bytes_read == bytes_read
    rig.threads.paused = set()
    rig.tick()
    assert len(table(rig)) == 10
