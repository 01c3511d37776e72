"""From a folder to a `LogState`: creating, recovering and truncating, on an I/O thread.

A truncation is a checkpoint marked `cutting`, followed by an ordinary recovery. So it is atomic,
and a crash in the middle of one needs no code of its own.
"""

import logging
from contextlib import closing, suppress
from pathlib import Path

from msgspec import structs

from mq.log import formats, gaps, layout
from mq.log.append_times import TimeFiles
from mq.log.checkpoint import PendingCheckpoint
from mq.log.errors import LOST_JOURNAL_PROBLEM, LogDamaged
from mq.log.formats import Checkpoint, Origin, SegmentSummary
from mq.log.io.disk import Disk, file_size, read_range, replace_file, write_file
from mq.log.io.trash import Trash
from mq.log.io.write_behind import CHUNK_BYTES
from mq.log.leader_epochs import epochs_below
from mq.log.offline import upgrade
from mq.log.offline.stored import StoredLog
from mq.log.producer_state import ProducerStates, can_forget_from, forget_from
from mq.log.producer_table import ProducerTable
from mq.log.segment import LogState, Segment, empty_summary, walk
from mq.protocol.errors import UnsupportedVersion
from mq.protocol.metadata import ReplicaLabel

_logger = logging.getLogger(__name__)


class Recovery:
    def __init__(self, disk: Disk, trash: Trash, folder: Path, *, is_shared: bool = False) -> None:
        """`is_shared` says that `sendfile` may still be sending what is cut off."""
        self._is_shared = is_shared
        self._disk = disk
        self._trash = trash
        self._folder = folder

    def open(self, label: ReplicaLabel) -> LogState:
        state = self._recover() if self._disk.exists(self._folder) else self._create(label)
        self._disk.sync_folder(self._folder.parent)
        return state

    def has_label(self, label: ReplicaLabel) -> bool:
        with suppress(LogDamaged, UnsupportedVersion):
            return formats.LABEL.load(self._disk, self._folder / layout.LABEL).agrees_with(label)
        return False

    def truncate(self, checkpoint: Checkpoint, offset: int) -> LogState:
        """Cut a log, whose last checkpoint describes all of it."""
        if offset >= checkpoint.segments[-1].next_offset:
            return self._recover()
        state = LogState(self._folder, checkpoint)
        if offset < state.base_offset:
            producers = forget_from(state.segments[0].load_snapshot(self._disk), offset)
            return self.restart(Origin(offset, epochs_below(state.epochs, offset), producers))
        number = state.segment_number(offset)
        segment = state.segments[number]
        last = self._shortened(segment, offset)
        end = last.next_offset
        if can_forget_from(checkpoint.producers, end):
            producers = forget_from(checkpoint.producers, end)
        else:
            producers = self._replay_producers(segment, last.size_bytes)
        return self._cut_to(
            Checkpoint(
                (*checkpoint.segments[:number], last),
                min(checkpoint.high_watermark, end),
                epochs_below(checkpoint.epochs, end),
                producers,
                checkpoint.cleaning.below(end),
                tuple(t for t in checkpoint.ending if t.marker_offset < end),
                min(checkpoint.deleted_below, end),
                times=TimeFiles(self._disk, self._folder, checkpoint.times).cut_to(end),
                expired_below=min(checkpoint.expired_below, end),
            )
        )

    def restart(self, origin: Origin) -> LogState:
        return self._cut_to(_checkpoint_at(origin))

    def _create(self, label: ReplicaLabel) -> LogState:
        """The folder appears whole, so one without a checkpoint is damaged and never new."""
        draft = self._folder.with_suffix(layout.DRAFT)
        self._disk.make_folder(draft)
        write_file(self._disk, draft / layout.LABEL, formats.LABEL.encode(label))
        checkpoint = _with_new_tag(_checkpoint_at(Origin(0, (), {})))
        write_file(self._disk, draft / layout.CHECKPOINT, formats.CHECKPOINT.encode(checkpoint))
        self._disk.sync_folder(draft)
        self._disk.rename(draft, self._folder)
        return LogState(self._folder, checkpoint)

    def _recover(self) -> LogState:
        if self._disk.exists(self._folder / layout.UNLISTED_GAPS):
            upgrade.list_gaps(self._disk, self._folder)
        checkpoint = formats.CHECKPOINT.load(self._disk, self._folder / layout.CHECKPOINT)
        names = self._disk.names(self._folder)
        if layout.LOST_JOURNAL in names:
            raise LogDamaged.at(self._folder / layout.LOST_JOURNAL, LOST_JOURNAL_PROBLEM)
        state = LogState(self._folder, checkpoint)
        state.was_repaired = layout.REPAIRED in names
        self._check_synced_part(state)
        starts = {name: start for name in names if (start := layout.parse_epoch_file(name))}
        if not checkpoint.cutting:
            self._read_tail(state, {offset: epoch for epoch, offset in starts.values()})
        point, last = (
            formats.recovery_point_beyond(self._disk, self._folder, checkpoint),
            state.active,
        )
        if point and last.next_offset < point.offset:
            problem = (
                f"the batch at byte {last.size_bytes} is damaged or missing, "
                f"and all below offset {point.offset} were synced"
            )
            raise LogDamaged.at(last.path, problem, last.next_offset)
        has_tail = file_size(self._disk, last.path) > last.size_bytes and not checkpoint.cutting
        # `mq log verify` judges a tail with the same code, so that the two cannot disagree.
        if has_tail and (damage := StoredLog(self._disk, self._folder).tail_damage):
            raise damage
        # Nothing above this line changes a file, and nothing below it finds damage.
        self._disk.sync_folder(self._folder)  # A kill may have left the checkpoint's name unsynced.
        if checkpoint.cutting and last.size_bytes == 0:
            last.has_snapshot = bool(checkpoint.producers)
            last.unsaved_snapshot = checkpoint.producers or None
        for segment in state.segments[len(checkpoint.segments) - 1 :]:
            self._cut_tail(segment, is_torn=not checkpoint.cutting)
        state.segments_synced_offset = last.next_offset
        if last.next_offset > state.saved_end_offset:
            self._write_recovery_point(last)
        kept = {None, *(segment.path.stem for segment in state.segments)}
        leftovers = [name for name in names if layout.parse_segment_file(name) not in kept]
        leftovers += [name for name, start in starts.items() if start not in state.unsaved_epochs]
        used = {None, *checkpoint.times.files}
        leftovers += [name for name in names if layout.parse_times_file(name) not in used]
        if checkpoint.cutting and layout.SYNCED in names:
            leftovers.append(layout.SYNCED)
        if leftovers:
            for name in leftovers:
                self._trash.throw(self._folder / name)
            self._disk.sync_folder(self._folder)
        if checkpoint.cutting:
            pending = PendingCheckpoint(state, checkpoint.high_watermark)
            pending.save(self._disk, self._trash)
            pending.note_saved()
        return state

    def _check_synced_part(self, state: LogState) -> None:
        for segment in state.segments:
            if segment.size_bytes == 0:
                continue
            with closing(segment.open(self._disk)) as file:
                if (size := file.size()) < segment.size_bytes:
                    problem = f"it has {size} of the {segment.size_bytes} bytes that were synced"
                    raise LogDamaged.at(segment.path, problem, segment.base_offset)
                if segment is state.active:
                    segment.index, segment.saved_entries = segment.load_index(self._disk, file)
                    state.changed = segment.has_unsaved_entries

    def _read_tail(self, state: LogState, epoch_at: dict[int, int]) -> None:
        """Take in the whole batches that follow the checkpoint, from one file to the next."""
        while self._disk.exists((segment := state.active).path):
            with closing(self._disk.open(segment.path)) as file:
                if (size := file.size()) > segment.size_bytes:
                    # After a failed fsync the cache can show bytes that the device lacks. Only
                    # whole pages are dropped, so the range begins before the recovery point.
                    file.sync()
                    first_page = segment.size_bytes - segment.size_bytes % CHUNK_BYTES
                    file.drop_cached(first_page, size - first_page)
                start = (segment.next_offset, segment.size_bytes)
                for header, _ in walk(file, *start, size, segment.read_later_gaps(self._disk)):
                    if header.leader_epoch != epoch_at.get(header.base_offset, state.last_epoch):
                        break
                    state.record(header, header.base_offset, header.leader_epoch, None)
                if segment.size_bytes and segment.last_append_ms is None:
                    segment.last_append_ms = file.modified_ms()
                    segment.first_append_ms = segment.first_append_ms or segment.last_append_ms
                    state.date(segment)
            successor = layout.segment_file(self._folder, segment.next_offset, layout.BATCHES)
            if segment.size_bytes == 0 or not self._disk.exists(successor):
                return
            state.roll()

    def _write_recovery_point(self, last: Segment) -> None:
        if synced_file := formats.open_synced_file(self._disk, self._folder):
            formats.write_recovery_point(synced_file, last.end_point(), sync=True)
            self._disk.sync_folder(self._folder)

    def _cut_tail(self, segment: Segment, *, is_torn: bool) -> None:
        """Make the file end, durably, where the segment does."""
        if self._disk.exists(segment.path):
            if self._is_shared:
                self._replace_by_copy(segment)
            with closing(self._disk.open(segment.path)) as file:
                if extra_bytes := file.size() - segment.size_bytes:
                    if is_torn:
                        _logger.warning(
                            "%s: cut a torn tail of %d bytes", segment.path, extra_bytes
                        )
                    file.truncate(segment.size_bytes)
                file.sync()
        if self._disk.exists(listed := segment.sibling(layout.GAPS)):
            assert segment.index is not None
            with closing(self._disk.open(listed)) as file:
                file.truncate(min(file.size(), segment.index.gaps.entries * gaps.ENTRY_BYTES))
                file.sync()
        segment.synced_bytes = segment.written_bytes = segment.allocated_bytes = segment.size_bytes
        segment.written_back_bytes = segment.cold_bytes = segment.size_bytes

    def _replace_by_copy(self, segment: Segment) -> None:
        """Cut in place, the file would give `sendfile` whatever is written there next.

        Only a loss of committed records leads here. The draft is named as compaction's would be,
        so that after a crash recovery removes it.
        """
        draft = segment.next_generation_path()
        with (
            closing(self._disk.open(segment.path)) as old,
            closing(self._disk.open(draft, create=True)) as new,
        ):
            for position in range(0, segment.size_bytes, CHUNK_BYTES):
                new.write(read_range(old, position, CHUNK_BYTES), position)
            new.truncate(segment.size_bytes)
            new.sync()
        self._disk.rename(draft, segment.path)
        self._disk.sync_folder(self._folder)

    def _shortened(self, segment: Segment, offset: int) -> SegmentSummary:
        """The segment without the batches that hold `offset` and what follows."""
        with closing(segment.open(self._disk)) as file:
            index, _ = segment.load_index(self._disk, file)
            start = index.before_offset(offset)
            next_offset, size, timestamp = start
            batches = segment.walk_all(file, start, segment.size_bytes, index.gaps)
            while next_offset < offset and (header := next(batches)[0]).next_offset <= offset:
                next_offset = header.next_offset
                size += header.size
                timestamp = max(timestamp, header.max_timestamp)
        aborted, listed = index.aborted.below(next_offset), index.gaps.below(next_offset)
        index = index.up_to(size)
        return structs.replace(
            segment.summary,
            next_offset=next_offset,
            size_bytes=size,
            max_timestamp=timestamp,
            index_entries=index.entries,
            index_crc=index.crc,
            aborted=segment.summarize_aborted(aborted),
            gap_entries=listed.entries,
            gap_crc=listed.crc,
        )

    def _replay_producers(self, segment: Segment, size: int) -> ProducerStates:
        producers = ProducerTable(segment.load_snapshot(self._disk))
        with closing(segment.open(self._disk)) as file:
            for header, _ in segment.walk_from_start(self._disk, file, size):
                producers.record(header, header.base_offset, None)
        return producers.snapshot()

    def _cut_to(self, checkpoint: Checkpoint) -> LogState:
        data = formats.CHECKPOINT.encode(structs.replace(_with_new_tag(checkpoint), cutting=True))
        replace_file(self._disk, self._folder / layout.CHECKPOINT, data)
        return self._recover()


def _with_new_tag(checkpoint: Checkpoint) -> Checkpoint:
    """So that no replay brings back what a journal holds of the log as it was."""
    return structs.replace(checkpoint, journal_tag=formats.new_journal_tag())


def _checkpoint_at(origin: Origin) -> Checkpoint:
    segment = empty_summary(origin.offset, has_snapshot=bool(origin.producers))
    return Checkpoint((segment,), origin.offset, origin.epochs, origin.producers)
