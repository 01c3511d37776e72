"""What a connection's fetches ask for, and what the shards' sessions have been told of that.

A Kafka client names its offsets itself, while a shard moves a session on as it serves. So a shard
hears of a partition only when the two differ, and an idle one costs it nothing. With incremental
fetches (KIP-227) it costs nothing here either. Such a session lasts as long as its connection.
"""

cimport cython
from libc.stdint cimport INT32_MAX

from mq.kafka.call cimport size_of
from mq.kafka.fetch.codec cimport (
    NEW_SESSION_EPOCH,
    NO_SESSION,
    NO_SESSION_EPOCH,
    FetchRequest,
    new_position,
)

import secrets
from operator import attrgetter

from kio.schema.errors import ErrorCode

from mq.kafka.error_codes import KafkaError, code_of
from mq.protocol.errors import Error, InvalidRequest, NotLeader
from mq.protocol.fetch import MAX_POSITIONS
from mq.protocol.sendfile import LogOffsets, PartitionFetch, SendfileFetch

# A shard's session is begun anew after this long. That brings the offsets which changed without
# new records, such as the start offset. It is less than the time in which an idle session expires.
cdef double RENEW_SECONDS = 4.0

cdef object NO_OFFSETS = LogOffsets(-1, -1, -1)
cdef object BY_TOPIC = attrgetter("topic")
cdef object BY_LAST_SERVED = attrgetter("served_in")


@cython.final
cdef class CachedPartition:
    """A partition that the client reads."""

    def __init__(self, str topic, int32_t number):
        self.topic, self.number, self.offsets, self.records = topic, number, NO_OFFSETS, []

    cdef bint is_as_requested(self) noexcept:
        return (
            self.shard_position is not None
            and self.shard_position.offset == self.requested.offset
            and self.shard_position.leader_epoch == self.requested.leader_epoch
            and self.shard_position.max_bytes == self.requested.max_bytes
        )

    cdef object partition_fetch(self):
        cdef FetchPosition at = self.shard_position
        partition, leader_epoch, _ = self.leader
        return PartitionFetch(partition, leader_epoch, at.offset, max(at.max_bytes, 1))

    cdef FetchedPartition report(self):
        """What the response says of it, which ends its part in the fetch."""
        cdef FetchedPartition fetched = FetchedPartition.__new__(FetchedPartition)
        fetched.topic, fetched.number = self.topic, self.number
        if self.error is None:
            fetched.offsets, fetched.records = self.offsets, self.records
        else:
            fetched.code, fetched.offsets, fetched.records = code_of(self.error), NO_OFFSETS, []
        self.reported_offsets = fetched.offsets
        self.error, self.records, self.size_bytes = None, [], 0
        return fetched


@cython.final
cdef class ShardSession:
    """The listener's end of a session in a shard."""

    def __init__(self):
        self.partitions = {}
        self._changed = {}

    cdef bint is_new(self) noexcept:
        """Whether its last request began it."""
        return self._sequence == 1

    cdef int add(self, object partition, CachedPartition cached) except -1:
        self.partitions[partition] = cached
        self._changed[partition] = None
        return 0

    cdef int remove(self, object partition) except -1:
        del self.partitions[partition]
        self._changed[partition] = None
        if len(self._changed) > MAX_POSITIONS or not self.partitions:
            self.renew()
        return 0

    cdef int renew(self) except -1:
        self._renew_at = 0.0
        self._changed.clear()
        return 0

    cdef object next_request(self, int64_t wait_ms, int32_t max_bytes, bint committed, double now):
        cdef CachedPartition cached
        cdef list changed, removed = []
        if now >= self._renew_at or committed != self._committed:
            self._sequence, self._committed, self._renew_at = 0, committed, now + RENEW_SECONDS
            changed = sorted(self.partitions.values(), key=BY_LAST_SERVED)
        else:
            changed = [self.partitions[each] for each in self._changed if each in self.partitions]
            removed = [each for each in self._changed if each not in self.partitions]
        added = [cached.partition_fetch() for cached in changed]
        self._changed.clear()
        self._sequence += 1
        return SendfileFetch(self._sequence - 1, wait_ms, max_bytes, committed, added, removed)


@cython.final
cdef class KafkaFetchSession:
    def __init__(self):
        self.id = NO_SESSION
        self.shards = {}
        self.updated = {}
        self._epoch = NO_SESSION_EPOCH
        self._partitions = {}
        self._to_compare = {}

    def begin(self, FetchRequest request, find):
        """Take in a request, in steps. A `KafkaError` is for the whole of it, and changes nothing.

        `find` gives the `LocalLeader` for a topic, a partition's number and a leader epoch.
        """
        cdef CachedPartition cached
        cdef dict partitions = self._partitions, requested = request.partitions
        self._check_session(request.session_id, request.session_epoch)
        left = request.forgotten
        if not self._is_incremental:
            left = [key for key in partitions if key not in requested]
        for key in left:
            cached = partitions.pop(key, None)
            if cached is not None:
                self._remove_from_shard(cached)
                self._to_compare.pop(cached, None)
        for key, position in requested.items():
            cached = partitions.get(key)
            if cached is None:
                cached = partitions[key] = CachedPartition(*key)
                yield
            cached.requested = position
            if not cached.is_as_requested():
                self._to_compare[cached] = None
        if len(partitions) > MAX_POSITIONS:
            raise InvalidRequest(f"A connection fetches from {MAX_POSITIONS:,} partitions at most.")
        to_compare, self._to_compare = self._to_compare, {}
        for cached in to_compare:
            if not cached.is_as_requested():
                self._add_to_shard(cached, find)
                yield

    cdef int add_records(self, CachedPartition cached, records, int64_t next_offset) except -1:
        cdef FetchPosition at = cached.shard_position
        assert at is not None
        cached.shard_position = new_position(at.leader_epoch, next_offset, at.max_bytes)
        cached.records.append(records)
        cached.size_bytes += size_of(records)
        self.updated[cached] = self._to_compare[cached] = None
        return 0

    cdef int fail(self, CachedPartition cached, object error) except -1:
        self._remove_from_shard(cached)
        # The Java consumer gives up on most codes that say to try again.
        cached.error = NotLeader(str(error)) if error.retriable else error
        self.updated[cached] = self._to_compare[cached] = None
        return 0

    def finish(self, FetchRequest request):
        """End a fetch, in steps. Returns a `FetchedPartition` for each that its response names."""
        cdef CachedPartition cached
        cdef list reported, fetched = []
        cdef dict updated = self.updated
        self.updated = {}
        self._fetches += 1
        self._trim_to_limits([cached for cached in updated if cached.records], request.max_bytes)
        if self._is_incremental:
            reported = [
                cached
                for cached in updated
                if cached.error is not None
                or cached.records
                or cached.offsets != cached.reported_offsets
            ]
            reported.sort(key=BY_TOPIC)
        else:
            reported = [self._partitions[key] for key in request.partitions]
        for cached in reported:
            yield
            fetched.append(cached.report())
        return fetched

    cdef int _check_session(self, int32_t session_id, int32_t epoch) except -1:
        self._is_incremental = epoch not in (NEW_SESSION_EPOCH, NO_SESSION_EPOCH)
        if epoch == NO_SESSION_EPOCH:
            self.id = NO_SESSION
        elif epoch == NEW_SESSION_EPOCH:
            self.id = 1 + secrets.randbelow(INT32_MAX)
        elif session_id != self.id or session_id == NO_SESSION:
            raise KafkaError(
                ErrorCode.fetch_session_id_not_found, "There is no such fetch session."
            )
        elif epoch != self._epoch:
            raise KafkaError(ErrorCode.invalid_fetch_session_epoch, "The fetch is out of sequence.")
        self._epoch = 1 if epoch == INT32_MAX else epoch + 1
        return 0

    cdef int _add_to_shard(self, CachedPartition cached, object find) except -1:
        self._remove_from_shard(cached)
        try:
            leader = find(cached.topic, cached.number, cached.requested.leader_epoch)
        except Error as error:
            return self.fail(cached, error.with_traceback(None))
        cached.leader, cached.shard_position = leader, cached.requested
        if leader.shard not in self.shards:
            self.shards[leader.shard] = ShardSession()
        return (<ShardSession>self.shards[leader.shard]).add(leader.partition, cached)

    cdef int _remove_from_shard(self, CachedPartition cached) except -1:
        if cached.leader is not None:
            (<ShardSession>self.shards[cached.leader.shard]).remove(cached.leader.partition)
        cached.leader = cached.shard_position = None
        return 0

    cdef int _trim_to_limits(self, list partitions, int64_t room_bytes) except -1:
        """Each shard has filled the response as if it were alone. Those who have waited longest
        go first, and only the very first batch may pass a limit (KIP-74)."""
        cdef CachedPartition cached
        cdef int64_t size, own_room_bytes
        cdef Py_ssize_t number
        cdef bint is_first = True
        partitions.sort(key=BY_LAST_SERVED)
        for cached in partitions:
            own_room_bytes = cached.requested.max_bytes
            for number in range(len(cached.records)):
                size = size_of(cached.records[number])
                if size > min(room_bytes, own_room_bytes) and not is_first:
                    del cached.records[number:]
                    break
                room_bytes, own_room_bytes = room_bytes - size, own_room_bytes - size
                cached.served_in, is_first = self._fetches, is_first and not size
        return 0
