"""How busy the JVMs' just-in-time compilers are, which shows whether a warm-up was long enough."""

import time
from contextlib import suppress
from pathlib import Path

import psutil


class Compilers:
    """Measures from when it is made. A process that is no JVM adds nothing."""

    def __init__(self, pids: list[int]) -> None:
        self._pids = pids
        self._began = time.monotonic()
        self._before = self._cpu_seconds()

    def percent(self) -> float:
        """Of one core."""
        spent = sum(now - self._before.get(id_, 0) for id_, now in self._cpu_seconds().items())
        return round(100 * spent / (time.monotonic() - self._began), 1)

    def _cpu_seconds(self) -> dict[int, float]:
        seconds = {}
        for pid in self._pids:
            for thread in psutil.Process(pid).threads():
                with suppress(OSError):
                    if " Compiler" in Path(f"/proc/{pid}/task/{thread.id}/comm").read_text():
                        seconds[thread.id] = thread.user_time + thread.system_time
        return seconds
