"""One shard's logs: opening, deleting and setting aside their folders, and their upkeep."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from mq.log import layout, patching, retention
from mq.log.append import end_appends
from mq.log.clock import LEAST_STEP_MS
from mq.log.errors import explain
from mq.log.io.context import IoContext
from mq.log.io.disk import Disk
from mq.log.io.limits import StorageLimits
from mq.log.io.threads import IoPool, IoThreads, JobResult
from mq.log.journal.replay import finish_replay
from mq.log.log import Log, LogListener
from mq.log.recovery import Recovery
from mq.log.segment import LogState
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId, ReplicaLabel

_ASIDES = (layout.LATEST_ASIDE, layout.FIRST_ASIDE)
_logger = logging.getLogger(__name__)


class Storage:
    """Only the shard's loop may touch it. The shards of a node share `root`.

    Operations on one partition take effect in the order of the calls. The caller's duties:

    1. Before any shard of the node makes one, call `replay_journals`.
    2. `open` each log, and wait for `done`. After each round of appends, call `end_turn`.
    3. Call `observe_clock` with each reading of the wall clock, `tick` a few times a second, and
       run the callbacks of the I/O threads.
    4. Refuse writes while it is `full`, and hold back acknowledgements while it is `congested`.
    5. `close` it, and report a clean stop only if that returns true.
    """

    def __init__(
        self,
        disk: Disk,
        threads: IoThreads,
        root: Path,
        limits: StorageLimits,
        listener: LogListener,
    ) -> None:
        disk.make_folder(root)
        disk.sync_folder(root.parent)
        self._disk = disk
        self._root = root
        self._listener = listener
        self._io = IoContext(disk, threads, root, limits)
        self.space = self._io.space
        self.journal = self._io.journal
        self._logs: dict[PartitionId, Log] = {}
        self._last_opening: dict[PartitionId, object] = {}
        self._moves = 0
        self._clock_offset_ms: int | None = None
        found = [folder for name in disk.names(root) if (folder := layout.parse_folder(name))]
        self._stored = sorted({id for id, _ in found})
        self._with_aside = {id for id, suffix in found if suffix in _ASIDES}

    @property
    def free_bytes(self) -> int:
        return self._io.space.free_bytes

    @property
    def full(self) -> bool:
        """Whether free space has come down to the reserve, and is not yet well above it again."""
        return self.space.full

    @property
    def half_of_reserve_left(self) -> bool:
        return self.free_bytes > self._io.limits.reserve_bytes // 2

    @property
    def short_of_files(self) -> bool:
        """Whether file descriptors have run out lately."""
        return self._io.files.scarce_ticks > 0

    @property
    def congested(self) -> bool:
        """Whether writers are too far ahead of the device. It clears when an I/O job ends."""
        return self._io.write_behind.congested or bool(self._io.behind_on_checkpoints)

    @property
    def moving_folders(self) -> bool:
        """Whether a deletion or setting aside has yet to free its folder's name."""
        return self._moves > 0

    def stored(self) -> list[PartitionId]:
        """The partitions that had a folder at start-up, whichever shard owns them."""
        return list(self._stored)

    def open(
        self, id: PartitionId, label: ReplicaLabel, done: Callable[[Log | Error], object]
    ) -> None:
        """Create or recover a log, closing any that is open under this id.

        `done` is called once. If a later call has ended the log by then, it arrives closed.
        """
        self._close(id)
        opening = self._last_opening[id] = object()
        folder = layout.partition_folder(self._root, id)
        recovery = Recovery(self._disk, self._io.trash, folder)

        def recover() -> tuple[LogState, bool]:
            finish_replay(self._disk, self._root, id)
            state = recovery.open(label)
            now = self._io.clock.at(self._io.timers.now_ms)
            retention.expire_before_opening(self._disk, state, label.topic.config, now)
            return state, recovery.has_label(label)

        def finish(finished: JobResult[tuple[LogState, bool]]) -> None:
            is_wanted = self._last_opening.get(id) is opening
            try:
                state, has_label = finished.result()
            except (OSError, Error) as cause:
                error = explain(cause, folder)
                self._io.note_shortage(error)
                done(error)
                return
            has_label |= not is_wanted
            log = Log(self._io, self._listener, id, label, state, has_label=has_label)
            if is_wanted:
                self._logs[id] = log
            else:
                log.close()
            done(log)

        self._io.folder_jobs.add(id, recover, finish, IoPool.RECOVERY)

    def delete(self, id: PartitionId) -> None:
        self._close(id, discard=True)
        self._with_aside.discard(id)
        self._move_folders(id, partial(self._throw, id, ("", layout.DRAFT, *_ASIDES)))

    def set_aside(self, id: PartitionId) -> None:
        """Keep the files under another name, so that the next `open` starts empty."""
        self._close(id, discard=True)
        self._with_aside.add(id)
        self._move_folders(id, partial(self._rename_aside, id))

    def discard_set_aside(self, id: PartitionId) -> None:
        if id in self._with_aside:
            self._with_aside.remove(id)
            self._move_folders(id, partial(self._throw, id, _ASIDES))

    def patcher(self, id: PartitionId) -> patching.Patcher:
        """For a log that does not open. An open one has its own."""
        return patching.Patcher(self._io, id, layout.partition_folder(self._root, id))

    def salvage(
        self, id: PartitionId, offsets: range, is_closed: bool, done: Callable[[bytes], object]
    ) -> None:
        """Sound batches from the first offset on, out of a closed log or a copy set aside."""
        suffixes = ("", *_ASIDES) if is_closed else _ASIDES

        def run() -> bytes:
            for suffix in suffixes:
                folder = layout.partition_folder(self._root, id, suffix)
                with suppress(OSError, Error):  # Most are not there, and any may move meanwhile.
                    if batches := patching.salvage(self._disk, folder, offsets):
                        return batches
            return b""

        self._io.threads.submit(run, lambda job: done(job.result()), IoPool.RECOVERY)

    def observe_clock(self, wall_ms: int, monotonic_ms: int) -> None:
        """Call with each reading of the wall clock before a log gets it, so that steps are seen."""
        last_ms, self._clock_offset_ms = self._clock_offset_ms, wall_ms - monotonic_ms
        if last_ms is not None and abs(self._clock_offset_ms - last_ms) >= LEAST_STEP_MS:
            self._io.clock.add_step(monotonic_ms + last_ms, wall_ms)

    def end_turn(self) -> None:
        """Start to write and sync what has been appended. The listener may be called."""
        if self._io.appended:
            end_appends(self._io.appended)
        self.journal.write()

    def tick(self, now_ms: int) -> None:
        """Call a few times a second, with the wall clock."""
        self.journal.tick(now_ms)
        self._io.timers.fire(now_ms)
        self._io.space.tick(now_ms)
        self._io.files.tick()
        self._io.trash.empty()

    def close(self) -> bool:
        """Block until every log is synced and closed. Return whether all of them are durable."""
        threads = self._io.threads
        self._io.trash.stop()
        for log in self._logs.values():
            log.stop_compaction()
        threads.drain()
        for log in self._logs.values():
            log.checkpoint()
        threads.drain()
        is_durable = all(log.is_durable for log in self._logs.values())
        for id in list(self._logs):
            self._close(id)
        self.journal.close()
        threads.drain()
        return is_durable

    def _close(self, id: PartitionId, *, discard: bool = False) -> None:
        self._last_opening.pop(id, None)
        if log := self._logs.pop(id, None):
            log.close(discard=discard)

    def _move_folders(self, id: PartitionId, move: Callable[[], None]) -> None:
        def run() -> None:
            self._io.space.ballast.spend_on(move)
            self._disk.sync_folder(self._root)

        def finish(finished: JobResult[None]) -> None:
            self._moves -= 1
            try:
                finished.result()
            except OSError as error:
                _logger.error("Cannot move %s: %s", layout.partition_folder(self._root, id), error)
            self._io.trash.empty()

        self._moves += 1
        self._io.folder_jobs.add(id, run, finish, IoPool.RECOVERY)

    def _throw(self, id: PartitionId, suffixes: tuple[str, ...]) -> None:
        for suffix in suffixes:
            self._io.trash.throw(layout.partition_folder(self._root, id, suffix))

    def _rename_aside(self, id: PartitionId) -> None:
        """The first copy stays, since later ones may be only partial copies of the leader's."""
        folder = layout.partition_folder(self._root, id)
        if not self._disk.exists(folder):
            return
        target = layout.partition_folder(self._root, id, layout.FIRST_ASIDE)
        if self._disk.exists(target):
            target = layout.partition_folder(self._root, id, layout.LATEST_ASIDE)
            self._io.trash.throw(target)
        self._disk.rename(folder, target)
