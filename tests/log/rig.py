"""A `Storage` with one log, on the real or the simulated disk, driven as a shard would."""

from pathlib import Path

from mq.log import LocalDisk, LocalIoThreads, Log, Storage, StorageLimits, replay_journals
from mq.protocol.metadata import PartitionId, ReplicaLabel, Topic
from mq.protocol.settings import TopicConfig
from mq.records import RecordCursor, build_marker, read_header, set_producer, stamp
from tests.records.batches import build_batch
from tests.simulation.disk import SimulatedDisk, SimulatedIoThreads

ID = PartitionId(7, 0)
SEGMENT_BYTES = 64 << 10
HOUR_MS = 3_600_000


def label(replicas=(1, 2), **settings):
    """Unless a test says otherwise, appends start no sync: it decides when they are synced."""
    config = TopicConfig(**{"segment_bytes": SEGMENT_BYTES, "flush_messages": -1} | settings)
    topic = Topic(ID.topic_id, "orders", 1, config)
    return ReplicaLabel(topic, ID.number, replicas, len(replicas), "cluster", 1)


def stamped(values, offset, epoch=0, **options):
    batch = build_batch(values, **options)
    stamp(batch, offset, epoch)
    return batch


def sequenced(producer_id, sequence, count=1, epoch=0, size=1):
    return build_batch(
        [b"x" * size] * count, producer_id=producer_id, producer_epoch=epoch, base_sequence=sequence
    )


def marker(producer_id, epoch, *, commit, coordinator_epoch=1, round=None):
    """It ends the producer's transaction of `epoch`. With a `round` the epoch goes on."""
    options = {"commit": commit, "coordinator_epoch": coordinator_epoch, "timestamp": 0}
    batch = bytearray(build_marker(producer_id, epoch + 1, **options))
    if round is not None:
        set_producer(batch, producer_id, epoch, round, True)
    return batch


def in_transaction(producer_id, epoch=0, sequence=0):
    """Options for `build_batch`."""
    numbers = {"producer_id": producer_id, "producer_epoch": epoch, "base_sequence": sequence}
    return {"transactional": True, **numbers}


class Rig:
    def __init__(self, folder=None, *, seed=0, capacity_bytes=None, **limits):
        self.is_real = folder is not None
        self.disk = LocalDisk() if self.is_real else SimulatedDisk(seed, capacity_bytes)
        self.root = (folder or Path("/data")) / "logs"
        self.folder = self.root / "7-0"
        self.limits = StorageLimits(**{"reserve_bytes": 0} | limits)
        self.seed = seed
        self.now_ms = 1_700_000_000_000
        self.label = label()
        self.failures = []
        self.threads = LocalIoThreads() if self.is_real else None
        self.start()

    def log_synced(self, log):
        self.synced_offset = log.synced_offset

    def log_failed(self, log, error):
        self.failures.append(error)

    log_damaged = log_failed
    log_checkpointed = log_synced

    def sync(self):
        """Run turns and I/O until nothing is left to do."""
        self.storage.end_turn()
        self.threads.drain()
        if self.storage.journal.queue:
            self.sync()

    def start(self):
        self.seed += 1
        if not self.is_real:
            self.threads = SimulatedIoThreads(self.seed)
        replay_journals(self.disk, self.root)
        self.storage = Storage(self.disk, self.threads, self.root, self.limits, self)

    def try_open(self, id=ID):
        opened = []
        self.storage.open(id, self.label, opened.append)
        self.threads.drain()
        (result,) = opened
        return result

    def open(self, **settings):
        if settings:
            self.label = label(**settings)
        self.log = self.try_open()
        assert isinstance(self.log, Log), self.log
        self.synced_offset = self.log.synced_offset
        return self.log

    def stop(self):
        assert self.storage.close()

    def restart(self):
        self.stop()
        self.start()
        return self.open()

    def crash(self):
        self.disk.crash()
        self.start()
        return self.open()

    def tick(self, elapsed_ms=250):
        self.now_ms += elapsed_ms
        self.storage.tick(self.now_ms)
        self.threads.drain()

    def append_batch(self, batch, epoch=0):
        offset = self.log.append(memoryview(batch), read_header(batch), epoch, self.now_ms)
        self.storage.end_turn()
        return offset

    def append(self, *values, epoch=0, **options):
        return self.append_batch(build_batch(values, **options), epoch)

    def fill(self, count, size=1000, epoch=0):
        """Append one-record batches whose values name their offsets."""
        values = [b"%*d" % (size, self.log.end_offset + n) for n in range(count)]
        for value in values:
            self.append(value, epoch=epoch)
        return values

    def check(self, batch, resumes=False):
        return self.log.producers.check(read_header(batch), resumes)

    def truncate(self, offset):
        self._wait(self.log.truncate, offset)

    def restart_from(self, origin):
        self._wait(self.log.restart_from, origin)

    def read(self, offset, below=None, max_bytes=1 << 20, wait=True, committed=False):
        """The bytes of one read, and the next offset."""
        below = below or self.log.end_offset
        read = self.log.plan_read(offset, below, max_bytes, committed=committed)
        try:
            buffer = bytearray(read.size)
            length, next_offset = read.into(memoryview(buffer), wait)
        finally:
            read.close()
        return bytes(buffer[:length]), next_offset

    def read_all(self, offset=None):
        offset = self.log.start_offset if offset is None else offset
        parts = []
        while offset < self.log.end_offset:
            data, offset = self.read(offset)
            assert data
            parts.append(data)
        return b"".join(parts)

    def values(self, offset=None):
        records = RecordCursor(self.read_all(offset), "orders", 0, offset or 0)
        return [record.value for record in records]

    def records(self, committed=False, max_bytes=1 << 20):
        offset, found = self.log.start_offset, []
        below = self.log.stable_offset if committed else self.log.end_offset
        while offset < below:
            data, next_offset = self.read(offset, below, max_bytes, committed=committed)
            found += RecordCursor(data, "orders", 0, offset)
            offset = next_offset
        return found

    def search(self, timestamp_ms, below=None):
        search = self.log.plan_time_search(timestamp_ms, below or self.log.end_offset)
        try:
            return search.run()
        finally:
            search.close()

    def files(self, suffix):
        names = self.disk.names(self.folder)
        return [self.folder / name for name in names if name.endswith(suffix)]

    def _wait(self, operation, argument):
        done = []
        operation(argument, lambda: done.append(True))
        self.threads.drain()
        assert done, self.failures
