"""What a leader does for every batch: append it, move the high watermark, acknowledge.

This is the compiled base of `Leader`, which adds all that is rare: the ISR, transactions, deletions
and the reasons for a refusal.

`append` stores a batch and queues its waiter. `move_watermark` runs after each sync, replica fetch
and change of metadata. It moves the high watermark to the least offset that this replica and each
awaited follower hold, and acknowledges the waiters below it.
"""

cimport cython

from mq.log.append cimport end_offset
from mq.log.producer_table cimport NEW_BATCH
from mq.protocol.produce_layout cimport RESUMES, WAIT_FOR_ISR
from mq.protocol.sections cimport NO_EPOCH
from mq.records cimport layout

from mq.protocol.errors import DiskFull
from mq.protocol.fetch import Position
from mq.replica import transactions

ACKNOWLEDGE_SECONDS = 5.0

cdef double WAIT_SECONDS = ACKNOWLEDGE_SECONDS


@cython.final
cdef class FollowerProgress:
    @property
    def behind_since(self):
        return self._behind_since if self.is_behind else None

    cpdef fall_behind(self, int64_t leader_end, double now):
        if not self.is_behind:
            self.is_behind, self._behind_since = True, now
            self.target, self.target_time = leader_end, now

    cpdef advance(self, uint64_t node_epoch, int64_t offset, int64_t leader_end, double now):
        # Under load a follower never draws level with the leader's end. So it counts as caught up
        # as of the last target that it reached: what that end was, at some time.
        self.node_epoch, self.offset = node_epoch, offset
        if offset >= leader_end:
            self.is_behind = False
        elif not self.is_behind:
            self.fall_behind(leader_end, now)
        elif offset >= self.target:
            self._behind_since = self.target_time
            self.target, self.target_time = leader_end, now

    def await_deletion(self, leader_deleted_below, now):
        if self.deleted_below >= leader_deleted_below:
            self.deleting_since = None
        elif self.deleting_since is None:
            self.deleting_since = now

    def lags(self, since):
        starts = self.behind_since, self.deleting_since
        return any([at is not None and at < since for at in starts])


cdef class Waiter:
    cpdef resolve(self, result):
        raise NotImplementedError


cpdef acknowledge(waiters, int64_t safe_offset):
    cdef Waiter waiter
    while waiters:
        waiter = waiters[0]
        if waiter.next_offset > safe_offset:
            break
        waiters.popleft()
        waiter.resolve(waiter.base_offset)


cdef class BaseLeader(Role):
    def advance(self):
        self.move_watermark()

    def _leave_followers_behind(self):
        self.leave_behind()

    cdef int append(
        self,
        uint8_t* batch,
        BatchHeader header,
        uint8_t flags,
        uint32_t placed_for,
        bytes client,
        Waiter waiter,
    ) except -1:
        """Store a checked batch, unless it is a retry, and resolve its waiter once it is safe.

        An error raised here means that this call wrote nothing, unless it says otherwise.
        """
        cdef bint wait_for_isr = flags & WAIT_FOR_ISR
        cdef bint is_transactional = header.attributes & layout.TRANSACTIONAL
        if placed_for > self._partition_count:
            raise self._unaware_of_growth()
        cdef int64_t offset = self.log.producers.find_retry(header, flags & RESUMES)
        if offset == NEW_BATCH:
            if 0 < placed_for < self._partition_count:
                self._refuse_stale_placement()
            # Kafka's clients keep no order across a growth, but a compacted topic must stay empty.
            if self._is_about_to_grow and (placed_for or self._compacts):
                raise self._paused_for_growth()
            if is_transactional or self.log.producers.transactions:
                self._admit_to_transaction(header, client)
            lacks_room = self._context.space.full or (self._followers_lack_room and wait_for_isr)
            if lacks_room and not self.internal:  # Internal topics may use the reserve.
                raise self._context.disk_full_error(self.state)
        try:
            return self._store(batch, header, offset, wait_for_isr or is_transactional, waiter)
        except DiskFull:
            raise self._context.disk_full_error(self.state) from None

    cdef int append_marker(self, uint8_t* batch, BatchHeader header, Waiter waiter) except -1:
        """Like `append`, but on a full disk too: readers wait until the transaction has ended."""
        offset = transactions.repeated_marker(header, self.log.producers.get(header.producer_id))
        return self._store(batch, header, NEW_BATCH if offset is None else offset, True, waiter)

    cdef int _store(
        self, uint8_t* batch, BatchHeader header, int64_t offset, bint wait_for_isr, Waiter waiter
    ) except -1:
        """Append a batch, unless it has its offset already, and wait for it to be safe."""
        cdef bint is_new = offset == NEW_BATCH
        if not is_new and offset < self.log.high_watermark:
            waiter.resolve(offset)
            return 0
        if wait_for_isr and not self.meets_min_isr:
            raise self._too_few_replicas(maybe_written=not is_new)
        if is_new:
            offset = self.log.append_at(batch, header, self.leader_epoch, self._context.now_ms())
            if not header.attributes & layout.CONTROL:
                self.traffic.messages_in += header.count
                self.traffic.bytes_in += header.size
            self.leave_behind()
            if header.attributes & layout.TRANSACTIONAL:
                self._note_transactional(header)
        waiter.base_offset, waiter.next_offset = offset, offset + header.last_offset_delta + 1
        waiter.deadline = self._context.now() + WAIT_SECONDS
        (self._awaiting_isr if wait_for_isr else self._awaiting_sync).append(waiter)
        self.note_advance()
        if not (wait_for_isr or self._may_ack_early):
            self._maybe_propose_isr(self._context.now())
        return 0 if is_new else self.move_watermark()

    cdef int synced(self) except -1:
        return self.move_watermark()

    cdef int move_watermark(self) except -1:
        cdef int64_t safe_offset = self.log.get_ackable_offset()
        cdef FollowerProgress progress
        if self._may_ack_early:
            acknowledge(self._awaiting_sync, safe_offset)
        if not self.meets_min_isr:
            return 0
        if self._awaiting_deletion:
            self._acknowledge_deletions()
        for progress in self._awaited_followers:
            safe_offset = min(safe_offset, progress.offset)
        if safe_offset > self.log.high_watermark:
            self.log.high_watermark = safe_offset
            self.note_advance()
            acknowledge(self._awaiting_isr, safe_offset)
            acknowledge(self._awaiting_sync, safe_offset)
        if not self._is_established and self.log.high_watermark >= self._epoch_start:
            # Each has then shown, in this leader epoch, that its log does not diverge.
            self._is_established = all([each.node_epoch for each in self._awaited_followers])
        return 0

    cdef int leave_behind(self) except -1:
        cdef int64_t end = end_offset(self.log)
        cdef FollowerProgress progress
        for progress in self._followers.values():
            if progress.offset < end:
                progress.fall_behind(end, self._context.now())
        return 0

    cdef object find_divergence(self, const WirePosition* position):
        """`divergence`, which need not be asked about a position within the log's last epoch."""
        if position.last_epoch <= NO_EPOCH or (
            position.last_epoch == self.log._state.newest_epoch
            and position.offset <= end_offset(self.log)
        ):
            return None
        return self.divergence(
            Position(self.partition, position.leader_epoch, position.offset, position.last_epoch)
        )

    cdef int record_fetch(
        self, node_id, uint64_t node_epoch, const FollowerPosition* reported
    ) except -1:
        """Count a position of the current leader epoch as progress, unless it diverges."""
        cdef FollowerProgress progress = self._followers.get(node_id)
        if progress is None or node_epoch < progress.node_epoch:
            return 0
        cdef int64_t offset = reported.position.offset, end = end_offset(self.log)
        cdef bint diverges = offset > end or self.find_divergence(&reported.position) is not None
        cdef int64_t cleaned_offset = 0 if diverges else reported.cleaned_offset
        if cleaned_offset != progress.cleaned_offset:  # It falls when a replica starts over.
            progress.cleaned_offset = cleaned_offset
            self._note_cleaned_by_followers()
        if diverges:
            return 0
        if (
            reported.deleted_below != progress.deleted_below
            or reported.deleted_below > self.log._state.deleted_below
        ):
            self._note_deleted_by_follower(progress, reported.deleted_below)
        progress.advance(node_epoch, offset, end, self._context.now())
        self.move_watermark()
        if not progress.is_in_isr:
            self._maybe_propose_isr(self._context.now())
        return 0
