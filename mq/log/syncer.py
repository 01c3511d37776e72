"""Making a log durable: group commit, checkpoints, and the hand-over to a cut.

One fdatasync is in flight at a time, and the next covers all that came meanwhile. A checkpoint
is captured as such a sync begins and written after it ends, beside the syncs that follow.
"""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol

from mq.log import flushed, layout
from mq.log.checkpoint import PendingCheckpoint
from mq.log.errors import explain, is_out_of_files
from mq.log.formats import RecoveryPoint
from mq.log.io.caches import FileHandle
from mq.log.io.context import IoContext
from mq.log.io.disk import File
from mq.log.io.threads import IoPool, JobResult
from mq.log.segment import Segment
from mq.log.state import LogState
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId, ReplicaLabel

_MAX_UNSAVED_SEGMENTS = 64


class Owner(Protocol):
    id: PartitionId
    high_watermark: int

    @property
    def label(self) -> ReplicaLabel: ...
    def fail(self, error: OSError | Error) -> None: ...


class _Unsynced(NamedTuple):
    segment: Segment
    size_bytes: int
    handle: FileHandle | None
    has_gaps: bool


class Syncer:
    """Serves one `LogState`, until `stop` or `hand_over`."""

    def __init__(
        self,
        io: IoContext,
        owner: Owner,
        state: LogState,
        on_synced: Callable[[], None],
        on_postponed: Callable[[], None],
    ) -> None:
        self._io = io
        self._owner = owner
        self._state = state
        self._on_synced = on_synced
        self._on_postponed = on_postponed
        self.synced_offset = state.active.next_offset
        self.has_new_names = False
        """Whether the folder needs a sync too."""

        self._has_named_note = False
        self._stopped = False
        self._wants_sync = self._syncing = False
        self._wants_checkpoint = self._checkpointing = False
        self._may_capture = False
        self._heir: Callable[[PendingCheckpoint], None] | None = None

    def sync(self) -> None:
        self._wants_sync = True
        if not self._syncing:
            self._syncing = True
            self._io.sync_slots.acquire(self._start_sync)

    def checkpoint(self) -> None:
        if len(self._state.unsaved) > _MAX_UNSAVED_SEGMENTS:
            self._io.behind_on_checkpoints.add(self._owner.id)
        self._wants_checkpoint = True
        if not self._checkpointing:
            self._checkpointing = True
            self._io.checkpoint_slots.acquire(self._start_checkpoint)

    def hand_over(self, heir: Callable[[PendingCheckpoint], None]) -> None:
        """Sync everything, stop, and pass on a capture of the whole log, yet to be saved."""
        self._heir = heir
        self.sync()

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._io.behind_on_checkpoints.discard(self._owner.id)
        if self._may_capture:
            self._may_capture = False
            self._io.checkpoint_slots.release()

    def _start_checkpoint(self) -> bool:
        if self._stopped:
            return False
        self._may_capture = True
        self.sync()
        return True

    def _start_sync(self) -> bool:
        if self._stopped:
            return False
        state = self._state
        point, note = flushed.end_of(state.active), None
        if point.offset > self.synced_offset and flushed.must_be_synced(self._owner.label):
            try:  # Opened here: by the time that the job runs, the path may be another log's.
                note = flushed.open_note(self._io.disk, state.folder)
            except OSError:
                self._await_descriptor(lambda: self._io.sync_slots.acquire(self._start_sync))
                return False
            self.has_new_names |= not self._has_named_note
            self._has_named_note = note is not None
        unsynced = []
        for segment in (*state.expired, *state.unsaved):
            if segment.synced_bytes < segment.size_bytes:
                handle = self._io.files.find(segment)
                held, has_gaps = handle and handle.hold(), segment.has_unsynced_gaps
                unsynced.append(_Unsynced(segment, segment.size_bytes, held, has_gaps))
                segment.has_unsynced_gaps = False
                self.has_new_names |= segment.synced_bytes == 0
        then: Callable[[], None] | None = None
        if self._heir:
            then = partial(self._pass_on, PendingCheckpoint(state, self._owner.high_watermark))
        elif self._may_capture:
            self._may_capture = self._wants_checkpoint = False
            then = partial(self._save, PendingCheckpoint(state, self._owner.high_watermark))
        job = partial(self._sync, unsynced, self.has_new_names, note, point)
        done = partial(self._sync_ended, unsynced, point, note is not None, then)
        self._wants_sync = self.has_new_names = False
        self._submit(job, done)
        return True

    def _submit(self, job: Callable[[], None], done: Callable[[JobResult[None]], None]) -> None:
        """A sync that found no descriptor has not failed. It stays in flight, and runs again."""

        def ended(finished: JobResult[None]) -> None:
            try:
                finished.result()
            except OSError as error:
                if is_out_of_files(error):
                    self._await_descriptor(partial(self._submit, job, done))
                    return
            done(finished)

        self._io.threads.submit(job, ended, IoPool.SYNC)

    def _await_descriptor(self, then: Callable[[], None]) -> None:
        self._io.files.ran_out()
        self._io.timers.set(lambda _: then())

    def _sync(
        self,
        unsynced: list[_Unsynced],
        has_new_names: bool,
        note: File | None,
        point: RecoveryPoint,
    ) -> None:
        try:
            self._sync_files(unsynced, has_new_names)
        except OSError as error:
            if note and not is_out_of_files(error):
                note.close()
            raise
        if note:
            flushed.write(note, point, sync=True)

    def _sync_files(self, unsynced: list[_Unsynced], has_new_names: bool) -> None:
        disk = self._io.disk
        for segment, _, handle, has_gaps in unsynced:
            paths = [segment.sibling(layout.GAPS)] if has_gaps else []
            if handle:
                handle.file.sync()
            else:
                paths.append(segment.path)
            try:
                for path in paths:
                    with closing(disk.open(path)) as file:
                        file.sync()
            except FileNotFoundError:
                if not segment.stale:  # An expired segment's file may go at any moment.
                    raise
        if has_new_names:
            disk.sync_folder(self._state.folder)

    def _sync_ended(
        self,
        unsynced: list[_Unsynced],
        point: RecoveryPoint,
        is_noted: bool,
        then: Callable[[], None] | None,
        finished: JobResult[None],
    ) -> None:
        for segment, size_bytes, handle, _ in unsynced:
            segment.synced_bytes = size_bytes
            if handle:
                handle.release()
        try:
            finished.result()
        except OSError as error:
            if not self._stopped:
                self._owner.fail(error)
        if then:
            then()
        self._syncing = False
        self._io.sync_slots.release()
        if self._wants_sync:
            self.sync()
        if point.offset > self.synced_offset and not self._stopped and not self._heir:
            self.synced_offset = point.offset
            if not is_noted:
                self._note(point)
            self._on_synced()

    def _note(self, point: RecoveryPoint) -> None:
        """Nothing waits for this note, so a later one may overtake it."""
        if point.offset == self.synced_offset and not self._stopped and not self._heir:
            try:
                note = flushed.open_note(self._io.disk, self._state.folder)
            except OSError:
                self._await_descriptor(partial(self._note, point))
                return
            if note:
                flushed.write(note, point, sync=False)

    def _pass_on(self, pending: PendingCheckpoint) -> None:
        if self._heir and not self._stopped:
            self.stop()
            self._heir(pending)

    def _save(self, pending: PendingCheckpoint) -> None:
        io = self._io
        if self._stopped:
            io.checkpoint_slots.release()
            return
        job = partial(pending.save, io.disk, io.trash)
        if pending.frees_space:
            job = partial(io.space.ballast.spend_on, job)
        io.folder_jobs.add(self._owner.id, job, partial(self._saved, pending), IoPool.CHECKPOINT)

    def _saved(self, pending: PendingCheckpoint, finished: JobResult[None]) -> None:
        self._checkpointing = False
        marks = self._saved_marks()
        try:
            finished.result()
        except OSError as error:
            self._save_failed(error)
        else:
            for segment in pending.note_saved():
                if not segment.stale:
                    self._io.indexes.keep(segment)
        self._io.checkpoint_slots.release()
        self._io.trash.empty()
        if not self._stopped:
            self._io.behind_on_checkpoints.discard(self._owner.id)
            if self._wants_checkpoint:
                self.checkpoint()
            if self._saved_marks() != marks and not self._heir:
                self._on_synced()

    def _saved_marks(self) -> tuple[int, int]:
        return self._state.saved_cleaned_offset, self._state.saved_deleted_below

    def _save_failed(self, error: OSError) -> None:
        if self._io.note_shortage(explain(error, self._state.folder)):
            self._state.changed = True
            self._on_postponed()
        else:
            self._owner.fail(error)
