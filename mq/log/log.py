"""One partition's log: writing its files, planning reads, truncating, and periodic maintenance.

`Log.append` and all else that runs for every batch is in the compiled base, `append.pyx`. It calls
the methods here when a batch needs a file. Nothing in either waits for the device.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from enum import Enum, auto
from functools import partial
from typing import Protocol

from mq.log import formats, gaps, layout, transaction_index
from mq.log.append import BaseLog
from mq.log.append_times import AgeLookup, AppendTime
from mq.log.checkpoint import PendingCheckpoint
from mq.log.compaction.cleaner import Cleaner
from mq.log.errors import OutOfFiles, explain
from mq.log.formats import Checkpoint, Origin
from mq.log.gaps import Gaps
from mq.log.io.context import IoContext
from mq.log.io.disk import File, replace_file
from mq.log.io.threads import IoPool, JobResult
from mq.log.io.write_behind import CHUNK_BYTES
from mq.log.leader_epochs import EpochEnd, EpochStart, end_of_epoch, epoch_at, epochs_below
from mq.log.patching import OpenPatcher
from mq.log.reader import LogRead, SegmentRef
from mq.log.recovery import Recovery
from mq.log.retention import Retention, RetentionPreview
from mq.log.segment import LogState, Segment, segments_that_may_abort
from mq.log.syncer import Syncer
from mq.log.tail import BATCH_OVERHEAD_BYTES
from mq.log.timestamps import OffsetForTimeSearch, TimestampLookup, segments_to_search
from mq.protocol.errors import Error, StorageFailed
from mq.protocol.fetch import Age
from mq.protocol.metadata import PartitionId, ReplicaLabel
from mq.protocol.settings import UNLIMITED, TopicConfig
from mq.records import BatchHeader

_MAINTENANCE_MS = 1000
"""How often `_maintain` runs for a log that is written to, or that waits for something."""

_MOST_RECOVERED_BYTES = 64 << 20
"""A busy log puts off its checkpoint only while recovery would have less than this to read."""

_MOST_ALLOCATION_BYTES = 4 << 20
"""Space is set aside an eighth of the segment or one tail at a time, up to this."""


class LogListener(Protocol):
    """How a log tells the layer above it what has happened. Called on the shard's loop."""

    def log_synced(self, log: "Log") -> None:
        """`ackable_offset` or `synced_offset` rose."""

    def log_checkpointed(self, log: "Log") -> None:
        """`cleaned_offset` or `saved_deleted_below` rose."""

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


class Log(BaseLog):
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
        self._io = io
        self._appended_logs, self._journal_queue = io.appended, io.journal.queue
        self._configure(label)
        self._is_label_saved = has_label
        """True from the moment that the write is queued, unless it fails."""

        self._offline_error: Error | None = None
        """Why the log is FAILED or CLOSED."""

        self._changed_ms: int | None = None
        """Since when a change has waited for a checkpoint."""

        self.high_watermark = state.saved_high_watermark
        self._open(state)
        self._save_label()

    def _open(self, state: LogState) -> None:
        """Begin to serve what recovery has found, at the start and after each truncation."""
        self._state = state
        self._set_phase(_Phase.OPEN)
        self.producers = state.producers
        self.synced_offset = self._written_offset = self.end_offset
        self.high_watermark = max(self.start_offset, min(self.high_watermark, self.end_offset))
        self._cleaned_by_all = self._unflushed_records = self._transactional_below = 0
        self._has_write_timer = False
        self._checkpointed_bytes = state.active.size_bytes
        self._syncer = Syncer(self._io, self, state)
        state.sync_segments = self._syncer.sync
        self._retention = Retention(self._io, self, state)
        self._cleaner = Cleaner(self._io, self, state, self._syncer, self._retention)
        self.patcher = OpenPatcher(self._io, self, state, self._cleaner)
        self.schedule_maintenance()

    def _configure(self, label: ReplicaLabel) -> None:
        self.label, self.config = label, label.topic.config
        self._flush_messages = self.config.flush_messages
        self._acks_wait_for_sync = self.config.flush_messages == 1
        self._room_bytes = 0

    def _set_phase(self, phase: _Phase) -> None:
        self._phase, self._is_open, self._room_bytes = phase, phase is _Phase.OPEN, 0

    # Appending

    def date_copied(self, start: int, leaders_ages: Sequence[Age], now_ms: int) -> None:
        """Call after `append_copied`, with where the log ended before it."""
        if self._state.date_copied(start, leaders_ages, self._io.clock.at(now_ms)):
            self._syncer.checkpoint()  # Recovery would take them for new.

    def sync(self) -> None:
        """Ask for `synced_offset` to reach the present end. The listener hears when it has."""
        self.request_sync()
        self._io.journal.write()

    def sync_segments(self) -> None:
        self._syncer.sync()

    def write_tail(self) -> bool:
        """Put what only the tail has into the segment's file. False if that failed.

        The space was set aside, so a failure that is not final is rare. It is tried again.
        """
        try:
            self._write_tail()
        except Error:
            self.schedule_maintenance()
            return False
        return True

    def _write_tail(self) -> None:
        segment = self._state.active
        if segment.written_bytes == segment.size_bytes:
            return
        if self._offline_error:
            raise StorageFailed(str(self._offline_error))
        assert self._tail
        try:
            data = self._tail.bytes_from(segment.written_bytes)
            self._file_of(segment).write(data, segment.written_bytes)
        except OSError as error:
            raise self._write_failed(error) from None
        self._note_written(segment.size_bytes, segment.next_offset)

    def _make_room(self, size_bytes: int) -> bool:
        """Whether the tail can take a batch, now that all has been done to let it."""
        segment, needed_bytes = self._segment_for(size_bytes), size_bytes + BATCH_OVERHEAD_BYTES
        if not segment.size_bytes:  # The file's name must be synced, which the journal cannot do.
            return False
        if self._tail is None or self._tail.room_bytes < needed_bytes:
            self._write_tail()
            unread = min(self.high_watermark, self.ackable_offset)
            wanted_bytes = self._tail.size_from(unread) if self._tail else 0
            self._tail = self._io.tails.renew(self._tail, segment, needed_bytes, wanted_bytes)
        if self._tail is None or not self._allocate(segment, size_bytes, self._tail.capacity):
            return False
        file_bytes = min(segment.allocated_bytes, self.config.segment_bytes) - segment.size_bytes
        self._room_bytes = min(self._tail.room_bytes, file_bytes + BATCH_OVERHEAD_BYTES)
        return True

    def _allocate(self, segment: Segment, batch_bytes: int, tail_bytes: int) -> bool:
        """A batch is acknowledged before it is in the file, so its space must be certain."""
        if (size_bytes := segment.size_bytes + batch_bytes) > (start := segment.allocated_bytes):
            step = min(max(start // 8, tail_bytes), _MOST_ALLOCATION_BYTES)
            end = min(size_bytes + step, self.config.segment_bytes)
            try:
                self._file_of(segment).allocate(start, end - start)
            except OSError:
                return False  # The batch alone may fit, and if not, its write will say why.
            self._io.space.note_written(end - start)
            segment.allocated_bytes = end
        return True

    def _write_through(self, batch: memoryview, offset: int, epoch: int, offsets: int) -> None:
        """Put a batch into the segment's file, which leaves the log without a tail."""
        jumps = [(self.end_offset, offset)] if offset > self.end_offset else []
        io, segment = self._io, self._segment_for(len(batch), has_gap=bool(jumps))
        self._write_tail()
        self._drop_tail()
        try:
            file = self._file_of(segment)
            try:
                if jumps:
                    self._write_gaps(segment, jumps)
                file.write(batch, segment.size_bytes)
                if epoch != self._state.last_epoch:
                    path = layout.epoch_file(self._state.folder, EpochStart(epoch, offset))
                    io.disk.open(path, create=True).close()
                    self._syncer.needs_folder_sync = True
            except OSError:
                segment.allocated_bytes = segment.size_bytes
                file.truncate(segment.size_bytes)
                if jumps and io.disk.exists(segment.sibling(layout.GAPS)):
                    self._write_gaps(segment, ())
                raise
        except OSError as error:
            raise self._write_failed(error) from None
        if (size_bytes := segment.size_bytes + len(batch)) > segment.allocated_bytes:
            io.space.note_written(size_bytes - segment.allocated_bytes)
            segment.allocated_bytes = size_bytes
        self._note_written(size_bytes, offset + offsets)

    def _segment_for(self, size_bytes: int, *, has_gap: bool = False) -> Segment:
        """The active segment, after a roll if it cannot take a batch."""
        if self._offline_error:
            raise StorageFailed(str(self._offline_error))
        assert self._phase is _Phase.OPEN
        segment = self._state.active
        assert segment.index
        if segment.size_bytes and (
            segment.size_bytes + size_bytes > self.config.segment_bytes
            or segment.index.aborted.entries >= transaction_index.MAX_ENTRIES
            or (has_gap and segment.index.gaps.entries >= gaps.MAX_ENTRIES)
        ):
            self._write_tail()
            self._roll()
        return self._state.active

    def _file_of(self, segment: Segment) -> File:
        if handle := self._io.files.find(segment):
            return handle.file
        file = self._io.disk.open(segment.path, create=segment.size_bytes == 0)
        self._io.files.keep(segment, file)
        return file

    def _note_written(self, size_bytes: int, offset: int) -> None:
        segment = self._state.active
        segment.written_bytes, self._written_offset = size_bytes, offset
        whole_chunks_end = size_bytes - size_bytes % CHUNK_BYTES
        if whole_chunks_end > segment.written_back_bytes:
            self._io.write_behind.add(segment, whole_chunks_end, self.fail)

    def _drop_tail(self) -> None:
        self._io.tails.release(self._tail)
        self._tail, self._room_bytes = None, 0

    def _set_write_timer(self, now_ms: int) -> None:
        self._has_write_timer = True
        self._io.timers.set(self._maintain, self._next_maintenance_ms(now_ms))
        if self._changed_ms is None:
            self._changed_ms = now_ms

    def _note_transactional(self, header: BatchHeader) -> bool:
        """Return whether the batch must be synced, whatever its topic asks for."""
        self._transactional_below = self.end_offset
        if header.aborts:
            self._room_bytes = 0  # The list of aborts may now be full.
        return True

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

    def _roll(self) -> None:
        """The tail must have been written."""
        full = self._state.active
        self._drop_tail()
        if full.allocated_bytes > full.size_bytes:
            with suppress(OSError):
                self._file_of(full).truncate(full.size_bytes)
        self._state.roll()
        self._checkpointed_bytes = 0
        self._io.write_behind.add(full, full.size_bytes, self.fail)
        self._syncer.checkpoint()
        self.schedule_maintenance()

    def roll(self) -> bool:
        """False if it cannot be done for now."""
        if may_roll := self._phase is _Phase.OPEN and self.write_tail():
            self._roll()
        return may_roll

    # Offsets and other facts

    @property
    def base_offset(self) -> int:
        """Where the files begin, and so where a copy of the log does."""
        return self._state.base_offset

    @property
    def deleted_below(self) -> int:
        return self._state.deleted_below

    @property
    def saved_deleted_below(self) -> int:
        return self._state.saved_deleted_below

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
    def has_too_many_reads(self) -> bool:
        """Whether the shard cannot spare a descriptor for the read that was planned last."""
        return self._io.files.has_too_many_reads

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

    def _plan_file_read(
        self, offset: int, below: int, max_bytes: int, aborting: Sequence[Segment]
    ) -> LogRead:
        aborts = [*map(self._reference, aborting)]
        return LogRead(self._reference(self._segment_at(offset)), offset, below, max_bytes, aborts)

    def _aborting(self, offset: int) -> list[Segment]:
        """The segments whose markers may abort a batch of a read from there."""
        end_offset = self._segment_at(offset).next_offset
        return segments_that_may_abort(self._state.with_aborts, offset, end_offset)

    def _segment_at(self, offset: int) -> Segment:
        assert offset >= self._state.base_offset
        return self._state.segments[self._state.segment_number(offset)]

    def plan_time_search(self, timestamp_ms: int, below: int) -> OffsetForTimeSearch:
        offsets = range(self.start_offset, below)
        segments = segments_to_search(self._state.segments, timestamp_ms, offsets)
        return OffsetForTimeSearch([*map(self._reference, segments)], timestamp_ms, offsets)

    def plan_timestamp_lookup(self, offset: int) -> TimestampLookup:
        return TimestampLookup(self._reference(self._segment_at(offset)), offset)

    def plan_ages(self, offset: int, now_ms: int) -> AgeLookup:
        """The ages that a follower needs beside a read from there."""
        state, segment = self._state, self._segment_at(offset)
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
        ref = SegmentRef(self._io, self._state, segment, self._save_rebuilt_index)
        if segment is self._state.active and not self.write_tail():
            ref.refuse(OutOfFiles(f"{segment.path} cannot be written for now."))
        return ref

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
            self._drop_tail()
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

        self._set_phase(_Phase.TRUNCATING)
        self._cleaner.stop()
        self._syncer.sync_and_stop(start)

    # The label: the file that says which topic, settings and replicas the folder belongs to

    def relabel(self, label: ReplicaLabel) -> None:
        if label.agrees_with(self.label) or self._offline_error:
            return
        self._configure(label)
        self._is_label_saved = False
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
        if retention.rolls and not self.roll():
            return
        if retention.segments:
            self._io.retire(self._state.expire(retention.segments))
            self._syncer.checkpoint()
        tail_ms = self._retire_idle_tail(now_ms)
        if self.is_closed:
            return
        self._has_write_timer = False
        checkpoint_ms = self._checkpoint_if_due(now_ms)
        producers_ms, cleaner_ms = self.producers.expire(now_ms), self._cleaner.review(now_ms)
        for due_ms in (retention.next_ms, tail_ms, checkpoint_ms, producers_ms, cleaner_ms):
            if due_ms is not None:
                self._io.timers.set(self._maintain, max(due_ms, self._next_maintenance_ms(now_ms)))

    def _next_maintenance_ms(self, now_ms: int) -> int:
        """Each log has its moment in the second. All at once, they would stall the loop."""
        moment_ms = self.id.number * 137
        return now_ms + _MAINTENANCE_MS - (now_ms - moment_ms) % _MAINTENANCE_MS

    def _retire_idle_tail(self, now_ms: int) -> int | None:
        """Return when to look again, if the log still has a tail."""
        last_ms = self._state.active.last_append_ms or 0
        if self._tail and abs(now_ms - last_ms) >= _MAINTENANCE_MS and self.write_tail():
            self._drop_tail()
            self.listener.log_synced(self)  # That write may have failed when it was due.
        return now_ms if self._tail else None

    def _checkpoint_if_due(self, now_ms: int) -> int | None:
        """Return when it will be due, if a change is waiting."""
        if self._state.changed:
            if self._changed_ms is None:
                self._changed_ms = now_ms
            due_ms = self._changed_ms + self._checkpoint_wait_ms()
            if self._changed_ms <= now_ms < due_ms:
                return due_ms
            self._syncer.checkpoint()
        self._changed_ms, self._checkpointed_bytes = None, self._state.active.size_bytes
        return None

    def _checkpoint_wait_ms(self) -> int:
        limits = self._io.limits
        unread_bytes = self._state.active.size_bytes - self._checkpointed_bytes
        if self._tail and self._acks_wait_for_sync and unread_bytes < _MOST_RECOVERED_BYTES:
            turn = self.id.number * 13 % 64  # So that a topic's partitions are not all due at once.
            return limits.busy_checkpoint_ms * (96 + turn) // 128
        return limits.sync_interval_ms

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

    def close(self, *, discard: bool = False) -> None:
        """Let go of the files, syncing nothing. Unless they are discarded, the journal keeps what
        it has of them."""
        self.write_tail()
        self._state.is_discarded = discard
        self._go_offline(_Phase.CLOSED, StorageFailed(f"{self._state.folder} is closed."))

    def _go_offline(self, phase: _Phase, error: Error) -> None:
        self._set_phase(phase)
        self._offline_error, self._state.is_abandoned = error, True
        self._drop_tail()
        self._syncer.stop()
        self._cleaner.stop()
        self._io.retire(self._state.segments)
        self._io.timers.cancel(self._maintain)
