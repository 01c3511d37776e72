"""Compares mq.aio's throughput with the blocking clients', on a temporary one-node cluster.

usage: python perf/features/aio.py [--size BYTES ...] [--rounds N]

Each round produces a topic and reads it back, once with each kind of client, and the kinds take
turns to go first. Every figure is a median, and every run checks its count.
"""

import argparse
import asyncio
import os
import statistics
import time
from collections import defaultdict

import mq
from mq.testing import Cluster

TOPIC = "aio"
RUN_BYTES = 500_000_000
MOST_RECORDS = 2_000_000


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


def compare(servers: str, admin: mq.Admin, size: int, rounds: int) -> None:
    value, count = os.urandom(size), min(RUN_BYTES // size, MOST_RECORDS)
    rates: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for number in range(rounds):
        for is_async in (True, False) if number % 2 else (False, True):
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
        print(
            f"{work} {size:>6,} B: blocking {blocking:>10,.0f}/s, "
            f"mq.aio {aio:>10,.0f}/s, {aio / blocking:.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare mq.aio with the blocking clients.")
    parser.add_argument("--size", type=int, nargs="+", default=[1000, 100], metavar="BYTES")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with Cluster() as cluster, mq.Admin(cluster.servers) as admin:
        for size in options.size:
            compare(cluster.servers, admin, size, options.rounds)


if __name__ == "__main__":
    main()
