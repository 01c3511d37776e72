"""The I/O threads. The loop submits a job to a pool, and its result comes back to the loop.

`FolderJobs` and `LoopSemaphore` decide on the loop when a log's job may be submitted.
"""

import os
import select
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from threading import Thread
from typing import Protocol, TypeVar

from mq.log.io.disk import File, LocalFile
from mq.log.io.synced_writer import SyncedWriter
from mq.protocol.metadata import PartitionId

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class IoPool(Enum):
    """Each pool has its own threads, so that slow work delays only its own kind."""

    READ = auto()
    SYNC = auto()
    JOURNAL = auto()
    CHECKPOINT = auto()
    WRITE_BEHIND = auto()
    DEVICE_FLUSH = auto()
    RECOVERY = auto()
    COMPACTION = auto()
    ERASE = auto()
    UPKEEP = auto()

    @property
    def threads(self) -> int:
        """How many of the pool's jobs run at once. They start in the order submitted."""
        return 4 if self in (IoPool.READ, IoPool.SYNC, IoPool.CHECKPOINT, IoPool.RECOVERY) else 1


class JobResult(Protocol[T_co]):
    def result(self) -> T_co:
        """Return what the job returned, or raise what it raised."""


JobDone = Callable[[JobResult[T]], object]
WriteDone = Callable[[OSError | None], object]


class IoThreads(Protocol):
    """Only the loop calls it. The simulator has one that runs jobs in a seeded order."""

    def submit(self, job: Callable[[], T], done: JobDone[T], pool: IoPool = IoPool.READ) -> None:
        """Run `job` off the loop, and later `done` on it."""

    def write_synced(self, file: File, data: memoryview, position: int, done: WriteDone) -> None:
        """Write durably to a file from `Disk.create_synced`. One such write runs at a time."""

    def drain(self) -> None:
        """Block, running callbacks, until no job is left."""


class LocalIoThreads:
    """The threads fill a queue of finished jobs, and the loop drains it: it polls `fileno()`, and
    calls `run_callbacks()` when that is readable."""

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
        self._writer = SyncedWriter(self._eventfd)
        self._write_done: WriteDone = lambda _: None
        self._writer_thread = Thread(target=self._writer.serve, name="mq-journal", daemon=True)
        self._writer_thread.start()

    def fileno(self) -> int:
        return self._eventfd

    def submit(self, job: Callable[[], T], done: JobDone[T], pool: IoPool = IoPool.READ) -> None:
        def report(future: Future[T]) -> None:
            self._finished.append(partial(done, future))
            os.eventfd_write(self._eventfd, 1)

        self._pending += 1
        self._pools[pool].submit(job).add_done_callback(report)

    def write_synced(self, file: File, data: memoryview, position: int, done: WriteDone) -> None:
        assert isinstance(file, LocalFile)
        self._pending += 1
        self._write_done = done
        self._writer.start(file.fileno(), data, position)

    def run_callbacks(self) -> None:
        try:  # noqa: SIM105, since this runs for every write and `suppress` is slow
            os.eventfd_read(self._eventfd)
        except BlockingIOError:
            pass
        if (code := self._writer.take_result()) is not None:
            self._pending -= 1
            self._write_done(OSError(code, os.strerror(code)) if code else None)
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
        self._writer.stop()
        self._writer_thread.join()
        os.close(self._eventfd)


class FolderJobs:
    """The jobs that change a partition's folder. Each partition's run one by one, in order."""

    def __init__(self, threads: IoThreads) -> None:
        self._threads = threads
        self._queues: dict[PartitionId, deque[Callable[[], None]]] = {}

    def add(self, id: PartitionId, job: Callable[[], T], done: JobDone[T], pool: IoPool) -> None:
        queue = self._queues.setdefault(id, deque())

        def finish(finished: JobResult[T]) -> None:
            done(finished)
            queue.popleft()
            if queue:
                queue[0]()
            else:
                del self._queues[id]

        queue.append(lambda: self._threads.submit(job, finish, pool))
        if len(queue) == 1:
            queue[0]()


class LoopSemaphore:
    """Lets a few logs in at a time, so that those waiting hold no files and fill no pool."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._waiting: deque[Callable[[], bool]] = deque()

    def acquire(self, start: Callable[[], bool]) -> None:
        """Call `start` when a slot is free. If it returns true, it must `release` later."""
        self._waiting.append(start)
        self._admit()

    def release(self) -> None:
        self._free += 1
        self._admit()

    def _admit(self) -> None:
        while self._free and self._waiting:
            self._free -= 1
            if not self._waiting.popleft()():
                self._free += 1


def _enter_thread(pool: IoPool, cpus: set[int]) -> None:
    with suppress(OSError):  # A cpuset has taken them all away since.
        os.sched_setaffinity(0, cpus)
    # Work that no client waits for does not preempt a loop when it wakes.
    if pool not in (IoPool.READ, IoPool.SYNC):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
