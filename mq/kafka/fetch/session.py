"""What a connection's fetches ask for, and what the shards' sessions have been told of that.

A Kafka client names its offsets itself, while a shard moves a session on as it serves. So a shard
hears of a partition only when the two differ, and an idle one costs it nothing. With incremental
fetches (KIP-227) it costs nothing here either. Such a session lasts as long as its connection.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kio.schema.errors import ErrorCode

from mq.kafka.broker import LocalLeader
from mq.kafka.error_codes import KafkaError, code_of
from mq.kafka.fetch.codec import (
    NEW_SESSION_EPOCH,
    NO_OFFSETS,
    NO_SESSION,
    NO_SESSION_EPOCH,
    FetchedPartition,
    FetchPosition,
    FetchRequest,
    Records,
    size_of,
)
from mq.kafka.pacing import Steps
from mq.protocol.errors import Error, InvalidRequest, NotLeader
from mq.protocol.fetch import MAX_POSITIONS
from mq.protocol.metadata import PartitionId
from mq.protocol.sendfile import LogOffsets, PartitionFetch, SendfileFetch

_MAX_INT32 = (1 << 31) - 1

_RENEW_SECONDS = 4.0
"""A shard's session is begun anew after this long. That brings the offsets which changed without
new records, such as the start offset. It is less than the time in which an idle session expires."""


@dataclass(eq=False, slots=True)
class CachedPartition:
    """A partition that the client reads."""

    topic: str
    number: int
    requested: FetchPosition
    leader: LocalLeader | None = None
    """Set while it is in a shard's session, where it is at `shard_position`."""

    shard_position: FetchPosition | None = None
    offsets: LogOffsets = NO_OFFSETS
    reported_offsets: LogOffsets | None = None
    served_in: int = 0
    """The number of the last fetch that brought it records."""

    error: Error | None = None
    records: list[Records] = field(default_factory=list)
    size_bytes: int = 0
    """These three are of the fetch under way."""


class ShardSession:
    """The listener's end of a session in a shard."""

    def __init__(self) -> None:
        self.partitions: dict[PartitionId, CachedPartition] = {}
        self._changed: dict[PartitionId, None] = {}
        self._sequence = 0
        self._committed = False
        self._renew_at = 0.0

    @property
    def is_new(self) -> bool:
        """Whether its last request began it."""
        return self._sequence == 1

    def add(self, partition: PartitionId, cached: CachedPartition) -> None:
        self.partitions[partition] = cached
        self._changed[partition] = None

    def remove(self, partition: PartitionId) -> None:
        del self.partitions[partition]
        self._changed[partition] = None
        if len(self._changed) > MAX_POSITIONS or not self.partitions:
            self.renew()

    def renew(self) -> None:
        self._renew_at = 0.0
        self._changed.clear()

    def next_request(
        self, wait_ms: int, max_bytes: int, committed: bool, now: float
    ) -> SendfileFetch:
        partitions = self.partitions
        changed: Iterable[PartitionId] = self._changed
        if now >= self._renew_at or committed != self._committed:
            self._sequence, self._committed, self._renew_at = 0, committed, now + _RENEW_SECONDS
            changed = sorted(partitions, key=lambda partition: partitions[partition].served_in)
        added = [
            _partition_fetch(partitions[partition])
            for partition in changed
            if partition in partitions
        ]
        removed = [partition for partition in changed if partition not in partitions]
        self._changed.clear()
        self._sequence += 1
        return SendfileFetch(self._sequence - 1, wait_ms, max_bytes, committed, added, removed)


class KafkaFetchSession:
    def __init__(self) -> None:
        self.id = NO_SESSION
        self.shards: defaultdict[int, ShardSession] = defaultdict(ShardSession)
        self.updated: dict[CachedPartition, None] = {}
        """The partitions with new records, offsets or an error in the fetch under way."""

        self._epoch = NO_SESSION_EPOCH
        self._is_incremental = False
        self._fetches = 0
        self._partitions: dict[tuple[str, int], CachedPartition] = {}
        self._to_compare: dict[CachedPartition, None] = {}
        """The partitions whose position in a shard may differ from the requested one."""

    def begin(
        self, request: FetchRequest, find: Callable[[str, int, int], LocalLeader]
    ) -> Steps[None]:
        """Take in a request. A `KafkaError` is for the whole of it, and changes nothing."""
        self._check_session(request.session_id, request.session_epoch)
        partitions, requested = self._partitions, request.partitions
        left = request.forgotten if self._is_incremental else partitions.keys() - requested.keys()
        for key in left:
            if cached := partitions.pop(key, None):
                self._remove_from_shard(cached)
                self._to_compare.pop(cached, None)
        for key, position in requested.items():
            if (cached := partitions.get(key)) is None:
                cached = partitions[key] = CachedPartition(*key, position)
                yield
            cached.requested = position
            if cached.shard_position != position:
                self._to_compare[cached] = None
        if len(partitions) > MAX_POSITIONS:
            raise InvalidRequest(f"A connection fetches from {MAX_POSITIONS:,} partitions at most.")
        to_compare, self._to_compare = self._to_compare, {}
        for cached in to_compare:
            if cached.shard_position != cached.requested:
                self._add_to_shard(cached, find)
                yield

    def add_records(self, cached: CachedPartition, records: Records, next_offset: int) -> None:
        assert cached.shard_position is not None
        cached.shard_position = cached.shard_position._replace(offset=next_offset)
        cached.records.append(records)
        cached.size_bytes += size_of(records)
        self.updated[cached] = self._to_compare[cached] = None

    def fail(self, cached: CachedPartition, error: Error) -> None:
        self._remove_from_shard(cached)
        # The Java consumer gives up on most codes that say to try again.
        cached.error = NotLeader(str(error)) if error.retriable else error
        self.updated[cached] = self._to_compare[cached] = None

    def finish(self, request: FetchRequest) -> Steps[list[FetchedPartition]]:
        """End a fetch, with what its response says."""
        updated, self.updated = self.updated, {}
        self._fetches += 1
        self._trim_to_limits([cached for cached in updated if cached.records], request.max_bytes)
        if self._is_incremental:
            reported = [
                p for p in updated if p.error or p.records or p.offsets != p.reported_offsets
            ]
            reported.sort(key=lambda cached: cached.topic)
        else:
            reported = [self._partitions[key] for key in request.partitions]
        fetched = []
        for cached in reported:
            yield
            fetched.append(_report(cached))
        return fetched

    def _check_session(self, session_id: int, epoch: int) -> None:
        self._is_incremental = epoch not in (NEW_SESSION_EPOCH, NO_SESSION_EPOCH)
        if epoch == NO_SESSION_EPOCH:
            self.id = NO_SESSION
        elif epoch == NEW_SESSION_EPOCH:
            self.id = 1 + secrets.randbelow(_MAX_INT32)
        elif session_id != self.id or session_id == NO_SESSION:
            raise KafkaError(
                ErrorCode.fetch_session_id_not_found, "There is no such fetch session."
            )
        elif epoch != self._epoch:
            raise KafkaError(ErrorCode.invalid_fetch_session_epoch, "The fetch is out of sequence.")
        self._epoch = epoch % _MAX_INT32 + 1

    def _add_to_shard(
        self, cached: CachedPartition, find: Callable[[str, int, int], LocalLeader]
    ) -> None:
        self._remove_from_shard(cached)
        try:
            leader = find(cached.topic, cached.number, cached.requested.leader_epoch)
        except Error as error:
            self.fail(cached, error.with_traceback(None))
        else:
            cached.leader, cached.shard_position = leader, cached.requested
            self.shards[leader.shard].add(leader.partition, cached)

    def _remove_from_shard(self, cached: CachedPartition) -> None:
        if cached.leader:
            self.shards[cached.leader.shard].remove(cached.leader.partition)
        cached.leader = cached.shard_position = None

    def _trim_to_limits(self, partitions: list[CachedPartition], room_bytes: int) -> None:
        """Each shard has filled the response as if it were alone. Those who have waited longest
        go first, and only the very first batch may pass a limit (KIP-74)."""
        is_first = True
        for cached in sorted(partitions, key=lambda cached: cached.served_in):
            own_room_bytes = cached.requested.max_bytes
            for number, size in enumerate(map(size_of, cached.records)):
                if size > min(room_bytes, own_room_bytes) and not is_first:
                    del cached.records[number:]
                    break
                room_bytes, own_room_bytes = room_bytes - size, own_room_bytes - size
                cached.served_in, is_first = self._fetches, is_first and not size


def _partition_fetch(cached: CachedPartition) -> PartitionFetch:
    assert cached.leader is not None
    assert cached.shard_position is not None
    _, offset, max_bytes = cached.shard_position
    return PartitionFetch(
        cached.leader.partition, cached.leader.leader_epoch, offset, max(max_bytes, 1)
    )


def _report(cached: CachedPartition) -> FetchedPartition:
    if cached.error:
        fetched = FetchedPartition(
            cached.topic, cached.number, code_of(cached.error), NO_OFFSETS, ()
        )
    else:
        fetched = FetchedPartition(
            cached.topic, cached.number, ErrorCode.none, cached.offsets, cached.records
        )
    cached.reported_offsets, cached.error, cached.records, cached.size_bytes = (
        fetched.offsets,
        None,
        [],
        0,
    )
    return fetched
