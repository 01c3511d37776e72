"""What the logs of one shard share: the disk, the I/O threads, the caches and the limits."""

from pathlib import Path
from typing import TYPE_CHECKING

from mq.log.clock import WallClock
from mq.log.errors import SHORTAGES
from mq.log.io.caches import IndexCache, OpenFiles, TailMemory
from mq.log.io.disk import Disk
from mq.log.io.limits import StorageLimits
from mq.log.io.space import DiskSpace
from mq.log.io.threads import FolderJobs, IoPool, IoThreads, LoopSemaphore
from mq.log.io.timers import WallClockTimers
from mq.log.io.trash import Trash
from mq.log.io.write_behind import WriteBehind
from mq.log.journal.writer import Journal
from mq.log.segment import Segment
from mq.protocol.errors import DiskFull, Error
from mq.protocol.metadata import PartitionId

if TYPE_CHECKING:
    from mq.log.log import Log


class IoContext:
    """It belongs to the loop. I/O threads use only `disk`, `clock`, `trash` and the ballast."""

    def __init__(self, disk: Disk, threads: IoThreads, root: Path, limits: StorageLimits) -> None:
        assert limits.max_open_files > 0
        self.disk = disk
        self.threads = threads
        self.limits = limits
        self.files = OpenFiles(threads, limits)
        self.indexes = IndexCache(limits.index_cache_bytes)
        self.write_behind = WriteBehind(disk, threads, limits)
        self.space = DiskSpace(disk, threads, root, limits)
        self.journal = Journal(disk, threads, root, limits, self.space)
        self.tails = TailMemory(limits.tails_bytes)
        self.appended: list[Log] = []
        """The logs that have gained batches in this turn."""

        self.trash = Trash(disk, threads, root)
        self.clock = WallClock()
        self.timers = WallClockTimers()
        self.folder_jobs = FolderJobs(threads)
        self.sync_slots = LoopSemaphore(4 * IoPool.SYNC.threads)
        self.checkpoint_slots = LoopSemaphore(IoPool.CHECKPOINT.threads)
        self.compaction_slots = LoopSemaphore(IoPool.COMPACTION.threads)
        self.behind_on_checkpoints: set[PartitionId] = set()
        """The logs that roll faster than their segments are synced."""

    def note_shortage(self, error: Error) -> bool:
        """Whether the error is one of `SHORTAGES`, which harm no log."""
        if isinstance(error, DiskFull):
            self.space.ran_out()
        elif isinstance(error, SHORTAGES):
            self.files.ran_out()
        return isinstance(error, SHORTAGES)

    def retire(self, segments: list[Segment]) -> None:
        """Let go of segments whose files are about to change."""
        for segment in segments:
            segment.stale = True
            self.files.close(segment)
            self.indexes.forget(segment)
