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
        resources: IoContext,
        owner: Owner,
        contents: LogState,
        syncer: Syncer,
        retainer: retention.Retention,
        on_idle: Callable[[], None],
        on_damage: Callable[[LogDamaged], None],
    ) -> None:
        self._resources = resources
        self._owner = owner
        self._contents = contents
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
            self._resources.compaction_gate.enter(self._start)
            return None
        if not self._owner.config.compacts:
            return None
        if self._contents.active.base_offset > self._stable_offset():
            return now_ms
        cleaning, config = self._contents.cleaning, self._owner.config
        now = self._resources.clock.at(now_ms)
        aged_ms = find_delete_horizon(cleaning, config, self.cleaned_by_all, now).next_ms
        _, ripe_ms = _old_enough(self._contents.segments[:-1], config, now)
        late_ms = self._overdue_ms(self._contents.segments[:-1])
        due = aged_ms, ripe_ms, late_ms if late_ms is not None and late_ms > now_ms else None
        return min((due_ms for due_ms in due if due_ms is not None), default=None)

    @property
    def may_have_compacted(self) -> bool:
        return self._owner.config.compacts or self._contents.cleaning.offset > 0

    def hold(self) -> None:
        self.is_held = True

    def release(self) -> None:
        self.is_held = False
        self._on_idle()

    def stop(self) -> None:
        self._stopped = True
        self._resources.alarms.cancel(self._resume)
        self._resume(0)

    def _stable_offset(self) -> int:
        return self._contents.stable_offset(self._owner.high_watermark)

    def _overdue_ms(self, segments: list[Segment]) -> int | None:
        """When the oldest record that no pass has seen reaches `max.compaction.lag.ms`."""
        dirty = (each for each in segments if each.next_offset > self._contents.cleaning.offset)
        lag_ms = self._owner.config.max_compaction_lag_ms
        return next(((each.first_append_ms or 0) + lag_ms for each in dirty), None)

    def _find_work(self, now_ms: int) -> TrimPlan | CompactionPlan | None:
        if not self._is_able():
            return None
        if excess := self._retention.excess(now_ms):
            return excess
        return self._plan(now_ms) if self._owner.config.compacts else None

    def _plan(self, now_ms: int) -> CompactionPlan | None:
        contents, config = self._contents, self._owner.config
        cleaning, now = contents.cleaning, self._resources.clock.at(now_ms)
        segments = cleanable(contents.segments, self._stable_offset())
        segments, _ = _old_enough(segments, config, now)
        successor = contents.segments[len(segments)]
        horizon = find_delete_horizon(cleaning, config, self.cleaned_by_all, now).offset
        dirty = range(max(cleaning.offset, contents.base_offset), successor.base_offset)
        dirty_bytes = sum(s.size_bytes for s in segments if s.next_offset > dirty.start)
        due_bytes = config.min_cleanable_dirty_ratio * sum(s.size_bytes for s in segments)
        is_late = (late_ms := self._overdue_ms(segments)) is not None and late_ms <= now_ms
        if not (dirty and (dirty_bytes >= due_bytes or is_late or dirty.start < self._goal)):
            first = cleaning.tombstones[0].first_offset if cleaning.tombstones else horizon
            if first >= horizon:
                return None
            segments = [s for s in segments if first < s.next_offset and s.base_offset < horizon]
            dirty = range(cleaning.offset, cleaning.offset)
        half_bytes = retention.segment_bytes(config) // 2
        return CompactionPlan(
            segments,
            dirty,
            horizon,
            max_keys=max(self._resources.limits.compaction_bytes // BYTES_PER_KEY, 1),
            # Merging holds on to more old files at a time.
            merge_below_bytes=0 if self._resources.space.full else half_bytes,
            merge_within_ms=retention.span_ms(config),
            successor=successor,
            with_aborts=list(contents.with_aborts),
            epochs=contents.epochs,
        )

    def _start(self) -> bool:
        plan = self._find_work(self._resources.alarms.now_ms)
        if plan is None:
            self.is_busy = False
            self._on_idle()
            return False
        work: CompactionPass | TrimPass
        if isinstance(plan, CompactionPlan):
            self._goal = max(self._goal, plan.dirty.stop)
            work = CompactionPass(self._resources.disk, plan)
        else:
            work = TrimPass(self._resources.disk, plan, self._contents.epochs)
        steps: Generator[_Step, None, None] = work.steps()

        def step() -> None:
            config = self._owner.config
            if self._is_able() and (
                config.compacts if isinstance(work, CompactionPass) else config.deletes
            ):
                self._add_chore(steps.__next__, stepped)
            else:
                self._add_chore(give_up, self._end)

        def stepped(outcome: JobResult[_Step]) -> None:
            try:
                result = outcome.result()
            except (OSError, Error) as error:
                self._add_chore(give_up, self._end)
                self._note_failure(error)
                return
            if isinstance(result, CompactionResult | TrimPlan):
                self._finish(result)
                self._end(outcome)
                return
            if result:
                self.swap(result)
            self._paused = step
            if self._resources.write_behind.congested and not self._stopped:
                self._resources.alarms.set(self._resume)  # Writers go first: one step a tick.
            else:
                self._resume(0)

        def give_up() -> None:
            steps.close()
            # Once the log has let go of its folder, the next recovery removes the draft.
            if work.draft and not self._stopped:
                self._resources.trash.throw(work.draft)

        step()
        return True

    def _is_able(self) -> bool:
        return not (self._stopped or self.is_held)

    def _add_chore(self, job: Callable[[], T], done: Callable[[JobResult[T]], None]) -> None:
        self._resources.chores.add(self._owner.id, job, done, IoPool.COMPACTION)

    def _resume(self, now_ms: int) -> None:
        step, self._paused = self._paused, None
        if step:
            step()

    def swap(self, replacement: Replacement) -> None:
        if self._stopped:
            return
        old, new = replacement
        if any(segment.stale for segment in old):
            self._contents.expired.append(new)
        else:
            self._contents.replace(old, new)
            self._resources.retire(old)
        self._syncer.checkpoint()

    def _finish(self, cleaned: CompactionResult | TrimPlan) -> None:
        if self._stopped:
            return
        if isinstance(cleaned, TrimPlan):
            self._retention.note_trimmed(cleaned, self._resources.alarms.now_ms)
            return
        contents = self._contents
        contents.cleaning = contents.cleaning.after_pass(*cleaned, self._resources.alarms.now_ms)
        contents.changed = True
        self._syncer.checkpoint()

    def _note_failure(self, cause: OSError | Error) -> None:
        if self._stopped:
            return
        error = explain(cause, self._contents.folder)
        if isinstance(error, LogDamaged):
            self.is_held = True
            self._on_damage(error)
        elif isinstance(error, SHORTAGES):
            _logger.warning("Compaction is put off. %s", error)
            self._retry_ms = self._resources.alarms.now_ms + _RETRY_MS
        else:
            self._owner.fail(error)

    def _end(self, outcome: JobResult[object]) -> None:
        try:
            outcome.result()
        except OSError as error:
            self._note_failure(error)
        self.is_busy = False
        self._resources.compaction_gate.leave()
        self._on_idle()
