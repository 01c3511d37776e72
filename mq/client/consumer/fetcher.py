"""Keeps a consumer's partitions fetched ahead: a session with each shard, within a bound."""

import logging
import math
import shlex
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mq.client.consumer.fetch_session import (
    FETCH_BYTES,
    PATIENCE_SECONDS,
    FetchSession,
    InFlightFetch,
)
from mq.client.consumer.key_order import KeyOrder, StandaloneProgress
from mq.client.consumer.partition import AtTime, CompletedFetch, PartitionState, Start
from mq.client.net import calls
from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.net.requests import ReplyOrError
from mq.client.runtime.session import Operation, Session
from mq.protocol import fetch
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Busy, DiskFull, Error, OffsetOutOfRange, Unavailable
from mq.protocol.fetch import Diverged, Expired, Fetch, Notice, Position, Records, Refused
from mq.transport.address import Address

PREFETCH_BYTES = 3 * FETCH_BYTES
"""No fetch is sent while this much waits to be read."""

_WAIT_SECONDS = 0.5
_RECHECK_SECONDS = 0.1


@dataclass(frozen=True)
class FetchSettings:
    until: Literal["end"] | int | AtTime | None = None
    until_due: float = -math.inf
    """When a time in `until` passes, on the session's clock."""

    is_window: bool = False
    """Timestamps need not rise with offsets. A window reads to the end that a partition has once
    the time in `until` has passed, and leaves out what is stamped outside it. A group, which must
    not commit past a record that it has not seen, stops at the first that is too late instead."""

    on_data_loss: Literal["log", "raise"] = "raise"
    group: str | None = None
    """For the advice on how to go on after a loss."""

    committed: bool = True
    """Whether the records of open and aborted transactions stay unseen."""


class Unserved(NamedTuple):
    since: float
    stream: PartitionState


class Fetcher:
    def __init__(self, session: Session, settings: FetchSettings) -> None:
        self.streams: dict[tuple[str, int], PartitionState] = {}
        self.ready: deque[CompletedFetch] = deque()
        """Every stream's chunks, in the order in which they came."""

        self.ready_bytes = 0
        self.failed: deque[PartitionState] = deque()
        progress = StandaloneProgress(reads_to_end=settings.until == "end")
        ends = settings.until is not None
        self.key_order = KeyOrder(session, self.streams, self._set_barrier, progress, ends)
        self._session = session
        self._settings = settings
        self._until_time = settings.until if isinstance(settings.until, AtTime) else None
        self._fetching = False
        self._shards: dict[Destination, FetchSession] = {}
        self._sessions_begun = 0
        self._unserved: Unserved | None = None
        self._awaits_room = False
        """Whether streams are to join a session once the caller has read some more."""

        self._links: set[Address] = set()
        self._turns = 0
        self._plan_at = math.inf
        self._version = session.metadata.version
        session.parts.append(self)

    @property
    def ends(self) -> bool:
        """Whether reading is to end somewhere."""
        return self._settings.until is not None

    def longest_unserved(self) -> Unserved | None:
        """The stream that has waited longest for its leader to answer."""
        longest = self._unserved
        for shard in self._shards.values():
            if shard.polls and (longest is None or shard.polls[0].sent_at < longest.since):
                longest = Unserved(shard.polls[0].sent_at, next(iter(shard.streams.values())))
        return longest

    def assign(self, topic: TopicInfo, number: int, start: Start) -> PartitionState:
        """Begin to read a partition. The caller has the metadata watch its topic."""
        stream = self.streams[topic.name, number] = PartitionState(topic, number, start)
        stream.leader = self._session.metadata.leader(topic, number)
        if isinstance(self._settings.until, int):
            stream.stop_at(self._settings.until)
        self.key_order.is_stale = True
        self._replan()
        return stream

    def unassign(self, stream: PartitionState) -> None:
        self._unfetch(stream)
        del self.streams[stream.topic.name, stream.number]
        self.key_order.is_stale = True

    def start(self) -> None:
        """Fetch from now on. Until then partitions are only located, as seeks may follow."""
        if not self._fetching:
            self._fetching = True
            self._replan()

    def seek(self, stream: PartitionState, start: Start) -> None:
        self._unfetch(stream)
        stream.seek(start)
        self.key_order.is_stale = True

    def set_paused(self, stream: PartitionState, paused: bool) -> None:
        if stream.paused != paused:
            self._unfetch(stream)
            stream.paused = paused
            stream.fix_start()

    def retire(self) -> None:
        """Let go of the chunks that have been read, and of those that a seek has put on hold."""
        if self.key_order.is_stale:
            self.key_order.review()
        while self.ready and self.ready[0].cursor.exhausted:
            chunk = self.ready.popleft()
            chunk.stream.chunks.popleft()
            self.ready_bytes -= len(chunk.batches)
        if self._awaits_room and self.ready_bytes < PREFETCH_BYTES:
            self._replan()

    def take_failure(self) -> Error | None:
        """An error whose turn has come. Its partition is then tried again."""
        while self.failed and not self.failed[0].chunks:
            stream = self.failed.popleft()
            failure, stream.failure = stream.failure, None
            if failure is not None:
                self._interrupt(stream)
                return failure
        return None

    def advance(self) -> float:
        metadata = self._session.metadata
        if self._version != metadata.version:
            self._version, self.key_order.is_stale = metadata.version, True
            for (name, number), stream in self.streams.items():
                topic = metadata.topics.get(name)
                if topic is not None and topic.id == stream.topic.id:
                    stream.topic = topic
                    self._follow(stream, metadata.leader(topic, number))
        review_at = self.key_order.advance()
        if self._session.now >= self._plan_at or self._links != self._session.requests.connected:
            self._links = set(self._session.requests.connected)
            self._plan()
        if self.ready_bytes < PREFETCH_BYTES:
            for shard in self._shards.values():
                shard.top_up()
        return min(self._plan_at, review_at)

    def abort(self, error: Error) -> None:
        for chunk in self.ready:
            chunk.cursor.close()
        self.ready.clear()
        self.streams.clear()
        self._shards.clear()
        self.key_order.is_stale = True

    def _set_barrier(self, stream: PartitionState, barrier: int | None) -> None:
        is_lower = barrier is not None and barrier < (stream.barrier or math.inf)
        stream.barrier = barrier
        if stream.is_held:
            stream.is_held = False
            self._replan()
        if is_lower and stream.chunks and (stream.last_epoch or math.inf) >= (barrier or 0):
            self._unfetch(stream)

    def _follow(self, stream: PartitionState, leader: PartitionLeader | None) -> None:
        if leader != stream.leader:
            self._interrupt(stream)
            stream.leader, stream.retry_at = leader, -math.inf
            self._interrupt(stream)

    def _unfetch(self, stream: PartitionState) -> None:
        if stream.chunks:
            self.ready_bytes -= sum(len(chunk.batches) for chunk in stream.chunks)
            self.ready = deque(chunk for chunk in self.ready if chunk.stream is not stream)
        stream.unfetch()
        self._interrupt(stream)

    def _interrupt(self, stream: PartitionState) -> None:
        """End the session that has the stream, since it now brings the wrong thing."""
        shard = self._session_of(stream)
        if shard is not None:
            self._end(shard)
        self._replan()

    def _session_of(self, stream: PartitionState) -> FetchSession | None:
        shard = self._shards.get(stream.leader.shard) if stream.leader else None
        return shard if shard and shard.streams.get(stream.partition) is stream else None

    def _end(self, shard: FetchSession) -> None:
        del self._shards[shard.shard]
        shard.end()
        self._replan()

    def _replan(self) -> None:
        self._plan_at = -math.inf

    def _plan(self) -> None:
        """Send each shard what its streams need: to be located, or to be fetched."""
        session, now = self._session, self._session.now
        self._plan_at = self._settings.until_due if now < self._settings.until_due else math.inf
        has_room = self._fetching and self.ready_bytes < PREFETCH_BYTES
        to_fetch: dict[Destination, list[PartitionState]] = defaultdict(list)
        to_locate: dict[tuple[Destination, int, AtTime | None], list[PartitionState]] = defaultdict(
            list
        )
        self._unserved, self._awaits_room = None, False
        for stream in self.streams.values():
            locate = stream.failure is None and not (stream.is_located and self._knows_stop(stream))
            is_fetched = not locate and self._session_of(stream) is not None
            if not (locate or (has_room and stream.wants_records)):
                self._awaits_room |= self._fetching and stream.wants_records and not is_fetched
                stream.unserved_since, stream.is_starting = None, False
                continue
            if stream.unserved_since is None and not is_fetched:
                stream.unserved_since = now
            since = stream.unserved_since
            if since is not None and (self._unserved is None or since < self._unserved.since):
                self._unserved = Unserved(since, stream)
            if is_fetched:
                continue
            leader = stream.leader
            if leader is None or not session.requests.ready(leader.shard.address):
                stream.is_starting = False
                session.metadata.request_update()
                self._plan_at = min(self._plan_at, now + _RECHECK_SECONDS)
            elif stream.retry_at > now:
                self._plan_at = min(self._plan_at, stream.retry_at)
            elif not locate:
                to_fetch[leader.shard].append(stream)
            elif not stream.locating:
                to_locate[leader.shard, stream.topic.id, self._time_for(stream)].append(stream)
        for (_, _, time), streams in to_locate.items():
            for stream in streams:
                stream.locating = True
            leaders = {stream.number: stream.leader for stream in streams if stream.leader}
            session.spawn(self._locate(streams, [s.start for s in streams], leaders, time))
        for shard, streams in to_fetch.items():
            (self._shards.get(shard) or self._begin(shard)).add(streams)

    def _knows_stop(self, stream: PartitionState) -> bool:
        due = self._until_time is not None and self._session.now >= self._settings.until_due
        return stream.stop_time_located or not due

    def _time_for(self, stream: PartitionState) -> AtTime | None:
        if not stream.is_located:
            return stream.start if isinstance(stream.start, AtTime) else None
        return self._until_time

    def _locate(
        self,
        streams: list[PartitionState],
        starts: list[Start],
        leaders: dict[int, PartitionLeader],
        time: AtTime | None,
    ) -> Operation[None]:
        session = self._session
        for_stop = time == self._until_time and session.now >= self._settings.until_due
        deadline = session.now + PATIENCE_SECONDS
        timestamp_ms = time.timestamp_ms if time else None
        found = yield from calls.list_offsets(
            session, streams[0].topic, leaders, timestamp_ms, deadline
        )
        for stream, start in zip(streams, starts, strict=True):
            stream.locating = False
            offsets = found[stream.number]
            if not isinstance(offsets, Offsets):
                self._refused(stream, offsets)
                continue
            self._served(stream)
            if stream.start is start and (not isinstance(start, AtTime) or start == time):
                stream.locate(offsets, committed=self._settings.committed)
            if self._settings.until == "end" and stream.first_end is not None:
                stream.stop_at(stream.first_end)
            if for_stop and (stop := offsets.at_time) is not None:
                if self._settings.is_window:
                    stop = offsets.stable if self._settings.committed else offsets.end
                if stream.chunks and stream.chunks[-1].next_offset > stop:
                    self._unfetch(stream)  # Or the position would pass records never handed out.
                stream.stop_at(stop)
                stream.stop_time_located = True
            self._interrupt(stream)
        self._replan()
        session.again()

    def _begin(self, shard: Destination) -> FetchSession:
        wait_ms = int(1000 * min(_WAIT_SECONDS, self._session.timeout / 4))
        number = self._sessions_begun = (self._sessions_begun + 1) % (1 << 32)
        opening = Fetch(wait_ms, FETCH_BYTES, [], self._settings.committed, number)
        self._shards[shard] = FetchSession(self._session.requests, shard, opening, self._hear)
        return self._shards[shard]

    def _hear(self, shard: FetchSession, poll: InFlightFetch, answer: ReplyOrError) -> None:
        try:
            if isinstance(answer, Error):
                raise answer
            sections = fetch.decode_reply(answer)
        except Error as error:
            self._end(shard)
            for stream in shard.streams.values():
                self._refused(stream, error)
            return
        taken = [self._take_in(shard, position, news) for position, news in sections]
        shard.polls.remove(poll)
        if poll.listed:
            for stream in poll.listed:
                self._served(stream)
                stream.is_starting = False
            self._replan()
        if not (all(taken) and shard.streams):
            self._end(shard)

    def _take_in(self, shard: FetchSession, position: Position, news: Records | Notice) -> bool:
        """False if the stream no longer stands where the shard believes, or wants no more."""
        stream = shard.streams.get(position.partition)
        if stream is None or stream.offset != position.offset or not stream.wants_records:
            return False
        if isinstance(news, Records):
            if (records := stream.before_barrier(news)) is not None:
                self._turns = stream.turn = self._turns + 1
                is_window = self._settings.is_window
                self.ready.append(stream.add(records, self._until_time, is_window=is_window))
                self.ready_bytes += len(records.batches)
            return records is news
        shard.remove(stream)
        self._replan()
        if isinstance(news, Refused):
            self._refused(stream, news.failure.error())
        else:
            self._served(stream)
            self._lost(stream, news)
        return True

    def _served(self, stream: PartitionState) -> None:
        stream.unserved_since = stream.last_error = None
        stream.backoff.reset()

    def _refused(self, stream: PartitionState, error: Error) -> None:
        stream.retry_at, stream.is_starting = self._session.now + stream.backoff.next(), False
        # A leader with no room for a new partition's folder has no record to withhold either.
        if not (calls.is_transient(error) or isinstance(error, DiskFull)):
            self._fail(stream, type(error)(str(error)))
            return
        stream.last_error = error if error.retriable else Unavailable(str(error))
        if not isinstance(error, Busy):
            self._session.metadata.request_update()

    def _lost(self, stream: PartitionState, notice: Diverged | Expired) -> None:
        assert stream.offset is not None
        subject = f"Partition {stream.number} of topic {stream.topic.name!r}"
        if isinstance(notice, Expired):
            offset, epoch = notice.start_offset, None
            count = stream.count_expired(offset)
            cause = "retention or deletion"
            message = f"{subject} lost {count:,} records to {cause} before they were read."
        else:
            offset, epoch = min(notice.end_offset, stream.offset), notice.epoch
            count = stream.offset - offset
            message = f"{subject} lost {count:,} records, already fetched, in an unclean election."
        if count > 0 and self._settings.on_data_loss == "raise":
            advice = _way_on(
                self._settings.group, stream, None if isinstance(notice, Expired) else offset
            )
            error = OffsetOutOfRange(f"{message} To go on without them, {advice}.")
            error.partition, error.count = (stream.topic.name, stream.number), count
            self._fail(stream, error)
            return
        if count > 0:
            self._session.log(logging.WARNING, "%s Reading goes on at offset %d.", message, offset)
        stream.offset, stream.last_epoch = offset, epoch

    def _fail(self, stream: PartitionState, error: Error) -> None:
        stream.failure = error
        self.failed.append(stream)


def _way_on(group: str | None, stream: PartitionState, offset: int | None) -> str:
    """After retention no offset is named, since that would soon have expired too."""
    name, number = stream.topic.name, stream.number
    call = f"call seek({name!r}, {number}, {'earliest' if offset is None else offset!r})"
    if group is None:
        return call
    to = "--to retained" if offset is None else f"--topic={name} -p {number} --to {offset}"
    words = f"{to} -- {shlex.quote(group)}" if group[0] == "-" else f"{shlex.quote(group)} {to}"
    return (
        f"{'' if offset is None else 'stop the group and '}run `mq group seek {words}`, or {call}"
    )
