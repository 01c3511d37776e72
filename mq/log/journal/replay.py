"""Puts the batches that a stopped node's journals hold into their segment files.

An entry says which bytes belong at which place, so a replay can be repeated, and the order of
entries does not matter. It counts only if it has the tag in the log's checkpoint, which a log draws
anew when it is made, truncated or repaired, and only beyond that checkpoint's end. Afterwards the
log's recovery point is raised to where its entries end. So if one of them is damaged, and the
segment lacks those batches too, recovery reports that like any damage.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from mq.log import formats, layout
from mq.log.errors import LogDamaged
from mq.log.formats import Checkpoint, RecoveryPoint
from mq.log.io.disk import Disk, File, read_range, write_file
from mq.log.journal.frames import FrameReader, JournalEntry
from mq.protocol.errors import CorruptRecord, UnsupportedVersion
from mq.protocol.metadata import PartitionId

_HEADER_BYTES = 512

_logger = logging.getLogger(__name__)

Map = Callable[[Callable[[Any], bool], Iterable[Any]], Iterable[bool]]


def replay_journals(disk: Disk, root: Path, each: Map = map) -> None:
    """Call before any shard starts on `root`. `each` may replay several logs side by side.

    A file that a log could not take stays, and that log tries again whenever it is opened.
    """
    paths = _journal_files(disk, root, layout.JOURNAL_FILE, layout.UNREPLAYED)
    for path in paths:
        entries, is_whole = _read(disk, path)
        if not is_whole:
            _logger.error("%s is damaged, so any partition may have lost its last records.", path)
            for id, suffix in filter(None, map(layout.parse_folder, disk.names(root))):
                if not suffix:
                    _mark_lost_journal(disk, layout.partition_folder(root, id))
        if not all([*each(partial(_try_replay, disk, root), entries.items())]):
            disk.rename(path, path.with_suffix(layout.UNREPLAYED))
        elif is_whole:
            disk.remove(path)
        else:
            disk.rename(path, path.with_suffix(layout.DAMAGED_JOURNAL))
    if paths:
        disk.sync_folder(root / layout.JOURNAL)


def finish_replay(disk: Disk, root: Path, id: PartitionId) -> None:
    """Call before opening a log. Raises what `replay_journals` met, if that still happens."""
    for path in _journal_files(disk, root, layout.UNREPLAYED):
        entries, _ = _read(disk, path)
        _replay(disk, layout.partition_folder(root, id), entries.get(id, []))


def _journal_files(disk: Disk, root: Path, *suffixes: str) -> list[Path]:
    folder = root / layout.JOURNAL
    names = disk.names(folder) if disk.exists(folder) else []
    return [folder / name for name in names if name.endswith(suffixes)]


def _read(disk: Disk, path: Path) -> tuple[dict[PartitionId, list[JournalEntry]], bool]:
    """A file's entries, and whether those are all that it had."""
    entries: dict[PartitionId, list[JournalEntry]] = {}
    with closing(disk.open(path)) as file:
        contents, is_readable = _read_until_error(file)
    header = bytes(contents[:_HEADER_BYTES]).rstrip(b"\0")
    if not header:  # It was being made, unless frames follow.
        return entries, is_readable and not any(contents)
    try:
        reader = FrameReader(contents, formats.JOURNAL.decode(header).lap)
    except CorruptRecord:
        return entries, False
    except UnsupportedVersion as error:
        raise UnsupportedVersion(f"{path}: {error}") from None
    for entry in reader:
        entries.setdefault(PartitionId(entry.topic_id, entry.partition), []).append(entry)
    return entries, is_readable and not reader.lost_entries


def _read_until_error(file: File) -> tuple[memoryview, bool]:
    """All that precedes any part which the device cannot read, and whether there is none."""
    size = whole_size = file.size()
    while True:
        with suppress(OSError):
            return read_range(file, 0, size), size == whole_size
        if not size:
            return memoryview(b""), False
        size = size * 3 // 4


def _mark_lost_journal(disk: Disk, folder: Path) -> None:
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
        _extend_for_repair(disk, folder, entries)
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


def _extend_for_repair(disk: Disk, folder: Path, entries: list[JournalEntry]) -> None:
    """Without a checkpoint no tag is known. So only add what goes on exactly where a file ends."""
    for entry in entries:
        path = layout.segment_file(folder, entry.segment_offset, layout.BATCHES)
        if disk.exists(path):
            with closing(disk.open(path)) as file:
                if 0 <= (held := file.size() - entry.position) < len(entry.batches):
                    file.write(entry.batches[held:], entry.position + held)
                    file.sync()


def _segment_file(folder: Path, checkpoint: Checkpoint, base_offset: int) -> Path:
    last = checkpoint.segments[-1]
    generation = last.generation if last.base_offset == base_offset else 0
    return layout.segment_file(folder, base_offset, layout.BATCHES, generation)
