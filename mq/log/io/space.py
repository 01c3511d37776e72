"""Free space: whether it is down to the reserve, and a way out when even that is gone."""

import logging
from functools import partial
from pathlib import Path

from mq.log.io.disk import Disk
from mq.log.io.limits import StorageLimits
from mq.log.io.spare import SpareFile
from mq.log.io.threads import IoPool, IoThreads, JobResult

_BALLAST = "ballast"
_IDLE_CHECK_MS = 1000
_MAX_MARGIN_BYTES = 64 << 20
_logger = logging.getLogger(__name__)


class DiskSpace:
    """Retention writes a checkpoint before it frees anything. So that it can on a disk that
    something else has filled, a ballast file holds a little space for that alone."""

    def __init__(self, disk: Disk, threads: IoThreads, root: Path, limits: StorageLimits) -> None:
        self._disk = disk
        self._threads = threads
        self._root = root
        self.ballast = SpareFile(disk, root / _BALLAST, limits.ballast_bytes)
        self._reserve_bytes = limits.reserve_bytes
        self._full_at_bytes = limits.reserve_bytes
        """Higher by a margin while it is full, so that space at the reserve does not flap."""

        self._free_bytes = disk.free_bytes(root)
        self._checked_ms = 0
        self._is_checking = False
        self.written_bytes = 0
        """Since the last look began."""

    @property
    def free_bytes(self) -> int:
        return max(self._free_bytes - self.written_bytes, 0)

    @property
    def full(self) -> bool:
        return self._free_bytes - self.written_bytes <= self._full_at_bytes

    @property
    def half_of_reserve_left(self) -> bool:
        return self.free_bytes > self._reserve_bytes // 2

    def ran_out(self) -> None:
        """A write found no space."""
        self._free_bytes = 0

    def tick(self, now_ms: int) -> None:
        is_due = self.written_bytes or self.full or abs(now_ms - self._checked_ms) >= _IDLE_CHECK_MS
        if is_due and not self._is_checking:
            self._is_checking = True
            self._checked_ms = now_ms
            self._threads.submit(
                self._check, partial(self._checked, self.written_bytes), IoPool.UPKEEP
            )

    def _check(self) -> int:
        self.ballast.renew()
        return self._disk.free_bytes(self._root)

    def _checked(self, counted_bytes: int, finished: JobResult[int]) -> None:
        self._is_checking = False
        margin_bytes = min(self._reserve_bytes // 4, _MAX_MARGIN_BYTES) if self.full else 0
        try:
            self._free_bytes = finished.result()
            self.written_bytes -= counted_bytes
        except OSError as error:
            _logger.warning("Cannot check the free space of %s: %s", self._root, error)
        self._full_at_bytes = self._reserve_bytes + margin_bytes
        if not self.full:
            self._full_at_bytes = self._reserve_bytes
