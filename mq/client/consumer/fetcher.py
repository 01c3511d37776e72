"""Fetches a consumer's partitions ahead of its polls, within a bound. It does no I/O.

The fetcher has one `FetchSession` with each shard that leads some of its partitions. A reply's
records become a `CompletedFetch` for each partition, and wait in `Fetcher.ready` for a poll.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from mq.client.consumer.key_order import KeyOrder, ReadProgress
from mq.client.consumer.partition import (
    AtTime,
    CompletedFetch,
    FetchState,
    PartitionState,
    Start,
    TopicPartition,
)
from mq.client.net import calls
from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.net.requests import ReplyOrError, Requests
from mq.client.runtime.session import Operation, Session
from mq.protocol import fetch
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Busy, DiskFull, Error, OffsetOutOfRange, Unavailable
from mq.protocol.fetch import Diverged, Expired, Fetch, Notice, Position, Records, Refused
from mq.protocol.limits import MAX_FETCHES_IN_FLIGHT
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Kind
from mq.transport.address import Address

FETCH_BYTES = 2 << 20
PREFETCH_BYTES = 3 * FETCH_BYTES
"""No fetch is sent while this much waits to be read."""

_FETCHES_WHEN_BEHIND = 3
"""One each for the shard, the router and the socket to work on. A consumer that keeps up has a
single fetch in flight, so that what arrives meanwhile shares the next reply."""

_REQUEST_TIMEOUT_SECONDS = 7.0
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


class Unserved(NamedTuple):
    """A partition that waits for a reply from its leader."""

    since: float
    partition: PartitionState


@dataclass(eq=False, slots=True)
class InFlightFetch:
    sent_at: float
    listed: dict[PartitionState, None]
    """The partitions that it added to the session, and that the shard has not turned away."""

    id: int = 0


class FetchSession:
    """The partitions that a shard remembers for this consumer, and the fetches in flight."""

    def __init__(
        self,
        requests: Requests,
        shard: Destination,
        opening: Fetch,
        on_reply: Callable[["FetchSession", InFlightFetch, ReplyOrError], None],
    ) -> None:
        """`opening` has what the session's fetches have in common."""
        self.destination = shard
        self.partitions: dict[PartitionId, PartitionState] = {}
        self.in_flight: list[InFlightFetch] = []
        self._requests = requests
        self._opening = opening
        self._on_reply = on_reply
        self._joining: list[PartitionState] = []
        self._fetches = 0
        self._is_behind = False

    def add(self, partitions: Iterable[PartitionState]) -> None:
        """The next fetch lists them. A shard serves them in that order at first."""
        for partition in sorted(partitions, key=lambda partition: partition.turn):
            self.partitions[partition.id] = partition
            self._joining.append(partition)

    def remove(self, partition: PartitionState) -> None:
        """The shard has sent a notice for it, and so has dropped it."""
        del self.partitions[partition.id]
        for sent in self.in_flight:
            sent.listed.pop(partition, None)

    def top_up(self) -> None:
        """Send as many fetches as should be in flight."""
        wanted = _FETCHES_WHEN_BEHIND if self._is_behind else 1
        if self._joining and len(self.in_flight) < MAX_FETCHES_IN_FLIGHT:
            self._send()
        while len(self.in_flight) < wanted:
            self._send()

    def end(self) -> None:
        """Stop waiting. The shard forgets the session when the next begins, or after a while."""
        in_flight, self.in_flight = self.in_flight, []
        if in_flight:
            for partition in self.partitions.values():
                if partition.unserved_since is None:
                    partition.unserved_since = in_flight[0].sent_at
        for sent in in_flight:
            self._requests.abandon(sent.id)

    def _send(self) -> None:
        joining, self._joining = self._joining, []
        wait_ms, max_bytes, _, committed, number, _ = self._opening
        positions = [partition.fetch_position() for partition in joining]
        request = Fetch(wait_ms, max_bytes, positions, committed, number, self._fetches)
        self._fetches += 1
        sent = InFlightFetch(self._requests.now, dict.fromkeys(joining))
        self.in_flight.append(sent)
        sent.id = self._requests.send(
            self.destination.address,
            Kind.FETCH,
            self.destination.route,
            [fetch.encode_request(request)],
            partial(self._received, sent),
            timeout=_REQUEST_TIMEOUT_SECONDS,
            expected=wait_ms / 1000,
        )

    def _received(self, sent: InFlightFetch, reply: ReplyOrError) -> None:
        if sent in self.in_flight:
            self._is_behind = isinstance(reply, memoryview) and len(reply) >= FETCH_BYTES // 2
            self._on_reply(self, sent, reply)


class Fetcher:
    """The session calls `advance`, which sends fetches. The core has these duties:

    1. `assign` each partition, and call `start` at the first poll.
    2. Before it looks at `ready`, call `retire`, and raise what `take_failure` gives.
    3. Change a partition only through `seek`, `set_paused` and `unassign`.

    Replies fill `ready` and `retire` drains it, both within the session's turn. The user's thread
    only reads the cursors.
    """

    def __init__(self, session: Session, settings: FetchSettings) -> None:
        self.partitions: dict[TopicPartition, PartitionState] = {}
        self.ready: deque[CompletedFetch] = deque()
        """The completed fetches of all partitions, in the order in which they came."""

        self.ready_bytes = 0
        self.failed: deque[PartitionState] = deque()
        progress = ReadProgress(reads_to_end=settings.until == "end")
        ends = settings.until is not None
        self.key_order = KeyOrder(session, self.partitions, self._set_barrier, progress, ends)
        self._session = session
        self._settings = settings
        self._until_time = settings.until if isinstance(settings.until, AtTime) else None
        self._fetching = False
        self._shards: dict[Destination, FetchSession] = {}
        self._sessions_begun = 0
        self._unserved: Unserved | None = None
        self._awaits_room = False
        """Whether partitions are to join a session once the caller has read some more."""

        self._connected: set[Address] = set()
        self._turns = 0
        self._plan_at = math.inf
        self._version = session.metadata.version
        session.parts.append(self)

    @property
    def ends(self) -> bool:
        """Whether reading is to end somewhere."""
        return self._settings.until is not None

    def longest_unserved(self) -> Unserved | None:
        """The partition that has waited longest for a reply from its leader."""
        longest = self._unserved
        for shard in self._shards.values():
            if (sent := shard.in_flight) and (longest is None or sent[0].sent_at < longest.since):
                longest = Unserved(sent[0].sent_at, next(iter(shard.partitions.values())))
        return longest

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

    def start(self) -> None:
        """Fetch from now on. Until then partitions are only located, as seeks may follow."""
        if not self._fetching:
            self._fetching = True
            self._replan()

    def seek(self, partition: PartitionState, start: Start) -> None:
        self._unfetch(partition)
        partition.seek(start)
        self.key_order.is_stale = True

    def set_paused(self, partition: PartitionState, paused: bool) -> None:
        if partition.paused != paused:
            self._unfetch(partition)
            partition.paused = paused
            partition.fix_start()

    def retire(self) -> None:
        """Drop the fetches that have been read, and those that key order holds after a seek."""
        if self.key_order.is_stale:
            self.key_order.review()
        while self.ready and self.ready[0].cursor.exhausted:
            fetched = self.ready.popleft()
            fetched.partition.buffered.popleft()
            self.ready_bytes -= len(fetched.batches)
        if self._awaits_room and self.ready_bytes < PREFETCH_BYTES:
            self._replan()

    def take_failure(self) -> Error | None:
        """The next error with no unread record before it. Its partition is then tried again."""
        while self.failed and not self.failed[0].buffered:
            partition = self.failed.popleft()
            failure, partition.failure = partition.failure, None
            if failure is not None:
                self._interrupt(partition)
                return failure
        return None

    def advance(self) -> float:
        session, metadata = self._session, self._session.metadata
        if self._version != metadata.version:
            self._version, self.key_order.is_stale = metadata.version, True
            for (name, number), partition in self.partitions.items():
                topic = metadata.topics.get(name)
                if topic is not None and topic.id == partition.topic.id:
                    partition.topic = topic
                    self._follow(partition, metadata.leader(topic, number))
        review_at = self.key_order.advance()
        if session.now >= self._plan_at or self._connected != session.requests.connected:
            self._connected = set(session.requests.connected)
            self._plan()
        if self.ready_bytes < PREFETCH_BYTES:
            for shard in self._shards.values():
                shard.top_up()
        return min(self._plan_at, review_at)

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

    def _follow(self, partition: PartitionState, leader: PartitionLeader | None) -> None:
        if leader != partition.leader:
            self._interrupt(partition)
            partition.leader, partition.retry_at = leader, -math.inf
            self._interrupt(partition)

    def _unfetch(self, partition: PartitionState) -> None:
        if partition.buffered:
            self.ready_bytes -= sum(len(fetched.batches) for fetched in partition.buffered)
            self.ready = deque(each for each in self.ready if each.partition is not partition)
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

    def _replan(self) -> None:
        self._plan_at = -math.inf

    def _plan(self) -> None:
        """Request what each partition's `FetchState` calls for: its offsets, or its records."""
        session, now = self._session, self._session.now
        self._plan_at = self._settings.until_due if now < self._settings.until_due else math.inf
        is_stop_due = self._until_time is not None and now >= self._settings.until_due
        has_room = self._fetching and self.ready_bytes < PREFETCH_BYTES
        to_fetch: dict[Destination, list[PartitionState]] = defaultdict(list)
        to_locate: dict[_OffsetLookup, list[PartitionState]] = defaultdict(list)
        self._unserved, self._awaits_room = None, False
        for partition in self.partitions.values():
            state = partition.fetch_state
            wants_records = state is FetchState.FETCHING
            locate = state is FetchState.LOCATING or (
                is_stop_due and state is not FetchState.FAILED and not partition.stop_time_located
            )
            is_fetched = not locate and self._session_of(partition) is not None
            if not (locate or (has_room and wants_records)):
                self._awaits_room |= self._fetching and wants_records and not is_fetched
                partition.unserved_since, partition.is_starting = None, False
                continue
            if partition.unserved_since is None and not is_fetched:
                partition.unserved_since = now
            since = partition.unserved_since
            if since is not None and (self._unserved is None or since < self._unserved.since):
                self._unserved = Unserved(since, partition)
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
        deadline = session.now + _REQUEST_TIMEOUT_SECONDS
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
        self._shards[shard] = FetchSession(self._session.requests, shard, opening, self._on_reply)
        return self._shards[shard]

    def _on_reply(self, shard: FetchSession, sent: InFlightFetch, reply: ReplyOrError) -> None:
        try:
            if isinstance(reply, Error):
                raise reply
            sections = fetch.decode_reply(reply)
        except Error as error:
            self._end(shard)
            for partition in shard.partitions.values():
                self._refused(partition, error)
            return
        taken = [self._add_fetched(shard, position, section) for position, section in sections]
        shard.in_flight.remove(sent)
        if sent.listed:
            for partition in sent.listed:
                self._served(partition)
                partition.is_starting = False
            self._replan()
        if not (all(taken) and shard.partitions):
            self._end(shard)

    def _add_fetched(
        self, shard: FetchSession, position: Position, section: Records | Notice
    ) -> bool:
        """False if the partition is not where the shard believes, or wants no more records."""
        partition = shard.partitions.get(position.partition)
        if partition is None or partition.offset != position.offset:
            return False
        if partition.fetch_state is not FetchState.FETCHING:
            return False
        if isinstance(section, Records):
            if (records := partition.before_barrier(section)) is not None:
                self._turns = partition.turn = self._turns + 1
                window = self._settings.window_end
                self.ready.append(partition.add(records, self._until_time, window))
                self.ready_bytes += len(records.batches)
            return records is section
        shard.remove(partition)
        self._replan()
        if isinstance(section, Refused):
            self._refused(partition, section.failure.error())
        else:
            self._served(partition)
            self._lost(partition, section)
        return True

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
