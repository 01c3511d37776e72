"""What transactions cost.

Plain and transactional rounds take turns on one cluster, so that noise falls on both alike.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import mq
from mq.testing import Cluster
from perf.cell import Cost, Failed

VALUE = bytes(1000)
BURST = range(512)
TRANSACTION_SECONDS = 0.1
BOUNDED = {"retention.bytes": "256MiB", "segment.bytes": "256MiB"}


def ingest(folder: Path, seconds: float) -> Iterator[Cost]:
    offsets, ratios = 0, []
    with _producers(folder, nodes=1) as (admin, plain, exact):
        for _ in range(max(1, round(seconds / 2))):
            rates = []
            for producer in (plain, exact):
                sent, markers, took = _send_for_a_second(producer, producer is exact)
                offsets += sent + markers
                rates.append(sent / took)
            ratios.append(rates[1] / rates[0])
        _check_end(admin, offsets)
    work = "Ingest in transactions of 100 ms, against plain ingest"
    yield Cost(work, 100 * statistics.median(ratios), "%", at_least=85)


def latency(folder: Path, seconds: float) -> Iterator[Cost]:
    sends, blocks = [], []
    with _producers(folder, nodes=3) as (admin, plain, exact):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for _ in range(100):
                start = time.perf_counter()
                plain.send("perf", VALUE).result()
                sends.append(time.perf_counter() - start)
            for _ in range(100):
                start = time.perf_counter()
                with exact.transaction():
                    exact.send("perf", VALUE)
                blocks.append(time.perf_counter() - start)
        _check_end(admin, len(sends) + 2 * len(blocks))
    work = "One-record transactions back to back, three replicas: p50"
    yield Cost(work, 1000 * statistics.median(blocks), "ms", at_most=10)
    yield Cost("Plain sends there: p50", 1000 * statistics.median(sends), "ms")


@contextmanager
def _producers(folder: Path, nodes: int) -> Iterator[tuple[mq.Admin, mq.Producer, mq.Producer]]:
    with (
        Cluster(nodes, directory=folder) as cluster,
        mq.Admin(cluster.servers) as admin,
        mq.Producer(cluster.servers) as plain,
        mq.Producer(cluster.servers, transactional_id="perf") as exact,
    ):
        admin.create_topic("perf", config=BOUNDED)
        with exact.transaction():
            pass
        yield admin, plain, exact


def _send_for_a_second(producer: mq.Producer, transactional: bool) -> tuple[int, int, float]:
    """The messages sent, the markers that they caused, and the time until all were confirmed."""
    send, sent, markers, start = producer.send, 0, 0, time.monotonic()
    while (now := time.monotonic()) < start + 1:
        with producer.transaction() if transactional else nullcontext():
            while time.monotonic() < now + TRANSACTION_SECONDS:
                for _ in BURST:
                    send("perf", VALUE)
                sent += len(BURST)
        markers += transactional
    producer.flush()
    return sent, markers, time.monotonic() - start


def _check_end(admin: mq.Admin, expected: int) -> None:
    if (stored := admin.describe_topic("perf").partitions[0].end_offset) != expected:
        raise Failed(f"The log ends at offset {stored}, and should end at {expected}.")
