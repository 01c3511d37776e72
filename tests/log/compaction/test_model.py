"""Compaction and transactions among random cuts, retention and power cuts, against a history."""

import random
from contextlib import suppress
from typing import NamedTuple

import pytest

from mq.log import ReadStale
from mq.protocol.errors import Error
from mq.records import BYTES_PER_KEY, BatchHeader, RecordCursor, read_header, stamp
from tests.log.rig import Rig, label, marker, sequenced
from tests.records.batches import build_batch
from tests.simulation.disk import PowerCut

PLAIN, TRANSACTIONAL = (0, 1), (2, 3)


class Stored(NamedTuple):
    header: BatchHeader
    records: list


class Walk:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        table_bytes = BYTES_PER_KEY * rng.choice([3, 10, 1000])
        self.rig = Rig(
            seed=seed, max_open_files=2, index_cache_bytes=1, compaction_bytes=table_bytes
        )
        self.rig.label = self.any_label()
        self.rig.open()
        self.history = []
        self.epoch = self.committed = self.cleaned_by_all = 0
        self.reads = []

    def any_label(self):
        return label(
            segment_bytes=self.rng.choice([1500, 5000]),
            cleanup_policy=self.rng.choice(["compact"] * 5 + ["compact,delete", "delete"]),
            retention_bytes=self.rng.choice([-1, 8000]),
            delete_retention_ms=self.rng.choice([0, 5000]),
            min_cleanable_dirty_ratio=self.rng.choice([0, 0.5]),
        )

    @property
    def end(self):
        return self.history[-1].header.next_offset if self.history else 0

    def standing_of(self, id):
        """The producer's epoch, and its batches in that epoch."""
        sent = [stored.header for stored in self.history if stored.header.producer_id == id]
        epoch = sent[-1].producer_epoch if sent else 0
        return epoch, [h for h in sent if h.producer_epoch == epoch and not h.control]

    def round_of(self, id):
        """How many of the producer's transactions have ended within its epoch."""
        epoch, _ = self.standing_of(id)
        markers = (stored.header for stored in self.history if stored.header.control)
        return sum(
            (h.producer_id, h.producer_epoch) == (id, epoch) and h.base_sequence >= 0
            for h in markers
        )

    def new_batch(self):
        rng = self.rng
        id = rng.choice(PLAIN + TRANSACTIONAL)
        epoch, sent = self.standing_of(id)
        if id in TRANSACTIONAL and rng.random() < 0.4:
            keeps_epoch = rng.random() < 0.6
            round = self.round_of(id) if keeps_epoch else None
            return marker(id, epoch, commit=rng.random() < 0.5, round=round)
        count = rng.randint(1, 4)
        values = [None if rng.random() < 0.2 else rng.randbytes(4) * 30 for _ in range(count)]
        options = {
            "keys": [None if rng.random() < 0.02 else b"%d" % rng.randrange(15) for _ in values],
            "compression": rng.choice([None, "lz4"]),
        }
        if id:
            sequence = sent[-1].base_sequence + sent[-1].count if sent else 0
            options |= {"producer_id": id, "producer_epoch": epoch, "base_sequence": sequence}
        return build_batch(values, transactional=id in TRANSACTIONAL, **options)

    def append(self):
        for _ in range(self.rng.randint(1, 15)):
            self.epoch += self.rng.random() < 0.03
            batch = self.new_batch()
            stamp(batch, self.end, self.epoch)
            self.history.append(
                Stored(read_header(batch), list(RecordCursor(batch, "orders", 0, 0)))
            )
            self.rig.append_batch(batch, self.epoch)

    def work(self):
        for _ in range(self.rng.randrange(40)):
            self.rig.threads.step()

    def tick(self):
        log, rng = self.rig.log, self.rng
        boundaries = [stored.header.next_offset for stored in self.history[-8:]]
        log.high_watermark = max(log.high_watermark, rng.choice(boundaries or [0]))
        self.committed = max(self.committed, log.high_watermark)
        log.cleaned_by_all = rng.choice([log.cleaned_offset, log.cleaned_offset // 2])
        self.cleaned_by_all = max(self.cleaned_by_all, log.cleaned_by_all)
        self.rig.now_ms += rng.choice([1000, 4000])
        self.rig.storage.tick(self.rig.now_ms)

    def relabel(self):
        self.rig.label = self.any_label()
        self.rig.log.relabel(self.rig.label)

    def truncate(self):
        self.rig.truncate(self.rng.randint(self.committed, self.end))
        self.forget_lost()

    def forget_lost(self):
        end = self.rig.log.end_offset
        self.history = [stored for stored in self.history if stored.header.next_offset <= end]
        self.committed = min(self.committed, end)
        assert self.end == end

    def plan_read(self):
        log = self.rig.log
        offset = self.rng.randint(log.start_offset, log.stable_offset)
        if read := log.plan_read(offset, log.stable_offset, 3000, committed=True):
            self.reads.append(read)

    def finish_reads(self):
        visible, _ = self.outcomes(self.end)
        while self.reads:
            read = self.reads.pop()
            buffer = bytearray(read.size)
            with suppress(ReadStale):
                length, _ = read.into(buffer, True)
                for record in RecordCursor(buffer[:length], "orders", 0, 0):
                    assert visible[record.offset] == record
            read.close()

    def arm_power_cut(self):
        self.rig.disk.steps_left = self.rng.randrange(60)

    def recover(self):
        self.reads.clear()
        self.rng.choice([self.rig.disk.crash, self.rig.disk.kill])()
        self.rig.start()
        self.rig.open()
        self.forget_lost()
        self.compare()

    def outcomes(self, high_watermark):
        """The records that are not aborted, by offset, and the last stable offset."""
        visible, open_ones, stable = {}, {}, high_watermark
        for header, records in self.history:
            visible |= {record.offset: record for record in records}
            if header.control:
                ended = open_ones.pop(header.producer_id, [])
                if ended and header.base_offset >= high_watermark:
                    stable = min(stable, ended[0].offset)
                for record in ended if header.aborts else ():
                    del visible[record.offset]
            elif header.transactional:
                open_ones.setdefault(header.producer_id, []).extend(records)
        return visible, min([stable, *(records[0].offset for records in open_ones.values())])

    def compare(self):
        log = self.rig.log
        visible, stable = self.outcomes(log.high_watermark)
        assert log.stable_offset == stable
        assert log.cleaned_offset <= stable
        unstable = [r for _, records in self.history for r in records if r.offset >= stable]
        assert [record for record in self.rig.records() if record.offset >= stable] == unstable
        found = self.rig.records(committed=True, max_bytes=self.rng.choice([1, 1 << 20]))
        assert found == [visible[offset] for offset in sorted({r.offset for r in found})]
        settled = [r for r in visible.values() if log.start_offset <= r.offset < stable]
        present = {record.offset for record in found}
        for key, latest in {record.key: record for record in settled}.items():
            versions = [record for record in settled if record.key == key]
            if key is None:
                assert all(record.offset in present for record in versions)
            elif latest.offset not in present:
                assert latest.value is None
                assert latest.offset < self.cleaned_by_all
                assert not any(record.offset in present for record in versions)
        cleaned = [r for r in self.rig.records() if r.offset < log.cleaned_offset]
        assert all(record.offset in visible for record in cleaned)
        keys = [record.key for record in cleaned if record.key is not None]
        assert len(keys) == len(set(keys))

    def compare_a_fresh_copy(self):
        rig, copy = self.rig, Rig()
        copy.open(segment_bytes=4000)
        copy.restart_from(rig.log.origin())
        if batches := rig.read_all():
            copy.log.append_copied(memoryview(batches), copy.now_ms)
        copy.log.high_watermark = rig.log.high_watermark
        copy.tick()
        copy.restart()
        assert copy.records(committed=True) == rig.records(committed=True)
        assert copy.log.stable_offset == rig.log.stable_offset
        for epoch in range(self.epoch + 1):
            assert copy.log.end_of_epoch(epoch) == rig.log.end_of_epoch(epoch)
        for id in range(1, 4):
            epoch, sent = self.standing_of(id)
            states = [each.log.producers.get(id) for each in (copy, rig)]
            assert [state.round if state else 0 for state in states] == [self.round_of(id)] * 2
            for header in sent[-16:]:
                retry = sequenced(id, header.base_sequence, header.count, epoch)
                assert copy.check(retry) == rig.check(retry) == header.base_offset
            for log in (copy, rig) if epoch else ():
                with pytest.raises(Error, match=f"is at epoch {epoch}"):
                    log.check(sequenced(id, 0, epoch=epoch - 1))

    def run(self, steps):
        weights = {
            self.append: 8,
            self.work: 12,
            self.tick: 8,
            self.plan_read: 2,
            self.finish_reads: 1,
            self.relabel: 1,
            self.truncate: 1,
            self.arm_power_cut: 1,
            self.compare: 1,
            self.compare_a_fresh_copy: 0.3,
        }
        for action in self.rng.choices(list(weights), list(weights.values()), k=steps):
            try:
                action()
            except PowerCut:
                self.recover()
        self.rig.disk.steps_left = None
        self.finish_reads()
        self.compare()
        self.compare_a_fresh_copy()
        self.rig.restart()
        self.compare()
        self.rig.stop()
        assert not self.rig.failures
        assert self.rig.disk.open_files == 0
        assert sum(len(self.rig.disk.contents(p)) for p in self.rig.files(".log")) == (
            self.rig.log.size_bytes
        )


@pytest.mark.parametrize("seed", range(30))
def test_a_compacted_log_keeps_the_latest_committed_record_of_each_key(seed):
    Walk(seed).run(150)
