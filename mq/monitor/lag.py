"""Measures the lag of every group, cheaply enough to be repeated all day.

It asks the coordinator about one group at a time, and each shard about a few offsets at a time, so
no request takes long. An offset that several groups have committed is measured once.
"""

import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from mq.client.tooling import ControlClient, Operation, Task
from mq.protocol.errors import Busy, Error, UnknownGroup
from mq.protocol.groups import REPLAY_GROUP_PREFIX, DescribeGroup, ListGroups
from mq.protocol.metadata import PartitionId
from mq.protocol.stats import MAX_BACKLOGS, Backlog, MeasureBacklogs
from mq.transport.address import Address

_SHORTEST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 300.0
_SECONDS_FOR_A_GROUP = 0.0003
_SECONDS_FOR_A_BACKLOG = 0.0001
"""The coordinator's and a shard's CPU, measured with 1,000 groups behind in 10,000 partitions."""

_BUSY_PAUSE_SECONDS = 0.05
_MOST_TOPICS_NAMED = 1000

_Offset = tuple[PartitionId, int]
_Shard = tuple[Address, int]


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
    """By `time.monotonic`."""


class LagMonitor:
    """Keeps the latest report, and makes another when one is wanted and due."""

    def __init__(self, client: ControlClient, cpu_share: float) -> None:
        """It pauses between measurements, to take at most about `cpu_share` of a broker process."""
        self._client = client
        self._cpu_share = cpu_share
        self._latest: LagReport | Error | None = None
        self._measuring: Task[None] | None = None
        self._due = -math.inf

    def report(self, deadline: float) -> Operation[LagReport | Error | None]:
        """A new one if it is done by the deadline, else the result of the last attempt, if any."""
        client = self._client
        if self._measuring is None and client.now >= self._due:
            self._measuring = client.spawn(self._renew())
        while self._measuring and client.now < deadline:
            yield deadline
        return self._latest

    def forget(self) -> None:
        """Drop what is known, and any measurement under way."""
        if self._measuring:
            self._measuring.cancelled = True
        self._latest = self._measuring = None

    def _renew(self) -> Operation[None]:
        began_at = self._client.now
        try:
            lags, cpu_seconds = yield from self._measure()
        except Error as error:
            self._latest, pause = error, 0.0
        else:
            self._latest = LagReport(lags, began_at)
            pause = min(cpu_seconds / self._cpu_share, _LONGEST_PAUSE_SECONDS)
        self._due = self._client.now + max(pause, _SHORTEST_PAUSE_SECONDS)
        self._measuring = None

    def _measure(self) -> Operation[tuple[list[GroupLag], float]]:
        """The lags, and about what they cost the process that did the most."""
        groups = yield from self._committed_offsets()
        by_shard = yield from self._by_leader(groups)
        backlogs: dict[_Offset, Backlog | None] = {}
        yield from self._client.gather(
            self._add_backlogs(shard, offsets, backlogs) for shard, offsets in by_shard.items()
        )
        most_offsets = max(map(len, by_shard.values()), default=0)
        cpu_seconds = max(len(groups) * _SECONDS_FOR_A_GROUP, most_offsets * _SECONDS_FOR_A_BACKLOG)
        now = time.time()
        for lag, offsets in groups:
            for offset in offsets:
                if (backlog := backlogs.get(offset)) is None:
                    lag.unmeasured_partitions += 1
                    continue
                lag.messages += backlog.offsets
                if backlog.oldest_ms is not None:
                    lag.seconds = max(lag.seconds, now - backlog.oldest_ms / 1000)
        lags = sorted((lag for lag, _ in groups), key=lambda lag: (-lag.seconds, -lag.messages))
        return lags, cpu_seconds

    def _committed_offsets(self) -> Operation[list[tuple[GroupLag, list[_Offset]]]]:
        """For each group and topic, an empty `GroupLag` and the offsets to measure it from."""
        groups = []
        for summary in (yield from self._client.ask_coordinator(ListGroups())):
            if summary.name.startswith(REPLAY_GROUP_PREFIX):
                continue
            with suppress(UnknownGroup):
                group = yield from self._client.ask_coordinator(DescribeGroup(summary.name))
                by_topic: dict[int, list[_Offset]] = defaultdict(list)
                for each in group.partitions:
                    offset = each.committed.offset if each.committed else 0
                    by_topic[each.partition.topic_id].append((each.partition, offset))
                groups += [
                    (GroupLag(group.name, group.topic_names[topic_id], len(group.members)), offsets)
                    for topic_id, offsets in by_topic.items()
                ]
        return groups

    def _by_leader(
        self, groups: list[tuple[GroupLag, list[_Offset]]]
    ) -> Operation[dict[_Shard, list[_Offset]]]:
        names = list({lag.topic for lag, _ in groups})
        wanted = names if len(names) <= _MOST_TOPICS_NAMED else None
        topics = {topic.id: topic for topic in (yield from self._client.metadata(wanted)).topics}
        by_shard: dict[_Shard, list[_Offset]] = defaultdict(list)
        for partition, offset in {each for _, offsets in groups for each in offsets}:
            topic = topics.get(partition.topic_id)
            if topic is None or partition.number >= len(topic.partitions):
                continue
            if shard := self._client.leader(topic, partition.number):
                by_shard[shard].append((partition, offset))
        return by_shard

    def _add_backlogs(
        self, shard: _Shard, offsets: list[_Offset], backlogs: dict[_Offset, Backlog | None]
    ) -> Operation[None]:
        """If the shard stops replying, what it has measured so far stays in `backlogs`."""
        client = self._client
        for first in range(0, len(offsets), MAX_BACKLOGS):
            some = tuple(offsets[first : first + MAX_BACKLOGS])
            deadline = client.now + client.timeout
            while True:
                with suppress(Busy):
                    found = yield from client.ask(*shard, MeasureBacklogs(some), deadline)
                    break
                yield from client.sleep(_BUSY_PAUSE_SECONDS)
            backlogs.update(zip(some, found, strict=False))
