"""Fetches a consumer's partitions ahead of its polls, within a bound. It does no I/O.

The fetcher has one `FetchSession` with each shard that leads some of its partitions. A reply's
records become a `CompletedFetch` for each partition, and wait in `Fetcher.ready` for a poll.
`prefetcher.pyx` has that steady path. This module has what changes it: seeks, leaders and errors.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from mq.client.consumer.buffer import FetchState
from mq.client.consumer.key_order import KeyOrder, ReadProgress
from mq.client.consumer.partition import AtTime, PartitionState, Start, TopicPartition
from mq.client.consumer.prefetcher import (
    FETCH_BYTES,
    PREFETCH_BYTES,
    REQUEST_TIMEOUT_SECONDS,
    FetchSession,
    Prefetcher,
)
from mq.client.net import calls
from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Busy, DiskFull, Error, OffsetOutOfRange, Unavailable
from mq.protocol.fetch import Diverged, Expired, Fetch, Notice, Refused

_WAIT_SECONDS = 0.5
_RECHECK_SECONDS = 0.1


_OffsetLookup = tuple[Destination, int, AtTime | None]
"""Partitions with the same shard, topic id and time share a request for their offsets."""


@dataclass(frozen=True)
class FetchSettings:
    until: Literal["end"] | int | AtTime | None = None
    until_due: float = -math.inf
    """When a time in `until` passes, on the session's clock."""

    window_end: AtTime | None = None
    """Records stamped from then on are left out. Timestamps need not rise with offsets, so a window
    reads to the end that a partition has once a time in `until` has passed. A group must not commit
    past a record that it has not seen, so it has no window and stops at the first late record."""

    on_data_loss: Literal["log", "raise"] = "raise"
    group: str | None = None
    """For the advice on how to go on after a loss."""

    committed: bool = True
    """Whether the records of open and aborted transactions stay unseen."""


class Fetcher(Prefetcher):
    """The session calls `advance`, which sends fetches. The core has these duties:

    1. `assign` each partition, and call `start` at the first poll.
    2. Before it looks at `ready`, call `retire`, and raise what `take_failure` gives.
    3. Change a partition only through `seek`, `set_paused` and `unassign`.

    Replies fill `ready` and `retire` drains it, both within the session's turn. The user's thread
    only reads the cursors.
    """

    def __init__(self, session: Session, settings: FetchSettings) -> None:
        until = settings.until
        until_time = until if isinstance(until, AtTime) else None
        super().__init__(session, until is not None, until_time, settings.window_end)
        self.partitions: dict[TopicPartition, PartitionState] = {}
        progress = ReadProgress(reads_to_end=until == "end")
        self.key_order = KeyOrder(session, self.partitions, self._set_barrier, progress, self.ends)
        self._settings = settings
        self._sessions_begun = 0
        session.parts.append(self)

    def has_ended(self) -> bool:
        """Whether each partition has been read up to `until`."""
        return all(partition.has_reached(partition.stop) for partition in self.partitions.values())

    def assign(self, topic: TopicInfo, number: int, start: Start) -> PartitionState:
        """Begin to read a partition. The caller has the metadata cache watch its topic."""
        partition = self.partitions[topic.name, number] = PartitionState(topic, number, start)
        partition.leader = self._session.metadata.leader(topic, number)
        if isinstance(self._settings.until, int):
            partition.stop_at(self._settings.until)
        self.key_order.is_stale = True
        self._replan()
        return partition

    def unassign(self, partition: PartitionState) -> None:
        self._unfetch(partition)
        del self.partitions[partition.topic.name, partition.number]
        self.key_order.is_stale = True

    def seek(self, partition: PartitionState, start: Start) -> None:
        self._unfetch(partition)
        partition.seek(start)
        self.key_order.is_stale = True

    def set_paused(self, partition: PartitionState, paused: bool) -> None:
        if partition.paused != paused:
            self._unfetch(partition)
            partition.paused = paused
            partition.fix_start()

    def take_failure(self) -> Error | None:
        """The next error with no unread record before it. Its partition is then tried again."""
        while self.failed and not self.failed[0].buffered:
            partition = self.failed.popleft()
            failure, partition.failure = partition.failure, None
            if failure is not None:
                self._interrupt(partition)
                return failure
        return None

    def abort(self, error: Error) -> None:
        for fetched in self.ready:
            fetched.cursor.close()
        self.ready.clear()
        self.partitions.clear()
        self._shards.clear()
        self.key_order.is_stale = True

    def _set_barrier(self, partition: PartitionState, barrier: int | None) -> None:
        is_lower = barrier is not None and barrier < (partition.barrier or math.inf)
        partition.barrier = barrier
        if partition.is_held:
            partition.is_held = False
            self._replan()
        if is_lower and partition.buffered and (partition.last_epoch or math.inf) >= (barrier or 0):
            self._unfetch(partition)

    def _follow_metadata(self) -> None:
        metadata, self.key_order.is_stale = self._session.metadata, True
        for (name, number), partition in self.partitions.items():
            topic = metadata.topics.get(name)
            if topic is not None and topic.id == partition.topic.id:
                partition.topic = topic
                self._follow(partition, metadata.leader(topic, number))

    def _follow(self, partition: PartitionState, leader: PartitionLeader | None) -> None:
        if leader != partition.leader:
            self._interrupt(partition)
            partition.leader, partition.retry_at = leader, -math.inf
            self._interrupt(partition)

    def _unfetch(self, partition: PartitionState) -> None:
        if partition.buffered:
            self._drop_ready(partition)
        partition.unfetch()
        self._interrupt(partition)

    def _interrupt(self, partition: PartitionState) -> None:
        """End the partition's fetch session, whose position for it is no longer the right one."""
        shard = self._session_of(partition)
        if shard is not None:
            self._end(shard)
        self._replan()

    def _session_of(self, partition: PartitionState) -> FetchSession | None:
        shard = self._shards.get(partition.leader.shard) if partition.leader else None
        return shard if shard and shard.partitions.get(partition.id) is partition else None

    def _end(self, shard: FetchSession) -> None:
        del self._shards[shard.destination]
        shard.end()
        self._replan()

    def _plan(self) -> None:
        """Request what each partition's `FetchState` calls for: its offsets, or its records."""
        session, now = self._session, self._session.now
        self._plan_at = self._settings.until_due if now < self._settings.until_due else math.inf
        is_stop_due = self._until_time is not None and now >= self._settings.until_due
        has_room = self._is_started and self.ready_bytes < PREFETCH_BYTES
        to_fetch: dict[Destination, list[PartitionState]] = defaultdict(list)
        to_locate: dict[_OffsetLookup, list[PartitionState]] = defaultdict(list)
        self._unserved, self._unserved_since, self._awaits_room = None, math.inf, False
        for partition in self.partitions.values():
            state = partition.fetch_state
            wants_records = state is FetchState.FETCHING
            locate = state is FetchState.LOCATING or (
                is_stop_due and state is not FetchState.FAILED and not partition.stop_time_located
            )
            is_fetched = not locate and self._session_of(partition) is not None
            if not (locate or (has_room and wants_records)):
                self._awaits_room |= self._is_started and wants_records and not is_fetched
                partition.unserved_since, partition.is_starting = None, False
                continue
            if partition.unserved_since is None and not is_fetched:
                partition.unserved_since = now
            since = partition.unserved_since
            if since is not None and since < self._unserved_since:
                self._unserved, self._unserved_since = partition, since
            if is_fetched:
                continue
            leader = partition.leader
            if leader is None or not session.requests.ready(leader.shard.address):
                partition.is_starting = False
                session.metadata.request_update()
                self._plan_at = min(self._plan_at, now + _RECHECK_SECONDS)
            elif partition.retry_at > now:
                self._plan_at = min(self._plan_at, partition.retry_at)
            elif not locate:
                to_fetch[leader.shard].append(partition)
            elif not partition.locating:
                lookup = leader.shard, partition.topic.id, self._time_for(partition)
                to_locate[lookup].append(partition)
        for (_, _, time), partitions in to_locate.items():
            for partition in partitions:
                partition.locating = True
            leaders = {p.number: p.leader for p in partitions if p.leader}
            session.spawn(self._locate(partitions, [p.start for p in partitions], leaders, time))
        for shard, partitions in to_fetch.items():
            (self._shards.get(shard) or self._begin(shard)).add(partitions)

    def _time_for(self, partition: PartitionState) -> AtTime | None:
        if not partition.is_located:
            return partition.start if isinstance(partition.start, AtTime) else None
        return self._until_time

    def _locate(
        self,
        partitions: list[PartitionState],
        starts: list[Start],
        leaders: dict[int, PartitionLeader],
        time: AtTime | None,
    ) -> Operation[None]:
        """Look up where the partitions start and end, and where `until` has them stop."""
        session = self._session
        for_stop = time == self._until_time and session.now >= self._settings.until_due
        deadline = session.now + REQUEST_TIMEOUT_SECONDS
        timestamp_ms = time.timestamp_ms if time else None
        found = yield from calls.list_offsets(
            session, partitions[0].topic, leaders, timestamp_ms, deadline
        )
        for partition, start in zip(partitions, starts, strict=True):
            partition.locating = False
            offsets = found[partition.number]
            if not isinstance(offsets, Offsets):
                self._refused(partition, offsets)
                continue
            self._served(partition)
            if partition.start is start and (not isinstance(start, AtTime) or start == time):
                partition.locate(offsets, committed=self._settings.committed)
            if self._settings.until == "end" and partition.first_end is not None:
                partition.stop_at(partition.first_end)
            if for_stop and (stop := offsets.at_time) is not None:
                if self._settings.window_end:
                    stop = offsets.stable if self._settings.committed else offsets.end
                if partition.buffered and partition.buffered[-1].next_offset > stop:
                    self._unfetch(partition)  # Or the position would pass records never returned.
                partition.stop_at(stop)
                partition.stop_time_located = True
            self._interrupt(partition)
        self._replan()
        session.again()

    def _begin(self, shard: Destination) -> FetchSession:
        wait_ms = int(1000 * min(_WAIT_SECONDS, self._session.timeout / 4))
        number = self._sessions_begun = (self._sessions_begun + 1) % (1 << 32)
        opening = Fetch(wait_ms, FETCH_BYTES, [], self._settings.committed, number)
        self._shards[shard] = FetchSession(self, shard, opening)
        return self._shards[shard]

    def _on_error(self, shard: FetchSession, error: Error) -> None:
        self._end(shard)
        for partition in shard.partitions.values():
            self._refused(partition, error)

    def _on_joined(self, partitions: Iterable[PartitionState]) -> None:
        """The shard has replied to the fetch that listed them."""
        for partition in partitions:
            self._served(partition)
            partition.is_starting = False
        self._replan()

    def _on_notice(self, shard: FetchSession, partition: PartitionState, notice: Notice) -> None:
        shard.remove(partition)
        self._replan()
        if isinstance(notice, Refused):
            self._refused(partition, notice.failure.error())
        else:
            self._served(partition)
            self._lost(partition, notice)

    def _served(self, partition: PartitionState) -> None:
        partition.unserved_since = partition.last_error = None
        partition.backoff.reset()

    def _refused(self, partition: PartitionState, error: Error) -> None:
        partition.retry_at = self._session.now + partition.backoff.next()
        partition.is_starting = False
        # A leader with no room for a new partition's folder has no record to withhold either.
        if not (calls.is_transient(error) or isinstance(error, DiskFull)):
            self._fail(partition, type(error)(str(error)))
            return
        partition.last_error = error if error.retriable else Unavailable(str(error))
        if not isinstance(error, Busy):
            self._session.metadata.request_update()

    def _lost(self, partition: PartitionState, notice: Diverged | Expired) -> None:
        assert partition.offset is not None
        subject = f"Partition {partition.number} of topic {partition.topic.name!r}"
        if isinstance(notice, Expired):
            offset, epoch, resume_offset = notice.start_offset, None, None
            count = partition.count_expired(offset)
            cause = "retention or deletion"
            message = f"{subject} lost {count:,} records to {cause} before they were read."
        else:
            offset, epoch = min(notice.end_offset, partition.offset), notice.epoch
            count, resume_offset = partition.offset - offset, offset
            message = f"{subject} lost {count:,} records, already fetched, in an unclean election."
        if count > 0 and self._settings.on_data_loss == "raise":
            error, name = OffsetOutOfRange(message), (partition.topic.name, partition.number)
            error.partition, error.count, error.loss = name, count, message
            error.group, error.resume_offset = self._settings.group, resume_offset
            to = "earliest" if resume_offset is None else resume_offset
            error.args = (error.with_advice(f"call seek({name[0]!r}, {name[1]}, {to!r})"),)
            self._fail(partition, error)
            return
        if count > 0:
            self._session.log(logging.WARNING, "%s Reading goes on at offset %d.", message, offset)
        partition.offset, partition.last_epoch = offset, epoch

    def _fail(self, partition: PartitionState, error: Error) -> None:
        partition.failure = error
        self.failed.append(partition)
