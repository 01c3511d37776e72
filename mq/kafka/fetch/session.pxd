cimport cython
from libc.stdint cimport int32_t, int64_t

from mq.kafka.fetch.codec cimport FetchedPartition, FetchPosition


@cython.final
cdef class CachedPartition:
    cdef readonly str topic
    cdef int32_t number
    cdef FetchPosition requested
    cdef object leader  # Set while it is in a shard's session, where it is at `shard_position`.
    cdef FetchPosition shard_position
    cdef object offsets, reported_offsets
    cdef readonly int64_t served_in  # The number of the last fetch that brought it records.

    # Of the fetch under way.
    cdef object error
    cdef list records
    cdef int64_t size_bytes

    cdef bint is_as_requested(self) noexcept
    cdef object partition_fetch(self)
    cdef FetchedPartition report(self)


@cython.final
cdef class ShardSession:
    cdef dict partitions
    cdef dict _changed
    cdef int64_t _sequence
    cdef bint _committed
    cdef double _renew_at

    cdef bint is_new(self) noexcept
    cdef int add(self, object partition, CachedPartition cached) except -1
    cdef int remove(self, object partition) except -1
    cdef int renew(self) except -1
    cdef object next_request(self, int64_t wait_ms, int32_t max_bytes, bint committed, double now)


@cython.final
cdef class KafkaFetchSession:
    cdef int32_t id
    cdef dict shards
    cdef dict updated  # The partitions with new records, offsets or an error in this fetch.
    cdef int64_t _epoch, _fetches
    cdef bint _is_incremental
    cdef dict _partitions
    cdef dict _to_compare  # Those whose position in a shard may differ from the requested one.

    cdef int add_records(self, CachedPartition cached, records, int64_t next_offset) except -1
    cdef int fail(self, CachedPartition cached, object error) except -1
    cdef int _check_session(self, int32_t session_id, int32_t epoch) except -1
    cdef int _add_to_shard(self, CachedPartition cached, object find) except -1
    cdef int _remove_from_shard(self, CachedPartition cached) except -1
    cdef int _trim_to_limits(self, list partitions, int64_t room_bytes) except -1
