"""Measures consumer groups on temporary clusters.

python perf/features/groups.py rate        reading in a group, against reading without one
python perf/features/groups.py rebalance   how long partitions pause at a clean join or leave
python perf/features/groups.py members     1,000 members in 100 groups, committing every second
python perf/features/groups.py takeover    commits after the coordinator dies with 100,000 offsets
"""

import argparse
import logging
import math
import multiprocessing
import resource
import select
import statistics
import threading
import time
from collections import Counter, defaultdict
from itertools import cycle, islice, pairwise
from multiprocessing.synchronize import Event

import zmq

import mq
from mq.client import arguments
from mq.client.consumer.fetcher import Fetcher, FetchSettings
from mq.client.consumer.group.core import GroupConsumerCore
from mq.client.consumer.group.settings import GroupSettings
from mq.client.net.connections import Connections
from mq.client.runtime.session import Operation
from mq.testing import Cluster

FOLDER = "/var/tmp"
SPAWN = multiprocessing.get_context("spawn")

Sighting = tuple[int, float, int, int]
"""A record's partition, when it came, its offset, and the membership that it came to."""


def rate(seconds: float) -> None:
    """One consumer rereads 128 MB of 1,000-byte values, the two kinds taking turns."""
    count, rates = 128_000, defaultdict(list)
    with Cluster(directory=FOLDER) as cluster, mq.Admin(cluster.servers) as admin:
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
    for read in _iterate, _poll:
        without, within = (statistics.median(rates[read, name]) for name in ("alone", "group"))
        print(
            f"{read.__name__[1:]}: {without:,.0f}/s alone, {within:,.0f}/s in a group "
            f"({within / without:.0%}); medians of {len(rates[read, 'group'])} passes"
        )


def _iterate(consumer: mq.Consumer, count: int) -> None:
    for record in islice(consumer, count):
        _ = record.value


def _poll(consumer: mq.Consumer, count: int) -> None:
    while count:
        count -= len(consumer.poll(max_records=500))


def rebalance(seconds: float) -> None:
    """Each of 12 partitions gets a record every 5 ms, while a third member comes and goes."""
    with Cluster(3, directory=FOLDER) as cluster, mq.Admin(cluster.servers) as admin:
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
        times = [(moment, spell) for number, moment, _, spell in seen if number == partition]
        for (before, one), (after, other) in pairwise(times):
            (stayed if one == other else moved).append((after - before) * 1000)
    distinct = len({(partition, offset) for partition, _, offset, _ in seen})
    print(f"{sent:,} sent, {sent - distinct} missed, {len(seen) - distinct} handled twice")
    print(
        f"{len(moved)} moves: median pause {statistics.median(moved):.0f} ms, "
        f"longest {max(moved):.0f} ms"
    )
    print(f"longest gap in a partition that did not move: {max(stayed):.0f} ms")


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
        spell = time.monotonic_ns()
        with mq.Consumer(servers, "t", group="g") as consumer:
            leave_at = time.monotonic() + (1 if visiting else math.inf)
            while time.monotonic() < leave_at and not finished.is_set():
                for record in consumer.poll(0.1):
                    seen.append((record.partition, time.monotonic(), record.offset, spell))
        time.sleep(1)
    results.put(seen)


def members(seconds: float) -> None:
    """Each member is the SDK's own session and sockets. To fit a small machine, they run on one
    thread in each of 4 processes, and commit a new offset each second without fetching records."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with Cluster(3, directory=FOLDER) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("t", 10)
        admin.seek_group("g0", "earliest", "t")
        before = admin.describe_cluster()
        shares = [(cluster.servers, range(first, 100, 4), seconds) for first in range(4)]
        with SPAWN.Pool(4) as pool:
            outcomes = pool.starmap(_crowd, shares)
        after = admin.describe_cluster()
    latencies = sorted(each for commits, _ in outcomes for each in commits)
    print(f"members at the end: {dict(sum((states for _, states in outcomes), Counter()))}")
    print(
        f"{len(latencies) / seconds:,.0f} commits/s for {seconds:g} s: "
        f"p50 {latencies[len(latencies) // 2] * 1000:.0f} ms, "
        f"p99 {latencies[len(latencies) * 99 // 100] * 1000:.0f} ms"
    )
    same = (before.nodes, before.coordinator) == (after.nodes, after.coordinator)
    print(f"nodes, their epochs and the coordinator are unchanged: {same}")


class _Headless:
    """A member without a thread."""

    def __init__(self, servers: str, group: str) -> None:
        self.session = arguments.new_session(servers, 30, None, None)
        settings = GroupSettings(group, ("t",), lambda: "perf", commit="manual")
        self.feed = GroupConsumerCore(
            self.session, Fetcher(self.session, FetchSettings()), settings
        )
        self.links = Connections(self.session, zmq.Context.instance())
        self.commits: list[tuple[float, float]] = []
        self.memberships: set[object] = set()
        self.task = self.session.spawn(self._live())

    def _live(self) -> Operation[None]:
        session, feed = self.session, self.feed
        due = session.now + session.random.random()
        for offset in range(1, 1 << 30):
            while (yield from feed.settle(refresh=True)):
                pass
            assert feed.member
            self.memberships.add(feed.member)
            began = session.now
            if owned := [holding.name for holding in feed.member.holdings.values()]:
                yield from feed.commit(dict.fromkeys(owned, offset))
                self.commits.append((began, session.now - began))
            due = max(due + 1, session.now)
            while session.now < due:
                yield due

    def state(self) -> str:
        member = self.feed.member
        if self.task.done or len(self.memberships) != 1 or not member or member.lost:
            return "failed or expired"
        return f"never expired, owning {len(member.holdings)}"


def _crowd(servers: str, groups: range, seconds: float) -> tuple[list[float], Counter[str]]:
    """Members join over 10 s, get 5 s to settle, and are then measured."""
    zmq.Context.instance().set(zmq.MAX_SOCKETS, 10_000)
    poller, crowd, began = select.epoll(), {}, time.monotonic()
    names = [f"g{number}" for number in groups for _ in range(10)]
    arrivals = [(began + 10 * index / len(names), name) for index, name in enumerate(names)]
    start = began + 15
    while (now := time.monotonic()) < start + seconds:
        while arrivals and arrivals[0][0] <= now:
            member = _Headless(servers, arrivals.pop(0)[1])
            crowd[member.links.fileno()] = member
            poller.register(member.links.fileno(), select.EPOLLIN)
        woken = {fd for fd, _ in poller.poll(0.02)}
        now = time.monotonic()
        for fd, member in crowd.items():
            if fd in woken or member.session.deadline <= now:
                member.links.pump()
    commits = [took for each in crowd.values() for at, took in each.commits if at >= start]
    return commits, Counter(member.state() for member in crowd.values())


def takeover(seconds: float) -> None:
    """250 groups hold offsets for 400 partitions each. One member commits without a pause."""
    with Cluster(3, directory=FOLDER) as cluster, mq.Admin(cluster.servers) as admin:
        admin.create_topic("wide", 400, replicas=1)
        admin.create_topic("t")
        stored = sum(len(admin.seek_group(f"g{n}", "earliest", "wide")) for n in range(250))
        print(f"{stored:,} offsets stored", flush=True)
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
            pause = max(after - before for before, after in pairwise(acknowledged))
            print(f"{len(admin.list_groups()):,} groups after the takeover")
            print(f"commits paused for {pause:.2f} s; {len(events)} partitions moved")


SCENARIOS = {rate: 24, rebalance: 12, members: 20, takeover: 8}

if __name__ == "__main__":
    logging.basicConfig()
    by_name = {scenario.__name__: scenario for scenario in SCENARIOS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenario", choices=by_name)
    parser.add_argument("--seconds", type=float, help="how long to measure")
    chosen = parser.parse_args()
    by_name[chosen.scenario](chosen.seconds or SCENARIOS[by_name[chosen.scenario]])
