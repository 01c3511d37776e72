from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from mq.protocol.sections cimport FollowerPosition, WirePosition
from mq.records.batch cimport BatchHeader
from mq.replica.turn cimport Role


cdef class FollowerProgress:
    cdef public uint64_t node_epoch
    cdef public int64_t offset, cleaned_offset, deleted_below, target
    cdef public object deleting_since
    cdef public bint is_in_isr
    cdef bint is_behind
    cdef double _behind_since, target_time

    cpdef fall_behind(self, int64_t leader_end, double now)
    cpdef advance(self, uint64_t node_epoch, int64_t offset, int64_t leader_end, double now)


cdef class Waiter:
    cdef public int64_t base_offset, next_offset
    cdef public double deadline

    cpdef resolve(self, result)


cdef class BaseLeader(Role):
    cdef public object traffic
    cdef public bint internal, meets_min_isr, _compacts, _may_ack_early, _is_established
    cdef public bint _is_about_to_grow, _followers_lack_room
    cdef public int64_t _max_record_bytes, _partition_count, _epoch_start
    cdef public dict _followers
    cdef public list _awaited_followers
    cdef public object _awaiting_isr, _awaiting_sync, _awaiting_deletion

    cdef int append(
        self,
        uint8_t* batch,
        BatchHeader header,
        uint8_t flags,
        uint32_t placed_for,
        bytes client,
        Waiter waiter,
    ) except -1
    cdef int append_marker(self, uint8_t* batch, BatchHeader header, Waiter waiter) except -1
    cdef int _store(
        self, uint8_t* batch, BatchHeader header, int64_t offset, bint wait_for_isr, Waiter waiter
    ) except -1
    cdef int move_watermark(self) except -1
    cdef int leave_behind(self) except -1
    cdef object find_divergence(self, const WirePosition* position)
    cdef int record_fetch(
        self, node_id, uint64_t node_epoch, const FollowerPosition* reported
    ) except -1
