"""Syncing a log's own files: group commit for what the journal does not take, and checkpoints.

One fdatasync is in flight at a time, and the next covers all that came meanwhile. Each one moves
the recovery point, and writes it to the file `synced`. A checkpoint is captured as a sync begins
and written after that sync ends, beside the syncs that follow.
"""

from collections.abc import Callable
from contextlib import closing
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mq.log import formats, layout
from mq.log.checkpoint import PendingCheckpoint
from mq.log.errors import explain, is_out_of_files
from mq.log.formats import RecoveryPoint
from mq.log.io.caches import FileHandle
from mq.log.io.context import IoContext
from mq.log.io.disk import File
from mq.log.io.threads import IoPool, JobResult
from mq.log.segment import LogState, Segment

if TYPE_CHECKING:
    from mq.log.log import Log

_MAX_UNSAVED_SEGMENTS = 64


class _Stage(Enum):
    """Where a log's sync stands, and separately its checkpoint. Each needs a slot of the shard's.

    | From     | To       | A sync               | A checkpoint                      |
    |----------|----------|----------------------|-----------------------------------|
    | IDLE     | QUEUED   | `sync` is called     | `checkpoint` is called            |
    | QUEUED   | RUNNING  | It gets a slot       |                                   |
    | QUEUED   | ADMITTED |                      | It gets a slot, and calls `sync`  |
    | ADMITTED | RUNNING  |                      | That sync begins, and captures it |
    | RUNNING  | REPEAT   | `sync` is called     | `checkpoint` is called            |
    | RUNNING  | IDLE     | The fdatasync ends   | Its files are written             |
    | REPEAT   | QUEUED   | The fdatasync ends   | Its files are written             |
    | ADMITTED | IDLE     |                      | `stop` gives its slot back        |

    A call in any other stage changes nothing, since what is about to run covers it. After `stop`
    whatever is RUNNING ends, and nothing else begins.
    """

    IDLE = auto()
    QUEUED = auto()
    ADMITTED = auto()
    RUNNING = auto()
    REPEAT = auto()


class _Unsynced(NamedTuple):
    segment: Segment
    size_bytes: int
    handle: FileHandle | None
    has_gaps: bool


class _Sync(NamedTuple):
    """What one sync covers. The loop fills it in, and an I/O thread carries it out."""

    segments: list[_Unsynced]
    syncs_folder: bool
    point: RecoveryPoint
    synced_file: File | None
    then: Callable[[], None] | None


class Syncer:
    """Syncs one `LogState`. It belongs to the loop, but for `_flush`, which an I/O thread runs."""

    def __init__(self, io: IoContext, log: "Log", state: LogState) -> None:
        self._io = io
        self._log = log
        self._state = state
        self.needs_folder_sync = False
        """Whether a file has been created since the last sync began."""

        self._has_synced_file = False
        """Whether a sync of the folder has covered the name of the file `synced`."""

        self._sync_stage = self._checkpoint_stage = _Stage.IDLE
        self._stopped = False
        self._after_last_sync: Callable[[PendingCheckpoint], None] | None = None

    def sync(self) -> None:
        if self._sync_stage is _Stage.IDLE:
            self._sync_stage = _Stage.QUEUED
            self._io.sync_slots.acquire(self._start_sync)
        elif self._sync_stage is _Stage.RUNNING:
            self._sync_stage = _Stage.REPEAT

    def checkpoint(self) -> None:
        if len(self._state.unsaved) > _MAX_UNSAVED_SEGMENTS:
            self._io.behind_on_checkpoints.add(self._log.id)
        if self._checkpoint_stage is _Stage.IDLE:
            self._checkpoint_stage = _Stage.QUEUED
            self._io.checkpoint_slots.acquire(self._admit_checkpoint)
        elif self._checkpoint_stage is _Stage.RUNNING:
            self._checkpoint_stage = _Stage.REPEAT

    def sync_and_stop(self, then: Callable[[PendingCheckpoint], None]) -> None:
        """For a truncation: `then` gets a checkpoint of the whole log, which it must save."""
        self._after_last_sync = then
        self.sync()

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._io.behind_on_checkpoints.discard(self._log.id)
        if self._checkpoint_stage is _Stage.ADMITTED:
            self._checkpoint_stage = _Stage.IDLE
            self._io.checkpoint_slots.release()

    # Syncs

    def _start_sync(self) -> bool:
        if self._stopped:
            return False
        io, state = self._io, self._state
        if not self._log.write_tail():
            io.timers.set(lambda _: io.sync_slots.acquire(self._start_sync))
            return False
        point, synced_file = state.active.end_point(), None
        is_further = point.offset > state.segments_synced_offset
        if is_further and formats.must_sync_recovery_point(self._log.label):
            try:  # Opened here: by the time that the job runs, the path may be another log's.
                synced_file = formats.open_synced_file(io.disk, state.folder)
            except OSError:
                self._await_descriptor(lambda: io.sync_slots.acquire(self._start_sync))
                return False
            self.needs_folder_sync |= not self._has_synced_file
            self._has_synced_file = synced_file is not None
        unsynced = []
        for segment in (*state.expired, *state.unsaved):
            if segment.synced_bytes < segment.size_bytes:
                handle = io.files.find(segment)
                held, has_gaps = handle and handle.hold(), segment.has_unsynced_gaps
                unsynced.append(_Unsynced(segment, segment.size_bytes, held, has_gaps))
                segment.has_unsynced_gaps = False
                self.needs_folder_sync |= segment.synced_bytes == 0
        then: Callable[[], None] | None = None
        if self._after_last_sync:
            then = partial(self._hand_over, PendingCheckpoint(state, self._log.high_watermark))
        elif self._checkpoint_stage is _Stage.ADMITTED:
            self._checkpoint_stage = _Stage.RUNNING
            then = partial(self._save, PendingCheckpoint(state, self._log.high_watermark))
        sync = _Sync(unsynced, self.needs_folder_sync, point, synced_file, then)
        self._sync_stage, self.needs_folder_sync = _Stage.RUNNING, False
        self._submit(sync)
        return True

    def _submit(self, sync: _Sync) -> None:
        job, done = partial(self._flush, sync), partial(self._sync_ended, sync)
        self._io.threads.submit(job, done, IoPool.SYNC)

    def _await_descriptor(self, then: Callable[[], None]) -> None:
        self._io.files.ran_out()
        self._io.timers.set(lambda _: then())

    def _flush(self, sync: _Sync) -> None:
        """On an I/O thread: sync the segments, then the folder, then the recovery point."""
        disk, synced_file = self._io.disk, sync.synced_file
        try:
            for segment, _, handle, has_gaps in sync.segments:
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
            if sync.syncs_folder:
                disk.sync_folder(self._state.folder)
        except OSError as error:
            if synced_file and not is_out_of_files(error):
                synced_file.close()
            raise
        if synced_file:
            formats.write_recovery_point(synced_file, sync.point, sync=True)

    def _sync_ended(self, sync: _Sync, finished: JobResult[None]) -> None:
        point, error = sync.point, None
        try:
            finished.result()
        except OSError as cause:
            if is_out_of_files(cause):  # Not a failure: the sync stays in flight, and runs again.
                self._await_descriptor(partial(self._submit, sync))
                return
            error = cause
        for segment, size_bytes, handle, _ in sync.segments:
            segment.synced_bytes = size_bytes
            if handle:
                handle.release()
        if error and not self._stopped:
            self._log.fail(error)
        if is_further := not error and point.offset > self._state.segments_synced_offset:
            self._state.segments_synced_offset = point.offset
        if sync.then:
            sync.then()
        repeats, self._sync_stage = self._sync_stage is _Stage.REPEAT, _Stage.IDLE
        self._io.sync_slots.release()
        if repeats:
            self.sync()
        if is_further and not self._stopped and not self._after_last_sync:
            if not sync.synced_file:
                self._write_point(point)
            self._log.synced_to(point.offset)

    def _write_point(self, point: RecoveryPoint) -> None:
        """Without a sync. Nothing waits for this write, so a later one may overtake it."""
        is_latest = point.offset == self._state.segments_synced_offset
        if is_latest and not self._stopped and not self._after_last_sync:
            try:
                synced_file = formats.open_synced_file(self._io.disk, self._state.folder)
            except OSError:
                self._await_descriptor(partial(self._write_point, point))
                return
            if synced_file:
                formats.write_recovery_point(synced_file, point, sync=False)

    def _hand_over(self, pending: PendingCheckpoint) -> None:
        if self._after_last_sync and not self._stopped:
            self.stop()
            self._after_last_sync(pending)

    # Checkpoints

    def _admit_checkpoint(self) -> bool:
        if self._stopped:
            return False
        self._checkpoint_stage = _Stage.ADMITTED
        self.sync()
        return True

    def _save(self, pending: PendingCheckpoint) -> None:
        io = self._io
        if self._stopped:
            io.checkpoint_slots.release()
            return
        job = partial(pending.save, io.disk, io.trash)
        if pending.frees_space:
            job = partial(io.space.ballast.spend_on, job)
        io.folder_jobs.add(self._log.id, job, partial(self._saved, pending), IoPool.CHECKPOINT)

    def _saved(self, pending: PendingCheckpoint, finished: JobResult[None]) -> None:
        io, state = self._io, self._state
        repeats, self._checkpoint_stage = self._checkpoint_stage is _Stage.REPEAT, _Stage.IDLE
        before = state.saved_cleaned_offset, state.saved_deleted_below
        try:
            finished.result()
        except OSError as error:
            if io.note_shortage(explain(error, state.folder)):
                state.changed = True  # Maintenance tries again.
                self._log.schedule_maintenance()
            else:
                self._log.fail(error)
        else:
            for segment in pending.note_saved():
                if not segment.stale:
                    io.indexes.keep(segment)
        io.checkpoint_slots.release()
        io.trash.empty()
        if not self._stopped:
            io.behind_on_checkpoints.discard(self._log.id)
            if repeats:
                self.checkpoint()
            has_risen = (state.saved_cleaned_offset, state.saved_deleted_below) != before
            if has_risen and not self._after_last_sync:
                self._log.listener.log_checkpointed(self._log)
