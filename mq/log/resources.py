"""What the logs of one shard share."""

from pathlib import Path

from mq.log.caches import LoadedIndexes, OpenFiles
from mq.log.clock import WallClock
from mq.log.disk import Disk
from mq.log.errors import SHORTAGES
from mq.log.limits import StorageLimits
from mq.log.scheduling import Alarms, Chores, Gate
from mq.log.segment import Segment
from mq.log.space import Space
from mq.log.trash import Trash
from mq.log.workers import Lane, Workers
from mq.log.write_behind import WriteBehind
from mq.protocol.errors import DiskFull, Error
from mq.protocol.metadata import PartitionId


class Resources:
    def __init__(self, disk: Disk, workers: Workers, root: Path, limits: StorageLimits) -> None:
        assert limits.max_open_files > 0
        self.disk = disk
        self.workers = workers
        self.limits = limits
        self.files = OpenFiles(workers, limits)
        self.indexes = LoadedIndexes(limits.index_cache_bytes)
        self.write_behind = WriteBehind(disk, workers, limits)
        self.space = Space(disk, workers, root, limits)
        self.trash = Trash(disk, workers, root)
        self.clock = WallClock()
        self.alarms = Alarms()
        self.chores = Chores(workers)
        self.sync_gate = Gate(4 * Lane.SYNC.threads)
        self.checkpoint_gate = Gate(Lane.CHECKPOINT.threads)
        self.compaction_gate = Gate(Lane.COMPACTION.threads)
        self.outrunning: set[PartitionId] = set()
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
