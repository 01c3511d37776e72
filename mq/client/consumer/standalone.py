"""A consumer without a group. It assigns itself all partitions of its topics, or those named."""

import math
import re
from collections.abc import Sequence

from mq.client.consumer.core import ConsumerCore
from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.partition import Start
from mq.client.consumer.subscription import TopicSubscription, deleted
from mq.client.net.metadata import unknown_partition
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.control import TopicInfo
from mq.protocol.errors import Error


class StandaloneConsumerCore(ConsumerCore):
    def __init__(
        self,
        session: Session,
        fetcher: Fetcher,
        topics: Sequence[str],
        partitions: Sequence[int] | None,
        start: Start,
        pattern: re.Pattern[str] | None = None,
    ) -> None:
        super().__init__(session, fetcher, TopicSubscription(session, topics, pattern))
        self._numbers = partitions
        self._start = start
        self._assigned: dict[str, TopicInfo] | None = None
        self._failure: Error | None = None
        self._joining: Task[None] | None = None
        # Ahead of the fetcher, which should see the assignment that goes with new metadata.
        session.parts.insert(0, self)

    def _ensure_assigned(self) -> bool:
        self.advance()
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        if self._joining is not None and self._joining.done:
            joining, self._joining = self._joining, None
            joining.result()
        elif self._joining is None and self._assigned is None:
            self._joining = self._session.spawn(self._join(), self._session.again)
        if self._assigned is None:
            return False
        self.subscription.check()
        return True

    def advance(self) -> float:
        """Follow the metadata: drop deleted topics, and assign new topics and partitions."""
        self.subscription.refresh()
        former, topics = self._assigned, self.subscription.topics
        if former is None or former is topics:
            return math.inf
        self._assigned = topics
        kept = {n: t for n, t in former.items() if n in topics and topics[n].id == t.id}
        if len(kept) < len(former):
            for partition in [
                p for p in self._fetcher.partitions.values() if p.topic.name not in kept
            ]:
                self._fetcher.unassign(partition)
            if topics and not (kept or self.subscription.pattern):
                self._failure = deleted(next(iter(former)))
        for name, topic in topics.items():
            known = len(kept[name].partitions) if name in kept else 0
            self._assign(topic, known, self.subscription.beginning_of(name))
            if name not in kept:
                self._failure = self._failure or self._missing_partition_error(topic)
        self._session.again()
        return math.inf

    def abort(self, error: Error) -> None:
        self._assigned = None

    def _join(self) -> Operation[None]:
        yield from self.subscription.look_up(self._session.now + self._session.timeout)
        topics = self.subscription.topics
        if missing := next(filter(None, map(self._missing_partition_error, topics.values())), None):
            raise missing
        self._assigned = topics
        for topic in topics.values():
            self._assign(topic, 0, self._start)

    def _missing_partition_error(self, topic: TopicInfo) -> Error | None:
        highest = max(self._numbers or [0])
        return unknown_partition(topic, highest) if highest >= len(topic.partitions) else None

    def _assign(self, topic: TopicInfo, first: int, start: Start) -> None:
        for number in range(first, len(topic.partitions)):
            if self._numbers is None or number in self._numbers:
                self._fetcher.assign(topic, number, start)
