"""Puts the batches that a stopped node's journals hold into their segment files.

An entry says which bytes belong at which place, so a replay can be repeated, and the order of
entries does not matter. It counts only if it has the tag in the log's checkpoint, which a log draws
anew when it is made, truncated or repaired, and only beyond that checkpoint's end. Afterwards the
log's recovery point is raised to where its entries end. So if one of them is damaged, and the
segment lacks those batches too, recovery reports that like any damage.
"""

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from mq.log import formats, layout
from mq.log.errors import LogDamaged
from mq.log.formats import Checkpoint, RecoveryPoint
from mq.log.io.disk import Disk, File, fill_around_errors, read_file, read_range, write_file
from mq.log.journal.frames import FrameReader, JournalEntry
from mq.protocol.errors import CorruptRecord, StorageFailed, UnsupportedVersion
from mq.protocol.metadata import PartitionId

_HEADER_BYTES = 512
_TAG = re.compile(rb'"journal_tag":([0-9]{18})')
_REPORTED = layout.DAMAGED_JOURNAL + layout.UNREPLAYED
"""The end of the name of a damaged file that stays. Every log has been marked once for it."""

_logger = logging.getLogger(__name__)

Map = Callable[[Callable[[Any], bool], Iterable[Any]], Iterable[bool]]


def replay_journals(disk: Disk, root: Path, each: Map = map) -> None:
    """Call before any shard starts on `root`. `each` may replay several logs side by side.

    A file that a log could not take stays, and that log tries again whenever it is opened.
    """
    paths = _journal_files(disk, root, layout.JOURNAL_FILE, layout.UNREPLAYED)
    for path in paths:
        entries, is_whole = _read(disk, path)
        if not (is_whole or path.name.endswith(_REPORTED)):
            _mark_every_log(disk, root, path)
        bare = path.with_name(path.name.partition(".")[0])
        if not all([*each(partial(_try_replay, disk, root), entries.items())]):
            if (kept := bare.with_suffix(layout.UNREPLAYED if is_whole else _REPORTED)) != path:
                disk.rename(path, kept)
        elif is_whole:
            disk.remove(path)
        else:
            disk.rename(path, bare.with_suffix(layout.DAMAGED_JOURNAL))
    if paths:
        disk.sync_folder(root / layout.JOURNAL)


def finish_replay(disk: Disk, root: Path, id: PartitionId) -> None:
    """Call before opening a log. Raises what `replay_journals` met, if that still happens."""
    for path in _journal_files(disk, root, layout.UNREPLAYED):
        entries, is_whole = _read(disk, path)
        if not (is_whole or path.name.endswith(_REPORTED)):
            raise StorageFailed(f"{path} is damaged. Check the disk, and restart the node.")
        _replay(disk, layout.partition_folder(root, id), entries.get(id, []))


def _journal_files(disk: Disk, root: Path, *suffixes: str) -> list[Path]:
    """The oldest first, which matters only to a log without a checkpoint."""

    def modified_ms(path: Path) -> int:
        with closing(disk.open(path)) as file:
            return file.modified_ms() or 0

    folder = root / layout.JOURNAL
    names = disk.names(folder) if disk.exists(folder) else []
    return sorted((folder / name for name in names if name.endswith(suffixes)), key=modified_ms)


def _read(disk: Disk, path: Path) -> tuple[dict[PartitionId, list[JournalEntry]], bool]:
    """A file's entries, and whether those are all that it had."""
    entries: dict[PartitionId, list[JournalEntry]] = {}
    with closing(disk.open(path)) as file:
        contents, is_readable = _read_despite_errors(file)
    header = bytes(contents[:_HEADER_BYTES]).rstrip(b"\0")
    if not header and not any(contents):  # It was being made.
        return entries, is_readable
    try:
        lap = formats.JOURNAL.decode(header).lap
    except CorruptRecord:
        lap = None
    except UnsupportedVersion as error:
        raise UnsupportedVersion(f"{path}: {error}") from None
    reader = FrameReader(contents, lap)
    for entry in reader:
        entries.setdefault(PartitionId(entry.topic_id, entry.partition), []).append(entry)
    return entries, is_readable and not reader.lost_entries


def _read_despite_errors(file: File) -> tuple[memoryview, bool]:
    """With zeros for the pages that the device cannot read, and whether there are none."""
    with suppress(OSError):
        return read_range(file, 0, file.size()), True
    return fill_around_errors(file, memoryview(bytearray(file.size())), 0), False


def _mark_every_log(disk: Disk, root: Path, damaged: Path) -> None:
    _logger.error("%s is damaged, so any partition may have lost its last records.", damaged)
    for id, suffix in filter(None, map(layout.parse_folder, disk.names(root))):
        if not suffix:
            folder = layout.partition_folder(root, id)
            write_file(disk, folder / layout.LOST_JOURNAL, b"")
            disk.sync_folder(folder)


def _try_replay(disk: Disk, root: Path, log: tuple[PartitionId, list[JournalEntry]]) -> bool:
    id, entries = log
    try:
        _replay(disk, layout.partition_folder(root, id), entries)
    except (OSError, UnsupportedVersion):
        return False
    return True


def _replay(disk: Disk, folder: Path, entries: list[JournalEntry]) -> None:
    if not (entries and disk.exists(folder)):
        return
    try:
        checkpoint = formats.CHECKPOINT.load(disk, folder / layout.CHECKPOINT)
    except LogDamaged:
        _replay_for_repair(disk, folder, entries)
        return
    saved_offset = checkpoint.segments[-1].next_offset
    entries = [
        entry
        for entry in entries
        if entry.tag == checkpoint.journal_tag and entry.next_offset > saved_offset
    ]
    if not entries:
        return
    for base_offset in sorted({entry.segment_offset for entry in entries}):
        path = _segment_file(folder, checkpoint, base_offset)
        if disk.exists(path):  # It was synced before its first entry, so recovery will miss it.
            with closing(disk.open(path)) as file:
                _write(file, [entry for entry in entries if entry.segment_offset == base_offset])
    last = max(entries, key=lambda entry: entry.next_offset)
    known = formats.read_recovery_point(disk, folder)
    point = RecoveryPoint(last.next_offset, last.segment_offset, last.position + len(last.batches))
    if synced_file := formats.open_synced_file(disk, folder):
        furthest = known if known and known.offset > point.offset else point
        formats.write_recovery_point(synced_file, furthest, sync=True)
        disk.sync_folder(folder)


def _write(file: File, entries: list[JournalEntry]) -> None:
    """A damaged entry overwrites nothing, since the segment may have its batches whole."""
    size = file.size()
    for entry in entries:
        skipped = 0 if entry.is_sound else max(size - entry.position, 0)
        if skipped < len(entry.batches):
            file.write(entry.batches[skipped:], entry.position + skipped)
    file.sync()


def _replay_for_repair(disk: Disk, folder: Path, entries: list[JournalEntry]) -> None:
    """For a log whose checkpoint is damaged. What is left of that may still show the tag."""
    tag = _legible_tag(disk, folder / layout.CHECKPOINT)
    for base_offset in sorted({entry.segment_offset for entry in entries}):
        path = layout.segment_file(folder, base_offset, layout.BATCHES)
        own = [entry for entry in entries if entry.segment_offset == base_offset]
        if disk.exists(path):
            with closing(disk.open(path)) as file:
                if tag:
                    _write(file, [entry for entry in own if _resembles(entry.tag, tag)])
                else:
                    _extend(file, own)


def _legible_tag(disk: Disk, checkpoint: Path) -> bytes | None:
    found = _TAG.search(read_file(disk, checkpoint)) if disk.exists(checkpoint) else None
    return found[1] if found else None


def _resembles(tag: int, digits: bytes) -> bool:
    """The damage may be in the digits themselves. Two random tags share few."""
    return sum(map(int.__eq__, b"%d" % tag, digits)) > len(digits) * 2 // 3


def _extend(file: File, entries: list[JournalEntry]) -> None:
    """Without a tag, only add what goes on exactly where the file ends."""
    for entry in entries:
        held = file.size() - entry.position
        goes_on = 0 <= held < len(entry.batches)
        if goes_on and read_range(file, entry.position, held) == entry.batches[:held]:
            file.write(entry.batches[held:], entry.position + held)
    file.sync()


def _segment_file(folder: Path, checkpoint: Checkpoint, base_offset: int) -> Path:
    last = checkpoint.segments[-1]
    generation = last.generation if last.base_offset == base_offset else 0
    return layout.segment_file(folder, base_offset, layout.BATCHES, generation)
