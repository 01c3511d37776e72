"""The note of how far a log is synced, for the syncs that write no checkpoint.

It is overwritten in place after a sync. It may be old, torn or missing, and each of those only
understates. A cut removes it durably before the log grows again.
"""

from contextlib import closing, suppress
from pathlib import Path

from mq.log import formats, layout
from mq.log.errors import is_out_of_files
from mq.log.formats import Checkpoint, RecoveryPoint
from mq.log.io.disk import Disk, File, read_file
from mq.log.segment import Segment
from mq.protocol.errors import CorruptRecord
from mq.protocol.metadata import ReplicaLabel

_PADDED_BYTES = 256
"""Every note covers the one before, and lies within one sector."""


def end_of(segment: Segment) -> RecoveryPoint:
    return RecoveryPoint(segment.next_offset, segment.base_offset, segment.size_bytes)


def must_be_synced(label: ReplicaLabel) -> bool:
    """Whether an acknowledgement waits for the note, since no other replica need have the records.

    It costs a second sync. Without it, a device that zeroes or drops what it had synced just before
    a power cut would pass for one that had not synced it yet.
    """
    return label.min_isr == 1 and label.topic.config.flush_messages == 1


def open_note(disk: Disk, folder: Path) -> File | None:
    """A log does without, on a full disk for one: its next checkpoint says the same.

    Raises only for lack of a descriptor, which is worth waiting for.
    """
    try:
        return disk.open(folder / layout.SYNCED, create=True)
    except OSError as error:
        if is_out_of_files(error):
            raise
        return None


def write(note: File, point: RecoveryPoint, *, sync: bool) -> None:
    """Closes the file. Only a failed sync is an error."""
    with closing(note):
        with suppress(OSError):
            note.write(formats.SYNCED.encode(point).ljust(_PADDED_BYTES, b"\0"), 0)
        if sync:
            note.sync()


def read(disk: Disk, folder: Path) -> RecoveryPoint | None:
    with suppress(FileNotFoundError, CorruptRecord):
        return formats.SYNCED.decode(read_file(disk, folder / layout.SYNCED).rstrip(b"\0"))
    return None


def beyond(disk: Disk, folder: Path, checkpoint: Checkpoint) -> RecoveryPoint | None:
    """The noted point, if it is further than the checkpoint's."""
    point = None if checkpoint.cutting else read(disk, folder)
    return point if point and point.offset > checkpoint.segments[-1].next_offset else None
