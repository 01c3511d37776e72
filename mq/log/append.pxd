from libc.stdint cimport int32_t, int64_t, uint8_t

from mq.log.index cimport Index
from mq.log.producer_table cimport ProducerTable
from mq.log.tail cimport Tail
from mq.records.batch cimport BatchHeader


cdef class BaseSegment:
    cdef public int64_t base_offset, next_offset, size_bytes, largest_batch_bytes, max_timestamp
    cdef public int64_t synced_bytes, journalled_bytes
    cdef public object first_append_ms, last_append_ms
    cdef public Index index

    cdef int note(self, BatchHeader header, int64_t next_offset, now_ms) except -1


cdef class BaseLogState:
    cdef public list segments, with_aborts
    cdef public BaseSegment active
    cdef public ProducerTable producers
    cdef public object ending, cleaning, append_times
    cdef public int64_t size_bytes, deleted_below, expired_below, journal_tag
    cdef public int64_t saved_cleaned_offset, saved_deleted_below
    cdef public int32_t newest_epoch  # -1 if there is none
    cdef public bint changed

    cdef int note(self, BatchHeader header, int64_t offset, int32_t epoch, now_ms) except -1
    cdef int64_t stable_below(self, int64_t high_watermark) except -1


cdef class BaseLog:
    cdef public object id, listener
    cdef public int64_t high_watermark, sendfile_below, synced_offset
    cdef public ProducerTable producers
    cdef public BaseLogState _state
    cdef public Tail _tail
    cdef public list _appended_logs, _journal_queue
    cdef public int64_t _room_bytes, _written_offset, _transactional_below, _cleaned_by_all
    cdef public int64_t _flush_messages, _unflushed_records
    cdef public bint _is_open, _acks_wait_for_sync, _has_write_timer
    cdef bint is_appended, is_queued, must_sync

    cdef int64_t append_at(
        self, uint8_t* batch, BatchHeader header, int32_t leader_epoch, now_ms
    ) except -1
    cdef int append_copies(self, const uint8_t* start, Py_ssize_t size, now_ms) except -1
    cdef int _store(
        self, const uint8_t* batch, BatchHeader header, int64_t offset, int32_t epoch, now_ms
    ) except -1
    cdef int _end_turn(self) except -1
    cdef int _request_sync(self) except -1
    cdef int64_t journal_start(self) noexcept
    cdef int note_synced(self, int64_t offset) except -1
    cdef object read(self, int64_t offset, int64_t below, int64_t max_bytes, bint committed)
    cdef bint is_new(self, int64_t offset, int64_t now_ms) except -1
    cdef int64_t get_start_offset(self) except -1
    cdef int64_t get_ackable_offset(self) noexcept
    cdef int64_t get_stable_offset(self) except -1
    cdef int64_t get_cleaned_offset(self) except -1
    cdef int set_cleaned_by_all(self, int64_t offset) except -1


cdef inline int64_t end_offset(BaseLog log) noexcept:
    return log._state.active.next_offset
