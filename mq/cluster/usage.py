"""What this process has taken of its machine, at a price that a router or a shard can pay."""

import mmap
import time
from pathlib import Path

from mq.protocol.stats import Usage


def own_usage() -> Usage:
    resident_pages = int(Path("/proc/self/statm").read_bytes().split()[1])
    return Usage(time.monotonic(), time.process_time(), resident_pages * mmap.PAGESIZE)
