"""Compacts 10 million records of 1 million keys on a real node, while a producer writes to it.

The topic is filled under `cleanup.policy=delete` and then switched to `compact`. The time runs from
the switch until a consumer would find no superseded record, so it includes the wait for the pass
to begin. The same producer is measured before the switch, for comparison.

usage: python perf/features/compaction.py [--help]
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from functools import partial

import psutil

import mq
from mq.log import formats, layout
from mq.testing import Cluster

TOPIC = "table"
CHUNK = 10_000
SEED = 1


def fill(cluster: Cluster, options: argparse.Namespace) -> dict[bytes, int]:
    """Send every key equally often, in random order. Return each key's last offset."""
    rng = random.Random(SEED)
    keys = [b"key-%012d" % number for number in range(options.keys)]
    values = [rng.randbytes(options.size) for _ in range(CHUNK)]
    with mq.Producer(cluster.servers) as producer:
        for _ in range(options.records // options.keys):
            rng.shuffle(keys)
            for first in range(0, len(keys), CHUNK):
                some = keys[first : first + CHUNK]
                producer.send_many(TOPIC, values[: len(some)], some)
    return {key: offset for offset, key in enumerate(keys, options.records - options.keys)}


def produce_until(
    cluster: Cluster, options: argparse.Namespace, is_over: Callable[[], bool]
) -> dict[str, float]:
    """Write to the same partition at a steady rate. Latency counts from when a send was due."""
    latencies: list[float] = []
    keys = [b"live-%d" % number for number in range(options.rate // 1000)]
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
    latencies.sort()
    shares = {"p50_ms": 0.5, "p99_ms": 0.99, "max_ms": 1}
    last = len(latencies) - 1
    return {name: round(1000 * latencies[int(at * last)], 1) for name, at in shares.items()}


def verify(cluster: Cluster, latest: dict[bytes, int], end: int) -> None:
    with mq.Consumer(cluster.servers, TOPIC, until=end) as consumer:
        found = [(record.key, record.offset) for record in consumer]
    if found != list(latest.items()):
        raise SystemExit(f"The log holds {len(found):,} records, not the latest {len(latest):,}.")


def measure(options: argparse.Namespace) -> dict[str, object]:
    with Cluster(directory=options.directory) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic(TOPIC)
        latest = fill(cluster, options)
        (checkpoint,) = cluster.data_dir(1).rglob(layout.CHECKPOINT)
        (shard,) = (psutil.Process(p) for n, p in cluster.processes(1).items() if "shard" in n)

        def saved() -> formats.Checkpoint:
            return formats.CHECKPOINT.decode(checkpoint.read_bytes())

        admin.alter_topic(TOPIC, {"segment.ms": 1})
        while saved().segments[-1].base_offset < options.records:
            time.sleep(0.1)
        admin.alter_topic(TOPIC, {"segment.ms": None})

        calm_until = time.monotonic() + 5
        before = produce_until(cluster, options, lambda: time.monotonic() > calm_until)
        memory = [shard.memory_info().rss]

        def is_compacted() -> bool:
            memory.append(shard.memory_info().rss)
            return bool(saved().cleaning.offset >= options.records)

        start = time.monotonic()
        admin.alter_topic(TOPIC, {"cleanup.policy": "compact"})
        during = produce_until(cluster, options, is_compacted)
        seconds = time.monotonic() - start
        verify(cluster, latest, options.records)
    return {
        "seconds": round(seconds, 1),
        "records_per_second": round(options.records / seconds),
        "extra_memory_mib": (max(memory) - memory[0]) >> 20,
        "produce_before": before,
        "produce_during": during,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=10_000_000, help="a multiple of --keys")
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--size", type=int, default=100, help="the bytes of each value")
    parser.add_argument("--rate", type=int, default=20_000, help="1 KB messages/s written beside")
    parser.add_argument("--directory", help="where the node keeps its data")
    options = parser.parse_args()
    if options.keys < 1 or options.records < options.keys or options.records % options.keys:
        parser.error("--records must be a multiple of --keys")
    if options.rate < 1000:
        parser.error("--rate must be at least 1000")
    print(json.dumps(measure(options), indent=2))


if __name__ == "__main__":
    main()
