"""mq.aio's throughput against the blocking clients'.

Each round produces a topic and reads it back, once with each kind of client, and the kinds take
turns to go first. Every figure is a median, and every run checks its count.
"""

import asyncio
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import mq
from mq.testing import Cluster
from perf.cell import Cost

TOPIC = "aio"
RUN_BYTES = 200_000_000
MOST_RECORDS = 600_000


def produce(servers: str, value: bytes, count: int) -> float:
    with mq.Producer(servers) as producer:
        producer.send(TOPIC, value).result()
        began = time.perf_counter()
        for _ in range(count - 1):
            producer.send(TOPIC, value)
        producer.flush()
        return (count - 1) / (time.perf_counter() - began)


async def produce_async(servers: str, value: bytes, count: int) -> float:
    async with mq.aio.Producer(servers) as producer:
        await (await producer.send(TOPIC, value))
        began = time.perf_counter()
        for _ in range(count - 1):
            await producer.send(TOPIC, value)
        await producer.flush()
        return (count - 1) / (time.perf_counter() - began)


def consume(servers: str, count: int) -> float:
    with mq.Consumer(servers, TOPIC, until="end") as consumer:
        consumer.assignment()
        began, seen = time.perf_counter(), 0
        for _ in consumer:
            seen += 1
        assert seen == count
        return count / (time.perf_counter() - began)


async def consume_async(servers: str, count: int) -> float:
    async with mq.aio.Consumer(servers, TOPIC, until="end") as consumer:
        await consumer.assignment()
        began, seen = time.perf_counter(), 0
        async for _ in consumer:
            seen += 1
        assert seen == count
        return count / (time.perf_counter() - began)


def compare(servers: str, admin: mq.Admin, size: int, seconds: float) -> Iterator[Cost]:
    value, count = os.urandom(size), min(RUN_BYTES // size, MOST_RECORDS)
    rates: dict[tuple[str, bool], list[float]] = defaultdict(list)
    deadline, kinds = time.monotonic() + seconds, [True, False]
    while time.monotonic() < deadline:
        kinds.reverse()
        for is_async in kinds:
            admin.create_topic(TOPIC)
            if is_async:
                rates["produce", True].append(asyncio.run(produce_async(servers, value, count)))
                rates["consume", True].append(asyncio.run(consume_async(servers, count)))
            else:
                rates["produce", False].append(produce(servers, value, count))
                rates["consume", False].append(consume(servers, count))
            admin.delete_topic(TOPIC)
    for work in "produce", "consume":
        blocking, aio = (statistics.median(rates[work, kind]) for kind in (False, True))
        title = f"`mq.aio` against the blocking client: {work}, {size:,} B"
        yield Cost(title, 100 * aio / blocking, "%", at_least=70)


def against_blocking(folder: Path, seconds: float) -> Iterator[Cost]:
    with Cluster(directory=folder) as cluster, mq.Admin(cluster.servers) as admin:
        for size in 1000, 100:
            yield from compare(cluster.servers, admin, size, seconds / 2)
