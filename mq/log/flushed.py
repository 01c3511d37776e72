"""The note of how far a log is synced, for the syncs that write no checkpoint.

It is overwritten in place after a sync, and never synced itself. So it may be old, torn or missing,
and each of those only understates. A cut removes it durably before the log grows again.
"""

from contextlib import closing, suppress
from pathlib import Path

from mq.log import formats, layout
from mq.log.disk import Disk, read_file
from mq.log.formats import Checkpoint, SyncedPoint
from mq.log.segment import Segment
from mq.protocol.errors import CorruptRecord

_PADDED_BYTES = 256
"""Every note covers the one before, and lies within one sector."""


def end_of(segment: Segment) -> SyncedPoint:
    return SyncedPoint(segment.next_offset, segment.base_offset, segment.size_bytes)


def note(disk: Disk, folder: Path, point: SyncedPoint) -> None:
    """Does not wait for the device. If it fails, the next checkpoint says the same."""
    with suppress(OSError), closing(disk.open(folder / layout.SYNCED, create=True)) as file:
        file.write(formats.SYNCED.encode(point).ljust(_PADDED_BYTES, b"\0"), 0)


def beyond(disk: Disk, folder: Path, checkpoint: Checkpoint) -> SyncedPoint | None:
    """The noted point, if it is further than the checkpoint's."""
    if not checkpoint.cutting:
        with suppress(FileNotFoundError, CorruptRecord):
            point = formats.SYNCED.decode(read_file(disk, folder / layout.SYNCED).rstrip(b"\0"))
            if point.offset > checkpoint.segments[-1].next_offset:
                return point
    return None
