"""When records expire, when a segment is old enough to roll, and when it leaves the log.

Age counts from when the leader stored a batch. Record timestamps play no part, so a producer's
wrong clock can neither delete records early nor keep them for ever.

Readers lose a record as soon as it expires, since the log's start moves inside a segment. Its space
follows with the segment, which is rolled while it is a small part of what the topic keeps.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mq.log.append_times import AppendTimeIndex, TimeFiles, TimesWindow
from mq.log.clock import Now
from mq.log.compaction.passes import TrimPlan
from mq.log.errors import OutOfFiles
from mq.log.io.context import IoContext
from mq.log.io.disk import Disk
from mq.log.io.threads import IoPool, JobResult
from mq.log.reader import SegmentRef
from mq.log.segment import LogState, Segment
from mq.protocol.settings import UNLIMITED, TopicConfig

if TYPE_CHECKING:
    from mq.log.log import Log

_PARTS_OF_TIME = 16
_PARTS_OF_SIZE = 8
_LEAST_SPAN_MS = 2000
_LEAST_SEGMENT_BYTES = 64 << 10
_SETTLE_MS = 2000
"""Under steady writes a first segment goes sooner than this, so trimming it would be a waste."""


class RetentionDecision(NamedTuple):
    rolls: bool
    segments: int
    """How many of the oldest segments go now. It may include the active one, which then rolls."""

    next_ms: int | None
    """When to look again. In the past if only the stable offset keeps a segment."""


def span_ms(config: TopicConfig) -> int | None:
    """The most time that a segment should span, since retention waits for its last batch."""
    if not config.deletes or config.retention_ms == UNLIMITED:
        return None
    return min(max(config.retention_ms // _PARTS_OF_TIME, _LEAST_SPAN_MS), config.retention_ms)


def segment_bytes(config: TopicConfig) -> int:
    """The size at which a segment should be full."""
    if not config.deletes or config.retention_bytes == UNLIMITED:
        return config.segment_bytes
    part_bytes = max(config.retention_bytes // _PARTS_OF_SIZE, _LEAST_SEGMENT_BYTES)
    return min(part_bytes, config.segment_bytes)


def slack_bytes(config: TopicConfig) -> int:
    """How far a log may pass `retention.bytes` before its first segment is trimmed."""
    return 2 * segment_bytes(config)


def find_expired(
    state: LogState, config: TopicConfig, below: int, now: Now
) -> tuple[int, int | None]:
    """How many of the oldest segments go now, and when the next is due."""
    left_bytes, now_ms = state.size_bytes, now.ms
    for count, segment in enumerate(state.segments):
        left_bytes -= segment.size_bytes
        if segment.size_bytes == 0:
            return count, None
        if segment.next_offset <= max(state.deleted_below, state.expired_below):
            due_ms = now_ms
        elif not config.deletes:
            return count, None
        elif config.retention_bytes != UNLIMITED and left_bytes >= config.retention_bytes:
            due_ms = now_ms
        elif config.retention_ms != UNLIMITED:
            if segment.last_append_ms is None:
                segment.last_append_ms = now_ms
            due_ms = now.due_ms(segment.last_append_ms, config.retention_ms)
        else:
            return count, None
        if due_ms > now_ms or segment.next_offset > below:
            return count, due_ms
    return len(state.segments), None


def expire_before_opening(disk: Disk, state: LogState, config: TopicConfig, now: Now) -> None:
    """Part of recovery, so that no reader gets what expired while the log was closed."""
    if span_ms(config) is not None:
        cutoff_ms = now.cutoff_ms(config.retention_ms)
        state.expire_below(state.append_times.read_stored_by(state.time_files(disk), cutoff_ms))


class Retention:
    """Decides what expires in one `LogState`. Only the loop may touch it."""

    def __init__(self, io: IoContext, log: "Log", state: LogState) -> None:
        self._io = io
        self._log = log
        self._state = state
        self._is_searching = False
        self._forgotten_below = 0
        self._overdue: tuple[Segment, int] | None = None
        """A first segment that should be trimmed, and since when."""

        self._trimmed: TrimPlan | None = None
        self._trimmed_ms = 0

    def review(self, now_ms: int) -> RetentionDecision:
        """Move the log's start past the expired records, and say what the log must do."""
        state, config = self._state, self._log.config
        _date_recovered_segments(state, now_ms)
        state.date(state.active)
        now = self._io.clock.at(now_ms)
        record_ms = self._expire_records(now)
        self._forget_old_times()
        decided = state.stable_offset(self._log.high_watermark)
        count, segment_ms = find_expired(state, config, decided, now)
        roll_ms = _roll_due_ms(state.active, config)
        # A copy of old batches would otherwise end a segment at every review.
        reached_ms = (state.active.last_append_ms or now_ms) if state.got_old_batches else now_ms
        state.got_old_batches = False
        rolls = count == len(state.segments) or (roll_ms is not None and roll_ms <= reached_ms)
        due = (record_ms, segment_ms, roll_ms, self._watch_first_segment(count, now_ms))
        next_ms = min((ms for ms in due if ms is not None), default=None)
        return RetentionDecision(rolls, count, next_ms)

    def plan_trim(self, now_ms: int) -> TrimPlan | None:
        """What the cleaner should trim now. Afterwards it calls `note_trimmed`."""
        if self._overdue is None or now_ms < self._overdue[1] + _SETTLE_MS:
            return None
        plan = self._find_trim(now_ms)
        return plan if plan and plan.segment is self._overdue[0] else None

    def note_trimmed(self, plan: TrimPlan, now_ms: int) -> None:
        """Also if nothing could go, as with one large batch: the same is not tried again."""
        self._overdue, self._trimmed, self._trimmed_ms = None, plan, now_ms

    def _expire_records(self, now: Now) -> int | None:
        """Return when the next are due."""
        state, config = self._state, self._log.config
        if span_ms(config) is None:
            return None
        append_times, cutoff_ms = state.append_times, now.cutoff_ms(config.retention_ms)
        offset, next_ms = append_times.stored_by(cutoff_ms)
        state.expire_below(offset)
        if next_ms is not None:
            return now.due_ms(next_ms, config.retention_ms)
        if append_times.has_unread_blocks:
            first = append_times.first_unread_block
            self._search(lambda files: files.window_at(cutoff_ms, first))
        return None

    def _forget_old_times(self) -> None:
        """A topic that is only compacted would gather times for ever. Its segments' will do."""
        state = self._state
        cleaned_offset = 0 if self._log.config.deletes else state.cleaning.offset
        offset = max(state.base_offset, cleaned_offset)
        is_due = offset > self._forgotten_below and len(state.append_times.snapshot().files) > 1
        if is_due and self._search(lambda files: files.first_block_above(offset)):
            self._forgotten_below = offset

    def _search(self, search: Callable[[TimeFiles], TimesWindow | int]) -> bool:
        """Search the `.times` files on an I/O thread. False if a search is under way already."""
        if self._is_searching:
            return False
        state, append_times = self._state, self._state.append_times
        files = state.time_files(self._io.disk)

        def found(finished: JobResult[TimesWindow | int]) -> None:
            self._is_searching = False
            with suppress(OutOfFiles):  # The next review searches again.
                if isinstance(result := finished.result(), TimesWindow):
                    append_times.window = result
                elif result > append_times.first_block:
                    append_times.first_block, state.changed = result, True
            self._log.schedule_maintenance()

        self._is_searching = True
        self._io.threads.submit(lambda: search(files), found, IoPool.UPKEEP)
        return True

    def _watch_first_segment(self, expired_segments: int, now_ms: int) -> int | None:
        """Return when to look again."""
        if expired_segments:
            return now_ms
        if (plan := self._find_trim(now_ms)) is None:
            self._overdue = None
            return self._trim_due_ms()
        if self._overdue is None or self._overdue[0] is not plan.segment:
            self._overdue = plan.segment, now_ms
        return self._overdue[1] + _SETTLE_MS

    def _find_trim(self, now_ms: int) -> TrimPlan | None:
        state, config = self._state, self._log.config
        first = state.segments[0]
        is_decided = first.next_offset <= state.stable_offset(self._log.high_watermark)
        if first is state.active or not (config.deletes and is_decided):
            return None
        over_bytes = 0
        if config.retention_bytes != UNLIMITED:
            over_bytes = state.size_bytes - config.retention_bytes
        due_ms = self._trim_due_ms()
        if over_bytes <= slack_bytes(config) and (due_ms is None or now_ms < due_ms):
            return None
        plan = TrimPlan(first, state.expired_below, over_bytes)
        return None if plan == self._trimmed else plan

    def _trim_due_ms(self) -> int | None:
        """When the first segment's expired records have stayed twice as long as is usual."""
        state, config = self._state, self._log.config
        first, span = state.segments[0], span_ms(config)
        if span is None or state.expired_below <= first.base_offset:
            return None
        expired_ms = (first.first_append_ms or 0) + config.retention_ms
        return max(expired_ms, self._trimmed_ms) + 2 * span


class RetentionPreview:
    """Where a log would start under other settings. The loop plans and closes it, and an I/O
    thread runs it."""

    def __init__(
        self,
        disk: Disk,
        state: LogState,
        config: TopicConfig,
        now: Now,
        reference: Callable[[Segment], SegmentRef],
    ) -> None:
        state.date(state.active)
        self._files = state.time_files(disk)
        self._cutoff_ms = None if span_ms(config) is None else now.cutoff_ms(config.retention_ms)
        count, _ = find_expired(state, config, state.active.next_offset, now)
        kept = state.segments[count:]
        self._offset = kept[0].base_offset if kept else state.active.next_offset
        self._over_bytes = 0
        if config.deletes and config.retention_bytes != UNLIMITED:
            self._over_bytes = sum(each.size_bytes for each in kept) - config.retention_bytes
        is_trimmed = self._over_bytes > slack_bytes(config)
        self._ref = reference(kept[0]) if is_trimmed else None

    def run(self) -> int:
        """Raises `LogDamaged`, `StorageFailed` or `ReadStale`."""
        offset = self._offset
        if self._cutoff_ms is not None:
            append_times = AppendTimeIndex(self._files.times)
            offset = max(offset, append_times.read_stored_by(self._files, self._cutoff_ms))
        if self._ref:
            offset = max(offset, self._ref.run(partial(self._find_cut, self._ref)))
        return offset

    def close(self) -> None:
        if self._ref:
            self._ref.close()

    def _find_cut(self, ref: SegmentRef) -> int:
        index = ref.load_index()
        start = index.up_to(self._over_bytes).before_offset(ref.next_offset)
        offset, position, _ = start
        for header, _ in ref.segment.walk_all(ref.open(), start, ref.size_bytes, index.gaps):
            if (position := position + header.size) > self._over_bytes:
                break
            offset = header.next_offset
        return offset


def _date_recovered_segments(state: LogState, now_ms: int) -> None:
    """What neither a checkpoint nor the file system could date counts as written now."""
    for segment in state.unsaved:
        if segment.size_bytes and segment.first_append_ms is None:
            segment.first_append_ms = now_ms
        if segment.size_bytes and segment.last_append_ms is None:
            segment.last_append_ms = now_ms
            state.date(segment)


def _roll_due_ms(active: Segment, config: TopicConfig) -> int | None:
    if active.size_bytes == 0 or active.first_append_ms is None:
        return None
    if segment_bytes(config) <= min(active.size_bytes, config.segment_bytes - 1):
        return active.first_append_ms
    spans = [config.segment_ms, span_ms(config)]
    if config.compacts:  # Compaction gets the segment once its last batch is old enough.
        least_ms = config.min_compaction_lag_ms
        spans.append(max(config.max_compaction_lag_ms - least_ms, least_ms // _PARTS_OF_TIME))
    return active.first_append_ms + min(span for span in spans if span is not None)
