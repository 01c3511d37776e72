"""Checks of what a node holds: rings, page cache, dirty pages and open files."""

import re
from collections.abc import Iterator

from mq.log import StorageLimits
from mq.node.cores import default_shards, shm_bytes_per_shard
from mq.tuning.check import CheckResult, Host, Severity, Write

_ENOUGH_FILES = 65_536
_PROCESS_BYTES = 256 << 20
"""An allowance for one process: its interpreter, socket queues, indexes and compaction table."""

_KAFKA_BYTES = 3 * _PROCESS_BYTES
"""The Kafka listener may hold as much again in requests, and in replies."""

_BACKGROUND_BYTES = 256 << 20
_MOST_BACKGROUND_BYTES = 1 << 30


def check_shared_memory(host: Host) -> Iterator[CheckResult]:
    shards = host.config.shards or default_shards(host.config, host.machine, host.plan.node)
    per_shard = shm_bytes_per_shard(host.config)
    free, needed = host.machine.shm_free_bytes, shards * per_shard
    found = f"{_size(free)} is free, and the rings take {_size(needed)}."
    if free >= needed:
        yield CheckResult("/dev/shm", Severity.OK, found)
        return
    cannot_start = host.config.shards or free < per_shard
    yield CheckResult(
        "/dev/shm",
        Severity.CHANGE,
        found,
        "The node cannot start."
        if cannot_start
        else f"Only {len(host.plan.shards)} of {shards} shards will run.",
        "Enlarge it, with size= in its mount options or with Docker's --shm-size.",
    )


def check_memory(host: Host) -> Iterator[CheckResult]:
    if not (memory := _memory_bytes(host)):
        return
    shards = len(host.plan.shards)
    needed = host.config.hot_tail + _backlog_bytes(host)
    needed += shards * (shm_bytes_per_shard(host.config) + host.config.shm_limit)
    needed += (shards + 2) * _PROCESS_BYTES + (_KAFKA_BYTES if host.plan.kafka else 0)
    bound = "The cgroup allows" if memory == host.machine.cgroup.memory_bytes else "There is"
    found = f"{bound} {_size(memory)}. Allow the node {_size(needed)}."
    if memory >= needed:
        yield CheckResult("memory", Severity.OK, found)
        return
    yield CheckResult(
        "memory",
        Severity.CHANGE,
        found,
        "Page cache counts too, so live readers would go to the disk, and then shards be killed.",
        "Raise the limit (MemoryMax=), or lower shards, hot_tail or shm_limit.",
    )


def check_dirty_pages(host: Host) -> Iterator[CheckResult]:
    memory = host.machine.memory_bytes or 0
    background, limit = _threshold(host, "dirty_background"), _threshold(host, "dirty")
    if background is None or limit is None or not memory:
        yield CheckResult("dirty pages", Severity.NOTE, "The kernel's settings cannot be read.")
        return
    # The kernel begins to pause writers halfway between the two thresholds.
    least_limit = min(2 * _backlog_bytes(host), memory // 5) >> 20 << 20
    starts = f"Writeback starts at about {_size(background)}"
    if background > _MOST_BACKGROUND_BYTES:
        yield CheckResult(
            "dirty pages",
            Severity.CHANGE,
            f"{starts}.",
            "mq writes its own pages out early, but what other programs leave goes in one burst, "
            "and mq's syncs queue behind it.",
            f"Set vm.dirty_background_bytes to {_size(_BACKGROUND_BYTES)}.",
            (Write("proc/sys/vm/dirty_background_bytes", str(_BACKGROUND_BYTES)),),
        )
    if limit < least_limit:
        yield CheckResult(
            "dirty pages",
            Severity.CHANGE,
            f"Writers are stopped at about {_size(limit)}.",
            "The kernel would pause a shard's loop, reads included, before mq slows its producers.",
            f"Set vm.dirty_bytes to {_size(least_limit)}.",
            (Write("proc/sys/vm/dirty_bytes", str(least_limit)),),
        )
    elif background <= _MOST_BACKGROUND_BYTES:
        yield CheckResult(
            "dirty pages", Severity.OK, f"{starts}, and writers stop at {_size(limit)}."
        )


def check_open_files(host: Host) -> Iterator[CheckResult]:
    limits = re.search(r"Max open files\s+\d+\s+(\d+)", host.files.text("proc/self/limits"))
    if not limits:
        yield CheckResult("open files", Severity.NOTE, "The limit cannot be read.")
        return
    hard = int(limits[1])
    found = f"The hard limit is {hard:,}. The node raises its own limit to that."
    if hard >= _ENOUGH_FILES:
        yield CheckResult("open files", Severity.OK, found)
        return
    yield CheckResult(
        "open files",
        Severity.CHANGE,
        found,
        "The router needs one for each client's connection, and a shard one for each peer and "
        f"{StorageLimits().max_open_files} for segments.",
        f"Raise it to {_ENOUGH_FILES:,} or more where the node starts. deploy/mq.service does.",
    )


def _backlog_bytes(host: Host) -> int:
    return len(host.plan.shards) * StorageLimits().max_backlog_bytes


def _memory_bytes(host: Host) -> int | None:
    bounds = (host.machine.memory_bytes, host.machine.cgroup.memory_bytes)
    return min(filter(None, bounds), default=None)


def _threshold(host: Host, name: str) -> int | None:
    """A size overrides the ratio, which is of the memory that is free or cache: nearly all."""
    if size := host.files.number(f"proc/sys/vm/{name}_bytes"):
        return size
    percent = host.files.number(f"proc/sys/vm/{name}_ratio")
    return None if percent is None else (host.machine.memory_bytes or 0) * percent // 100


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >> 30 else f"{size >> 20} MiB"
