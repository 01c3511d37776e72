"""Holds a partition's records from after a growth back until its parents' earlier ones are read.

When a topic grows from n to m partitions, a key can go from partition q to p only if they are
equal modulo gcd(n, m). Each such q is a *parent* of p, an old p included. A parent has *passed*
a growth once it is read up to its boundary. A stream's *barrier* is the first growth that one of
its parents has not passed, and no batch with that leader epoch or a later one is handed out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from mq.client.consumer.partition import PartitionState
from mq.client.net import calls
from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.net.requests import Backoff
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Error, InvalidConfig, Unavailable

_PATIENCE_SECONDS = 7.0
_REST_SECONDS_PER_PARTITION = 0.00005
"""Between two reviews, so that they take a small share of the time however large the topics."""

_EVERY_GROWTH = 1 << 63


class GrowthsPassed(NamedTuple):
    """How far a partition has been read."""

    passed: int
    """It has passed the growths up to this leader epoch."""

    has_ended: bool = False
    """Its reader has come to `until`, so it will pass no other."""


class Stall(NamedTuple):
    """A stream is held back for a parent that cannot be read just now, or is not committed."""

    since: float
    error: Error


class ProgressSource(Protocol):
    """Knows how far a topic's partitions are read: by this consumer, or by its group."""

    def standings(
        self, topic: TopicInfo, streams: Mapping[int, PartitionState]
    ) -> list[GrowthsPassed]:
        """One for each partition. `streams` are those that this consumer reads."""

    def follow(self, topic: TopicInfo, is_waiting: bool) -> bool:
        """Hear whether a stream has a barrier, and say whether to be asked again all the same."""

    def stall(self, topic: TopicInfo, streams: Mapping[int, PartitionState]) -> Stall | None:
        """A wait that only this consumer's caller can end."""


class StandaloneProgress:
    """Without a group, records are done as they are handed out, and no other partition counts."""

    def __init__(self, reads_to_end: bool) -> None:
        self._reads_to_end = reads_to_end

    def standings(
        self, topic: TopicInfo, streams: Mapping[int, PartitionState]
    ) -> list[GrowthsPassed]:
        return [self._standing(streams.get(number)) for number in range(len(topic.partitions))]

    def follow(self, topic: TopicInfo, is_waiting: bool) -> bool:
        return False

    def stall(self, topic: TopicInfo, streams: Mapping[int, PartitionState]) -> Stall | None:
        return None

    def _standing(self, stream: PartitionState | None) -> GrowthsPassed:
        if stream is None:
            return GrowthsPassed(_EVERY_GROWTH)
        if stream.offset is None:
            is_past = stream.start == "latest" and stream.leader is None
            return GrowthsPassed(_EVERY_GROWTH if is_past else 0)
        passed = stream.passed_at(stream.position)
        if not stream.has_reached(stream.stop):
            return GrowthsPassed(passed)
        # An offset or a time picks from each partition by itself. The end is that of the topic.
        if not self._reads_to_end:
            return GrowthsPassed(_EVERY_GROWTH)
        return GrowthsPassed(passed, stream.knows_boundaries)


def barriers(topic: TopicInfo, passed: Sequence[int]) -> list[int | None]:
    """Each partition's barrier, given what each has passed.

    A parent that has a barrier counts as not having passed: a key may have gone through it
    without leaving a record there.
    """
    found: list[int | None] = [None] * len(topic.partitions)
    counts = [growth.partitions_before for growth in topic.growths[1:]] + [len(found)]
    least = min(passed)
    for (before, epoch), after in zip(topic.growths, counts, strict=True):
        if epoch <= least:
            continue
        step = math.gcd(before, after)
        for first in {q % step for q in range(before) if passed[q] < epoch or found[q] is not None}:
            for number in range(first, after, step):
                found[number] = found[number] or epoch
    return found


class KeyOrder:
    def __init__(
        self,
        session: Session,
        streams: Mapping[tuple[str, int], PartitionState],
        set_barrier: Callable[[PartitionState, int | None], None],
        progress: ProgressSource,
        ends: bool,
    ) -> None:
        """`ends` says that the consumer has an `until`."""
        self.progress = progress
        self.is_stale = False
        """A stream has come, gone or moved back, or the metadata has changed. Call `review`
        before anything is fetched or handed out."""

        self._session = session
        self._streams = streams
        self._set_barrier = set_barrier
        self._ends = ends
        self._open: dict[str, dict[int, PartitionState]] = {}
        """The streams of each grown topic of which something is still to be passed."""

        self._stalls: dict[str, Stall] = {}
        self._asking: set[PartitionState] = set()
        self._backoff = Backoff()
        self._ask_at = self._review_at = -math.inf

    def longest_stall(self) -> Stall | None:
        return min(self._stalls.values(), key=lambda stall: stall.since, default=None)

    def advance(self) -> float:
        if not (self.is_stale or self._open):
            return math.inf
        if self.is_stale or self._session.now >= self._review_at:
            self.review()
            return self._ask_at if self._ask_at > self._session.now else math.inf
        return self._review_at

    def review(self) -> None:
        if self.is_stale:
            self.is_stale, self._open = False, {}
            for (name, number), stream in self._streams.items():
                if stream.topic.growths:
                    self._open.setdefault(name, {})[number] = stream
            self._stalls = {name: s for name, s in self._stalls.items() if name in self._open}
        partitions = 0
        for name, streams in list(self._open.items()):
            topic = max((s.topic for s in streams.values()), key=lambda t: len(t.partitions))
            partitions += len(topic.partitions)
            if not self._review_topic(topic, streams):
                del self._open[name]
        self._review_at = self._session.now + partitions * _REST_SECONDS_PER_PARTITION

    def _review_topic(self, topic: TopicInfo, streams: dict[int, PartitionState]) -> bool:
        """Says whether anything is left to wait for."""
        standings = self.progress.standings(topic, streams)
        found = barriers(topic, [standing.passed for standing in standings])
        for number, stream in streams.items():
            if stream.barrier != found[number]:
                self._set_barrier(stream, found[number])
        last = topic.growths[-1].leader_epoch
        behind = [stream for n, stream in streams.items() if standings[n].passed < last]
        self._ask([s for s in streams.values() if not s.knows_boundaries], behind)

        def held_by(numbers: set[int]) -> list[PartitionState]:
            """The streams that stay held back for as long as just these partitions stand still."""
            if not numbers:
                return []
            passed = [s.passed if n in numbers else _EVERY_GROWTH for n, s in enumerate(standings)]
            lasting = barriers(topic, passed)
            return [s for n, s in streams.items() if s.is_held and s.barrier == lasting[n]]

        for stream in held_by({n for n, each in enumerate(standings) if each.has_ended}):
            if self._ends and stream.offset is not None and stream.stop != stream.offset:
                stream.stop_at(stream.offset)
                self._session.again()
        self._note_stall(topic, behind, held_by)
        if stall := self.progress.stall(topic, streams):
            self._stalls.setdefault(topic.name, stall)
        is_waiting = any(stream.barrier is not None for stream in streams.values())
        return self.progress.follow(topic, is_waiting) or is_waiting

    def _note_stall(
        self,
        topic: TopicInfo,
        behind: list[PartitionState],
        held_by: Callable[[set[int]], list[PartitionState]],
    ) -> None:
        known = self._stalls.pop(topic.name, None)
        unbounded = {stream.number for stream in behind if not stream.knows_boundaries}
        for parents in (unbounded, {stream.number for stream in behind if stream.paused}):
            if child := next((s for s in held_by(parents) if not s.paused), None):
                error = _stalled(topic, child.number, parents, is_outage=parents is unbounded)
                self._stalls[topic.name] = Stall(known.since if known else self._session.now, error)
                return

    def _ask(self, unbounded: list[PartitionState], behind: list[PartitionState]) -> None:
        """A new leader is asked again, since an unclean election can lower a boundary."""
        if self._session.now < self._ask_at:
            return
        by_shard: dict[Destination, list[PartitionState]] = defaultdict(list)
        led_anew = [stream for stream in behind if stream.boundaries_from != stream.leader]
        for stream in dict.fromkeys(unbounded + led_anew):
            if stream.leader is None:
                self._session.metadata.request_update()
            elif stream not in self._asking:
                by_shard[stream.leader.shard].append(stream)
        for streams in by_shard.values():
            self._asking.update(streams)
            leaders = {stream.number: stream.leader for stream in streams if stream.leader}
            deadline = self._session.now + _PATIENCE_SECONDS
            asked = calls.list_offsets(self._session, streams[0].topic, leaders, None, deadline)
            self._session.spawn(self._learn(streams, leaders, asked))

    def _learn(
        self,
        streams: list[PartitionState],
        leaders: dict[int, PartitionLeader],
        asked: Operation[dict[int, Offsets | Error]],
    ) -> Operation[None]:
        found = yield from asked
        self._asking.difference_update(streams)
        has_missed = False
        for stream in streams:
            offsets = found[stream.number]
            if not isinstance(offsets, Offsets):
                self._session.metadata.request_update()
            elif offsets.boundaries and offsets.boundaries[-1].leader_epoch >= stream.bounded:
                stream.boundaries = offsets.boundaries
                stream.boundaries_from = leaders[stream.number]
            has_missed |= not (stream.knows_boundaries and stream.boundaries_from == stream.leader)
        if has_missed:
            self._ask_at = self._session.now + self._backoff.next()
        else:
            self._backoff.reset()


def _stalled(topic: TopicInfo, child: int, parents: set[int], *, is_outage: bool) -> Error:
    wait = (
        f"To keep each key in order, partition {child} of topic {topic.name!r} waits for records "
        f"from before the topic grew, among partitions {sorted(parents)[:10]}."
    )
    if is_outage:
        return Unavailable(f"{wait} No leader says where those end. See `mq cluster health`.")
    return InvalidConfig(f"{wait} Those are paused. Resume them, or seek past their records.")
