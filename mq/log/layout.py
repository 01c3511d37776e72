"""The names of a partition's folders and files."""

import re
from pathlib import Path

from mq.protocol.metadata import PartitionId

CHECKPOINT = "checkpoint"
LABEL = "label"
GAPS = "gaps"
"""An empty file. Without it, a jump in offsets is damage."""

BATCHES = ".log"
INDEX = ".index"
PRODUCERS = ".producers"

DRAFT = ".new"
FIRST_ASIDE = ".aside"
LATEST_ASIDE = ".aside-latest"

_FOLDER = re.compile(r"([0-9]+)-([0-9]+)(|\.new|\.aside|\.aside-latest)")
_SEGMENT_FILE = re.compile(r"([0-9]{20})\.(?:log|index|producers)(?:\.new)?")


def partition_folder(root: Path, id: PartitionId, suffix: str = "") -> Path:
    return root / f"{id.topic_id}-{id.number}{suffix}"


def parse_folder(name: str) -> tuple[PartitionId, str] | None:
    """The partition and the suffix, if this is the name of a partition's folder."""
    match = _FOLDER.fullmatch(name)
    return (PartitionId(int(match[1]), int(match[2])), match[3]) if match else None


def segment_file(folder: Path, base_offset: int, suffix: str) -> Path:
    return folder / f"{base_offset:020}{suffix}"


def parse_segment_file(name: str) -> int | None:
    """The base offset, if this is the name of one of a segment's files."""
    match = _SEGMENT_FILE.fullmatch(name)
    return int(match[1]) if match else None
