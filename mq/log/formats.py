"""The small files of a log. Each is a line, `mq KIND VERSION CRC`, and then JSON."""

import re
import secrets
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from mq.log import layout
from mq.log.append_times import SavedTimes
from mq.log.compaction.progress import CleanerProgress
from mq.log.errors import LogDamaged, is_out_of_files
from mq.log.io.disk import Disk, File, read_file
from mq.log.leader_epochs import LeaderEpochCache
from mq.log.producer_state import CompletedTransaction, ProducerStates
from mq.protocol.errors import CorruptRecord, UnsupportedVersion
from mq.protocol.metadata import ReplicaLabel

T = TypeVar("T")

VERSION = 2
"""The checkpoint's version also stands for the segments and indexes that it describes."""

_SYNCED_BYTES = 256
"""The file `synced` is padded to this, so that each write covers the last, within one sector."""

_FIRST_LINE = re.compile(rb"(mq ([a-z]+) ([0-9]{1,9}) )([0-9a-f]{8})\n")


class AbortedSummary(Struct, frozen=True):
    entries: int
    crc: int
    first_offset: int
    """No transaction that the segment aborts began before this."""


class SegmentSummary(Struct, frozen=True, omit_defaults=True):
    base_offset: int
    next_offset: int
    size_bytes: int
    largest_batch_bytes: int
    max_timestamp: int
    first_append_ms: int | None
    last_append_ms: int | None
    index_entries: int
    index_crc: int
    has_snapshot: bool
    generation: int = 0
    """Rises each time compaction replaces the segment, and is part of its files' names."""

    aborted: AbortedSummary | None = None
    gap_entries: int = 0
    gap_crc: int = 0


class Checkpoint(Struct, frozen=True):
    """A log as of a sync, up to where the last segment listed here ends."""

    segments: tuple[SegmentSummary, ...]
    high_watermark: int
    epochs: LeaderEpochCache
    producers: ProducerStates
    cleaning: CleanerProgress = CleanerProgress()
    ending: tuple[CompletedTransaction, ...] = ()
    """The transactions whose markers the high watermark may not have passed."""

    deleted_below: int = 0
    """The records below this were deleted on request, though the first segments may hold some."""

    cutting: bool = False
    """A truncation is under way: what follows the last segment's end must not be recovered."""

    times: SavedTimes = SavedTimes()
    expired_below: int = 0
    journal_tag: int = 0
    """Only the journal's entries with this tag are of this log as it now is."""


def new_journal_tag() -> int:
    return 10**17 + secrets.randbelow(9 * 10**17)


class JournalHeader(Struct, frozen=True):
    lap: int
    """How many times the file has been begun. Frames of other laps do not count."""


class RecoveryPoint(Struct, frozen=True):
    """Every batch below `offset` is synced. That is so many bytes into the segment of that base.

    A sync that writes no checkpoint overwrites the file `synced` with this. That file may be old,
    torn or missing, and each of those only understates. A truncation removes it durably before the
    log grows again.
    """

    offset: int
    base_offset: int
    size_bytes: int


class Origin(Struct, frozen=True):
    """What a log knows of the batches before its start."""

    offset: int
    epochs: LeaderEpochCache
    producers: ProducerStates


@dataclass(frozen=True)
class Format(Generic[T]):
    kind: str
    decoder: msgspec.json.Decoder[T]

    def encode(self, value: T) -> bytes:
        title = f"mq {self.kind} {VERSION} ".encode()
        body = msgspec.json.encode(value) + b"\n"
        return b"%b%08x\n%b" % (title, zlib.crc32(body, zlib.crc32(title)), body)

    def decode(self, data: bytes) -> T:
        # The CRC covers the version, so that a flipped bit is not taken for a later release.
        line = _FIRST_LINE.match(data)
        if not line or int(line[4], 16) != zlib.crc32(data[line.end() :], zlib.crc32(line[1])):
            raise CorruptRecord(f"the {self.kind} fails its checksum")
        if line[2].decode() != self.kind:
            raise CorruptRecord(f"it is marked {line[2].decode()}, not {self.kind}")
        if not 1 <= int(line[3]) <= VERSION:
            raise UnsupportedVersion(
                f"A log's {self.kind} has format version {int(line[3])}, and this release of mq "
                f"reads 1 to {VERSION}. Run the release that wrote it."
            )
        try:
            return self.decoder.decode(data[line.end() :])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CorruptRecord(f"the {self.kind} is malformed ({error})") from None

    def load(self, disk: Disk, path: Path) -> T:
        try:
            return self.decode(read_file(disk, path))
        except FileNotFoundError:
            raise LogDamaged.at(path, "the file is missing") from None
        except CorruptRecord as error:
            raise LogDamaged.at(path, str(error)) from None
        except UnsupportedVersion as error:
            raise UnsupportedVersion(f"{path}: {error}") from None


CHECKPOINT = Format("checkpoint", msgspec.json.Decoder(Checkpoint))
JOURNAL = Format("journal", msgspec.json.Decoder(JournalHeader))
LABEL = Format("label", msgspec.json.Decoder(ReplicaLabel))
ORIGIN = Format("origin", msgspec.json.Decoder(Origin))
SYNCED = Format("synced", msgspec.json.Decoder(RecoveryPoint))
SNAPSHOT: Format[ProducerStates] = Format("snapshot", msgspec.json.Decoder(ProducerStates))


def must_sync_recovery_point(label: ReplicaLabel) -> bool:
    """Whether a sync of segments includes the file `synced`, as no other replica need have them.

    It costs a second sync. Without it, a device that zeroes or drops what it had synced just before
    a power cut would pass for one that had not synced it yet.
    """
    return label.min_isr == 1 and label.topic.config.flush_messages == 1


def open_synced_file(disk: Disk, folder: Path) -> File | None:
    """`None` if it cannot be opened, as on a full disk. The next checkpoint will say the same.

    Raises only for lack of a descriptor, which is worth waiting for.
    """
    try:
        return disk.open(folder / layout.SYNCED, create=True)
    except OSError as error:
        if is_out_of_files(error):
            raise
        return None


def write_recovery_point(synced_file: File, point: RecoveryPoint, *, sync: bool) -> None:
    """Closes the file. Only a failed sync is an error."""
    with closing(synced_file):
        with suppress(OSError):
            synced_file.write(SYNCED.encode(point).ljust(_SYNCED_BYTES, b"\0"), 0)
        if sync:
            synced_file.sync()


def read_recovery_point(disk: Disk, folder: Path) -> RecoveryPoint | None:
    with suppress(FileNotFoundError, CorruptRecord):
        return SYNCED.decode(read_file(disk, folder / layout.SYNCED).rstrip(b"\0"))
    return None


def recovery_point_beyond(disk: Disk, folder: Path, checkpoint: Checkpoint) -> RecoveryPoint | None:
    """The one in the file `synced`, if it is further than the checkpoint's."""
    point = None if checkpoint.cutting else read_recovery_point(disk, folder)
    return point if point and point.offset > checkpoint.segments[-1].next_offset else None
