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

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcmp

from mq.log.append cimport BaseLog, end_offset
from mq.protocol.sections cimport RECORDS, WirePosition, payload_of
from mq.records.memory cimport window

import logging

from mq.protocol import fetch
from mq.protocol.errors import DiskFull, Error
from mq.protocol.fetch import Diverged, Expired
from mq.protocol.replication import LostTail
from mq.records import headers

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


@cython.final
cdef class Follower(Role):
    def __init__(self, context, state, log, cut):
        Role.__init__(self, context, state, log)
        self._cut, self._phase, self._last_warning = cut, READY, ""
        self._reported.position.topic_id, self._reported.position.number = state.id
        self._reported.position.leader_epoch = state.leader_epoch
        self.update(state)

    @property
    def is_idle(self):
        return self._phase != BACKING_OFF and self.lost_tail is None

    def update(self, state):
        self.state = state
        if self.lost_tail and self._context.me.node not in state.early_acks:
            self.lost_tail = None
            self.cancel_fetch()
        if self._must_sync():
            self.log.sync()

    def cancel_fetch(self):
        if self._phase == FETCHING:
            self._phase = READY

    def tick(self, double now):
        if self._phase == BACKING_OFF and self._retry_at <= now:
            self._phase = READY
            self._context.changed[self.partition] = None

    cdef const FollowerPosition* next_position(self) except? NULL:
        """What to put in the next fetch, unless the leader knows it or must not hear it yet."""
        cdef BaseLog log = self.log
        cdef FollowerPosition* reported = &self._reported
        cdef int64_t cleaned = log.get_cleaned_offset(), deleted = log._state.saved_deleted_below
        if self._phase == READY and not self._must_sync():
            self._phase = FETCHING
            reported.position.offset = end_offset(log)
            reported.position.last_epoch = log._state.newest_epoch
        elif self._phase != FETCHING or (
            reported.cleaned_offset == cleaned and reported.deleted_below == deleted
        ):
            return NULL
        reported.cleaned_offset, reported.deleted_below = cleaned, deleted
        return reported

    cdef int receive(self, const SectionOpening* section, ages) except -1:
        """Take in the leader's response to the last position, and ignore any other."""
        cdef BaseLog log = self.log
        if self._phase != FETCHING:
            return 0
        if memcmp(&section.position, &self._reported.position, sizeof(WirePosition)):
            return 0
        if section.kind != RECORDS:
            self._heed(fetch.decode_notice(window(payload_of(section), section.size)))
            return 0
        if section.size:
            self._append(payload_of(section), section.size, ages)
        log.high_watermark = max(log.high_watermark, min(section.high_watermark, end_offset(log)))
        log.set_cleaned_by_all(min(section.cleaned_by_all, log.get_cleaned_offset()))
        if section.deleted_below > log._state.deleted_below:
            log.delete_below(min(section.deleted_below, log.high_watermark))
        return 0

    cdef int _append(self, const uint8_t* batches, Py_ssize_t size, ages) except -1:
        cdef int64_t start = end_offset(self.log)
        now_ms = self._context.now_ms()
        try:
            if self._context.space.full and not self._may_use_reserve():
                if not all([header.control for header in headers(window(batches, size))]):
                    raise DiskFull("the disk has only its reserve left")
            self.log.append_copies(batches, size, now_ms)
        except Error as error:
            self._retry_later(str(error))
        else:
            self._phase, self._last_warning = READY, ""
            self._context.metrics.replication_bytes_in += size
            self.note_advance()
        if ages:
            self.log.date_copied(start, ages, now_ms)
        return 0

    cdef bint _must_sync(self) noexcept:
        return self.log.get_ackable_offset() < end_offset(self.log)

    def _heed(self, notice):
        if isinstance(notice, Diverged):
            self._truncate(truncation_point(self.log, notice))
        elif isinstance(notice, Expired):
            logger.info("%s begins again at offset %d", self._name(), notice.start_offset)
            self._cut(lambda done: self.log.restart_from(notice.origin, done))
        else:
            self._retry_later(notice.failure.message)

    def _may_use_reserve(self):
        """Internal topics may use the disk's reserve. A member of the ISR may use half of it,
        since writes wait for it until its leader hears that the disk is full."""
        context, state = self._context, self.state
        if context.view.topics[state.id.topic_id].internal:
            return True
        return context.me.node in state.isr and context.storage.half_of_reserve_left

    def _truncate(self, offset):
        log, state = self.log, self.state
        if self._context.me.node in state.early_acks and offset < log.end_offset:
            self.lost_tail = LostTail(state.id, state.leader_epoch, offset, log.end_offset)
            self._context.changed[state.id] = None
            return
        level = logging.WARNING if offset < log.high_watermark else logging.INFO
        logger.log(level, "%s drops offsets %d to %d", self._name(), offset, log.end_offset - 1)
        offset = offset if can_truncate_to(log, offset) else 0
        self._cut(lambda done: log.truncate(offset, done))

    def _retry_later(self, reason):
        if reason != self._last_warning:
            logger.warning("%s cannot follow its leader: %s", self._name(), reason)
        self._phase, self._last_warning = BACKING_OFF, reason
        self._retry_at = self._context.clock.monotonic() + _RETRY_SECONDS
        self._context.changed[self.state.id] = None

    def _name(self):
        return self._context.view.name_of(self.partition)


def truncation_point(log, leader):
    """Where the last epoch that both logs may share ends in the shorter of them.

    Never the follower's own high watermark, which trails the leader's: acknowledged records lie
    beyond it (KIP-101). If the epochs differ still, the next fetch diverges again (KIP-279).
    """
    if leader.epoch is None:
        return 0
    return min(leader.end_offset, log.end_of_epoch(leader.epoch).end_offset)


def can_truncate_to(log, offset):
    """Whether a cut leaves the log as it once was. If not, all of it is copied again.

    Producer state is gone below the base. And committed records, which only an unclean election
    takes away, may have displaced earlier ones in compaction, here or on the leader of the time.
    """
    was_compacted = log.config.compacts or log.cleaned_offset > 0
    return offset >= (log.high_watermark if was_compacted else log.base_offset)
