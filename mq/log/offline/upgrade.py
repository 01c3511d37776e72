"""Lists the gaps of a log of format 1, which had only an empty file to say that there are some.

It blocks, and reads the whole log once. That file goes last, so after a crash all is done again.
"""

from collections.abc import Iterable
from pathlib import Path

from msgspec import structs

from mq.log import formats, layout
from mq.log.gaps import Gaps
from mq.log.index import Index
from mq.log.io.disk import Disk, replace_file, write_file
from mq.log.offline.scanner import CorruptRange, ValidBatch
from mq.log.offline.stored import StoredLog


def list_gaps(disk: Disk, folder: Path) -> None:
    checkpoint = formats.CHECKPOINT.load(disk, folder / layout.CHECKPOINT)
    log = StoredLog(disk, folder)
    lists: dict[Path, Gaps] = {}
    for segment in log.segments:
        index = segment.read_index(disk) or Index(segment.base_offset)
        lists[segment.path] = Gaps.of(_gaps_among(log.pieces(segment), index))
    offset = log.segments[-1].next_offset
    for path, piece in log.tail():
        if isinstance(piece, ValidBatch):
            if piece.header.base_offset > offset:
                lists.setdefault(path, Gaps()).add(offset, piece.header.base_offset)
            offset = piece.header.next_offset
    for path, gaps in lists.items():
        if gaps.entries:
            write_file(disk, path.with_suffix(layout.GAPS), gaps.encode())
    disk.sync_folder(folder)
    summaries = []
    for summary, segment in zip(checkpoint.segments, log.segments, strict=False):
        saved = lists[segment.path].below(summary.next_offset)
        summaries.append(structs.replace(summary, gap_entries=saved.entries, gap_crc=saved.crc))
    checkpoint = structs.replace(checkpoint, segments=tuple(summaries))
    replace_file(disk, folder / layout.CHECKPOINT, formats.CHECKPOINT.encode(checkpoint))
    disk.remove(folder / layout.UNLISTED_GAPS)
    disk.sync_folder(folder)


def _gaps_among(
    pieces: Iterable[ValidBatch | CorruptRange], index: Index
) -> Iterable[tuple[int, int]]:
    """Only those that nothing contradicts. A batch after any other jump then counts as damaged."""
    offset = None
    for piece in pieces:
        if isinstance(piece, CorruptRange):
            offset = None
            continue
        header = piece.header
        if (entry := index.before_position(piece.position)).position == piece.position:
            offset = entry.offset
        following = index.before_position(end := piece.position + header.size)
        is_contradicted = following.position == end and following.offset != header.next_offset
        if offset is not None and offset < header.base_offset and not is_contradicted:
            yield offset, header.base_offset
        offset = None if is_contradicted else header.next_offset
