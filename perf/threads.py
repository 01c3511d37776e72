"""CPU time by thread. One busy thread can cap a process, and a JVM's compilers show it is cold."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from mq.bench.usage import ProcessUsage, Usage


class ThreadMeter:
    """Measures from when it is made until `stop`, by the scheduler's own count of nanoseconds. The
    kernel's ticks are too coarse for a short run or an idle broker."""

    def __init__(self, pids: Mapping[str, int]) -> None:
        self._pids = pids
        self._processes, self._threads = self._process_nanoseconds(), self._nanoseconds()

    def stop(self, seconds: float) -> None:
        """All the CPU spent is charged to `seconds`, the time in which the load ran."""
        self._thread_percent = {
            thread: (spent - self._threads.get(thread, 0)) / seconds / 1e7
            for thread, spent in self._nanoseconds().items()
        }
        self._process_percent = {
            name: round((spent - self._processes[name]) / seconds / 1e7, 2)
            for name, spent in self._process_nanoseconds().items()
        }

    def compiling_percent(self) -> float:
        threads = self._thread_percent.items()
        return round(sum(percent for (_, name, _), percent in threads if " Compiler" in name), 1)

    def busiest_percent(self) -> dict[str, float]:
        """By process."""
        rising = sorted(self._thread_percent.items(), key=lambda item: item[1])
        return {process: round(percent, 2) for (process, _, _), percent in rising}

    def refined(self, usage: Usage) -> Usage:
        def exact(processes: tuple[ProcessUsage, ...]) -> tuple[ProcessUsage, ...]:
            return tuple(replace(p, cpu_percent=self._process_percent[p.name]) for p in processes)

        return replace(usage, clients=exact(usage.clients), brokers=exact(usage.brokers))

    def _process_nanoseconds(self) -> dict[str, int]:
        """These include threads that have ended. The clock's id is `clock_getcpuclockid`'s."""
        return {name: time.clock_gettime_ns(~pid << 3 | 2) for name, pid in self._pids.items()}

    def _nanoseconds(self) -> dict[tuple[str, str, str], int]:
        spent = {}
        for process, pid in self._pids.items():
            for task in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    thread = process, (task / "comm").read_text().strip(), task.name
                    spent[thread] = int((task / "schedstat").read_text().split()[0])
        return spent
