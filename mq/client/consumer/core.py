"""The consumer's core: what a poll returns and when, seeks and pauses. It does no I/O.

`ConsumerCore` has what every consumer needs. `StandaloneConsumerCore` adds the assignment of a
consumer without a group, and `group/core.py` adds membership and commits.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Literal, NamedTuple

from mq.client.consumer.fetcher import PREFETCH_BYTES, Fetcher
from mq.client.consumer.partition import (
    CompletedFetch,
    FetchState,
    PartitionState,
    Start,
    TopicPartition,
)
from mq.client.consumer.subscription import TopicSubscription, deleted
from mq.client.consumer.unfinished import NO_LIMIT, UnfinishedRecords
from mq.client.net.metadata import unknown_partition
from mq.client.runtime.session import Operation, Session, Task
from mq.protocol.control import TopicInfo
from mq.protocol.errors import CorruptRecord, Error, InvalidConfig
from mq.records import Record, RecordCursor

POLL_BYTES = 16 << 20
"""A list takes no further record once it fills this much memory, however well they compress."""

_MAY_BRING_RECORDS = FetchState.LOCATING, FetchState.FETCHING
_CHAINED_FETCHES = 256
_CHAINED_BYTES = 1 << 20
"""A poll costs as much as a hundred records, so iteration takes several small fetches in one.
Nothing more is fetched in their place until the next poll."""


@dataclass
class PollRequest:
    """A request for records. It keeps its deadline when it is repeated after a `RebalanceEvent`."""

    timeout: float
    most: int | None = None
    """The size of a list, or `None` for records one by one."""

    gather: float = 0.0
    """How long a list waits to fill."""

    retries: int | None = None
    """If given, a record may be blamed for the death of a consumer, after so many retries."""

    chained: bool = False
    """Whether records that go one by one may come from several fetches."""

    deadline: float | None = None

    def remaining(self, now: float) -> float:
        if self.deadline is None:
            self.deadline = now + self.timeout
        return self.deadline - now


class PollResult(NamedTuple):
    """Cursors for the caller to read until they stop. There are none if the time ran out."""

    cursors: list[RecordCursor]
    attempts: int = 0
    """How often an earlier consumer has tried the first record."""

    is_fatal: bool = False
    """The first record has used up its attempts, and the last one ended its consumer."""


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


class ConsumerCore:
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
        self.subscription = subscription
        self.unfinished = UnfinishedRecords()
        self.stopped = False
        """Any thread may set this. Waits then end, and no further record is returned."""

        self._session = session
        self._fetcher = fetcher
        self._fetch_outage_raised_at = -math.inf

    def stop(self) -> None:
        """Safe from any thread or signal handler. The session must advance afterwards."""
        self.stopped = True
        self.unfinished.suspend()

    def poll(self, request: PollRequest) -> Operation[PollResult | RebalanceEvent | None]:
        """Mark the last records as done, and wait for more. `None` says that there will be none."""
        self.unfinished.finish()
        cursors = yield from self.wait_for_records(request)
        if not cursors:
            return None if cursors is None else PollResult([])
        fetches = self._fetches_for(request)
        self.unfinished.open(fetches, [NO_LIMIT] * len(fetches), singly=request.most is None)
        return PollResult(cursors[: len(fetches)])

    def wait_for_records(self, request: PollRequest) -> Operation[list[RecordCursor] | None]:
        """The cursors that the fetcher has ready, or `None` if there will be no more records.

        It waits for a first record, and then up to `request.gather` for a list to fill. No position
        moves until the caller reads a cursor, so a cancelled call loses nothing.
        """
        session, fetcher = self._session, self._fetcher
        timeout, gather = request.remaining(session.now), request.gather
        deadline, gathered_at = session.now + timeout, math.inf
        partitions = fetcher.partitions.values()
        fetcher.start()
        while not self.stopped:
            is_assigned = self._ensure_assigned()
            fetcher.retire()
            if failure := fetcher.take_failure():
                raise failure
            unserved = fetcher.longest_unserved()
            outage_at = unserved.since + session.timeout if unserved else math.inf
            # A lasting outage is raised by each empty poll, and now and then between records.
            due = max(outage_at, self._fetch_outage_raised_at + session.timeout)
            if session.now >= (outage_at if session.now >= deadline and not fetcher.ready else due):
                assert unserved is not None
                self._fetch_outage_raised_at = session.now
                raise self._explain(unserved.partition)
            if not fetcher.ready:
                self._raise_if_stalled(may_wait_for_ever=timeout == math.inf)
            if fetcher.ready:
                gathered_at = min(gathered_at, session.now + gather)
                if session.now >= gathered_at or self._has_gathered(request.most or 1):
                    return [fetched.cursor for fetched in fetcher.ready]
            elif is_assigned and fetcher.ends and all(p.has_reached(p.stop) for p in partitions):
                return None
            elif session.now >= deadline:
                if not is_assigned and (outage := session.metadata.lasting_outage(session.timeout)):
                    raise outage
                return []
            # The fetcher may begin to wait for a leader after this step, so look again by then.
            recheck_at = min(due, session.now + session.timeout)
            yield min(gathered_at if fetcher.ready else deadline, recheck_at)
        return None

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

    def _fetches_for(self, request: PollRequest) -> list[CompletedFetch]:
        ready = self._fetcher.ready
        if request.most:
            return list(ready)
        fetches = list(islice(ready, _CHAINED_FETCHES if request.chained else 1))
        sizes = list(accumulate(len(fetched.batches) for fetched in fetches))
        return fetches[: bisect_left(sizes, _CHAINED_BYTES) + 1]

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

    def _raise_if_stalled(self, *, may_wait_for_ever: bool) -> None:
        """Raise if key order has held records back for the timeout.

        A paused parent is no error if the poll has a timeout, since the user can then resume it.
        """
        session, stall = self._session, self._fetcher.key_order.longest_stall()
        if stall is None or not (may_wait_for_ever or stall.error.retriable):
            return
        if session.now >= max(stall.since, self._fetch_outage_raised_at) + session.timeout:
            self._fetch_outage_raised_at = session.now
            raise stall.error

    def _has_gathered(self, wanted: int) -> bool:
        fetcher = self._fetcher
        if fetcher.ready_bytes >= PREFETCH_BYTES or fetcher.failed:
            return True
        count = sum(fetched.next_offset - fetched.cursor.position for fetched in fetcher.ready)
        partitions = fetcher.partitions.values()
        return count >= wanted or not any(p.fetch_state in _MAY_BRING_RECORDS for p in partitions)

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


def take(cursors: Iterable[RecordCursor], most: int) -> list[Record]:
    """A list of records. Damage is raised only when no good record comes before it."""
    records: list[Record] = []
    for share in take_from_each(cursors, most):
        records += share
    return records


def take_from_each(cursors: Iterable[RecordCursor], most: int) -> Iterator[list[Record]]:
    """What `take` gets from each cursor in turn."""
    left, room = most, POLL_BYTES
    for cursor in cursors:
        before = cursor.handed_bytes
        try:
            share = cursor.take(left, room)
        except CorruptRecord:
            if left == most:
                raise
            return
        yield share
        left, room = left - len(share), room - (cursor.handed_bytes - before)
        if not left or room <= 0 or not cursor.exhausted:
            return
