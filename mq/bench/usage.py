"""What a run costs this machine: CPU and memory for each process, steal, and the disk's traffic."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

_SECTOR_BYTES = 512
_GROWTH = 1.05
"""By how much a process's resident size must grow for its memory to be measured again."""


class ProcessUsage(Struct, frozen=True):
    name: str
    cpu_percent: float
    """Of one core, over the whole run."""

    memory_bytes: int
    """The highest proportional set size seen: a page that n processes share counts 1/n in each."""


class DeviceTraffic(Struct, frozen=True):
    """For the whole block device, whoever caused it."""

    read_bytes: int
    written_bytes: int


class Usage(Struct, frozen=True):
    clients: tuple[ProcessUsage, ...]
    brokers: tuple[ProcessUsage, ...]
    """Those on this machine."""

    cores: int
    steal_percent: float
    """The share of all cores' time that the hypervisor gave to someone else."""

    device: DeviceTraffic | None


class Meter:
    """Measures from when it is made until `finish`."""

    def __init__(
        self,
        clients: Mapping[str, int],
        brokers: Callable[[], Mapping[str, int]],
        directory: Path | None,
    ) -> None:
        self._clients = _Processes(lambda: clients)
        self._brokers = _Processes(brokers)
        self._directory = directory
        self._began = time.monotonic()
        self._steal_seconds = psutil.cpu_times().steal
        self._traffic = _device_traffic(directory)

    def sample(self) -> None:
        self._clients.sample()
        self._brokers.sample()

    def finish(self) -> Usage:
        seconds = time.monotonic() - self._began
        self._clients.sample(is_last=True)
        self._brokers.sample(is_last=True)
        stolen = (psutil.cpu_times().steal - self._steal_seconds) / (os.cpu_count() or 1)
        before, after = self._traffic, _device_traffic(self._directory)
        device = None
        if before and after:
            device = DeviceTraffic(
                after.read_bytes - before.read_bytes, after.written_bytes - before.written_bytes
            )
        return Usage(
            clients=self._clients.usage(seconds),
            brokers=self._brokers.usage(seconds),
            cores=len(os.sched_getaffinity(0)),
            steal_percent=round(100 * stolen / seconds, 1),
            device=device,
        )


class _Processes:
    """Follows processes by name, through restarts.

    A sample must not show in the latencies. Finding the processes, or the proportional set size of
    one, takes milliseconds, so each is done only when something has changed.
    """

    def __init__(self, find: Callable[[], Mapping[str, int]]) -> None:
        self._find = find
        self._pids = find()
        self._count = len(self._pids)
        self._last_cpu_seconds: dict[int, float] = {}
        self._cpu_seconds: dict[str, float] = {}
        self._measured_resident_bytes: Counter[int] = Counter()
        self._peak_bytes: Counter[str] = Counter()
        self.sample()
        self._cpu_seconds.clear()

    def sample(self, is_last: bool = False) -> None:
        if sum(map(psutil.pid_exists, self._pids.values())) < self._count:
            self._pids = self._find()
        for name, pid in self._pids.items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                times = process.cpu_times()
                spent = times.user + times.system - self._last_cpu_seconds.get(pid, 0.0)
                self._last_cpu_seconds[pid] = times.user + times.system
                self._cpu_seconds[name] = self._cpu_seconds.get(name, 0.0) + spent
                resident = process.memory_info().rss
                if is_last or resident > _GROWTH * self._measured_resident_bytes[pid]:
                    self._measured_resident_bytes[pid] = resident
                    proportional = process.memory_full_info().pss
                    self._peak_bytes[name] = max(self._peak_bytes[name], proportional)

    def usage(self, seconds: float) -> tuple[ProcessUsage, ...]:
        return tuple(
            ProcessUsage(name, round(100 * spent / seconds, 1), self._peak_bytes[name])
            for name, spent in self._cpu_seconds.items()
        )


def _device_traffic(directory: Path | None) -> DeviceTraffic | None:
    """`None` where the file system stands on no single block device, as tmpfs and overlays do."""
    if directory is None:
        return None
    device = directory.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    if not counters.exists():
        return None
    fields = counters.read_text().split()
    return DeviceTraffic(int(fields[2]) * _SECTOR_BYTES, int(fields[6]) * _SECTOR_BYTES)
