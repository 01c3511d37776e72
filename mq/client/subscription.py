"""Which partitions a consumer without a group reads: all of its topics', or those it names."""

import math
from collections.abc import Sequence

from mq.client import calls
from mq.client.directory import unknown_partition
from mq.client.fetcher import Fetcher
from mq.client.session import Operation, Session, Task
from mq.client.stream import Start
from mq.protocol.control import TopicInfo
from mq.protocol.errors import Error, UnknownTopic


class Subscription:
    def __init__(
        self,
        session: Session,
        fetcher: Fetcher,
        topics: Sequence[str],
        partitions: Sequence[int] | None,
        start: Start,
    ) -> None:
        self._session = session
        self._fetcher = fetcher
        self._names = topics
        self._numbers = partitions
        self._start = start
        self._assigned: dict[str, TopicInfo] = {}
        self._deleted: set[str] = set()
        self._failure: Error | None = None
        self._joining: Task[None] | None = None
        self._joined = False
        self._version = session.directory.version
        session.directory.watch(topics)
        # Ahead of the fetcher, which should see the assignment that goes with new metadata.
        session.parts.insert(0, self)

    def is_settled(self) -> bool:
        """Whether the partitions are assigned. If not, it starts on that, or raises why not."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        if self._joining is not None and self._joining.done:
            joining, self._joining = self._joining, None
            joining.result()
        elif self._joining is None and not self._joined:
            self._joining = self._session.spawn(self._join(), self._session.again)
        return self._joined

    def advance(self) -> float:
        directory = self._session.directory
        if self._version != directory.version:
            self._version = directory.version
            for name, known in list(self._assigned.items()):
                topic = directory.topics.get(name)
                if topic is None or topic.id != known.id:
                    self._drop(name)
                elif len(topic.partitions) > len(known.partitions) and self._numbers is None:
                    added = range(len(known.partitions), len(topic.partitions))
                    self._assign(topic, added, "earliest")
        return math.inf

    def abort(self, error: Error) -> None:
        self._assigned.clear()

    def _join(self) -> Operation[None]:
        session = self._session
        yield from calls.look_up(session, self._names, session.now + session.timeout)
        for name in self._names:
            topic = session.directory.topics.get(name)
            if topic is None:
                raise session.directory.absence(name)
            numbers = range(len(topic.partitions)) if self._numbers is None else self._numbers
            if max(numbers) >= len(topic.partitions):
                raise unknown_partition(topic, max(numbers))
            if name not in self._assigned:
                self._assign(topic, numbers, "earliest" if name in self._deleted else self._start)
        self._joined = True

    def _assign(self, topic: TopicInfo, numbers: Sequence[int], start: Start) -> None:
        self._assigned[topic.name] = topic
        for number in numbers:
            self._fetcher.assign(topic, number, start)

    def _drop(self, name: str) -> None:
        del self._assigned[name]
        self._deleted.add(name)
        for stream in [s for s in self._fetcher.streams.values() if s.topic.name == name]:
            self._fetcher.unassign(stream)
        self._joined = False
        self._failure = self._session.directory.absence(name)
        if isinstance(self._failure, UnknownTopic):
            self._failure = UnknownTopic(f"Topic {name!r} was deleted while it was being read.")
        self._session.again()
