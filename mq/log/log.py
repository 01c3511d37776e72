"""One partition's log, as the shard's loop sees it. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from mq.log import ages, formats
from mq.log.ages import AgeLookup
from mq.log.appender import Appender
from mq.log.checkpoint import PendingCheckpoint
from mq.log.compaction.cleaner import Cleaner
from mq.log.dating import TimestampLookup
from mq.log.errors import explain
from mq.log.formats import Checkpoint, Origin
from mq.log.io.context import IoContext
from mq.log.io.threads import IoPool, JobResult
from mq.log.label import Label
from mq.log.leader_epochs import EpochEnd, end_of_epoch, epoch_at, epochs_below
from mq.log.lease import SegmentRef
from mq.log.patcher import OpenPatcher
from mq.log.preview import RetentionPreview
from mq.log.reader import LogRead
from mq.log.recovery import Recovery
from mq.log.retention import Retention
from mq.log.segment import Segment, segments_that_may_abort
from mq.log.state import LogState
from mq.log.syncer import Syncer
from mq.log.timestamps import OffsetForTimeSearch, segments_to_search
from mq.protocol.errors import Error, StorageFailed
from mq.protocol.fetch import Age
from mq.protocol.metadata import PartitionId, ReplicaLabel
from mq.protocol.settings import UNLIMITED, TopicConfig

_MAINTENANCE_MS = 1000
"""How often a log that is written to, or waits for something, is looked after."""


class LogListener(Protocol):
    def log_synced(self, log: "Log") -> None:
        """`synced_offset`, `cleaned_offset` or `saved_deleted_below` rose."""

    def log_damaged(self, log: "Log", error: Error) -> None:
        """Compaction found damage and has stopped. The rest of the log can still be used."""

    def log_failed(self, log: "Log", error: Error) -> None:
        """The log is dead until it is opened again. Never called from inside a log's method."""


class Log:
    """Its `append`, `append_copied` and `sync` are those of an `Appender`."""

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
        self._io = io
        self._listener = listener
        self._label = Label(io, id, state.folder, label, self._label_failed)
        self._label.is_saved = has_label
        self.config = label.topic.config
        self._dead: Error | None = None
        self._changed_ms: int | None = None
        self.high_watermark = state.saved_high_watermark
        """Set by the replica and saved with checkpoints."""

        self.sendfile_below = 0
        """Set by the replica: batches below this may be on their way to a socket, by `sendfile`."""

        self._adopt(state)
        self._label.save()

    @property
    def base_offset(self) -> int:
        """Where the files begin, and so does a copy of the log."""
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
        return self._syncer.synced_offset

    @property
    def ackable_offset(self) -> int:
        """How far the log counts towards an acknowledgement.

        A topic may ask for no more than the page cache. A transaction's batches are synced all the
        same, since its decision and its offsets are, and would outlive them.
        """
        synced = self._syncer.synced_offset
        if self.config.flush_messages == 1 or synced < self._appender.transactional_below:
            return synced
        return self.end_offset

    @property
    def label(self) -> ReplicaLabel:
        return self._label.text

    @property
    def stable_offset(self) -> int:
        """The high watermark, or the start of the first transaction that is undecided below it.

        Never below the start, though a deletion may have passed such a transaction's first record.
        """
        state = self._state
        return max(state.stable_offset(self.high_watermark), state.deleted_below)

    @property
    def cleaned_offset(self) -> int:
        """How far the log is durably compacted."""
        return min(self._state.saved_cleaned_offset, self._state.cleaning.offset)

    @property
    def cleaned_by_all(self) -> int:
        """The lowest `cleaned_offset` of all replicas. Tombstones and markers go only below it."""
        return self._cleaner.cleaned_by_all

    @cleaned_by_all.setter
    def cleaned_by_all(self, offset: int) -> None:
        if offset != self._cleaner.cleaned_by_all:
            self._cleaner.cleaned_by_all = offset
            self._visit_soon()

    @property
    def size_bytes(self) -> int:
        return self._state.size_bytes

    @property
    def last_epoch(self) -> int | None:
        """The leader epoch of the last batch, even if retention has taken it."""
        return self._state.last_epoch

    @property
    def is_closed(self) -> bool:
        return self._dead is not None

    @property
    def may_read_more(self) -> bool:
        """Whether the shard has a descriptor to spare for a read that could wait."""
        return self._io.files.may_read_more

    @property
    def was_repaired(self) -> bool:
        """Whether a repair has dropped batches that other replicas may still hold."""
        return self._state.was_repaired

    def end_of_epoch(self, epoch: int) -> EpochEnd:
        """The largest epoch not above this one, and its end; or `None` and the history's start."""
        return end_of_epoch(self._state.epochs, epoch, self.end_offset)

    def epoch_at(self, offset: int) -> int | None:
        """The leader epoch of the batch that holds the offset, if any does."""
        if offset >= self.end_offset:
            return None
        return epoch_at(self._state.epochs, offset, self.end_offset).epoch

    def relabel(self, label: ReplicaLabel) -> None:
        if label.agrees_with(self._label.text) or self._dead:
            return
        self._label.text, self._label.is_saved = label, False
        self.config = label.topic.config
        self._label.save()
        self._visit_soon()
        if label.topic.config.flush_messages != UNLIMITED:
            self.sync()

    def delete_below(self, offset: int) -> None:
        """Raise the start at once. The next checkpoint makes that durable, and then files go."""
        assert offset <= self.high_watermark
        if offset > self._state.deleted_below:
            self._state.deleted_below = offset
            self._state.changed = True
            self._syncer.checkpoint()
            self._visit_soon()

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
            aborts += map(
                self._ref,
                segments_that_may_abort(state.with_aborts, offset, segment.next_offset),
            )
        return LogRead(self._ref(segment), offset, below, max_bytes, aborts)

    def plan_time_search(self, timestamp_ms: int, below: int) -> OffsetForTimeSearch:
        offsets = range(self.start_offset, below)
        segments = segments_to_search(self._state.segments, timestamp_ms, offsets)
        return OffsetForTimeSearch([*map(self._ref, segments)], timestamp_ms, offsets)

    def plan_ages(self, offset: int, now_ms: int) -> AgeLookup | None:
        """What a follower needs beside a read from there, unless those batches are new."""
        if ages.is_new(self._state, offset, now_ms):
            return None
        now = self._io.clock.at(now_ms)
        return AgeLookup(self._io.disk, self._state, offset, now)

    def date_copied(self, start: int, leaders_ages: Sequence[Age], now_ms: int) -> None:
        """Call after `append_copied`, with where the log ended before it."""
        if ages.date_copied(self._state, start, leaders_ages, self._io.clock.at(now_ms)):
            self._syncer.checkpoint()  # Recovery would take them for new.

    def plan_retention(self, config: TopicConfig, now_ms: int) -> RetentionPreview:
        now = self._io.clock.at(now_ms)
        return RetentionPreview(self._io.disk, self._state, config, now, self._ref)

    def plan_timestamp_lookup(self, offset: int) -> TimestampLookup:
        segment = self._state.segments[self._state.segment_number(offset)]
        return TimestampLookup(self._ref(segment), offset)

    def origin(self) -> bytes:
        """What `restart_from` needs to continue at `base_offset`. May read one small file."""
        state = self._state
        try:
            producers = state.segments[0].load_snapshot(self._io.disk)
        except OSError as error:
            raise explain(error, state.folder) from None
        epochs = epochs_below(state.epochs, self.base_offset)
        return formats.ORIGIN.encode(Origin(self.base_offset, epochs, producers))

    def truncate(self, offset: int, done: Callable[[], object]) -> None:
        """Cut to the batch boundary at or below `offset`, durably.

        Until `done`, the log shows its old state and takes no appends. If it fails or is
        closed first, `done` is never called.
        """
        self._cut(lambda recovery, checkpoint: recovery.truncate(checkpoint, offset), offset, done)

    def restart_from(self, origin: bytes, done: Callable[[], object]) -> None:
        """Drop everything and continue from another log's `origin()`. Otherwise as `truncate`."""
        self._cut(lambda recovery, _: recovery.restart(formats.ORIGIN.decode(origin)), 0, done)

    # What follows is for the rest of this package.

    def refusal(self, cause: OSError) -> Error:
        """Act on a failed write, and say what it means."""
        error = explain(cause, self._state.folder)
        if not self._io.note_shortage(error):
            self.fail(error)
        return error

    def fail(self, cause: OSError | Error) -> None:
        if self._dead is None:
            error = explain(cause, self._state.folder)
            self._die(error)

            def report(_: object) -> None:
                if self._dead is error:
                    self._listener.log_failed(self, error)

            # Through a job, so that the caller of a failing append is not interrupted.
            self._io.threads.submit(lambda: None, report, IoPool.UPKEEP)

    def close(self) -> None:
        """Let go of the files, syncing nothing. The listener hears no more of this log."""
        self._die(StorageFailed(f"{self._state.folder} is closed."))

    def stop_compaction(self) -> None:
        self._cleaner.stop()

    def checkpoint(self) -> None:
        if self._state.changed or self.high_watermark != self._state.saved_high_watermark:
            self._syncer.checkpoint()

    @property
    def is_durable(self) -> bool:
        """Synced is not enough: recovery takes damage past the checkpoint for a torn tail."""
        return self._dead is None and self._state.saved_end_offset == self.end_offset

    def _die(self, error: Error) -> None:
        self._dead = error
        self._appender.stop(error)
        self._syncer.stop()
        self._cleaner.stop()
        self._io.retire(self._state.segments)
        self._io.timers.cancel(self._visit)

    def _adopt(self, state: LogState) -> None:
        self._state = state
        self.producers = state.producers
        self.high_watermark = max(self.start_offset, min(self.high_watermark, self.end_offset))
        on_synced = partial(self._listener.log_synced, self)
        self._syncer = Syncer(self._io, self, state, on_synced, self._visit_soon)
        on_damage = partial(self._listener.log_damaged, self)
        self._retention = Retention(self._io, self, state, self._visit_soon)
        self._cleaner = Cleaner(
            self._io,
            self,
            state,
            self._syncer,
            self._retention,
            self._visit_soon,
            on_damage,
        )
        appender = self._appender = Appender(
            self._io, self, state, self._syncer, self._written, self._visit_soon
        )
        self.patcher = OpenPatcher(self._io, self.id, state, appender, self._cleaner)
        # Bound here, so that no batch pays for a call that only passes it on.
        self.append = appender.append
        self.append_copied = appender.append_copied
        self.sync = appender.sync
        self._visit_soon()

    def _ref(self, segment: Segment) -> SegmentRef:
        return SegmentRef(self._io, self._state, segment, self._save_rebuilt_index)

    def _save_rebuilt_index(self, segment: Segment) -> None:
        self._state.unsaved[segment] = None
        self._state.changed = True
        self._visit_soon()

    def _label_failed(self, error: OSError) -> None:
        self.refusal(error)
        self._visit_soon()

    def _written(self, now_ms: int) -> None:
        self._io.timers.set(self._visit, now_ms + _MAINTENANCE_MS)
        if self._changed_ms is None:
            self._changed_ms = now_ms

    def _visit_soon(self) -> None:
        if self._dead is None:
            self._io.timers.set(self._visit)

    def _visit(self, now_ms: int) -> None:
        """Do what is due, and set the alarm for what is due next."""
        if self._dead or self._appender.is_cutting:
            return
        state = self._state
        self._label.save()
        expiry = self._retention.review(now_ms)
        if expiry.rolls:
            self._appender.roll()
        if expiry.segments:
            self._io.retire(state.expire(expiry.segments))
            self._syncer.checkpoint()
        self._appender.has_told = False
        checkpoint_ms = self._checkpoint_if_due(now_ms)
        sweep_ms, cleaning_ms = self.producers.expire(now_ms), self._cleaner.review(now_ms)
        for due_ms in (expiry.next_ms, checkpoint_ms, sweep_ms, cleaning_ms):
            if due_ms is not None:
                self._io.timers.set(self._visit, max(due_ms, now_ms + _MAINTENANCE_MS))

    def _checkpoint_if_due(self, now_ms: int) -> int | None:
        if self._state.changed:
            if self._changed_ms is None:
                self._changed_ms = now_ms
            due_ms = self._changed_ms + self._io.limits.sync_interval_ms
            if self._changed_ms <= now_ms < due_ms:
                return due_ms
            self._syncer.checkpoint()
        self._changed_ms = None
        return None

    def _cut(
        self,
        cut: Callable[[Recovery, Checkpoint], LogState],
        offset: int,
        done: Callable[[], object],
    ) -> None:
        assert not self._appender.is_cutting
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
            if self._dead is None:
                self.sendfile_below = min(self.sendfile_below, offset)
                self._adopt(state)
                done()

        self._appender.is_cutting = True
        self._cleaner.stop()
        self._syncer.hand_over(start)
