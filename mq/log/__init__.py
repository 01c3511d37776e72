"""One partition on disk, through one file interface that the simulator replaces.

`Storage` opens a shard's logs and `Log` is one of them. Everything is called on the shard's
loop unless it says otherwise; whatever waits for the device runs on `IoThreads`.
"""

from mq.log.append_times import AgeLookup
from mq.log.errors import SHORTAGES, LogDamaged, OutOfFiles, ReadStale, WouldBlock
from mq.log.io.disk import Disk, LocalDisk, replace_file
from mq.log.io.limits import StorageLimits
from mq.log.io.space import SpareFile
from mq.log.io.threads import IoPool, IoThreads, JobResult, LocalIoThreads
from mq.log.journal.replay import finish_replay, replay_journals
from mq.log.log import Log, LogListener
from mq.log.patching import MAX_PATCH_BYTES, Patcher, SegmentDamage, is_patchable
from mq.log.producer_state import ProducerState
from mq.log.reader import LogRead, ReadResult
from mq.log.retention import RetentionPreview
from mq.log.storage import Storage
from mq.log.tail import TailRead
from mq.log.timestamps import OffsetForTimeSearch, TimestampLookup

__all__ = [
    "MAX_PATCH_BYTES",
    "SHORTAGES",
    "AgeLookup",
    "Disk",
    "IoPool",
    "IoThreads",
    "JobResult",
    "LocalDisk",
    "LocalIoThreads",
    "Log",
    "LogDamaged",
    "LogListener",
    "LogRead",
    "OffsetForTimeSearch",
    "OutOfFiles",
    "Patcher",
    "ProducerState",
    "ReadResult",
    "ReadStale",
    "RetentionPreview",
    "SegmentDamage",
    "SpareFile",
    "Storage",
    "StorageLimits",
    "TailRead",
    "TimestampLookup",
    "WouldBlock",
    "finish_replay",
    "is_patchable",
    "replace_file",
    "replay_journals",
]
