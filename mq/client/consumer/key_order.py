"""Holds a partition's records from after a growth back until its parents' earlier ones are read.

When a topic grows from n to m partitions, a key can go from partition q to p only if they are
equal modulo gcd(n, m). Each such q is a *parent* of p, an old p included. A parent has *passed*
a growth once it is read up to its boundary. A partition's *barrier* is the first growth that one of
its parents has not passed, and no batch with that leader epoch or a later one is returned.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mq.client.consumer.partition import PartitionState, TopicPartition
from mq.client.net import calls
from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.net.requests import Backoff
from mq.client.runtime.session import Operation, Session
from mq.protocol.control import Offsets, TopicInfo
from mq.protocol.errors import Error, InvalidConfig, Unavailable

_REQUEST_TIMEOUT_SECONDS = 7.0
_REVIEW_GAP_SECONDS_PER_PARTITION = 0.00005
"""Between two reviews, so that they take a small share of the time however large the topics."""

_EVERY_GROWTH = 1 << 63


class GrowthsPassed(NamedTuple):
    """How far a partition has been read."""

    passed: int
    """It has passed the growths up to this leader epoch."""

    has_ended: bool = False
    """Its consumer has come to `until`, so it will pass no other."""


class Stall(NamedTuple):
    """A partition is held back for a parent that cannot be read just now, or is not committed."""

    since: float
    error: Error


class ReadProgress:
    """How far a topic's partitions are read. In a group, `GroupProgress` takes its place.

    Without one, records are done as they are returned, and no other partition counts.
    """

    def __init__(self, reads_to_end: bool) -> None:
        self._reads_to_end = reads_to_end

    def growths_passed(
        self, topic: TopicInfo, partitions: Mapping[int, PartitionState]
    ) -> list[GrowthsPassed]:
        """One for each partition. `partitions` are those that this consumer reads."""
        return [self._passed_by(partitions.get(number)) for number in range(len(topic.partitions))]

    def follow(self, topic: TopicInfo, is_waiting: bool) -> bool:
        """Learn whether a partition has a barrier. True asks for more reviews even if none has."""
        return False

    def stall(self, topic: TopicInfo, partitions: Mapping[int, PartitionState]) -> Stall | None:
        """A wait that only this consumer's user can end."""
        return None

    def _passed_by(self, partition: PartitionState | None) -> GrowthsPassed:
        if partition is None:
            return GrowthsPassed(_EVERY_GROWTH)
        if partition.offset is None:
            is_past = partition.start == "latest" and partition.leader is None
            return GrowthsPassed(_EVERY_GROWTH if is_past else 0)
        passed = partition.passed_at(partition.position)
        if not partition.has_reached(partition.stop):
            return GrowthsPassed(passed)
        # An offset or a time picks from each partition by itself. The end is that of the topic.
        if not self._reads_to_end:
            return GrowthsPassed(_EVERY_GROWTH)
        return GrowthsPassed(passed, partition.knows_boundaries)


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
    """Sets each partition's barrier. The fetcher owns it, and enforces the barriers."""

    def __init__(
        self,
        session: Session,
        partitions: Mapping[TopicPartition, PartitionState],
        set_barrier: Callable[[PartitionState, int | None], None],
        progress: ReadProgress,
        ends: bool,
    ) -> None:
        """`ends` says that the consumer has an `until`."""
        self.progress = progress
        self.is_stale = False
        """A partition has come, gone or moved back, or the metadata has changed. Call `review`
        before anything is fetched or returned."""

        self._session = session
        self._partitions = partitions
        self._set_barrier = set_barrier
        self._ends = ends
        self.open: dict[str, dict[int, PartitionState]] = {}
        """The partitions of each grown topic of which something is still to be passed."""

        self.stalls: dict[str, Stall] = {}
        self._requested: set[PartitionState] = set()
        self._backoff = Backoff()
        self._request_at = self._review_at = -math.inf

    def longest_stall(self) -> Stall | None:
        return min(self.stalls.values(), key=lambda stall: stall.since, default=None)

    def advance(self) -> float:
        """Call it in each turn in which it `is_stale` or has `open` topics."""
        if self.is_stale or self._session.now >= self._review_at:
            self.review()
            return self._request_at if self._request_at > self._session.now else math.inf
        return self._review_at

    def review(self) -> None:
        if self.is_stale:
            self.is_stale, self.open = False, {}
            for (name, number), partition in self._partitions.items():
                if partition.topic.growths:
                    self.open.setdefault(name, {})[number] = partition
            self.stalls = {name: s for name, s in self.stalls.items() if name in self.open}
        count = 0
        for name, partitions in list(self.open.items()):
            topic = max((p.topic for p in partitions.values()), key=lambda t: len(t.partitions))
            count += len(topic.partitions)
            if not self._review_topic(topic, partitions):
                del self.open[name]
        self._review_at = self._session.now + count * _REVIEW_GAP_SECONDS_PER_PARTITION

    def _review_topic(self, topic: TopicInfo, partitions: dict[int, PartitionState]) -> bool:
        """Says whether anything is left to wait for."""
        read = self.progress.growths_passed(topic, partitions)
        found = barriers(topic, [each.passed for each in read])
        for number, partition in partitions.items():
            if partition.barrier != found[number]:
                self._set_barrier(partition, found[number])
        last = topic.growths[-1].leader_epoch
        behind = [p for number, p in partitions.items() if read[number].passed < last]
        self._request_boundaries([p for p in partitions.values() if not p.knows_boundaries], behind)

        def held_by(numbers: set[int]) -> list[PartitionState]:
            """The partitions that stay held back for as long as just these stand still."""
            if not numbers:
                return []
            passed = [each.passed if n in numbers else _EVERY_GROWTH for n, each in enumerate(read)]
            lasting = barriers(topic, passed)
            return [p for n, p in partitions.items() if p.is_held and p.barrier == lasting[n]]

        for partition in held_by({n for n, each in enumerate(read) if each.has_ended}):
            if self._ends and partition.offset is not None and partition.stop != partition.offset:
                partition.stop_at(partition.offset)
                self._session.again()
        self._note_stall(topic, behind, held_by)
        if stall := self.progress.stall(topic, partitions):
            self.stalls.setdefault(topic.name, stall)
        is_waiting = any(partition.barrier is not None for partition in partitions.values())
        return self.progress.follow(topic, is_waiting) or is_waiting

    def _note_stall(
        self,
        topic: TopicInfo,
        behind: list[PartitionState],
        held_by: Callable[[set[int]], list[PartitionState]],
    ) -> None:
        known = self.stalls.pop(topic.name, None)
        unbounded = {partition.number for partition in behind if not partition.knows_boundaries}
        for parents in (unbounded, {partition.number for partition in behind if partition.paused}):
            if child := next((p for p in held_by(parents) if not p.paused), None):
                error = _stalled(topic, child.number, parents, is_outage=parents is unbounded)
                self.stalls[topic.name] = Stall(known.since if known else self._session.now, error)
                return

    def _request_boundaries(
        self, unbounded: list[PartitionState], behind: list[PartitionState]
    ) -> None:
        """A new leader is asked again, since an unclean election can lower a boundary."""
        if self._session.now < self._request_at:
            return
        by_shard: dict[Destination, list[PartitionState]] = defaultdict(list)
        led_anew = [p for p in behind if p.boundaries_from != p.leader]
        for partition in dict.fromkeys(unbounded + led_anew):
            if partition.leader is None:
                self._session.metadata.request_update()
            elif partition not in self._requested:
                by_shard[partition.leader.shard].append(partition)
        for partitions in by_shard.values():
            self._requested.update(partitions)
            topic, deadline = partitions[0].topic, self._session.now + _REQUEST_TIMEOUT_SECONDS
            leaders = {p.number: p.leader for p in partitions if p.leader}
            request = calls.list_offsets(self._session, topic, leaders, None, deadline)
            self._session.spawn(self._store_boundaries(partitions, leaders, request))

    def _store_boundaries(
        self,
        partitions: list[PartitionState],
        leaders: dict[int, PartitionLeader],
        request: Operation[dict[int, Offsets | Error]],
    ) -> Operation[None]:
        found = yield from request
        self._requested.difference_update(partitions)
        for partition in partitions:
            offsets = found[partition.number]
            if not isinstance(offsets, Offsets):
                self._session.metadata.request_update()
            elif (told := offsets.boundaries) and told[-1].leader_epoch >= partition.boundary_epoch:
                partition.boundaries, partition.boundaries_from = told, leaders[partition.number]
        if not all(p.knows_boundaries and p.boundaries_from == p.leader for p in partitions):
            self._request_at = self._session.now + self._backoff.next()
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
