"""One partition's follower for one leader epoch, which makes its log equal to the leader's.

    from          event                                                  to
    READY         the log is synced, and the fetcher takes the position  FETCHING
    FETCHING      batches come and are appended, or the session is lost  READY
    FETCHING      the leader refuses, or the append fails                BACKING_OFF
    BACKING_OFF   a second passes                                        READY
    FETCHING      the logs diverge, or the leader's starts further on    (ended)

The offset in a fetch tells the leader that the follower has everything below it, which is why
READY waits for the sync. A follower that must truncate ends: its `Replica` cuts the log and then
makes a new one. But if the cut would drop records that this node acknowledged early as the leader,
it stays in FETCHING and reports a `LostTail`. Once the coordinator has stored that, it is READY.
"""

import logging
from collections.abc import Callable
from enum import Enum, auto

from mq.log import Log
from mq.protocol.errors import DiskFull, Error
from mq.protocol.fetch import Age, Diverged, Expired, Notice, Position, Records, Refused
from mq.protocol.metadata import Partition
from mq.protocol.replication import FollowerPosition, LostTail
from mq.records import headers
from mq.replica.context import ShardContext

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0

Done = Callable[[], None]
Cut = Callable[[Callable[[Done], None]], None]
"""Ends this follower, and runs a cut of the log. A new follower begins when that is durable."""


class _Phase(Enum):
    READY = auto()
    FETCHING = auto()
    BACKING_OFF = auto()


class Follower:
    def __init__(self, context: ShardContext, state: Partition, log: Log, cut: Cut) -> None:
        self._context = context
        self._log = log
        self._cut = cut
        self._phase = _Phase.READY
        self._position = Position(state.id, state.leader_epoch, 0, None)
        self._reported_offsets = (0, 0)
        self._retry_at = 0.0
        self._last_warning = ""
        self.lost_tail: LostTail | None = None
        self.update(state)

    @property
    def is_idle(self) -> bool:
        return self._phase is not _Phase.BACKING_OFF and self.lost_tail is None

    def update(self, state: Partition) -> None:
        self.state = state
        if self.lost_tail and self._context.me.node not in state.early_acks:
            self.lost_tail = None
            self.cancel_fetch()
        if self._must_sync():
            self._log.sync()

    def next_position(self) -> FollowerPosition | None:
        """What to put in the next fetch, unless the leader knows it or must not hear it yet."""
        state, log = self.state, self._log
        offsets = (log.cleaned_offset, log.saved_deleted_below)
        if self._phase is _Phase.READY and not self._must_sync():
            self._phase = _Phase.FETCHING
            self._position = Position(state.id, state.leader_epoch, log.end_offset, log.last_epoch)
        elif self._phase is not _Phase.FETCHING or self._reported_offsets == offsets:
            return None
        self._reported_offsets = offsets
        return FollowerPosition(self._position, *offsets)

    def cancel_fetch(self) -> None:
        """Ignore any response to the last position, as its session or this follower is over."""
        if self._phase is _Phase.FETCHING:
            self._phase = _Phase.READY

    def receive(self, position: Position, section: Records | Notice) -> None:
        if self._phase is not _Phase.FETCHING or position != self._position:
            return
        match section:
            case Records(batches, _, high_watermark, cleaned_by_all, deleted_below):
                if batches:
                    self._append(batches, section.ages)
                log = self._log
                log.high_watermark = max(log.high_watermark, min(high_watermark, log.end_offset))
                log.cleaned_by_all = min(cleaned_by_all, log.cleaned_offset)
                if deleted_below > log.deleted_below:
                    log.delete_below(min(deleted_below, log.high_watermark))
            case Diverged():
                self._truncate(truncation_point(self._log, section))
            case Expired(start_offset, origin):
                logger.info("%s begins again at offset %d", self._name(), start_offset)
                self._cut(lambda done: self._log.restart_from(origin, done))
            case Refused(failure):
                self._retry_later(failure.message)

    def tick(self, now: float) -> None:
        if self._phase is _Phase.BACKING_OFF and self._retry_at <= now:
            self._phase = _Phase.READY
            self._context.changed[self.state.id] = None

    def _append(self, batches: memoryview, ages: tuple[Age, ...]) -> None:
        start, now_ms = self._log.end_offset, self._context.wall_ms()
        try:
            if not (self._has_room() or all(header.control for header in headers(batches))):
                raise DiskFull("the disk has only its reserve left")
            self._log.append_copied(batches, now_ms)
        except Error as error:
            self._retry_later(str(error))
        else:
            self._phase, self._last_warning = _Phase.READY, ""
            self._context.metrics.replication_bytes_in += len(batches)
            self._context.changed[self.state.id] = None
        if ages:
            self._log.date_copied(start, ages, now_ms)

    def _has_room(self) -> bool:
        """Internal topics may use the disk's reserve. A member of the ISR may use half of it,
        since writes wait for it until its leader hears that the disk is full."""
        context, state = self._context, self.state
        if not context.storage.full or context.view.topics[state.id.topic_id].internal:
            return True
        return context.me.node in state.isr and context.storage.half_of_reserve_left

    def _truncate(self, offset: int) -> None:
        log, state = self._log, self.state
        if self._context.me.node in state.early_acks and offset < log.end_offset:
            self.lost_tail = LostTail(state.id, state.leader_epoch, offset, log.end_offset)
            self._context.changed[state.id] = None
            return
        level = logging.WARNING if offset < log.high_watermark else logging.INFO
        logger.log(level, "%s drops offsets %d to %d", self._name(), offset, log.end_offset - 1)
        offset = offset if can_truncate_to(log, offset) else 0
        self._cut(lambda done: log.truncate(offset, done))

    def _retry_later(self, reason: str) -> None:
        if reason != self._last_warning:
            logger.warning("%s cannot follow its leader: %s", self._name(), reason)
        self._phase, self._last_warning = _Phase.BACKING_OFF, reason
        self._retry_at = self._context.clock.monotonic() + _RETRY_SECONDS
        self._context.changed[self.state.id] = None

    def _must_sync(self) -> bool:
        return self._log.ackable_offset < self._log.end_offset

    def _name(self) -> str:
        return self._context.view.name_of(self.state.id)


def truncation_point(log: Log, leader: Diverged) -> int:
    """Where the last epoch that both logs may share ends in the shorter of them.

    Never the follower's own high watermark, which trails the leader's: acknowledged records lie
    beyond it (KIP-101). If the epochs differ still, the next fetch diverges again (KIP-279).
    """
    if leader.epoch is None:
        return 0
    return min(leader.end_offset, log.end_of_epoch(leader.epoch).end_offset)


def can_truncate_to(log: Log, offset: int) -> bool:
    """Whether a cut leaves the log as it once was. If not, all of it is copied again.

    Producer state is gone below the base. And committed records, which only an unclean election
    takes away, may have displaced earlier ones in compaction, here or on the leader of the time.
    """
    was_compacted = log.config.compacts or log.cleaned_offset > 0
    return offset >= (log.high_watermark if was_compacted else log.base_offset)
