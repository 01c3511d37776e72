"""The lag of every group at once, measured gently enough to be repeated all day.

The coordinator is asked about one group at a time and each shard about a few offsets at a time, so
no request is long. Groups that stand at the same offset share one look at it.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from mq.client.net import calls
from mq.client.net.metadata import EVERY_TOPIC, Destination
from mq.client.runtime.session import Operation, Session, Task
from mq.monitor.samples import ask_once, together
from mq.protocol.errors import Busy, Error, UnknownGroup
from mq.protocol.groups import REPLAY_GROUP_PREFIX, DescribeGroup, ListGroups
from mq.protocol.metadata import PartitionId
from mq.protocol.stats import MAX_BACKLOGS, Backlog, MeasureBacklogs

_SHORTEST_REST_SECONDS = 0.5
_LONGEST_REST_SECONDS = 300.0
_SECONDS_FOR_A_GROUP = 0.0003
_SECONDS_FOR_A_BACKLOG = 0.0001
"""The coordinator's and a shard's CPU, measured with 1,000 groups behind in 10,000 partitions."""

_BUSY_PAUSE_SECONDS = 0.05
_MOST_TOPICS_NAMED = 1000

_Place = tuple[PartitionId, int]


@dataclass
class GroupLag:
    """One group in one topic."""

    group: str
    topic: str
    members: int
    messages: int = 0
    seconds: float = 0.0
    """The age of the oldest record that is not committed."""

    unmeasured_partitions: int = 0
    """Those whose leader is missing or silent. They count in neither figure."""


class LagReport(NamedTuple):
    lags: list[GroupLag]
    """The most seconds first."""

    began_at: float
    """By the session's clock."""


class LagMonitor:
    """Keeps the latest report, and makes another when one is wanted and due."""

    def __init__(self, session: Session, wall_clock: Callable[[], float], cpu_share: float) -> None:
        """It rests so as to take about `cpu_share` of any broker process, at most."""
        self._cpu_share = cpu_share
        self._session = session
        self._wall_clock = wall_clock
        self._latest: LagReport | Error | None = None
        self._measuring: Task[None] | None = None
        self._due = -math.inf

    def report(self, deadline: float) -> Operation[LagReport | Error | None]:
        """A new one if it is done by the deadline, else the outcome of the last attempt, if any."""
        session = self._session
        if self._measuring is None and session.now >= self._due:
            self._measuring = session.spawn(self._renew(), session.again)
        while self._measuring and session.now < deadline:
            yield deadline
        return self._latest

    def forget(self) -> None:
        """Drop what is known, and any measurement under way."""
        if self._measuring:
            self._measuring.cancelled = True
        self._latest = self._measuring = None

    def _renew(self) -> Operation[None]:
        session, began_at = self._session, self._session.now
        try:
            lags, cpu_seconds = yield from self._measure()
        except Error as error:
            self._latest, rest = error, 0.0
        else:
            self._latest = LagReport(lags, began_at)
            rest = min(cpu_seconds / self._cpu_share, _LONGEST_REST_SECONDS)
        self._due = session.now + max(rest, _SHORTEST_REST_SECONDS)
        self._measuring = None

    def _measure(self) -> Operation[tuple[list[GroupLag], float]]:
        """The lags, and about what they cost the process that did the most."""
        readers = yield from self._find_readers()
        by_shard = yield from self._locate(readers)
        backlogs: dict[_Place, Backlog | None] = {}
        yield from together(
            self._session, (self._ask(shard, at, backlogs) for shard, at in by_shard.items())
        )
        most_places = max(map(len, by_shard.values()), default=0)
        cpu_seconds = max(len(readers) * _SECONDS_FOR_A_GROUP, most_places * _SECONDS_FOR_A_BACKLOG)
        now = self._wall_clock()
        for lag, places in readers:
            for place in places:
                if (backlog := backlogs.get(place)) is None:
                    lag.unmeasured_partitions += 1
                    continue
                lag.messages += backlog.offsets
                if backlog.oldest_ms is not None:
                    lag.seconds = max(lag.seconds, now - backlog.oldest_ms / 1000)
        lags = sorted((lag for lag, _ in readers), key=lambda lag: (-lag.seconds, -lag.messages))
        return lags, cpu_seconds

    def _find_readers(self) -> Operation[list[tuple[GroupLag, list[_Place]]]]:
        session = self._session
        readers = []
        for summary in (yield from calls.ask_coordinator(session, ListGroups(), self._deadline())):
            if summary.name.startswith(REPLAY_GROUP_PREFIX):
                continue
            with suppress(UnknownGroup):
                request = DescribeGroup(summary.name)
                group = yield from calls.ask_coordinator(session, request, self._deadline())
                by_topic: dict[int, list[_Place]] = defaultdict(list)
                for each in group.partitions:
                    offset = each.committed.offset if each.committed else 0
                    by_topic[each.partition.topic_id].append((each.partition, offset))
                readers += [
                    (GroupLag(group.name, group.topic_names[topic_id], len(group.members)), places)
                    for topic_id, places in by_topic.items()
                ]
        return readers

    def _locate(
        self, readers: list[tuple[GroupLag, list[_Place]]]
    ) -> Operation[dict[Destination, list[_Place]]]:
        directory = self._session.metadata
        names = list({lag.topic for lag, _ in readers})
        wanted = names if len(names) <= _MOST_TOPICS_NAMED else [EVERY_TOPIC]
        cluster = yield from calls.look_up(self._session, wanted, self._deadline())
        topics = {topic.id: topic for topic in cluster.topics}
        by_shard: dict[Destination, list[_Place]] = defaultdict(list)
        for place in {place for _, places in readers for place in places}:
            topic, number = topics.get(place[0].topic_id), place[0].number
            if topic is None or number >= len(topic.partitions):
                continue
            if leader := directory.leader(topic, number):
                by_shard[leader.shard].append(place)
        return by_shard

    def _ask(
        self, shard: Destination, places: list[_Place], backlogs: dict[_Place, Backlog | None]
    ) -> Operation[None]:
        """Adds to `backlogs`, until the shard falls silent."""
        for first in range(0, len(places), MAX_BACKLOGS):
            some = tuple(places[first : first + MAX_BACKLOGS])
            found = yield from self._ask_patiently(shard, MeasureBacklogs(some))
            backlogs.update(zip(some, found, strict=False))

    def _ask_patiently(
        self, shard: Destination, request: MeasureBacklogs
    ) -> Operation[tuple[Backlog | None, ...]]:
        session, deadline = self._session, self._deadline()
        while True:
            with suppress(Busy):
                return (yield from ask_once(session, shard.address, shard.route, request, deadline))
            yield from calls.sleep(session, session.now + _BUSY_PAUSE_SECONDS)

    def _deadline(self) -> float:
        return self._session.now + self._session.timeout
