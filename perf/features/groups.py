"""What consumer groups cost."""

import asyncio
import math
import multiprocessing
import random
import resource
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle, islice, pairwise
from multiprocessing.synchronize import Event
from pathlib import Path

import mq
from mq.testing import Cluster
from perf.cell import Cost, Failed

SPAWN = multiprocessing.get_context("spawn")

Sighting = tuple[int, float, int, int]
"""A record's partition, when it came, its offset, and the membership that it came to."""


def rate(folder: Path, seconds: float) -> Iterator[Cost]:
    """One consumer rereads 128 MB of 1,000-byte values, the two kinds taking turns."""
    count, rates = 128_000, defaultdict(list)
    with Cluster(directory=folder) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("t", 8)
        with mq.Producer(cluster.servers) as producer:
            for number in range(count):
                producer.send("t", bytes(1000), partition=number * 8 // count)
        alone = mq.Consumer(cluster.servers, "t")
        grouped = mq.Consumer(cluster.servers, "t", group="g")
        turns = [("alone", alone), ("group", grouped)]
        with alone, grouped:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                for read in _iterate, _poll:
                    turns.reverse()
                    for name, consumer in turns:
                        began = time.monotonic()
                        for partition in consumer.assignment():
                            consumer.seek(*partition, 0)
                        read(consumer, count)
                        rates[read, name].append(count / (time.monotonic() - began))
                turns.reverse()
    for read, title in (_iterate, "Iterating"), (_poll, "Polling"):
        without, within = (statistics.median(rates[read, name]) for name in ("alone", "group"))
        work = f"{title} in a group, against without one"
        yield Cost(work, 100 * within / without, "%", at_least=90)


def _iterate(consumer: mq.Consumer, count: int) -> None:
    for record in islice(consumer, count):
        _ = record.value


def _poll(consumer: mq.Consumer, count: int) -> None:
    while count:
        count -= len(consumer.poll(max_records=500))


def rebalance(folder: Path, seconds: float) -> Iterator[Cost]:
    """Each of 12 partitions gets a record every 5 ms, while a third member comes and goes."""
    with Cluster(3, directory=folder) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("t", 12)
        results, finished, visiting = SPAWN.Queue(), SPAWN.Event(), SPAWN.Event()
        members = [
            SPAWN.Process(target=_member, args=[cluster.servers, visits, finished, results])
            for visits in (None, None, visiting)
        ]
        for member in members:
            member.start()
        while "g" not in admin.list_groups() or len(admin.describe_group("g").members) < 2:
            time.sleep(0.1)
        time.sleep(1)
        visiting.set()
        sent, began = 0, time.monotonic()
        with mq.Producer(cluster.servers) as producer:
            while time.monotonic() < began + seconds:
                for partition in range(12):
                    producer.send("t", b"", partition=partition)
                sent += 12
                time.sleep(0.005)
        time.sleep(1)
        finished.set()
        seen = sorted(each for _ in members for each in results.get())
    moved: list[float] = []
    stayed: list[float] = []
    for partition in range(12):
        times = [
            (moment, membership) for number, moment, _, membership in seen if number == partition
        ]
        for (before, one), (after, other) in pairwise(times):
            (stayed if one == other else moved).append((after - before) * 1000)
    distinct = len({(partition, offset) for partition, _, offset, _ in seen})
    if not sent == distinct == len(seen):
        raise Failed(f"{sent - distinct} records were missed, and {len(seen) - distinct} repeated.")
    work = "Pause of a moved partition at a clean join or leave"
    yield Cost(f"{work}: median", statistics.median(moved), "ms")
    yield Cost(f"{work}: longest", max(moved), "ms", at_most=500)
    yield Cost("Longest pause of a partition that did not move", max(stayed), "ms")


def _member(
    servers: str,
    visiting: Event | None,
    finished: Event,
    results: "multiprocessing.Queue[list[Sighting]]",
) -> None:
    seen: list[Sighting] = []
    if visiting:
        visiting.wait()
    while not finished.is_set():
        membership = time.monotonic_ns()
        with mq.Consumer(servers, "t", group="g") as consumer:
            leave_at = time.monotonic() + (1 if visiting else math.inf)
            while time.monotonic() < leave_at and not finished.is_set():
                for record in consumer.poll(0.1):
                    seen.append((record.partition, time.monotonic(), record.offset, membership))
        time.sleep(1)
    results.put(seen)


def members(folder: Path, seconds: float) -> Iterator[Cost]:
    """1,000 members in 100 groups commit every second. They are tasks in four processes."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with Cluster(3, directory=folder) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("t", 10)
        admin.seek_group("g0", "earliest", "t")
        before = admin.describe_cluster()
        shares = [(cluster.servers, range(first, 100, 4), seconds) for first in range(4)]
        with SPAWN.Pool(4) as pool:
            outcomes = pool.starmap(_run_members, shares)
        after = admin.describe_cluster()
    if (before.nodes, before.coordinator) != (after.nodes, after.coordinator):
        raise Failed("A node or the coordinator expired.")
    latencies = [each for commits, _ in outcomes for each in commits]
    work = "1,000 members in 100 groups, each committing every second"
    yield Cost(f"{work}: members expired", sum(lost for _, lost in outcomes), "", at_most=0)
    yield Cost("Their commits", len(latencies) / seconds, "a second")
    yield Cost("Their commits: p99", 1000 * statistics.quantiles(latencies, n=100)[98], "ms")


def _run_members(servers: str, groups: range, seconds: float) -> tuple[list[float], int]:
    """Members join over 10 s and get 5 s to settle. Returns the commits' times, and the
    expiries."""
    latencies: list[float] = []
    lost: list[object] = []
    start = time.monotonic() + 15

    async def member(group: str) -> None:
        await asyncio.sleep(random.uniform(0, 10))
        async with mq.aio.Consumer(
            servers, "t", group=group, commit="manual", on_lost=lost.append
        ) as consumer:
            for offset in cycle([1, 0]):
                await consumer.poll(0)
                owned = await consumer.assignment()
                if (began := time.monotonic()) > start + seconds:
                    break
                await consumer.commit(dict.fromkeys(owned, offset))
                if owned and began > start:
                    latencies.append(time.monotonic() - began)
                await asyncio.sleep(began + 1 - time.monotonic())

    async def everyone() -> None:
        await asyncio.gather(*(member(f"g{number}") for number in groups for _ in range(10)))

    asyncio.run(everyone())
    return latencies, len(lost)


def takeover(folder: Path, seconds: float) -> Iterator[Cost]:
    """250 groups hold offsets for 400 partitions each. One member commits without a pause."""
    with Cluster(3, directory=folder) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("wide", 400, replicas=1)
        admin.create_topic("t")
        stored = sum(len(admin.seek_group(f"g{n}", "earliest", "wide")) for n in range(250))
        events: list[object] = []
        acknowledged = []
        consumer = mq.Consumer(
            cluster.servers, "t", group="g", on_revoke=events.append, on_lost=events.append
        )
        with consumer:
            consumer.assignment()
            killer = threading.Timer(1, cluster.kill, [admin.describe_cluster().coordinator])
            killer.start()
            deadline = time.monotonic() + seconds
            for offset in cycle([1, 0]):
                consumer.commit({("t", 0): offset})
                acknowledged.append(time.monotonic())
                if acknowledged[-1] > deadline:
                    break
            consumer.poll(0)
            if events:
                raise Failed("The member lost its partition in the takeover.")
    pause = max(after - before for before, after in pairwise(acknowledged))
    yield Cost(f"Pause in commits at a takeover with {stored:,} offsets", pause, "s", at_most=6)
