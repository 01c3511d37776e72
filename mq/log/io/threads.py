"""Helper threads: work leaves the loop on a lane, and its outcome comes back to the loop."""

import os
import select
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Protocol, TypeVar

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class IoPool(Enum):
    """Each lane has its own threads, so that slow work delays only its own kind."""

    READ = auto()
    SYNC = auto()
    CHECKPOINT = auto()
    WRITE_BEHIND = auto()
    DEVICE_FLUSH = auto()
    RECOVERY = auto()
    COMPACTION = auto()
    ERASE = auto()
    UPKEEP = auto()

    @property
    def threads(self) -> int:
        """How many of the lane's jobs run at once. They start in the order submitted."""
        return 4 if self in (IoPool.READ, IoPool.SYNC, IoPool.CHECKPOINT, IoPool.RECOVERY) else 1


class JobResult(Protocol[T_co]):
    def result(self) -> T_co:
        """Return what the job returned, or raise what it raised."""


class IoThreads(Protocol):
    def submit(
        self,
        job: Callable[[], T],
        done: Callable[[JobResult[T]], object],
        pool: IoPool = IoPool.READ,
    ) -> None:
        """Run `job` off the loop, and later `done` on it."""

    def drain(self) -> None:
        """Block, running callbacks, until no job is left."""


class LocalIoThreads:
    """Poll `fileno()`, and call `run_callbacks()` when it is readable."""

    def __init__(self) -> None:
        # A thread starts on its creator's CPUs, and the loop may be pinned to one by then.
        cpus = os.sched_getaffinity(0)
        self._pools = {
            pool: ThreadPoolExecutor(
                pool.threads, f"mq-{pool.name.lower()}", _enter_thread, (pool, cpus)
            )
            for pool in IoPool
        }
        self._eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._finished: deque[Callable[[], object]] = deque()
        self._pending = 0

    def fileno(self) -> int:
        return self._eventfd

    def submit(
        self,
        job: Callable[[], T],
        done: Callable[[JobResult[T]], object],
        pool: IoPool = IoPool.READ,
    ) -> None:
        def report(future: Future[T]) -> None:
            self._finished.append(partial(done, future))
            os.eventfd_write(self._eventfd, 1)

        self._pending += 1
        self._pools[pool].submit(job).add_done_callback(report)

    def run_callbacks(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._eventfd)
        for _ in range(len(self._finished)):
            self._pending -= 1
            self._finished.popleft()()

    def drain(self) -> None:
        poller = select.poll()
        poller.register(self._eventfd, select.POLLIN)
        self.run_callbacks()
        while self._pending:
            poller.poll()
            self.run_callbacks()

    def close(self) -> None:
        """Wait for the jobs that have started, and drop the rest and all callbacks."""
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
        os.close(self._eventfd)


def _enter_thread(pool: IoPool, cpus: set[int]) -> None:
    with suppress(OSError):  # A cpuset has taken them all away since.
        os.sched_setaffinity(0, cpus)
    # Work that no client waits for does not preempt a loop when it wakes.
    if pool not in (IoPool.READ, IoPool.SYNC):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
