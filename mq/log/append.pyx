"""What a log does for every batch: `Log.append`, the request for a sync, and reads of the tail.

These are the compiled bases of `Segment`, `LogState` and `Log`, which add all that is rare: files,
rolls, transactions, truncation and upkeep. A small batch takes this way:

1. `append` stamps it, and `_store` copies it into the log's tail, in memory.
2. When the shard's turn ends, `end_appends` queues the log for the journal.
3. The journal syncs what the queued logs have gained, in one write, and calls `note_synced`.
4. Later, `Log.write_tail` puts many batches into the segment file at once.

A batch that is large, or that begins a segment or an epoch or follows a gap, goes straight to the
file instead, and is durable once the segment is synced.
"""

from mq.log.producer_table cimport ProducerTable
from mq.log.tail cimport SLOT_BYTES
from mq.records cimport layout
from mq.records.batch cimport verified_header_at
from mq.records.memory cimport BufferView, view_readable, view_writable, window

from mq.log import append_times
from mq.protocol.errors import CorruptRecord

cdef enum:
    # From this size on, writing a batch twice costs more than syncing its own segment does.
    LARGE_BATCH_BYTES = 128 << 10

cdef int64_t GRAIN_MS = append_times.GRAIN_MS


cdef class BaseSegment:
    def add(self, BatchHeader header not None, int64_t next_offset, now_ms):
        self.note(header, next_offset, now_ms)

    cdef int note(self, BatchHeader header, int64_t next_offset, now_ms) except -1:
        assert self.index is not None
        if self.size_bytes == 0:
            self.first_append_ms = now_ms
        else:
            self.index.add(self.next_offset, self.size_bytes, self.max_timestamp)
        cdef int64_t base_offset = next_offset - header.last_offset_delta - 1
        if base_offset > self.next_offset:
            self.index.gaps.add(self.next_offset, base_offset)
        self.last_append_ms = now_ms
        self.next_offset = next_offset
        self.size_bytes += header.size
        self.largest_batch_bytes = max(self.largest_batch_bytes, header.size)
        self.max_timestamp = max(self.max_timestamp, header.max_timestamp)
        return 0


cdef class BaseLogState:
    def record(self, BatchHeader header not None, int64_t offset, int32_t epoch, now_ms):
        self.note(header, offset, epoch, now_ms)

    def stable_offset(self, int64_t high_watermark):
        return self.stable_below(high_watermark)

    cdef int note(self, BatchHeader header, int64_t offset, int32_t epoch, now_ms) except -1:
        if epoch != self.newest_epoch:
            self._begin_epoch(epoch, offset)
        ended = self.producers.record(header, offset, now_ms)
        if ended is not None:
            self._end_transaction(ended, header.aborts)
        self.active.note(header, offset + header.last_offset_delta + 1, now_ms)
        self.size_bytes += header.size
        self.changed = True
        return 0

    cdef int64_t stable_below(self, int64_t high_watermark) except -1:
        ending = self.ending
        while ending and ending[0].marker_offset < high_watermark:
            ending.popleft()
        if not (ending or self.producers.transactions):
            return high_watermark
        cdef int64_t first = high_watermark
        first = min(first, next(iter(self.producers.transactions.values()), first))
        for ended in ending:
            first = min(first, ended.first_offset)
        return max(first, (<BaseSegment>self.segments[0]).base_offset)


cdef class BaseLog:
    # Appending

    def append(self, batch, BatchHeader header not None, int32_t leader_epoch, now_ms):
        cdef BufferView data = view_writable(batch)
        assert data.size == header.size
        return self.append_at(data.start, header, leader_epoch, now_ms)

    def append_copied(self, batches, now_ms):
        cdef BufferView data = view_readable(batches)
        self.append_copies(data.start, data.size, now_ms)

    cdef int64_t append_at(
        self, uint8_t* batch, BatchHeader header, int32_t leader_epoch, now_ms
    ) except -1:
        assert leader_epoch >= self._state.newest_epoch
        cdef int64_t offset = end_offset(self)
        layout.put64(batch + layout.AT_BASE_OFFSET, offset)
        layout.put32(batch + layout.AT_LEADER_EPOCH, leader_epoch)
        self._store(batch, header, offset, leader_epoch, now_ms)
        return offset

    cdef int append_copies(self, const uint8_t* start, Py_ssize_t size, now_ms) except -1:
        """None is stored unless all are sound, since each confirms the offset of the one before."""
        cdef int64_t offset = end_offset(self)
        cdef int32_t epoch = max(self._state.newest_epoch, 0)
        cdef Py_ssize_t position = 0
        cdef BatchHeader header
        cdef list checked = []
        while position < size:
            try:
                header = verified_header_at(start + position, size - position)
            except CorruptRecord:
                raise CorruptRecord(
                    f"The batches copied from offset {offset} on fail their checksum."
                ) from None
            if header.base_offset < offset or header.leader_epoch < epoch:
                raise CorruptRecord(
                    f"A copied batch at offset {header.base_offset}, epoch {header.leader_epoch}, "
                    f"cannot follow one that ends at offset {offset}, epoch {epoch}."
                )
            offset, epoch = header.next_offset, header.leader_epoch
            position += header.size
            checked.append(header)
        for header in checked:
            self._store(start, header, header.base_offset, header.leader_epoch, now_ms)
            start += header.size
        return 0

    cdef int _store(
        self, const uint8_t* batch, BatchHeader header, int64_t offset, int32_t epoch, now_ms
    ) except -1:
        """Put a batch at the end of the log. If that fails, no byte of it stays."""
        cdef BaseLogState state = self._state
        cdef Py_ssize_t size = header.size
        # A new epoch and a gap have files of their own, and Kafka's readers must not get an empty
        # batch as it is. Neither the journal nor a read of the tail knows of these things.
        cdef bint is_plain = (
            epoch == state.newest_epoch and offset == state.active.next_offset and header.count > 0
        )
        if (
            is_plain
            and size < LARGE_BATCH_BYTES
            and (size + SLOT_BYTES <= self._room_bytes or self._make_room(size))
        ):
            self._tail.add(batch, size)
            self._room_bytes -= size + SLOT_BYTES
        else:
            self._write_through(window(batch, size), offset, epoch, header.last_offset_delta + 1)
        state.note(header, offset, epoch, now_ms)
        if not self._has_write_timer:
            self._set_write_timer(now_ms)
        if header.attributes & layout.TRANSACTIONAL:
            self.must_sync |= self._note_transactional(header)
        if self._flush_messages > 0:
            self._unflushed_records += max(header.count, 1)  # An empty batch is waited for too.
            self.must_sync |= self._unflushed_records >= self._flush_messages
        if not self.is_appended:
            self.is_appended = True
            self._appended_logs.append(self)
        return 0

    # Syncing

    def request_sync(self):
        self._request_sync()

    cdef int _end_turn(self) except -1:
        self.is_appended = False
        if self._is_open and not self._acks_wait_for_sync and self.write_tail():
            self.listener.log_synced(self)
        if self._is_open and self.must_sync:
            self._request_sync()
        return 0

    cdef int _request_sync(self) except -1:
        self.must_sync, self._unflushed_records = False, 0
        if self.is_queued or self.synced_offset >= end_offset(self):
            return 0
        if self.journal_start() < 0:
            self.sync_segments()
        else:
            self.is_queued = True
            self._journal_queue.append(self)
        return 0

    cdef int64_t journal_start(self) noexcept:
        """Where the bytes begin that the journal must take, or -1 if the tail lacks some of them.

        So an entry of the journal follows only what is synced, or is in an earlier entry.
        """
        cdef BaseSegment active = self._state.active
        cdef int64_t start = max(active.synced_bytes, active.journalled_bytes)
        return start if self._tail is not None and self._tail.position <= start else -1

    def synced_to(self, int64_t offset):
        self.note_synced(offset)

    cdef int note_synced(self, int64_t offset) except -1:
        if self._is_open and offset > self.synced_offset:
            self.synced_offset = offset
            self.listener.log_synced(self)
        return 0

    # Reading

    def plan_read(self, int64_t offset, int64_t below, int64_t max_bytes, *, bint committed=False):
        return self.read(offset, below, max_bytes, committed)

    cdef object read(self, int64_t offset, int64_t below, int64_t max_bytes, bint committed):
        if offset >= below or offset >= end_offset(self):
            return None
        aborting = self._aborting(offset) if committed and self._state.with_aborts else ()
        if self._tail is not None and offset >= self._tail.base_offset and not aborting:
            return self._tail.plan_read(offset, below, max_bytes)
        return self._plan_file_read(offset, below, max_bytes, aborting)

    cdef bint is_new(self, int64_t offset, int64_t now_ms) except -1:
        """Whether the batch there is so young that a follower may as well use its own clock."""
        recent = self._state.append_times.recent
        if not recent or offset >= recent[-1].offset:
            return now_ms - <int64_t>(self._state.active.last_append_ms or 0) < GRAIN_MS
        return len(recent) > 1 and offset >= recent[-2].offset and now_ms - recent[-1].ms < GRAIN_MS

    # Offsets

    cdef int64_t get_start_offset(self) except -1:
        cdef BaseLogState state = self._state
        cdef int64_t start = max((<BaseSegment>state.segments[0]).base_offset, state.deleted_below)
        if state.expired_below <= start:
            return start
        return max(start, min(state.expired_below, state.stable_below(self.high_watermark)))

    cdef int64_t get_ackable_offset(self) noexcept:
        if self._acks_wait_for_sync or self.synced_offset < self._transactional_below:
            return self.synced_offset
        return max(self._written_offset, self.synced_offset)

    cdef int64_t get_stable_offset(self) except -1:
        return max(self._state.stable_below(self.high_watermark), self._state.deleted_below)

    cdef int64_t get_cleaned_offset(self) except -1:
        cdef int64_t saved = self._state.saved_cleaned_offset
        return min(saved, <int64_t>self._state.cleaning.offset) if saved else 0

    cdef int set_cleaned_by_all(self, int64_t offset) except -1:
        if offset != self._cleaned_by_all:
            self._cleaned_by_all = offset
            self.schedule_maintenance()
        return 0

    @property
    def start_offset(self):
        return self.get_start_offset()

    @property
    def end_offset(self):
        return end_offset(self)

    @property
    def ackable_offset(self):
        return self.get_ackable_offset()

    @property
    def stable_offset(self):
        return self.get_stable_offset()

    @property
    def cleaned_offset(self):
        return self.get_cleaned_offset()

    @property
    def cleaned_by_all(self):
        return self._cleaned_by_all

    @cleaned_by_all.setter
    def cleaned_by_all(self, int64_t offset):
        self.set_cleaned_by_all(offset)


def end_appends(list logs not None):
    cdef BaseLog log
    for log in logs:
        log._end_turn()
    logs.clear()
