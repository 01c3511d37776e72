"""What a process has taken of its machine, at a price that a router or a shard can pay."""

import mmap
import os
import resource
import time
from pathlib import Path

from mq.protocol.stats import TurnTimes, Usage
from mq.transport.turn_timer import turn_times


def own_usage() -> Usage:
    try:
        resident_bytes = int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:  # No descriptor is free. The peak takes none.
        resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return Usage(time.monotonic(), time.process_time(), resident_bytes, turn_times())


def usage_of(pid: int, turns: TurnTimes | None) -> Usage | None:
    """`None` if the process is gone. Its CPU time counts in clock ticks, which last 10 ms."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    user_ticks, system_ticks, resident_pages = int(fields[11]), int(fields[12]), int(fields[21])
    cpu_seconds = (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
    return Usage(time.monotonic(), cpu_seconds, resident_pages * mmap.PAGESIZE, turns)
