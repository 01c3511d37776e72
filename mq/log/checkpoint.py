"""A checkpoint: the loop captures it, and an I/O thread saves it once its batches are synced."""

from contextlib import closing, suppress

from mq.log import formats, gaps, layout
from mq.log.formats import Checkpoint
from mq.log.index import ENTRY_BYTES, Index
from mq.log.io.disk import Disk, replace_file, write_file
from mq.log.io.trash import Trash
from mq.log.segment import LogState, Segment


class _SegmentFiles:
    """What a checkpoint adds to one segment's small files: the entries that they lack."""

    def __init__(self, segment: Segment) -> None:
        index = segment.index or Index(segment.base_offset)
        self.segment, self.summary = segment, segment.summarize()
        self._first_entry = segment.saved_entries if segment.index else 0
        self._entries = index.encode(self._first_entry)
        self._first_aborted = index.aborted.saved_entries
        self._aborted = index.aborted.encode(self._first_aborted)
        self._first_gap = index.gaps.saved_entries
        self._gaps = index.gaps.encode(self._first_gap)
        self._snapshot = segment.unsaved_snapshot

    def save(self, disk: Disk) -> None:
        sibling = self.segment.sibling
        if self._entries:
            write_file(disk, sibling(layout.INDEX), self._entries, self._first_entry * ENTRY_BYTES)
        if self._aborted:
            position = self._first_aborted * ENTRY_BYTES
            write_file(disk, sibling(layout.ABORTED), self._aborted, position)
        if self._gaps:  # The loop may have listed more by now, so the file is not cut.
            with closing(disk.open(sibling(layout.GAPS), create=True)) as file:
                file.write(self._gaps, self._first_gap * gaps.ENTRY_BYTES)
                file.sync()
        if self._snapshot:
            replace_file(disk, sibling(layout.PRODUCERS), formats.SNAPSHOT.encode(self._snapshot))


class PendingCheckpoint:
    """All that a checkpoint will write. Until `note_saved`, the next one would write it too."""

    def __init__(self, state: LogState, high_watermark: int) -> None:
        self._state = state
        self._expired = tuple(state.expired)
        self.frees_space = bool(self._expired)
        self._new_epochs = tuple(state.unsaved_epochs)
        self._files = [_SegmentFiles(segment) for segment in state.unsaved]
        self._times = state.append_times.capture()
        self.checkpoint = Checkpoint(
            tuple(segment.summary for segment in state.segments),
            high_watermark,
            state.epochs,
            state.producers.snapshot(),
            state.cleaning,
            tuple(ended for ended in state.ending if ended.marker_offset >= high_watermark),
            state.deleted_below,
            times=self._times.times,
            expired_below=state.expired_below,
            journal_tag=state.journal_tag,
        )
        state.changed = False

    def save(self, disk: Disk, trash: Trash) -> None:
        """On an I/O thread. Each step is durable before the one that relies on it."""
        folder = self._state.folder
        for files in self._files:
            files.save(disk)
        self._times.write_blocks(disk, folder)
        replace_file(disk, folder / layout.CHECKPOINT, formats.CHECKPOINT.encode(self.checkpoint))
        for start in self._new_epochs:
            with suppress(FileNotFoundError):
                disk.remove(layout.epoch_file(folder, start))
        for path in self._times.unused_files(folder):
            trash.throw(path)
        for segment in self._expired:
            for suffix in layout.SEGMENT_FILES:
                trash.throw(segment.sibling(suffix))

    def note_saved(self) -> list[Segment]:
        """Return the full segments whose indexes need no longer stay in memory."""
        state = self._state
        state.saved_high_watermark = self.checkpoint.high_watermark
        state.saved_end_offset = self.checkpoint.segments[-1].next_offset
        state.saved_cleaned_offset = self.checkpoint.cleaning.offset
        state.saved_deleted_below = self.checkpoint.deleted_below
        state.append_times.note_saved(self._times)
        del state.expired[: len(self._expired)]
        del state.unsaved_epochs[: len(self._new_epochs)]
        finished = []
        for files in self._files:
            segment, summary = files.segment, files.summary
            segment.saved_entries = summary.index_entries
            if segment.index and summary.aborted:
                segment.index.aborted.saved_entries = summary.aborted.entries
            if segment.index:
                segment.index.gaps.saved_entries = summary.gap_entries
            segment.unsaved_snapshot = None
            is_full = segment is not state.active
            if is_full and segment in state.unsaved and segment.size_bytes == summary.size_bytes:
                del state.unsaved[segment]
                finished.append(segment)
        return finished
