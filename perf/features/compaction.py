"""Compacts 10 million records of 1 million keys on a real node, while a producer writes to it.

The topic is filled under `cleanup.policy=delete` and then switched to `compact`. The time runs from
the switch until a consumer would find no superseded record, so it includes the wait for the pass
to begin. The same producer is measured before the switch, for comparison.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

import mq
from mq.log import formats, layout
from mq.testing import Cluster
from perf.cell import Cost, Failed

TOPIC = "table"
RECORDS = 10_000_000
KEYS = 1_000_000
VALUE_BYTES = 100
LIVE_RATE = 20_000
CHUNK = 10_000
SEED = 1


def fill(cluster: Cluster) -> dict[bytes, int]:
    """Send every key equally often, in random order. Return each key's last offset."""
    rng = random.Random(SEED)
    keys = [b"key-%012d" % number for number in range(KEYS)]
    values = [rng.randbytes(VALUE_BYTES) for _ in range(CHUNK)]
    with mq.Producer(cluster.servers) as producer:
        for _ in range(RECORDS // KEYS):
            rng.shuffle(keys)
            for first in range(0, len(keys), CHUNK):
                some = keys[first : first + CHUNK]
                producer.send_many(TOPIC, values[: len(some)], some)
    return {key: offset for offset, key in enumerate(keys, RECORDS - KEYS)}


def produce_until(cluster: Cluster, is_over: Callable[[], bool]) -> float:
    """Write to the same partition at a steady rate. Return the p99 in ms, from when sends were
    due."""
    latencies: list[float] = []
    keys = [b"live-%d" % number for number in range(LIVE_RATE // 1000)]
    values = [bytes(1000)] * len(keys)

    def note(due: float, _: object) -> None:
        latencies.append(time.monotonic() - due)

    with mq.Producer(cluster.servers) as producer:
        producer.send_many(TOPIC, values, keys).result()
        due, sends = time.monotonic(), 0
        while sends % 50 or not is_over():
            due, sends = due + 0.001, sends + 1
            time.sleep(max(due - time.monotonic(), 0))
            producer.send_many(TOPIC, values, keys).add_done_callback(partial(note, due))
    return 1000 * statistics.quantiles(latencies, n=100)[98]


def verify(cluster: Cluster, latest: dict[bytes, int], end: int) -> None:
    with mq.Consumer(cluster.servers, TOPIC, until=end) as consumer:
        found = [(record.key, record.offset) for record in consumer]
    if found != list(latest.items()):
        raise Failed(f"The log holds {len(found):,} records, not the latest {len(latest):,}.")


def compaction(folder: Path, seconds: float) -> Iterator[Cost]:
    with Cluster(directory=folder) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic(TOPIC)
        latest = fill(cluster)
        (checkpoint,) = cluster.data_dir(1).rglob(layout.CHECKPOINT)
        (shard,) = (psutil.Process(p) for n, p in cluster.processes(1).items() if "shard" in n)

        def saved() -> formats.Checkpoint:
            return formats.CHECKPOINT.decode(checkpoint.read_bytes())

        admin.alter_topic(TOPIC, {"segment.ms": 1})
        while saved().segments[-1].base_offset < RECORDS:
            time.sleep(0.1)
        admin.alter_topic(TOPIC, {"segment.ms": None})

        calm_until = time.monotonic() + seconds
        before = produce_until(cluster, lambda: time.monotonic() > calm_until)
        memory = [shard.memory_info().rss]

        def is_compacted() -> bool:
            memory.append(shard.memory_info().rss)
            return bool(saved().cleaning.offset >= RECORDS)

        start = time.monotonic()
        admin.alter_topic(TOPIC, {"cleanup.policy": "compact"})
        during = produce_until(cluster, is_compacted)
        rate = RECORDS / (time.monotonic() - start)
        verify(cluster, latest, RECORDS)
    work = f"Compacting {RECORDS:,} records of {KEYS:,} keys, {VALUE_BYTES} B each"
    yield Cost(work, rate, "records/s", at_least=500_000)
    yield Cost("The memory that it adds", (max(memory) - memory[0]) >> 20, "MiB", at_most=200)
    yield Cost(f"p99 of {LIVE_RATE:,} msg/s to that partition meanwhile", during, "ms", at_most=20)
    yield Cost("The same before the compaction", before, "ms")
