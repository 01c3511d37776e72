"""The consumer's core: seeks, pauses and positions, beside the polls of `poller.pyx`. No I/O.

`ConsumerCore` has what every consumer needs. `StandaloneConsumerCore` adds the assignment of a
consumer without a group, and `group/core.py` adds membership and commits.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.partition import PartitionState, Start, TopicPartition
from mq.client.consumer.poller import Poller
from mq.client.consumer.subscription import TopicSubscription, deleted
from mq.client.consumer.unfinished import UnfinishedRecords
from mq.client.net.metadata import unknown_partition
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.control import TopicInfo
from mq.protocol.errors import Error, InvalidConfig
from mq.records import Record


class RebalanceEvent(NamedTuple):
    """Partitions have come or must go. The caller runs the user's callback for `kind`."""

    kind: Literal["assigned", "revoked", "lost"]
    partitions: set[TopicPartition]


@dataclass
class RetryWait:
    """The backoff before a failed record is retried. It too is repeated after an event."""

    record: Record
    seconds: float
    attempts: int | None
    """The failures that count, if they are to outlive this process."""

    then_retry: bool
    deadline: float | None = None

    def until(self, now: float) -> float:
        if self.deadline is None:
            self.deadline = now + self.seconds
        return self.deadline


class ConsumerCore(Poller):
    """The caller (`ConsumerCalls`, or a test) has the session run these operations. Its duties:

    1. Run `poll`. That marks what the last poll returned as done.
    2. If the result is a `RebalanceEvent`, run the user's callback, then `poll` again with the same
       request. Revoked partitions are released only by that second call. `wait_to_retry` and a
       group's `await_assignment` are repeated in the same way.
    3. Read the cursors of the `PollResult`, on the user's thread and outside the session's lock.
       Call `unfinished.suspend` once a list is taken, or `unfinished.move_on` to iterate further.
    4. In a group, run `await_assignment` before a commit or a call that needs the partitions.
    5. To close, run `begin_close`, run the callback for its event, and run `finish_close`.

    One task at a time may poll. Any number may seek, pause and ask for positions meanwhile.
    """

    def __init__(self, session: Session, fetcher: Fetcher, subscription: TopicSubscription) -> None:
        super().__init__(session, fetcher, subscription, UnfinishedRecords())

    def stop(self) -> None:
        """Safe from any thread or signal handler. The session must advance afterwards."""
        self.stopped = True
        self.unfinished.suspend()

    def wait_to_retry(self, wait: RetryWait) -> Operation[bool | RebalanceEvent]:
        """Wait, and say whether the record is still this consumer's to handle."""
        until = wait.until(self._session.now)
        while self._session.now < until and not self.stopped:
            yield until
        return not self.stopped

    def seek(self, name: TopicPartition, start: Start) -> Operation[None]:
        (partition,) = yield from self._find([name])
        self._fetcher.seek(partition, start)
        yield from self._await([partition], lambda partition: partition.offset is not None)

    def position(self, name: TopicPartition) -> Operation[int]:
        (partition,) = yield from self._find([name])
        yield from self._await([partition], lambda partition: partition.offset is not None)
        self._fetcher.retire()
        return partition.position

    def set_paused(self, names: Sequence[TopicPartition], paused: bool) -> Operation[None]:
        """With no names it covers every partition."""
        for partition in (yield from self._find(names or None)):
            self._fetcher.set_paused(partition, paused)

    def assignment(self) -> Operation[set[TopicPartition]]:
        partitions = yield from self._find(None)
        yield from self._await(partitions, lambda p: p.is_located or not p.leader)
        return set(self._fetcher.partitions)

    def caught_up(self) -> Operation[bool]:
        partitions = yield from self._find(None)
        yield from self._await(partitions, lambda p: p.is_located or not p.leader)
        self._fetcher.retire()
        return all(partition.has_reached(partition.first_end) for partition in partitions)

    def commit(self, offsets: Mapping[TopicPartition, int] | None) -> Operation[None]:
        raise InvalidConfig('Offsets are kept for a group. Give the consumer one: group="billing".')

    def put_back(self) -> Operation[None]:
        """Seek back, so that the unfinished records are returned again."""
        self.unfinished.suspend()
        for partition, offset in self.unfinished.first_offsets():
            self._fetcher.seek(partition, offset)
        self.unfinished.finish()
        yield from ()

    def rewind(self) -> Operation[None]:
        return self.put_back()

    def begin_close(self, finished: bool) -> Operation[RebalanceEvent | None]:
        """Return no more records. The last ones count as done only if they are `finished`."""
        self.unfinished.suspend()
        yield from ()
        return None

    def finish_close(self) -> Operation[None]:
        """In a group, commit for the last time and leave."""
        yield from ()

    def _ensure_assigned(self) -> bool:
        """Whether the fetcher has its partitions. If not, start to get them, or raise why not."""
        return True

    def _find(self, names: Iterable[TopicPartition] | None) -> Operation[list[PartitionState]]:
        while not self._ensure_assigned():
            yield math.inf  # Joining has a timeout of its own.
        partitions = self._fetcher.partitions
        if names is None:
            return list(partitions.values())
        try:
            return [partitions[name] for name in names]
        except KeyError as missing:
            raise InvalidConfig(
                f"This consumer does not read {missing}. assignment() tells what it reads."
            ) from None

    def _await(
        self, partitions: list[PartitionState], is_known: Callable[[PartitionState], bool]
    ) -> Operation[None]:
        deadline = self._session.now + self._session.timeout
        for partition in partitions:
            while not is_known(partition):
                self._ensure_assigned()
                if partition.failure is not None:
                    raise self._fetcher.take_failure() or partition.failure
                if self._session.now >= deadline:
                    raise self._explain(partition)
                yield deadline

    def _explain(self, partition: PartitionState) -> Error:
        return self._session.metadata.explain(
            partition.topic, partition.number, partition.last_error
        )


class StandaloneConsumerCore(ConsumerCore):
    """Without a group, a consumer assigns itself its topics' partitions, or those numbered."""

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
        self._check_subscription()
        return True

    def advance(self) -> float:
        """Follow the metadata: drop deleted topics, and assign new topics and partitions."""
        self._refresh_subscription()
        former, topics = self._assigned, self.subscription.topics
        if former is None or former is topics:
            return math.inf
        self._assigned = topics
        kept = {n: t for n, t in former.items() if n in topics and topics[n].id == t.id}
        if len(kept) < len(former):
            for partition in list(self._fetcher.partitions.values()):
                if partition.topic.name not in kept:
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
