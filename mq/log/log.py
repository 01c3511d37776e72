"""One partition's log: appending, planning reads, truncating, and periodic maintenance.

`Log.append` stamps a batch, `_write` puts it in the active segment's file, `LogState.record` takes
note of it, and `_appended` asks the `Syncer` for an fdatasync. Nothing here waits for the device.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from enum import Enum, auto
from functools import partial
from itertools import pairwise
from typing import Protocol

from mq.log import formats, gaps, layout, transaction_index
from mq.log.append_times import AgeLookup, AppendTime
from mq.log.checkpoint import PendingCheckpoint
from mq.log.compaction.cleaner import Cleaner
from mq.log.errors import explain
from mq.log.formats import Checkpoint, Origin
from mq.log.gaps import Gaps
from mq.log.io.context import IoContext
from mq.log.io.disk import replace_file
from mq.log.io.threads import IoPool, JobResult
from mq.log.io.write_behind import CHUNK_BYTES
from mq.log.leader_epochs import EpochEnd, EpochStart, end_of_epoch, epoch_at, epochs_below
from mq.log.patching import OpenPatcher
from mq.log.reader import LogRead, SegmentRef
from mq.log.recovery import Recovery
from mq.log.retention import Retention, RetentionPreview
from mq.log.segment import LogState, Segment, check_copied, segments_that_may_abort
from mq.log.syncer import Syncer
from mq.log.timestamps import OffsetForTimeSearch, TimestampLookup, segments_to_search
from mq.protocol.errors import Error, StorageFailed
from mq.protocol.fetch import Age
from mq.protocol.metadata import PartitionId, ReplicaLabel
from mq.protocol.settings import UNLIMITED, TopicConfig
from mq.records import BatchHeader, stamp

_MAINTENANCE_MS = 1000
"""How often `_maintain` runs for a log that is written to, or that waits for something."""


class LogListener(Protocol):
    """How a log tells the layer above it what has happened. Called on the shard's loop."""

    def log_synced(self, log: "Log") -> None:
        """`synced_offset`, `cleaned_offset` or `saved_deleted_below` rose."""

    def log_damaged(self, log: "Log", error: Error) -> None:
        """The cleaner found damage and has stopped. The rest of the log can still be used."""

    def log_failed(self, log: "Log", error: Error) -> None:
        """The log is offline until it is opened again. Never called from inside a log's method."""


class _Phase(Enum):
    """A log's life, once `Storage.open` has recovered it.

    | From             | Event                      | To         | Then                          |
    |------------------|----------------------------|------------|-------------------------------|
    | OPEN             | `truncate`, `restart_from` | TRUNCATING | No appends and no maintenance |
    | TRUNCATING       | The files have been cut    | OPEN       | It has a new `LogState`       |
    | OPEN, TRUNCATING | `fail`                     | FAILED     | The listener is told, once    |
    | any              | `close`                    | CLOSED     | The listener hears nothing    |

    A FAILED or CLOSED log refuses appends with `StorageFailed`, and never opens again.
    """

    OPEN = auto()
    TRUNCATING = auto()
    FAILED = auto()
    CLOSED = auto()


class Log:
    """Only the shard's loop may touch it. What a `plan_...` method returns runs on any thread."""

    def __init__(
        self,
        io: IoContext,
        listener: LogListener,
        id: PartitionId,
        label: ReplicaLabel,
        state: LogState,
        *,
        has_label: bool,
    ) -> None:
        self.id = id
        self.listener = listener
        self.label = label
        self.config = label.topic.config
        self._io = io
        self._is_label_saved = has_label
        """True from the moment that the write is queued, unless it fails."""

        self._offline_error: Error | None = None
        """Why the log is FAILED or CLOSED."""

        self._changed_ms: int | None = None
        """Since when a change has waited for a checkpoint."""

        self.high_watermark = state.saved_high_watermark
        """Set by the replica and saved with checkpoints."""

        self.sendfile_below = 0
        """Set by the replica: `sendfile` may still be sending the batches below this."""

        self._open(state)
        self._save_label()

    def _open(self, state: LogState) -> None:
        """Begin to serve what recovery has found, at the start and after each truncation."""
        self._phase = _Phase.OPEN
        self._state = state
        self.producers = state.producers
        self.high_watermark = max(self.start_offset, min(self.high_watermark, self.end_offset))
        self._cleaned_by_all = self._unflushed_records = 0
        self._transactional_below = 0
        """Where the last batch of a transaction ends."""

        self._has_write_timer = False
        """Whether a write has set the timer since `_maintain` ran, so that the next need not."""

        self._syncer = Syncer(self._io, self, state)
        self._retention = Retention(self._io, self, state)
        self._cleaner = Cleaner(self._io, self, state, self._syncer, self._retention)
        self.patcher = OpenPatcher(self._io, self.id, state, self._cleaner, self._roll_if_open)
        self.schedule_maintenance()

    # Appending

    def append(self, batch: memoryview, header: BatchHeader, leader_epoch: int, now_ms: int) -> int:
        """Stamp a producer's batch in place and store it. Return its base offset."""
        state = self._state
        assert not state.epochs or leader_epoch >= state.epochs[-1].epoch
        offset = state.active.next_offset
        stamp(batch, offset, leader_epoch)
        self._write(batch, offset, leader_epoch)
        state.record(header, offset, leader_epoch, now_ms)
        self._appended(header.count, header.transactional, now_ms)
        return offset

    def append_copied(self, batches: memoryview, now_ms: int) -> None:
        """Store a leader's batches as they are. After `DiskFull` the first few may be stored."""
        state = self._state
        copied = check_copied(batches, state.active.next_offset, state.last_epoch or 0)
        segment_bytes = self.config.segment_bytes
        first = 0
        while first < len(copied):  # One write for each segment and epoch that they reach.
            last, length = first + 1, copied[first].size
            epoch = copied[first].leader_epoch
            room = segment_bytes - state.active.size_bytes
            room = room if length <= room else segment_bytes
            while last < len(copied) and length + copied[last].size <= room:
                if copied[last].leader_epoch != epoch:
                    break
                length += copied[last].size
                last += 1
            jumps = [(state.active.next_offset, copied[first].base_offset)]
            jumps += [(a.next_offset, b.base_offset) for a, b in pairwise(copied[first:last])]
            jumps = [(start, end) for start, end in jumps if start < end]
            self._write(batches[:length], copied[first].base_offset, epoch, jumps)
            for header in copied[first:last]:
                state.record(header, header.base_offset, epoch, now_ms)
            is_transactional = any(header.transactional for header in copied[first:last])
            self._appended(sum(each.count for each in copied[first:last]), is_transactional, now_ms)
            first, batches = last, batches[length:]

    def date_copied(self, start: int, leaders_ages: Sequence[Age], now_ms: int) -> None:
        """Call after `append_copied`, with where the log ended before it."""
        if self._state.date_copied(start, leaders_ages, self._io.clock.at(now_ms)):
            self._syncer.checkpoint()  # Recovery would take them for new.

    def sync(self) -> None:
        """Ask for `synced_offset` to reach the present end. The listener hears when it has."""
        self._unflushed_records = 0
        if self._syncer.synced_offset < self._state.active.next_offset:
            self._syncer.sync()

    def _write(
        self, data: memoryview, offset: int, epoch: int, jumps: Sequence[tuple[int, int]] = ()
    ) -> None:
        """Put batches of one epoch at the end of the log. If that fails, no byte of them stays."""
        if self._offline_error:
            raise StorageFailed(str(self._offline_error))
        assert self._phase is _Phase.OPEN
        io, segment = self._io, self._state.active
        if segment.size_bytes and (
            segment.size_bytes + len(data) > self.config.segment_bytes
            or (segment.index and segment.index.aborted.entries >= transaction_index.MAX_ENTRIES)
            or (jumps and segment.index and segment.index.gaps.entries >= gaps.MAX_ENTRIES)
        ):
            segment = self._roll()
        try:
            if handle := io.files.find(segment):
                file = handle.file
            else:
                file = io.disk.open(segment.path, create=segment.size_bytes == 0)
                io.files.keep(segment, file)
            try:
                if jumps:
                    self._write_gaps(segment, jumps)
                file.write(data, segment.size_bytes)
                if epoch != self._state.last_epoch:
                    path = layout.epoch_file(self._state.folder, EpochStart(epoch, offset))
                    io.disk.open(path, create=True).close()
                    self._syncer.needs_folder_sync = True
            except OSError:
                file.truncate(segment.size_bytes)
                if jumps and io.disk.exists(segment.sibling(layout.GAPS)):
                    self._write_gaps(segment, ())
                raise
        except OSError as error:
            raise self._write_failed(error) from None
        io.space.written_bytes += len(data)

    def _appended(self, records: int, is_transactional: bool, now_ms: int) -> None:
        """Start what follows a write: write-behind, the maintenance timer, and a sync if due."""
        segment = self._state.active
        whole_chunks_end = segment.size_bytes - segment.size_bytes % CHUNK_BYTES
        if whole_chunks_end > segment.written_back_bytes:
            self._io.write_behind.add(segment, whole_chunks_end, self.fail)
        if not self._has_write_timer:
            self._has_write_timer = True
            self._io.timers.set(self._maintain, now_ms + _MAINTENANCE_MS)
            if self._changed_ms is None:
                self._changed_ms = now_ms
        if is_transactional:
            self._transactional_below = segment.next_offset
            self.sync()
        elif (flush_messages := self.config.flush_messages) != UNLIMITED:
            self._unflushed_records += max(records, 1)  # An empty batch is waited for too.
            if self._unflushed_records >= flush_messages:
                self.sync()

    def _write_gaps(self, segment: Segment, jumps: Sequence[tuple[int, int]]) -> None:
        """Make these the entries of the `.gaps` file that follow those of the stored batches."""
        assert segment.index is not None
        position = segment.index.gaps.entries * gaps.ENTRY_BYTES
        with closing(self._io.disk.open(segment.sibling(layout.GAPS), create=True)) as file:
            self._syncer.needs_folder_sync |= file.size() == 0
            segment.has_unsynced_gaps = True
            if jumps:
                file.write(Gaps.of(jumps).encode(), position)
            elif file.size() > position:
                file.truncate(position)

    def _write_failed(self, cause: OSError) -> Error:
        """Take the log offline, unless it only lacked space or descriptors. Return the error."""
        error = explain(cause, self._state.folder)
        if not self._io.note_shortage(error):
            self.fail(error)
        return error

    def _roll(self) -> Segment:
        full = self._state.active
        self._state.roll()
        self._io.write_behind.add(full, full.size_bytes, self.fail)
        self._syncer.checkpoint()
        self.schedule_maintenance()
        return self._state.active

    def _roll_if_open(self) -> None:
        if self._phase is _Phase.OPEN:
            self._roll()

    # Offsets and other facts

    @property
    def base_offset(self) -> int:
        """Where the files begin, and so where a copy of the log does."""
        return self._state.base_offset

    @property
    def start_offset(self) -> int:
        """Where readers begin. That may be inside a segment, and after a deletion in a batch."""
        state = self._state
        start = max(state.segments[0].base_offset, state.deleted_below)
        if state.expired_below <= start:
            return start
        return max(start, min(state.expired_below, state.stable_offset(self.high_watermark)))

    @property
    def deleted_below(self) -> int:
        return self._state.deleted_below

    @property
    def saved_deleted_below(self) -> int:
        return self._state.saved_deleted_below

    @property
    def end_offset(self) -> int:
        return self._state.active.next_offset

    @property
    def synced_offset(self) -> int:
        """The recovery point: every batch below it is on the disk."""
        return self._syncer.synced_offset

    @property
    def ackable_offset(self) -> int:
        """How far this replica counts towards an acknowledgement.

        A topic may ask for no more than the page cache. A transaction's batches are synced all the
        same, since its decision and its offsets are, and would outlive them.
        """
        synced = self._syncer.synced_offset
        if self.config.flush_messages == 1 or synced < self._transactional_below:
            return synced
        return self.end_offset

    @property
    def stable_offset(self) -> int:
        """The high watermark, or the start of the first transaction that is undecided below it.

        Never below the start, though a deletion may have passed such a transaction's first record.
        """
        return max(self._state.stable_offset(self.high_watermark), self._state.deleted_below)

    @property
    def cleaned_offset(self) -> int:
        """How far the log is durably compacted."""
        return min(self._state.saved_cleaned_offset, self._state.cleaning.offset)

    @property
    def cleaned_by_all(self) -> int:
        """The lowest `cleaned_offset` of all replicas. Tombstones and markers go only below it."""
        return self._cleaned_by_all

    @cleaned_by_all.setter
    def cleaned_by_all(self, offset: int) -> None:
        if offset != self._cleaned_by_all:
            self._cleaned_by_all = offset
            self.schedule_maintenance()

    @property
    def size_bytes(self) -> int:
        return self._state.size_bytes

    @property
    def last_epoch(self) -> int | None:
        """The leader epoch of the last batch, even if retention has taken it."""
        return self._state.last_epoch

    @property
    def is_closed(self) -> bool:
        """Whether it has failed or been closed."""
        return self._offline_error is not None

    @property
    def is_durable(self) -> bool:
        """Synced is not enough: recovery takes damage past the checkpoint for a torn tail."""
        return not self.is_closed and self._state.saved_end_offset == self.end_offset

    @property
    def may_read_more(self) -> bool:
        """Whether the shard has a descriptor to spare for a read that could wait."""
        return self._io.files.may_read_more

    @property
    def was_repaired(self) -> bool:
        """Whether a repair has dropped batches that other replicas may still hold."""
        return self._state.was_repaired

    def end_of_epoch(self, epoch: int) -> EpochEnd:
        """The largest epoch not above this one, and its end; or `None` and the first's start."""
        return end_of_epoch(self._state.epochs, epoch, self.end_offset)

    def epoch_at(self, offset: int) -> int | None:
        """The leader epoch of the batch that holds the offset, if any does."""
        if offset >= self.end_offset:
            return None
        return epoch_at(self._state.epochs, offset, self.end_offset).epoch

    # Reading

    def plan_read(
        self, offset: int, below: int, max_bytes: int, *, committed: bool = False
    ) -> LogRead | None:
        """With `committed`, aborted batches come without their records."""
        state = self._state
        segment = state.active
        if offset >= below or offset >= segment.next_offset:
            return None
        if offset < segment.base_offset:
            assert offset >= state.base_offset
            segment = state.segments[state.segment_number(offset)]
        aborts: list[SegmentRef] = []
        if committed and state.with_aborts:
            aborting = segments_that_may_abort(state.with_aborts, offset, segment.next_offset)
            aborts += map(self._reference, aborting)
        return LogRead(self._reference(segment), offset, below, max_bytes, aborts)

    def plan_time_search(self, timestamp_ms: int, below: int) -> OffsetForTimeSearch:
        offsets = range(self.start_offset, below)
        segments = segments_to_search(self._state.segments, timestamp_ms, offsets)
        return OffsetForTimeSearch([*map(self._reference, segments)], timestamp_ms, offsets)

    def plan_timestamp_lookup(self, offset: int) -> TimestampLookup:
        segment = self._state.segments[self._state.segment_number(offset)]
        return TimestampLookup(self._reference(segment), offset)

    def plan_ages(self, offset: int, now_ms: int) -> AgeLookup | None:
        """The ages that a follower needs beside a read from there, unless those batches are new."""
        state = self._state
        if state.append_times.is_new(offset, state.active.last_append_ms, now_ms):
            return None
        segment = state.segments[state.segment_number(offset)]
        last = AppendTime(segment.next_offset, segment.last_append_ms or now_ms)
        return AgeLookup(state.time_files(self._io.disk), offset, last, self._io.clock.at(now_ms))

    def plan_retention(self, config: TopicConfig, now_ms: int) -> RetentionPreview:
        now = self._io.clock.at(now_ms)
        return RetentionPreview(self._io.disk, self._state, config, now, self._reference)

    def origin(self) -> bytes:
        """What `restart_from` needs to continue at `base_offset`. May read one small file."""
        state = self._state
        try:
            producers = state.segments[0].load_snapshot(self._io.disk)
        except OSError as error:
            raise explain(error, state.folder) from None
        epochs = epochs_below(state.epochs, self.base_offset)
        return formats.ORIGIN.encode(Origin(self.base_offset, epochs, producers))

    def _reference(self, segment: Segment) -> SegmentRef:
        return SegmentRef(self._io, self._state, segment, self._save_rebuilt_index)

    def _save_rebuilt_index(self, segment: Segment) -> None:
        self._state.unsaved[segment] = None
        self._state.changed = True
        self.schedule_maintenance()

    # Deleting and truncating

    def delete_below(self, offset: int) -> None:
        """Raise the start at once. The next checkpoint makes that durable, and then files go."""
        assert offset <= self.high_watermark
        if offset > self._state.deleted_below:
            self._state.deleted_below = offset
            self._state.changed = True
            self._syncer.checkpoint()
            self.schedule_maintenance()

    def truncate(self, offset: int, done: Callable[[], object]) -> None:
        """Cut to the batch boundary at or below `offset`, durably.

        Until `done`, the log shows its old state and takes no appends. If it fails or is
        closed first, `done` is never called.
        """
        self._cut(lambda recovery, checkpoint: recovery.truncate(checkpoint, offset), offset, done)

    def restart_from(self, origin: bytes, done: Callable[[], object]) -> None:
        """Drop everything and continue from another log's `origin()`. Otherwise as `truncate`."""
        self._cut(lambda recovery, _: recovery.restart(formats.ORIGIN.decode(origin)), 0, done)

    def _cut(
        self,
        cut: Callable[[Recovery, Checkpoint], LogState],
        offset: int,
        done: Callable[[], object],
    ) -> None:
        """Sync the log, save a checkpoint of all of it, cut it, and open what is left."""
        assert self._phase is not _Phase.TRUNCATING
        if self.is_closed:
            return
        is_shared = offset < self.sendfile_below
        io, old = self._io, self._state

        def start(pending: PendingCheckpoint) -> None:
            io.retire(old.segments)
            io.folder_jobs.add(self.id, partial(run, pending), finish, IoPool.RECOVERY)

        def run(pending: PendingCheckpoint) -> LogState:
            pending.save(io.disk, io.trash)
            recovery = Recovery(io.disk, io.trash, old.folder, is_shared=is_shared)
            return cut(recovery, pending.checkpoint)

        def finish(finished: JobResult[LogState]) -> None:
            io.trash.empty()
            try:
                state = finished.result()
            except (OSError, Error) as error:
                self.fail(error)
                return
            if self._phase is _Phase.TRUNCATING:
                self.sendfile_below = min(self.sendfile_below, offset)
                self._open(state)
                done()

        self._phase = _Phase.TRUNCATING
        self._cleaner.stop()
        self._syncer.sync_and_stop(start)

    # The label: the file that says which topic, settings and replicas the folder belongs to

    def relabel(self, label: ReplicaLabel) -> None:
        if label.agrees_with(self.label) or self._offline_error:
            return
        self.label, self._is_label_saved = label, False
        self.config = label.topic.config
        self._save_label()
        self.schedule_maintenance()
        if self.config.flush_messages != UNLIMITED:
            self.sync()

    def _save_label(self) -> None:
        if not self._is_label_saved:
            self._is_label_saved = True
            path, data = self._state.folder / layout.LABEL, formats.LABEL.encode(self.label)
            job = partial(replace_file, self._io.disk, path, data)
            self._io.folder_jobs.add(self.id, job, self._label_saved, IoPool.RECOVERY)

    def _label_saved(self, finished: JobResult[None]) -> None:
        try:
            finished.result()
        except OSError as error:
            self._is_label_saved = False
            self._write_failed(error)
            self.schedule_maintenance()

    # Maintenance and the end of a log. The public methods below are for this package only.

    def schedule_maintenance(self) -> None:
        """Have `_maintain` run at the next tick."""
        if not self._offline_error:
            self._io.timers.set(self._maintain)

    def _maintain(self, now_ms: int) -> None:
        """Roll, expire, checkpoint and compact as far as each is due, and set the next timer."""
        if self._phase is not _Phase.OPEN:
            return
        self._save_label()
        retention = self._retention.review(now_ms)
        if retention.rolls:
            self._roll()
        if retention.segments:
            self._io.retire(self._state.expire(retention.segments))
            self._syncer.checkpoint()
        self._has_write_timer = False
        checkpoint_ms = self._checkpoint_if_due(now_ms)
        producers_ms, cleaner_ms = self.producers.expire(now_ms), self._cleaner.review(now_ms)
        for due_ms in (retention.next_ms, checkpoint_ms, producers_ms, cleaner_ms):
            if due_ms is not None:
                self._io.timers.set(self._maintain, max(due_ms, now_ms + _MAINTENANCE_MS))

    def _checkpoint_if_due(self, now_ms: int) -> int | None:
        """Return when it will be due, if a change is waiting."""
        if self._state.changed:
            if self._changed_ms is None:
                self._changed_ms = now_ms
            due_ms = self._changed_ms + self._io.limits.sync_interval_ms
            if self._changed_ms <= now_ms < due_ms:
                return due_ms
            self._syncer.checkpoint()
        self._changed_ms = None
        return None

    def checkpoint(self) -> None:
        if self._state.changed or self.high_watermark != self._state.saved_high_watermark:
            self._syncer.checkpoint()

    def stop_compaction(self) -> None:
        self._cleaner.stop()

    def fail(self, cause: OSError | Error) -> None:
        if self.is_closed:
            return
        error = explain(cause, self._state.folder)
        self._go_offline(_Phase.FAILED, error)

        def report(_: object) -> None:
            if self._phase is _Phase.FAILED:
                self.listener.log_failed(self, error)

        # Through a job, so that the caller of a failing append is not interrupted.
        self._io.threads.submit(lambda: None, report, IoPool.UPKEEP)

    def close(self) -> None:
        """Let go of the files, syncing nothing."""
        self._go_offline(_Phase.CLOSED, StorageFailed(f"{self._state.folder} is closed."))

    def _go_offline(self, phase: _Phase, error: Error) -> None:
        self._phase, self._offline_error = phase, error
        self._syncer.stop()
        self._cleaner.stop()
        self._io.retire(self._state.segments)
        self._io.timers.cancel(self._maintain)
