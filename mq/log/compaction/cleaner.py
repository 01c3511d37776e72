"""Compaction and trimming on the loop: plans passes, paces their steps, and swaps their files in.

A swap only changes the list of segments. It becomes durable, all at once, when the next checkpoint
is renamed into place; the old files go after that.
"""

import logging
from collections.abc import Callable, Generator
from itertools import takewhile
from typing import Protocol, TypeVar

from mq.log import retention
from mq.log.clock import Now
from mq.log.compaction.passes import CompactionPass, CompactionPlan, CompactionResult, Replacement
from mq.log.compaction.progress import find_delete_horizon
from mq.log.compaction.trimming import TrimPass, TrimPlan
from mq.log.errors import SHORTAGES, LogDamaged, explain
from mq.log.io.context import IoContext
from mq.log.io.threads import IoPool, JobResult
from mq.log.segment import Segment
from mq.log.state import LogState
from mq.log.syncer import Syncer
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.protocol.settings import TopicConfig
from mq.records import BYTES_PER_KEY

T = TypeVar("T")
_Step = Replacement | CompactionResult | TrimPlan | None

_RETRY_MS = 10_000
_logger = logging.getLogger(__name__)


class Owner(Protocol):
    id: PartitionId
    high_watermark: int

    @property
    def config(self) -> TopicConfig: ...
    def fail(self, error: OSError | Error) -> None: ...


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


class Cleaner:
    """Serves one `LogState`, until `stop`."""

    def __init__(
        self,
        io: IoContext,
        owner: Owner,
        state: LogState,
        syncer: Syncer,
        retainer: retention.Retention,
        on_idle: Callable[[], None],
        on_damage: Callable[[LogDamaged], None],
    ) -> None:
        self._io = io
        self._owner = owner
        self._state = state
        self._syncer = syncer
        self._retention = retainer
        self._on_idle = on_idle
        self._on_damage = on_damage
        self.cleaned_by_all = 0
        self._stopped = self.is_busy = False
        self.is_held = False
        """The log has damage, so no pass begins or goes on."""

        self._goal = 0
        """Passes follow each other until they have cleaned up to here, whatever the ratio."""

        self._retry_ms = 0
        self._paused: Callable[[], None] | None = None

    def review(self, now_ms: int) -> int | None:
        """Ask for a pass if one is due. Otherwise return when to look again, if ever."""
        if self.is_busy or not self._is_able():
            return None
        if now_ms < self._retry_ms <= now_ms + _RETRY_MS:
            return self._retry_ms
        if self._find_work(now_ms):
            self.is_busy = True
            self._io.compaction_slots.acquire(self._start)
            return None
        if not self._owner.config.compacts:
            return None
        if self._state.active.base_offset > self._stable_offset():
            return now_ms
        cleaning, config = self._state.cleaning, self._owner.config
        now = self._io.clock.at(now_ms)
        aged_ms = find_delete_horizon(cleaning, config, self.cleaned_by_all, now).next_ms
        _, ripe_ms = _old_enough(self._state.segments[:-1], config, now)
        late_ms = self._overdue_ms(self._state.segments[:-1])
        due = aged_ms, ripe_ms, late_ms if late_ms is not None and late_ms > now_ms else None
        return min((due_ms for due_ms in due if due_ms is not None), default=None)

    @property
    def may_have_compacted(self) -> bool:
        return self._owner.config.compacts or self._state.cleaning.offset > 0

    def hold(self) -> None:
        self.is_held = True

    def release(self) -> None:
        self.is_held = False
        self._on_idle()

    def stop(self) -> None:
        self._stopped = True
        self._io.timers.cancel(self._resume)
        self._resume(0)

    def _stable_offset(self) -> int:
        return self._state.stable_offset(self._owner.high_watermark)

    def _overdue_ms(self, segments: list[Segment]) -> int | None:
        """When the oldest record that no pass has seen reaches `max.compaction.lag.ms`."""
        dirty = (each for each in segments if each.next_offset > self._state.cleaning.offset)
        lag_ms = self._owner.config.max_compaction_lag_ms
        return next(((each.first_append_ms or 0) + lag_ms for each in dirty), None)

    def _find_work(self, now_ms: int) -> TrimPlan | CompactionPlan | None:
        if not self._is_able():
            return None
        if plan := self._retention.plan_trim(now_ms):
            return plan
        return self._plan(now_ms) if self._owner.config.compacts else None

    def _plan(self, now_ms: int) -> CompactionPlan | None:
        state, config = self._state, self._owner.config
        cleaning, now = state.cleaning, self._io.clock.at(now_ms)
        segments = cleanable(state.segments, self._stable_offset())
        segments, _ = _old_enough(segments, config, now)
        successor = state.segments[len(segments)]
        delete_horizon = find_delete_horizon(cleaning, config, self.cleaned_by_all, now).offset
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

    def _start(self) -> bool:
        plan = self._find_work(self._io.timers.now_ms)
        if plan is None:
            self.is_busy = False
            self._on_idle()
            return False
        work: CompactionPass | TrimPass
        if isinstance(plan, CompactionPlan):
            self._goal = max(self._goal, plan.dirty.stop)
            work = CompactionPass(self._io.disk, plan)
        else:
            work = TrimPass(self._io.disk, plan, self._state.epochs)
        steps: Generator[_Step, None, None] = work.steps()

        def step() -> None:
            config = self._owner.config
            if self._is_able() and (
                config.compacts if isinstance(work, CompactionPass) else config.deletes
            ):
                self._add_chore(steps.__next__, stepped)
            else:
                self._add_chore(give_up, self._end)

        def stepped(finished: JobResult[_Step]) -> None:
            try:
                result = finished.result()
            except (OSError, Error) as error:
                self._add_chore(give_up, self._end)
                self._note_failure(error)
                return
            if isinstance(result, CompactionResult | TrimPlan):
                self._finish(result)
                self._end(finished)
                return
            if result:
                self.swap(result)
            self._paused = step
            if self._io.write_behind.congested and not self._stopped:
                self._io.timers.set(self._resume)  # Writers go first: one step a tick.
            else:
                self._resume(0)

        def give_up() -> None:
            steps.close()
            # Once the log has let go of its folder, the next recovery removes the draft.
            if work.draft and not self._stopped:
                self._io.trash.throw(work.draft)

        step()
        return True

    def _is_able(self) -> bool:
        return not (self._stopped or self.is_held)

    def _add_chore(self, job: Callable[[], T], done: Callable[[JobResult[T]], None]) -> None:
        self._io.folder_jobs.add(self._owner.id, job, done, IoPool.COMPACTION)

    def _resume(self, now_ms: int) -> None:
        step, self._paused = self._paused, None
        if step:
            step()

    def swap(self, replacement: Replacement) -> None:
        if self._stopped:
            return
        old, new = replacement
        if any(segment.stale for segment in old):
            self._state.expired.append(new)
        else:
            self._state.replace(old, new)
            self._io.retire(old)
        self._syncer.checkpoint()

    def _finish(self, cleaned: CompactionResult | TrimPlan) -> None:
        if self._stopped:
            return
        if isinstance(cleaned, TrimPlan):
            self._retention.note_trimmed(cleaned, self._io.timers.now_ms)
            return
        state = self._state
        state.cleaning = state.cleaning.after_pass(*cleaned, self._io.timers.now_ms)
        state.changed = True
        self._syncer.checkpoint()

    def _note_failure(self, cause: OSError | Error) -> None:
        if self._stopped:
            return
        error = explain(cause, self._state.folder)
        if isinstance(error, LogDamaged):
            self.is_held = True
            self._on_damage(error)
        elif isinstance(error, SHORTAGES):
            _logger.warning("Compaction is put off. %s", error)
            self._retry_ms = self._io.timers.now_ms + _RETRY_MS
        else:
            self._owner.fail(error)

    def _end(self, finished: JobResult[object]) -> None:
        try:
            finished.result()
        except OSError as error:
            self._note_failure(error)
        self.is_busy = False
        self._io.compaction_slots.release()
        self._on_idle()
