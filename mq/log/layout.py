"""The names of a partition's folders and files."""

import re
from pathlib import Path

from mq.log.leader_epochs import EpochStart
from mq.protocol.metadata import PartitionId

CHECKPOINT = "checkpoint"
LABEL = "label"
SYNCED = "synced"
UNLISTED_GAPS = "gaps"
"""An empty file, in a log of format 1 whose offsets may jump anywhere."""

REPAIRED = "repaired"
"""An empty file, in a log from which a repair has dropped batches."""

LOST_JOURNAL = "lost-journal"
"""An empty file, in a log whose last batches may have been in a journal that is damaged."""

JOURNAL = "journal"
"""Beside the partitions' folders. Its files have one of the next three suffixes."""

JOURNAL_FILE = ".journal"
UNREPLAYED = ".unreplayed"
DAMAGED_JOURNAL = ".damaged"

BATCHES = ".log"
INDEX = ".index"
ABORTED = ".aborted"
GAPS = ".gaps"
PRODUCERS = ".producers"
SEGMENT_FILES = (BATCHES, INDEX, ABORTED, GAPS, PRODUCERS)

DRAFT = ".new"
FIRST_ASIDE = ".aside"
LATEST_ASIDE = ".aside-latest"
BEFORE_REPAIR = ".before-repair-"
"""With a number. No node opens or deletes such a folder."""

_FOLDER = re.compile(r"([0-9]+)-([0-9]+)(|\.new|\.aside|\.aside-latest)")
_SEGMENT_FILE = re.compile(
    r"([0-9]{20}(?:-[0-9]+)?)\.(?:log|index|aborted|gaps|producers)(?:\.new)?"
)
_TIMES_FILE = re.compile(r"([0-9]+)\.times")
_EPOCH_FILE = re.compile(r"([0-9]{20})\.epoch-([0-9]+)")


def partition_folder(root: Path, id: PartitionId, suffix: str = "") -> Path:
    return root / f"{id.topic_id}-{id.number}{suffix}"


def parse_folder(name: str) -> tuple[PartitionId, str] | None:
    """The partition and the suffix, if this is the name of a partition's folder."""
    match = _FOLDER.fullmatch(name)
    return (PartitionId(int(match[1]), int(match[2])), match[3]) if match else None


def segment_file(folder: Path, base_offset: int, suffix: str, generation: int = 0) -> Path:
    stem = f"{base_offset:020}-{generation}" if generation else f"{base_offset:020}"
    return folder / f"{stem}{suffix}"


def parse_segment_file(name: str) -> str | None:
    """The stem that a segment's files share, if this is the name of one."""
    match = _SEGMENT_FILE.fullmatch(name)
    return match[1] if match else None


def journal_file_name(random: bytes) -> str:
    return random.hex() + JOURNAL_FILE


def times_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.times"


def parse_times_file(name: str) -> int | None:
    match = _TIMES_FILE.fullmatch(name)
    return int(match[1]) if match else None


def epoch_file(folder: Path, start: EpochStart) -> Path:
    """An empty file whose name records the start of a leader epoch, until a checkpoint does.

    A batch's CRC does not cover its epoch, and a log that recovered with a wrong one could win an
    election against a longer log.
    """
    epoch, offset = start
    return folder / f"{offset:020}.epoch-{epoch}"


def parse_epoch_file(name: str) -> EpochStart | None:
    match = _EPOCH_FILE.fullmatch(name)
    return EpochStart(int(match[2]), int(match[1])) if match else None
