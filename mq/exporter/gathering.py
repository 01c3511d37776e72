"""Gathers what a scrape shows: from the node over the wire, and from the operating system."""

import shutil
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from mq.client import arguments
from mq.client.runtime.driver import Driver
from mq.client.runtime.session import Operation
from mq.monitor.lag import LagMonitor, LagReport
from mq.monitor.samples import NodeSample, ask_once, sample_node
from mq.process.discovery import processes_under
from mq.process.supervision import PARTITIONS_FOLDER, ExporterSpec
from mq.protocol import wire
from mq.protocol.control import CoordinatorStatus, DescribeCoordinator
from mq.protocol.errors import Error
from mq.transport.address import Address

_PATIENCE_SECONDS = 2.0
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
        self._session = arguments.new_session(
            spec.router_address, _PATIENCE_SECONDS, spec.key_file or "", "tcp"
        )
        self._driver = Driver(self._session)
        self._lag = LagMonitor(self._session, time.time, _LAG_CPU_SHARE)

    def sample(self) -> NodeSample | None:
        with suppress(Error):
            return self._driver.run(sample_node(self._session, self._router, _deadline()))
        return None

    def everything(self) -> NodeReadings:
        sample = self.sample()
        coordinator, lag = self._driver.run(self._ask_coordinator()) if sample else (None, None)
        disk = shutil.disk_usage(PARTITIONS_FOLDER)
        return NodeReadings(
            *(self._spec.node_id, sample, coordinator, lag, time.monotonic(), self._processes()),
            *(disk.total, disk.free, self._spec.reserve_bytes),
        )

    def _ask_coordinator(self) -> Operation[tuple[CoordinatorStatus | None, LagReport | None]]:
        try:
            status = yield from ask_once(
                self._session, self._router, wire.COORDINATOR, DescribeCoordinator(), _deadline()
            )
        except Error:
            self._lag.forget()
            return None, None
        report = yield from self._lag.report(_deadline())
        return status, report if isinstance(report, LagReport) else None

    def _processes(self) -> dict[str, ProcessStats]:
        figures = {}
        for role, pid in processes_under(self._spec.supervisor_pid).items():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                times = process.cpu_times()
                figures[role] = ProcessStats(
                    times.user + times.system, process.memory_info().rss, process.create_time()
                )
        return figures


def _deadline() -> float:
    return time.monotonic() + _PATIENCE_SECONDS
