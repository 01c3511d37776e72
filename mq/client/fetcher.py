"""Keeps a consumer's partitions fetched ahead: one long poll for each shard, within a bound."""

import logging
import math
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from typing import Literal

from mq.client import calls
from mq.client.directory import Destination, Leader
from mq.client.exchange import Answer
from mq.client.session import Operation, Session
from mq.client.stream import AtTime, Chunk, Start, Stream
from mq.protocol import fetch
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Busy, Error, OffsetOutOfRange, Unavailable
from mq.protocol.fetch import Diverged, Expired, Fetch, Notice, Records, Refused
from mq.protocol.limits import MAX_FETCH_BYTES
from mq.protocol.metadata import PartitionId
from mq.protocol.wire import Kind
from mq.transport.address import Address

log = logging.getLogger("mq")

PREFETCH_BYTES = 2 * MAX_FETCH_BYTES
"""No fetch is sent while this much waits to be read."""

_WAIT_SECONDS = 0.5
_RECHECK_SECONDS = 0.1
_PATIENCE_SECONDS = 7.0


@dataclass(frozen=True)
class FetchSettings:
    until: Literal["end"] | int | AtTime | None = None
    until_due: float = -math.inf
    """When a time in `until` passes, on the session's clock."""

    on_data_loss: Literal["log", "raise"] = "log"
    committed: bool = True
    """Whether the records of open and aborted transactions stay unseen."""


@dataclass(eq=False)
class _Poll:
    id: int
    streams: dict[PartitionId, Stream]


class Fetcher:
    def __init__(self, session: Session, settings: FetchSettings) -> None:
        self.streams: dict[tuple[str, int], Stream] = {}
        self.ready: deque[Chunk] = deque()
        """Every stream's chunks, in the order in which they came."""

        self.ready_bytes = 0
        self.failed: deque[Stream] = deque()
        self.unserved: Stream | None = None
        """The stream that has waited longest for its leader to answer."""

        self._session = session
        self._settings = settings
        self._until_time = settings.until if isinstance(settings.until, AtTime) else None
        self._fetching = False
        self._polls: dict[Destination, _Poll] = {}
        self._links: set[Address] = set()
        self._turns = 0
        self._plan_at = math.inf
        self._version = session.directory.version
        session.parts.append(self)

    @property
    def ends(self) -> bool:
        """Whether reading is to end somewhere."""
        return self._settings.until is not None

    def assign(self, topic: TopicInfo, number: int, start: Start) -> Stream:
        """Begin to read a partition. The caller has the directory watch its topic."""
        stream = self.streams[topic.name, number] = Stream(topic, number, start)
        stream.leader = self._session.directory.leader(topic, number)
        if isinstance(self._settings.until, int):
            stream.stop_at(self._settings.until)
        self._replan()
        return stream

    def unassign(self, stream: Stream) -> None:
        self._unfetch(stream)
        del self.streams[stream.topic.name, stream.number]

    def start(self) -> None:
        """Fetch from now on. Until then partitions are only located, as seeks may follow."""
        if not self._fetching:
            self._fetching = True
            self._replan()

    def seek(self, stream: Stream, start: Start) -> None:
        self._unfetch(stream)
        stream.seek(start)

    def set_paused(self, stream: Stream, paused: bool) -> None:
        if stream.paused != paused:
            self._unfetch(stream)
            stream.paused = paused

    def retire(self) -> None:
        """Let go of the chunks that have been read."""
        while self.ready and self.ready[0].cursor.exhausted:
            chunk = self.ready.popleft()
            chunk.stream.chunks.popleft()
            if self.ready_bytes >= PREFETCH_BYTES:
                self._replan()
            self.ready_bytes -= len(chunk.batches)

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
        directory = self._session.directory
        if self._version != directory.version:
            self._version = directory.version
            for (name, number), stream in self.streams.items():
                topic = directory.topics.get(name)
                if topic is not None and topic.id == stream.topic.id:
                    stream.topic = topic
                    self._follow(stream, directory.leader(topic, number))
        if self._session.now >= self._plan_at or self._links != self._session.exchange.connected:
            self._links = set(self._session.exchange.connected)
            self._plan()
        return self._plan_at

    def abort(self, error: Error) -> None:
        for chunk in self.ready:
            chunk.cursor.close()
        self.ready.clear()
        self.streams.clear()

    def _follow(self, stream: Stream, leader: Leader | None) -> None:
        if leader != stream.leader:
            self._interrupt(stream)
            stream.leader, stream.retry_at = leader, -math.inf
            self._interrupt(stream)

    def _unfetch(self, stream: Stream) -> None:
        if stream.chunks:
            self.ready_bytes -= sum(len(chunk.batches) for chunk in stream.chunks)
            self.ready = deque(chunk for chunk in self.ready if chunk.stream is not stream)
        stream.unfetch()
        self._interrupt(stream)

    def _interrupt(self, stream: Stream) -> None:
        """Have the long poll to the stream's shard replaced, since it asks for the wrong thing."""
        if stream.leader is not None and (poll := self._polls.pop(stream.leader.shard, None)):
            self._session.exchange.abandon(poll.id)
        self._replan()

    def _replan(self) -> None:
        self._plan_at = -math.inf

    def _plan(self) -> None:
        """Send each shard what its streams need: to be located, or to be fetched."""
        session, now = self._session, self._session.now
        self._plan_at = self._settings.until_due if now < self._settings.until_due else math.inf
        has_room = self._fetching and self.ready_bytes < PREFETCH_BYTES
        to_fetch: dict[Destination, list[Stream]] = defaultdict(list)
        to_locate: dict[tuple[Destination, int, AtTime | None], list[Stream]] = defaultdict(list)
        resting: set[Destination] = set()
        longest, self.unserved = math.inf, None
        for stream in self.streams.values():
            locate = stream.failure is None and not (stream.is_located and self._knows_stop(stream))
            if not (locate or (has_room and stream.wants_records)):
                stream.unserved_since = None
                continue
            if stream.unserved_since is None:
                stream.unserved_since = now
            if stream.unserved_since < longest:
                longest, self.unserved = stream.unserved_since, stream
            leader = stream.leader
            if leader is None or not session.exchange.reach(leader.shard.address):
                session.directory.doubt()
                self._plan_at = min(self._plan_at, now + _RECHECK_SECONDS)
            elif stream.retry_at > now:
                resting.add(leader.shard)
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
            if shard not in self._polls:
                self._fetch(shard, streams, _RECHECK_SECONDS if shard in resting else _WAIT_SECONDS)

    def _knows_stop(self, stream: Stream) -> bool:
        due = self._until_time is not None and self._session.now >= self._settings.until_due
        return stream.stop_time_located or not due

    def _time_for(self, stream: Stream) -> AtTime | None:
        if not stream.is_located:
            return stream.start if isinstance(stream.start, AtTime) else None
        return self._until_time

    def _locate(
        self,
        streams: list[Stream],
        starts: list[Start],
        leaders: dict[int, Leader],
        time: AtTime | None,
    ) -> Operation[None]:
        session = self._session
        for_stop = time == self._until_time and session.now >= self._settings.until_due
        deadline = session.now + _PATIENCE_SECONDS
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
            if for_stop and offsets.at_time is not None:
                if stream.chunks and stream.chunks[-1].next_offset > offsets.at_time:
                    self._unfetch(stream)  # Or the position would pass records never handed out.
                stream.stop_at(offsets.at_time)
                stream.stop_time_located = True
            self._interrupt(stream)
        self._replan()
        session.again()

    def _fetch(self, shard: Destination, streams: list[Stream], wait: float) -> None:
        # A shard serves partitions in the order given, so the longest unserved go first.
        streams.sort(key=lambda stream: stream.turn)
        wait = min(wait, self._session.timeout / 4)
        positions = [stream.fetch_position() for stream in streams]
        request = Fetch(int(wait * 1000), MAX_FETCH_BYTES, positions, self._settings.committed)
        poll = self._polls[shard] = _Poll(0, {stream.partition: stream for stream in streams})
        poll.id = self._session.exchange.send(
            shard.address,
            Kind.FETCH,
            shard.route,
            [fetch.encode_request(request)],
            partial(self._hear, shard, poll),
            patience=_PATIENCE_SECONDS,
            expected=wait,
        )

    def _hear(self, shard: Destination, poll: _Poll, answer: Answer) -> None:
        if self._polls.get(shard) is not poll:
            return
        del self._polls[shard]
        self._replan()
        try:
            if isinstance(answer, Error):
                raise answer
            news = {position.partition: found for position, found in fetch.decode_reply(answer)}
        except Error as error:
            for stream in poll.streams.values():
                self._refused(stream, error)
            return
        for partition, stream in poll.streams.items():
            self._take_in(stream, news.get(partition))

    def _take_in(self, stream: Stream, news: Records | Notice | None) -> None:
        if isinstance(news, Refused):
            self._refused(stream, news.failure.error())
            return
        self._served(stream)
        if isinstance(news, Records):
            if stream.wants_records:
                self._turns = stream.turn = self._turns + 1
                self.ready.append(stream.add(news, self._until_time))
                self.ready_bytes += len(news.batches)
        elif news is not None:
            self._lost(stream, news)

    def _served(self, stream: Stream) -> None:
        stream.unserved_since = stream.last_error = None
        stream.backoff.reset()

    def _refused(self, stream: Stream, error: Error) -> None:
        stream.retry_at = self._session.now + stream.backoff.next()
        if not calls.may_pass(error):
            self._fail(stream, error)
            return
        stream.last_error = error if error.retriable else Unavailable(str(error))
        if not isinstance(error, Busy):
            self._session.directory.doubt()

    def _lost(self, stream: Stream, notice: Diverged | Expired) -> None:
        assert stream.offset is not None
        subject = f"Partition {stream.number} of topic {stream.topic.name!r}"
        if isinstance(notice, Expired):
            offset, epoch = notice.start_offset, None
            # "earliest" means whatever is left when the first records are read.
            count = 0 if stream.start == "earliest" and not stream.turn else offset - stream.offset
            message = f"{subject} lost {count:,} records to retention before they were read."
        else:
            offset, epoch = min(notice.end_offset, stream.offset), notice.epoch
            count = stream.offset - offset
            message = f"{subject} lost {count:,} records, already fetched, in an unclean election."
        if count > 0 and self._settings.on_data_loss == "raise":
            self._fail(stream, OffsetOutOfRange(f"{message} Seek to offset {offset} to go on."))
            return
        if count > 0:
            log.warning("%s Reading goes on at offset %d.", message, offset)
        stream.offset, stream.last_epoch = offset, epoch

    def _fail(self, stream: Stream, error: Error) -> None:
        stream.failure = type(error)(str(error))
        self.failed.append(stream)
