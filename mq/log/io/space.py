"""Free space: whether it is down to the reserve, and a way out when even that is gone."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from mq.log.errors import is_out_of_space
from mq.log.io.disk import Disk
from mq.log.io.limits import StorageLimits
from mq.log.io.threads import IoPool, IoThreads, JobResult

_BALLAST = "ballast"
_IDLE_CHECK_MS = 1000
_MAX_MARGIN_BYTES = 64 << 20
_SLICES = 16
_logger = logging.getLogger(__name__)

T = TypeVar("T")


class DiskSpace:
    """The loop counts what it writes, and at each tick an I/O thread checks what is really free.

    Retention writes a checkpoint before it frees anything. So that it can on a disk that something
    else has filled, a ballast file holds a little space for that alone.
    """

    def __init__(self, disk: Disk, threads: IoThreads, root: Path, limits: StorageLimits) -> None:
        self._disk = disk
        self._threads = threads
        self._root = root
        self.ballast = SpareFile(disk, root / _BALLAST, limits.ballast_bytes)
        self._reserve_bytes = limits.reserve_bytes
        self._free_bytes = disk.free_bytes(root)
        self._checked_ms = 0
        self._is_checking = False
        self._written_bytes = 0
        """Since the last check began."""

        self._writable_bytes = self._free_bytes - limits.reserve_bytes
        """The disk is full when that much is written. It is lower by a margin while the disk is
        full, so that space at the reserve does not flap."""

        self.full = self._writable_bytes <= 0

    @property
    def free_bytes(self) -> int:
        return max(self._free_bytes - self._written_bytes, 0)

    def note_written(self, size_bytes: int) -> None:
        self._written_bytes += size_bytes
        self.full = self._written_bytes >= self._writable_bytes

    def ran_out(self) -> None:
        """A write found no space."""
        self._free_bytes = self._writable_bytes = 0
        self.full = True

    def tick(self, now_ms: int) -> None:
        is_due = (
            self._written_bytes or self.full or abs(now_ms - self._checked_ms) >= _IDLE_CHECK_MS
        )
        if is_due and not self._is_checking:
            self._is_checking = True
            self._checked_ms = now_ms
            done = partial(self._checked, self._written_bytes)
            self._threads.submit(self._check, done, IoPool.UPKEEP)

    def _check(self) -> int:
        self.ballast.renew()
        return self._disk.free_bytes(self._root)

    def _checked(self, counted_bytes: int, finished: JobResult[int]) -> None:
        self._is_checking = False
        margin_bytes = min(self._reserve_bytes // 4, _MAX_MARGIN_BYTES) if self.full else 0
        try:
            self._free_bytes = finished.result()
            self._written_bytes -= counted_bytes
        except OSError as error:
            _logger.warning("Cannot check the free space of %s: %s", self._root, error)
        self._writable_bytes = self._free_bytes - self._reserve_bytes - margin_bytes
        self.full = self._written_bytes >= self._writable_bytes
        if not self.full:
            self._writable_bytes += margin_bytes


class SpareFile:
    """A file that holds disk space for the few writes that lead out of a full disk.

    It is given up a slice at a time, at the moment of need: whatever filled the disk may still be
    writing, and would take the rest. Its calls block. Threads and processes may share it.
    """

    def __init__(self, disk: Disk, path: Path, size_bytes: int) -> None:
        self._disk = disk
        self._path = path
        self._size_bytes = size_bytes

    def renew(self) -> None:
        """Make it whole, if there is ample room. Nothing depends on that succeeding."""
        with suppress(OSError):
            if 0 < 4 * self._size_bytes < self._disk.free_bytes(self._path.parent):
                with closing(self._disk.open(self._path, create=True)) as file:
                    if (size := file.size()) < self._size_bytes:
                        file.write(bytes(self._size_bytes - size), size)
                        file.sync()

    def give_slice(self) -> bool:
        """False if nothing is left."""
        with suppress(OSError), closing(self._disk.open(self._path)) as file:
            if size := file.size():
                file.truncate(max(size - self._size_bytes // _SLICES, 0))
                return True
        return False

    def give_all(self) -> None:
        with suppress(FileNotFoundError):
            self._disk.remove(self._path)

    def spend_on(self, job: Callable[[], T]) -> T:
        """Run a job that is safe to repeat, with as many slices as it takes."""
        while True:
            try:
                return job()
            except OSError as error:
                if not (is_out_of_space(error) and self.give_slice()):
                    raise
