"""CPU time by thread. One busy thread can cap a process, and a JVM's compilers show it is cold."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class ThreadUsage(NamedTuple):
    process: str
    name: str
    cpu_percent: float
    """Of one core."""


class ThreadMeter:
    """Measures from when it is made, with the scheduler's own count of nanoseconds."""

    def __init__(self, pids: Mapping[str, int]) -> None:
        self._pids = pids
        self._began = time.monotonic()
        self._before = self._nanoseconds()

    def threads(self) -> list[ThreadUsage]:
        seconds = time.monotonic() - self._began
        return [
            ThreadUsage(*thread[:2], (spent - self._before.get(thread, 0)) / seconds / 1e7)
            for thread, spent in self._nanoseconds().items()
        ]

    def compiling_percent(self) -> float:
        return round(sum(t.cpu_percent for t in self.threads() if " Compiler" in t.name), 1)

    def busiest_percent(self) -> dict[str, float]:
        """By process."""
        rising = sorted(self.threads(), key=lambda thread: thread.cpu_percent)
        return {thread.process: round(thread.cpu_percent, 1) for thread in rising}

    def _nanoseconds(self) -> dict[tuple[str, str, str], int]:
        spent = {}
        for process, pid in self._pids.items():
            for task in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    thread = process, (task / "comm").read_text().strip(), task.name
                    spent[thread] = int((task / "schedstat").read_text().split()[0])
        return spent
