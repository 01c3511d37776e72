"""Lending records to a consumer's caller, as operations. `GroupFeed` adds a group to this."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Literal, NamedTuple

from mq.client.consumer.fetcher import Fetcher
from mq.client.consumer.partition import CompletedFetch, Start
from mq.client.consumer.reader import Assigner, Reader, TopicPartition
from mq.client.consumer.unfinished import NO_LIMIT, UnfinishedRecords
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import InvalidConfig
from mq.records import Record, RecordCursor

_CHAINED_FETCHES = 256
_CHAINED_BYTES = 1 << 20
"""A loan costs as much as a hundred records, so small chunks share one. Nothing more is fetched
in their place until it is over."""


@dataclass
class PollRequest:
    """A caller's request for records. It is put again after each `RebalanceEvent`."""

    timeout: float
    most: int | None = None
    """The size of a list, or `None` for records one by one."""

    gather: float = 0.0
    """How long a list waits to fill."""

    retries: int | None = None
    """If given, a record may be blamed for the death of a consumer, after so many retries."""

    chained: bool = False
    """Whether records that go one by one may come from several chunks: see
    `UnfinishedRecords.move_on`."""

    deadline: float | None = None

    def remaining(self, now: float) -> float:
        if self.deadline is None:
            self.deadline = now + self.timeout
        return self.deadline - now


class PollResult(NamedTuple):
    """Cursors to read up to their gates. There are none if the time ran out."""

    cursors: list[RecordCursor]
    attempts: int = 0
    """How often an earlier consumer has tried the first record."""

    is_fatal: bool = False
    """The first record has used up its attempts, and the last one ended its consumer."""


class RebalanceEvent(NamedTuple):
    """Tell the caller, then repeat the operation. Only that lets revoked partitions go."""

    kind: Literal["assigned", "revoked", "lost"]
    partitions: set[TopicPartition]


@dataclass
class RetryWait:
    """A pause with a failed record in hand. It is put again after each `RebalanceEvent`."""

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
    """Any number of tasks may use `reader`, but only one at a time the operations here."""

    group: str | None = None

    def __init__(self, session: Session, fetcher: Fetcher, assigner: Assigner) -> None:
        self.reader = Reader(session, fetcher, assigner)
        self.unfinished = UnfinishedRecords()
        self._session = session
        self._fetcher = fetcher

    def stop(self) -> None:
        """Safe from any thread or signal handler. The session must advance afterwards."""
        self.reader.stopped = True
        self.unfinished.suspend()

    def poll(self, request: PollRequest) -> Operation[PollResult | RebalanceEvent | None]:
        """Take what is in hand as done, and lend more. `None` says that there will be no more."""
        self.unfinished.finish()
        cursors = yield from self._ready(request)
        if not cursors:
            return None if cursors is None else PollResult([])
        return self._open_cursors([NO_LIMIT] * len(self._fetches_for(request)), request)

    def wait_to_retry(self, wait: RetryWait) -> Operation[bool | RebalanceEvent]:
        """Wait, and say whether the record is still this consumer's to handle."""
        until = wait.until(self._session.now)
        while self._session.now < until and not self.reader.stopped:
            yield until
        return not self.reader.stopped

    def note_dead_lettered(self, record: Record) -> Operation[None]:
        """The record in hand has been copied to the dead-letter topic."""
        yield from ()

    def seek(self, name: TopicPartition, start: Start) -> Operation[None]:
        return self.reader.seek(name, start)

    def await_assignment(self, refresh: bool) -> Operation[RebalanceEvent | None]:
        """Get the first partitions. With `refresh` and an empty hand, take in later changes too."""
        yield from ()
        return None

    def assignment(self) -> Operation[set[TopicPartition]]:
        return self.reader.assignment()

    def caught_up(self) -> Operation[bool]:
        return self.reader.caught_up()

    def commit(self, offsets: Mapping[TopicPartition, int] | None) -> Operation[None]:
        raise InvalidConfig('Offsets are kept for a group. Give the consumer one: group="billing".')

    def put_back(self) -> Operation[None]:
        """Have the records in hand handed out again."""
        self.unfinished.suspend()
        for partition, offset in self.unfinished.first_offsets():
            self._fetcher.seek(partition, offset)
        self.unfinished.finish()
        yield from ()

    def rewind(self) -> Operation[None]:
        return self.put_back()

    def begin_close(self, finished: bool) -> Operation[RebalanceEvent | None]:
        """Begin to close. What is in hand is done only if it is `finished`."""
        self.unfinished.suspend()
        yield from ()
        return None

    def finish_close(self) -> Operation[None]:
        """Finish closing."""
        yield from ()

    def _ready(self, request: PollRequest) -> Operation[list[RecordCursor] | None]:
        return self.reader.cursors(
            request.remaining(self._session.now), request.most or 1, request.gather
        )

    def _fetches_for(self, request: PollRequest) -> list[CompletedFetch]:
        ready = self._fetcher.ready
        if request.most:
            return list(ready)
        buffered = list(islice(ready, _CHAINED_FETCHES if request.chained else 1))
        sizes = list(accumulate(len(fetched.batches) for fetched in buffered))
        return buffered[: bisect_left(sizes, _CHAINED_BYTES) + 1]

    def _open_cursors(self, limits: list[int], request: PollRequest) -> PollResult:
        """Lend the first chunks that are ready, one for each gate."""
        pairs = zip(self._fetcher.ready, limits, strict=False)
        opened = [(fetched.partition, fetched.cursor, limit) for fetched, limit in pairs]
        self.unfinished.open(opened, singly=request.most is None)
        return PollResult([cursor for _, cursor, _ in opened])
