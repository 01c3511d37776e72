"""What one scrape shows: read from the node and the operating system, then summed and capped."""

import heapq
import shutil
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from mq.client.tooling import ControlClient, Operation
from mq.monitor.lag import GroupLag, LagMonitor, LagReport
from mq.monitor.samples import NodeSample, sample_node
from mq.process.discovery import processes_under
from mq.process.supervision import PARTITIONS_FOLDER, ExporterSpec
from mq.protocol import wire
from mq.protocol.control import CoordinatorStatus, DescribeCoordinator
from mq.protocol.errors import Error
from mq.protocol.stats import KafkaCounts, RouterStats, ShardStats, Traffic, TurnTimes
from mq.transport.address import Address

MAX_TOPICS = 1000
MAX_GROUP_TOPICS = 5000
_TIMEOUT_SECONDS = 2.0
"""For each of the node, its coordinator and the lag. Prometheus waits 10 s for them all."""

_LAG_CPU_SHARE = 0.01


class ProcessStats(NamedTuple):
    cpu_seconds: float
    resident_bytes: int
    started_at: float


class NodeReadings(NamedTuple):
    node_id: int
    sample: NodeSample | None
    coordinator: CoordinatorStatus | None
    """Only on the node whose coordinator is active, and so is the lag."""

    lag: LagReport | None
    now: float
    processes: dict[str, ProcessStats]
    disk_size_bytes: int
    disk_free_bytes: int
    disk_reserve_bytes: int


class NodeReader:
    """Its calls block, and may come from several threads. It connects at the first."""

    def __init__(self, spec: ExporterSpec) -> None:
        self._spec = spec
        self._router = Address.parse(spec.router_address)
        self._client = ControlClient(spec.router_address, _TIMEOUT_SECONDS, spec.key_file or "")
        self._lag = LagMonitor(self._client, _LAG_CPU_SHARE)

    def sample(self) -> NodeSample | None:
        with suppress(Error):
            return self._client.run(sample_node(self._client, self._router, _deadline()))
        return None

    def read_all(self) -> NodeReadings:
        sample = self.sample()
        coordinator, lag = self._client.run(self._ask_coordinator()) if sample else (None, None)
        disk = shutil.disk_usage(PARTITIONS_FOLDER)
        return NodeReadings(
            *(self._spec.node_id, sample, coordinator, lag, time.monotonic(), self._processes()),
            *(disk.total, disk.free, self._spec.reserve_bytes),
        )

    def _ask_coordinator(self) -> Operation[tuple[CoordinatorStatus | None, LagReport | None]]:
        try:
            status = yield from self._client.ask(
                self._router, wire.COORDINATOR, DescribeCoordinator(), _deadline()
            )
        except Error:
            self._lag.forget()
            return None, None
        report = yield from self._lag.report(_deadline())
        return status, report if isinstance(report, LagReport) else None

    def _processes(self) -> dict[str, ProcessStats]:
        stats = {}
        for role, pid in processes_under(self._spec.supervisor_pid).items():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                times = process.cpu_times()
                stats[role] = ProcessStats(
                    times.user + times.system, process.memory_info().rss, process.create_time()
                )
        return stats


def _deadline() -> float:
    return time.monotonic() + _TIMEOUT_SECONDS


@dataclass
class TopicTotals:
    size_bytes: int = 0
    traffic: Traffic = field(default_factory=Traffic)


class Scrape:
    """The readings, summed over the shards and cut down to the series that are shown."""

    def __init__(self, readings: NodeReadings) -> None:
        self.readings = readings
        sample = readings.sample
        self.router: RouterStats | None = sample.router if sample else None
        self.kafka: KafkaCounts | None = self.router.kafka_counts if self.router else None
        self.shards: dict[int, ShardStats] = sample.shards if sample else {}
        usages = {f"shard-{number}": shard.usage for number, shard in self.shards.items()}
        if self.router:
            usages["router"] = self.router.usage
            if self.router.kafka_usage:
                usages["kafka"] = self.router.kafka_usage
        self.turns: dict[str, TurnTimes] = {role: u.turns for role, u in usages.items() if u.turns}
        # A sum that lacked a shard would fall, which Prometheus takes for a restart.
        whole = [*self.shards.values()] if sample and not sample.silent_shards else []
        self.errors: Counter[str] = Counter(self.router.errors if self.router and whole else {})
        self.errors.update(self.kafka.errors if self.kafka and whole else {})
        topics: defaultdict[str, TopicTotals] = defaultdict(TopicTotals)
        for shard in whole:
            self.errors.update(shard.errors)
            for name, stats in shard.topics.items():
                totals = topics[name]
                totals.size_bytes += stats.size_bytes
                for traffic in stats.partitions.values():
                    totals.traffic.add(traffic)
        self.has_totals = bool(whole)
        self.topics = dict(heapq.nlargest(MAX_TOPICS, topics.items(), key=_weight))
        lags = readings.lag.lags if readings.lag else []
        self.lags: list[GroupLag] = lags[:MAX_GROUP_TOPICS]
        self.omitted = {
            "topics": len(topics) - len(self.topics),
            "groups": len(lags) - len(self.lags),
        }


def _weight(named: tuple[str, TopicTotals]) -> int:
    totals = named[1]
    return totals.size_bytes + totals.traffic.bytes_in + totals.traffic.bytes_out
