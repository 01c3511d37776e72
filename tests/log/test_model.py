"""Random operations, job orders, kills and power cuts, against a list of batches."""

import random
from contextlib import suppress
from typing import NamedTuple

import pytest

from mq.log import ReadStale
from mq.protocol.errors import Fenced, OutOfSequence
from mq.protocol.limits import MAX_BATCHES_IN_FLIGHT
from mq.records import BatchHeader, read_header, stamp
from tests.log.rig import Rig, label, sequenced
from tests.records.batches import build_batch
from tests.simulation.disk import PowerCut


class Held(NamedTuple):
    header: BatchHeader
    data: bytes
    timestamps: list[int]


class Walk:
    """`held` keeps every batch that the log should know of, those before its start too."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.rig = Rig(seed=seed, max_open_files=2, index_cache_bytes=1, hot_tail_bytes=1 << 16)
        self.rig.open(flush_messages=self.rng.choice([-1, 1, 5]), segment_bytes=100_000)
        self.held = []
        self.epoch = 0
        self.gaps = seed % 3 == 0
        self.cut_to = None

    @property
    def end(self):
        return self.held[-1].header.next_offset if self.held else 0

    def of_producer(self, id):
        sent = [held.header for held in self.held if held.header.producer_id == id]
        return [header for header in sent if header.producer_epoch == sent[-1].producer_epoch]

    def new_batch(self):
        rng = self.rng
        self.epoch += rng.random() < 0.05
        id = rng.randrange(3)
        sent = self.of_producer(id)
        epoch = sent[-1].producer_epoch if sent else 0
        sequence = sent[-1].base_sequence + sent[-1].count if sent else 0
        if rng.random() < 0.02:
            epoch, sequence = epoch + 1, 0
        times = [rng.randrange(len(self.held) + 1) for _ in range(rng.randint(1, 3))]
        size = rng.choice([1, 1, 100, 3000, 3000, 20_000])
        values = [rng.randbytes(8) * (size // 8) for _ in times]
        options = {"producer_id": id, "producer_epoch": epoch, "base_sequence": sequence}
        return build_batch(values, timestamp=times, **options), times

    def hold(self, batch, times, offset):
        stamp(batch, offset, self.epoch)
        self.held.append(Held(read_header(batch), bytes(batch), times))

    def append(self):
        for _ in range(self.rng.randint(1, 12)):
            batch, times = self.new_batch()
            assert self.rig.check(batch) is None
            unstamped, offset = bytearray(batch), self.end
            self.hold(batch, times, offset)
            assert self.rig.append_batch(unstamped, self.epoch) == offset

    def copy(self):
        first = len(self.held)
        for _ in range(self.rng.randint(1, 12)):
            self.hold(*self.new_batch(), self.end + (self.gaps and self.rng.choice([0, 0, 4])))
        data = b"".join(held.data for held in self.held[first:])
        self.rig.log.append_copied(memoryview(data), self.rig.now_ms)

    def work(self):
        for _ in range(self.rng.randrange(12)):
            self.rig.threads.step()

    def tick(self):
        log = self.rig.log
        log.high_watermark = self.rng.randint(log.high_watermark, log.end_offset)
        self.rig.now_ms += self.rng.choice([250, 4000])
        self.rig.storage.tick(self.rig.now_ms)
        assert log.start_offset <= log.high_watermark

    def relabel(self):
        self.rig.label = label(
            segment_bytes=self.rng.choice([64 << 10, 200_000]),
            retention_bytes=self.rng.choice([-1, 0, 150_000]),
            flush_messages=self.rng.choice([-1, 1]),
        )
        self.rig.log.relabel(self.rig.label)

    def truncate(self):
        rig = self.rig
        offset = max(rig.log.start_offset, self.end - self.rng.choice([0, 2, 10, 200]))
        before = list(self.held)
        read = rig.log.plan_read(offset, self.end, 1)
        self.cut_to = [held for held in self.held if held.header.next_offset <= offset]
        rig.truncate(offset)
        self.held, self.cut_to = self.cut_to, None
        rig.synced_offset = rig.log.synced_offset
        assert rig.synced_offset == self.end
        self.append()
        if read:
            buffer = bytearray(read.size)
            with suppress(ReadStale):
                length, _ = read.into(buffer, True)
                assert buffer[:length] in [held.data for held in before]
            read.close()

    def restart(self):
        high_watermark = self.rig.log.high_watermark
        self.rig.disk.steps_left = None
        assert self.rig.restart().high_watermark == high_watermark

    def arm_power_cut(self):
        self.rig.disk.steps_left = self.rng.randrange(30)

    def recover(self):
        rig = self.rig
        synced_offset = rig.synced_offset
        while True:
            self.rng.choice([rig.disk.crash, rig.disk.kill])()
            rig.disk.steps_left = self.rng.choice([None, self.rng.randrange(12)])
            with suppress(PowerCut):
                rig.start()
                rig.open()
                break
        rig.disk.steps_left = None
        if self.cut_to is not None:
            cut_offset = self.cut_to[-1].header.next_offset if self.cut_to else 0
            assert rig.log.end_offset == cut_offset or rig.log.end_offset >= synced_offset
        else:
            assert rig.log.end_offset >= synced_offset
        self.held = [held for held in self.held if held.header.next_offset <= rig.log.end_offset]
        self.cut_to = None
        self.compare()

    def probe(self):
        log, rng = self.rig.log, self.rng
        live = [held for held in self.held if held.header.next_offset > log.start_offset]
        if not live:
            return
        offset = rng.randrange(log.start_offset, self.end)
        wanted = [held for held in live if held.header.next_offset > offset]
        below = rng.choice(wanted).header.next_offset
        max_bytes = rng.choice([1, 5000, 70_000, 1 << 20])
        data, next_offset = self.rig.read(offset, below, max_bytes)
        served = [held for held in wanted if held.header.next_offset <= next_offset]
        assert offset < next_offset <= below
        assert data == b"".join(held.data for held in served)
        assert len(data) <= max_bytes or len(served) == 1
        time = rng.randrange(len(self.held) + 2)
        matches = (
            held.header.base_offset + number
            for held in live
            for number, timestamp in enumerate(held.timestamps)
            if timestamp >= time
        )
        assert self.rig.search(time, below) == min(next(matches, below), below)

    def compare(self):
        log = self.rig.log
        live = [held.data for held in self.held if held.header.next_offset > log.start_offset]
        assert log.end_offset == self.end
        assert self.rig.read_all() == b"".join(live)
        assert log.size_bytes == sum(map(len, live))
        assert log.last_epoch == (self.held[-1].header.leader_epoch if self.held else None)
        headers = [held.header for held in self.held]
        for epoch in range(self.epoch + 2):
            found = max((h.leader_epoch for h in headers if h.leader_epoch <= epoch), default=None)
            end = next((h.base_offset for h in headers if h.leader_epoch > epoch), self.end)
            assert log.end_of_epoch(epoch) == (found, end)
        for id in range(3):
            self.compare_producer(id)

    def compare_producer(self, id):
        sent = self.of_producer(id)
        for header in sent[-MAX_BATCHES_IN_FLIGHT:]:
            retry = sequenced(id, header.base_sequence, header.count, header.producer_epoch)
            assert self.rig.check(retry) == header.base_offset
        epoch = sent[-1].producer_epoch if sent else 0
        sequence = sent[-1].base_sequence + sent[-1].count if sent else 0
        assert self.rig.check(sequenced(id, sequence, epoch=epoch)) is None
        with pytest.raises(OutOfSequence):
            self.rig.check(sequenced(id, sequence + 1, epoch=epoch))
        if epoch:
            with pytest.raises(Fenced):
                self.rig.check(sequenced(id, 0, epoch=epoch - 1))

    def run(self, steps):
        weights = {
            self.append: 6,
            self.copy: 3,
            self.work: 10,
            self.tick: 5,
            self.probe: 6,
            self.relabel: 1,
            self.truncate: 2,
            self.restart: 0.5,
            self.arm_power_cut: 1.5,
            self.recover: 0.5,
            self.compare: 0.5,
        }
        for action in self.rng.choices(list(weights), list(weights.values()), k=steps):
            try:
                action()
            except PowerCut:
                self.recover()
        self.compare()
        self.restart()
        self.rig.stop()
        assert not self.rig.failures
        assert self.rig.disk.open_files == 0


@pytest.mark.parametrize("seed", range(60))
def test_a_log_behaves_like_a_list_of_batches(seed):
    Walk(seed).run(100)
