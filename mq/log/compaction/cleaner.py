"""The cleaner: it plans passes of compaction and trimming, paces them, and swaps their files in.

A swap only changes the list of segments. It becomes durable, all at once, when the next checkpoint
is renamed into place; the old files go after that.
"""

import logging
from collections.abc import Callable, Generator
from enum import Enum, auto
from itertools import takewhile
from typing import TYPE_CHECKING, TypeVar

from mq.log import retention
from mq.log.clock import Now
from mq.log.compaction.passes import (
    CompactionPass,
    CompactionPlan,
    CompactionResult,
    Replacement,
    TrimPass,
    TrimPlan,
)
from mq.log.compaction.progress import find_delete_horizon
from mq.log.errors import SHORTAGES, LogDamaged, explain
from mq.log.io.context import IoContext
from mq.log.io.threads import IoPool, JobDone, JobResult
from mq.log.segment import LogState, Segment
from mq.log.syncer import Syncer
from mq.protocol.errors import Error
from mq.protocol.settings import TopicConfig
from mq.records import BYTES_PER_KEY

if TYPE_CHECKING:
    from mq.log.log import Log

T = TypeVar("T")
_StepResult = Replacement | CompactionResult | TrimPlan | None

_RETRY_MS = 10_000
_logger = logging.getLogger(__name__)


class _Mode(Enum):
    """Whether the cleaner may work. In any mode but ENABLED, a pass gives up at its next step.

    | From    | Event                                     | To      |
    |---------|-------------------------------------------|---------|
    | ENABLED | `hold`: a pass or a patcher found damage  | HELD    |
    | HELD    | `release`: the damage has been patched    | ENABLED |
    | any     | `stop`: the log is cut, closed or failed  | STOPPED |
    """

    ENABLED = auto()
    HELD = auto()
    STOPPED = auto()


class _Stage(Enum):
    """Where the log's pass stands. A shard has one slot for a pass.

    | From    | Event                                               | To      |
    |---------|-----------------------------------------------------|---------|
    | IDLE    | `review` finds work                                 | QUEUED  |
    | QUEUED  | It gets the slot, but the work has gone             | IDLE    |
    | QUEUED  | It gets the slot                                    | RUNNING |
    | RUNNING | A step ends while writers are ahead of the device   | PAUSED  |
    | PAUSED  | The next tick, or `stop`                            | RUNNING |
    | RUNNING | The last step ends, or the pass has been given up   | IDLE    |
    """

    IDLE = auto()
    QUEUED = auto()
    RUNNING = auto()
    PAUSED = auto()


class Cleaner:
    """Cleans one `LogState`. It belongs to the loop; an I/O thread runs the steps of its pass."""

    _pass: CompactionPass | TrimPass
    _steps: Generator[_StepResult, None, None]
    """These two exist only while a pass is RUNNING or PAUSED."""

    def __init__(
        self,
        io: IoContext,
        log: "Log",
        state: LogState,
        syncer: Syncer,
        log_retention: retention.Retention,
    ) -> None:
        self._io = io
        self._log = log
        self._state = state
        self._syncer = syncer
        self._retention = log_retention
        self._mode, self._stage = _Mode.ENABLED, _Stage.IDLE
        self._goal = 0
        """Passes follow each other until they have cleaned up to here, whatever the ratio."""

        self._retry_ms = 0

    @property
    def is_busy(self) -> bool:
        return self._stage is not _Stage.IDLE

    @property
    def may_have_compacted(self) -> bool:
        return self._log.config.compacts or self._state.cleaning.offset > 0

    def review(self, now_ms: int) -> int | None:
        """Queue a pass if one is due. Otherwise return when to look again, if ever."""
        if self._stage is not _Stage.IDLE or self._mode is not _Mode.ENABLED:
            return None
        if now_ms < self._retry_ms <= now_ms + _RETRY_MS:
            return self._retry_ms
        if self._find_work(now_ms):
            self._stage = _Stage.QUEUED
            self._io.compaction_slots.acquire(self._start)
            return None
        state, config = self._state, self._log.config
        if not config.compacts:
            return None
        if state.active.base_offset > state.stable_offset(self._log.high_watermark):
            return now_ms
        now = self._io.clock.at(now_ms)
        _, aged_ms = find_delete_horizon(state.cleaning, config, self._log.cleaned_by_all, now)
        _, old_enough_ms = _old_enough(state.segments[:-1], config, now)
        late_ms = self._overdue_ms(state.segments[:-1])
        due = aged_ms, old_enough_ms, late_ms if late_ms is not None and late_ms > now_ms else None
        return min((due_ms for due_ms in due if due_ms is not None), default=None)

    def hold(self) -> None:
        if self._mode is _Mode.ENABLED:
            self._mode = _Mode.HELD

    def release(self) -> None:
        if self._mode is _Mode.HELD:
            self._mode = _Mode.ENABLED
        self._log.schedule_maintenance()

    def stop(self) -> None:
        self._mode = _Mode.STOPPED
        self._io.timers.cancel(self._resume)
        self._resume(0)

    def swap(self, replacement: Replacement) -> None:
        """Put a new segment in the place of old ones, unless retention has taken one of those."""
        if self._mode is _Mode.STOPPED:
            return
        old, new = replacement
        if any(segment.stale for segment in old):
            self._state.expired.append(new)
        else:
            self._state.replace(old, new)
            self._io.retire(old)
        self._syncer.checkpoint()

    # Planning

    def _find_work(self, now_ms: int) -> TrimPlan | CompactionPlan | None:
        if self._mode is not _Mode.ENABLED:
            return None
        if trim := self._retention.plan_trim(now_ms):
            return trim
        return self._plan_compaction(now_ms) if self._log.config.compacts else None

    def _plan_compaction(self, now_ms: int) -> CompactionPlan | None:
        state, config = self._state, self._log.config
        cleaning, now = state.cleaning, self._io.clock.at(now_ms)
        segments = cleanable(state.segments, state.stable_offset(self._log.high_watermark))
        segments, _ = _old_enough(segments, config, now)
        successor = state.segments[len(segments)]
        delete_horizon, _ = find_delete_horizon(cleaning, config, self._log.cleaned_by_all, now)
        dirty = range(max(cleaning.offset, state.base_offset), successor.base_offset)
        dirty_bytes = sum(s.size_bytes for s in segments if s.next_offset > dirty.start)
        due_bytes = config.min_cleanable_dirty_ratio * sum(s.size_bytes for s in segments)
        is_late = (late_ms := self._overdue_ms(segments)) is not None and late_ms <= now_ms
        if not (dirty and (dirty_bytes >= due_bytes or is_late or dirty.start < self._goal)):
            first = cleaning.tombstones[0].first_offset if cleaning.tombstones else delete_horizon
            if first >= delete_horizon:
                return None
            segments = [
                s for s in segments if first < s.next_offset and s.base_offset < delete_horizon
            ]
            dirty = range(cleaning.offset, cleaning.offset)
        half_bytes = retention.segment_bytes(config) // 2
        return CompactionPlan(
            segments,
            dirty,
            delete_horizon,
            max_keys=max(self._io.limits.compaction_bytes // BYTES_PER_KEY, 1),
            # Merging holds on to more old files at a time.
            merge_below_bytes=0 if self._io.space.full else half_bytes,
            merge_within_ms=retention.span_ms(config),
            successor=successor,
            with_aborts=list(state.with_aborts),
            epochs=state.epochs,
        )

    def _overdue_ms(self, segments: list[Segment]) -> int | None:
        """When the oldest record that no pass has seen reaches `max.compaction.lag.ms`."""
        dirty = (each for each in segments if each.next_offset > self._state.cleaning.offset)
        lag_ms = self._log.config.max_compaction_lag_ms
        return next(((each.first_append_ms or 0) + lag_ms for each in dirty), None)

    # Running a pass

    def _start(self) -> bool:
        plan = self._find_work(self._io.timers.now_ms)
        if plan is None:
            self._stage = _Stage.IDLE
            self._log.schedule_maintenance()
            return False
        if isinstance(plan, CompactionPlan):
            self._goal = max(self._goal, plan.dirty.stop)
            self._pass = CompactionPass(self._io.disk, plan)
        else:
            self._pass = TrimPass(self._io.disk, plan, self._state.epochs)
        self._steps = self._pass.steps()
        self._step()
        return True

    def _step(self) -> None:
        self._stage, config = _Stage.RUNNING, self._log.config
        is_wanted = config.compacts if isinstance(self._pass, CompactionPass) else config.deletes
        if self._mode is _Mode.ENABLED and is_wanted:
            self._submit(self._steps.__next__, self._stepped)
        else:
            self._submit(self._give_up, self._end)

    def _submit(self, job: Callable[[], T], done: JobDone[T]) -> None:
        self._io.folder_jobs.add(self._log.id, job, done, IoPool.COMPACTION)

    def _stepped(self, finished: JobResult[_StepResult]) -> None:
        try:
            result = finished.result()
        except (OSError, Error) as error:
            self._submit(self._give_up, self._end)
            self._note_failure(error)
            return
        if isinstance(result, CompactionResult | TrimPlan):
            self._note_success(result)
            self._end(finished)
            return
        if result:
            self.swap(result)
        if self._io.write_behind.congested and self._mode is not _Mode.STOPPED:
            self._stage = _Stage.PAUSED
            self._io.timers.set(self._resume)  # Writers go first: one step a tick.
        else:
            self._step()

    def _resume(self, now_ms: int) -> None:
        if self._stage is _Stage.PAUSED:
            self._step()

    def _give_up(self) -> None:
        """On the I/O thread."""
        self._steps.close()
        # Once the log has let go of its folder, the next recovery removes the draft.
        if self._pass.draft and self._mode is not _Mode.STOPPED:
            self._io.trash.throw(self._pass.draft)

    def _note_success(self, result: CompactionResult | TrimPlan) -> None:
        if self._mode is _Mode.STOPPED:
            return
        state, now_ms = self._state, self._io.timers.now_ms
        if isinstance(result, TrimPlan):
            self._retention.note_trimmed(result, now_ms)
        else:
            state.cleaning = state.cleaning.after_pass(*result, now_ms)
            state.changed = True
            self._syncer.checkpoint()

    def _note_failure(self, cause: OSError | Error) -> None:
        if self._mode is _Mode.STOPPED:
            return
        error = explain(cause, self._state.folder)
        if isinstance(error, LogDamaged):
            self.hold()
            self._log.listener.log_damaged(self._log, error)
        elif isinstance(error, SHORTAGES):
            _logger.warning("Compaction is put off. %s", error)
            self._retry_ms = self._io.timers.now_ms + _RETRY_MS
        else:
            self._log.fail(error)

    def _end(self, finished: JobResult[object]) -> None:
        try:
            finished.result()
        except OSError as error:
            self._note_failure(error)
        self._stage = _Stage.IDLE
        del self._pass, self._steps
        self._io.compaction_slots.release()
        self._log.schedule_maintenance()


def cleanable(segments: list[Segment], stable_offset: int) -> list[Segment]:
    """The full segments that no truncation can reach, and no transaction can still change."""
    return list(takewhile(lambda segment: segment.next_offset <= stable_offset, segments[:-1]))


def _old_enough(
    segments: list[Segment], config: TopicConfig, now: Now
) -> tuple[list[Segment], int | None]:
    """Those that `min.compaction.lag.ms` lets a pass have, and when the next one joins them."""
    if lag_ms := config.min_compaction_lag_ms:
        for count, segment in enumerate(segments):
            if (due_ms := now.due_ms(segment.last_append_ms or now.ms, lag_ms)) > now.ms:
                return segments[:count], due_ms
    return segments, None
