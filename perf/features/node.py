"""What a node's options and tools cost, and how long writes wait when something happens to it."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from mq import bench
from mq.bench import Fault, Report, Settings, Workload
from mq.testing import Cluster
from perf.cell import Cost, Failed

_MANY = 1000


def command_line(folder: Path, seconds: float) -> Iterator[Cost]:
    times: list[float] = []
    with Cluster(directory=folder) as cluster:
        while sum(times) < seconds:
            began = time.monotonic()
            command = [sys.executable, "-m", "mq", "topic", "list", "-s", cluster.servers]
            subprocess.run(command, check=True, capture_output=True)
            times.append(time.monotonic() - began)
    yield Cost("`mq topic list`, start-up included", statistics.median(times), "s", at_most=0.4)


def scrape(folder: Path, seconds: float) -> Iterator[Cost]:
    times: list[float] = []
    opener = build_opener(ProxyHandler({}))
    with Cluster(directory=folder, metrics=True) as cluster:
        while len(times) < seconds:
            # So that no scrape is answered from what the one before it found.
            time.sleep(1)
            began = time.monotonic()
            with opener.open(cluster.metrics_url(1), timeout=10) as page:
                page.read()
            times.append(time.monotonic() - began)
    yield Cost("A scrape of one node's metrics", 1000 * statistics.median(times), "ms")


def one_at_a_time(folder: Path, seconds: float) -> Iterator[Cost]:
    latency = _run(folder, seconds, workload=Workload.SINGLE, rate=200).end_to_end
    assert latency
    yield Cost("One message at a time, end to end: p50", latency.p50_ms, "ms", at_most=1.5)


def deleting(folder: Path, seconds: float) -> Iterator[Cost]:
    config = {"retention.bytes": "128MiB"}
    wait_ms = _longest_wait_ms(_run(folder, seconds, rate=300_000, config=config, read_back=False))
    work = "Longest wait at 300,000 msg/s while segments of 1 GiB are deleted"
    yield Cost(work, wait_ms, "ms", at_most=50)


def encryption(folder: Path, seconds: float) -> Iterator[Cost]:
    plain, secure = (
        _run(folder, seconds, secure=secure, read_back=False).produced for secure in (False, True)
    )
    assert plain
    assert secure
    share = 100 * secure.messages_per_second / plain.messages_per_second
    yield Cost("Ingest with CURVE, against plain ingest", share, "%", at_least=40)


def failover(folder: Path, seconds: float) -> Iterator[Cost]:
    killed = _run(folder, seconds, nodes=3, rate=1000, fault=Fault.KILL_LEADER)
    yield Cost(
        "Longest wait after a leader's SIGKILL", _longest_wait_ms(killed), "ms", at_most=3000
    )
    rolled = _run(
        folder, 2 * seconds, nodes=3, partitions=3, rate=1000, fault=Fault.ROLLING_RESTART
    )
    yield Cost("Longest wait in a rolling restart", _longest_wait_ms(rolled), "ms", at_most=500)


def many_partitions(folder: Path, seconds: float) -> Iterator[Cost]:
    shape = {"nodes": 3, "partitions": _MANY}
    killed = _run(folder, seconds, **shape, keys=10_000, rate=200, fault=Fault.KILL_LEADER)
    work = f"Longest wait after a SIGKILL, with {_MANY:,} partitions on three nodes"
    yield Cost(work, _longest_wait_ms(killed), "ms", at_most=5000)


def _run(folder: Path, seconds: float, **load: Any) -> Report:
    report = bench.run(Settings(directory=str(folder), duration_seconds=seconds, **load))
    if report.check.problems:
        raise Failed(report.check.problems[0])
    return report


def _longest_wait_ms(report: Report) -> float:
    assert report.acknowledgement
    return report.acknowledgement.max_ms
