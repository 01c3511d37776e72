"""The calls of `Consumer`, as operations: waiting for records, seeking, and when to give up."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from mq.client.consumer.fetcher import PREFETCH_BYTES, Fetcher
from mq.client.consumer.partition import PartitionState, Start
from mq.client.runtime.session import Operation, Session
from mq.protocol.errors import CorruptRecord, Error, InvalidConfig
from mq.records import Record, RecordCursor

TopicPartition = tuple[str, int]

POLL_BYTES = 16 << 20
"""A list takes no further record once it fills this much memory, however well they compress."""


class Assigner(Protocol):
    """What gives the fetcher its partitions: a subscription, or a group."""

    def is_settled(self) -> bool:
        """Whether the partitions are assigned. If not, it starts on that, or raises why not."""


class Reader:
    def __init__(self, session: Session, fetcher: Fetcher, assigner: Assigner) -> None:
        self.stopped = False
        """Any thread may set this. Waits then end, and nothing more is handed out."""

        self._session = session
        self._fetcher = fetcher
        self._assigner = assigner
        self._outage_raised_at = -math.inf

    def cursors(
        self, timeout: float, wanted: int = 1, gather: float = 0.0
    ) -> Operation[list[RecordCursor] | None]:
        """The records that are ready, or `None` if there will be no more.

        It waits `timeout` for a first record, then `gather` until there are `wanted`. Nothing is
        handed out until the caller reads a cursor, so a cancelled call loses nothing.
        """
        session, fetcher = self._session, self._fetcher
        deadline, gathered_at = session.now + timeout, math.inf
        fetcher.start()
        while not self.stopped:
            settled = self._assigner.is_settled()
            fetcher.retire()
            if failure := fetcher.take_failure():
                raise failure
            unserved = fetcher.longest_unserved()
            outage_at = unserved.since + session.timeout if unserved else math.inf
            # A lasting outage is raised by each empty poll, and now and then between records.
            due = max(outage_at, self._outage_raised_at + session.timeout)
            if session.now >= (outage_at if session.now >= deadline and not fetcher.ready else due):
                assert unserved is not None
                self._outage_raised_at = session.now
                raise self._explain(unserved.stream)
            if not fetcher.ready:
                self._check_stall(may_wait_for_ever=timeout == math.inf)
            if fetcher.ready:
                gathered_at = min(gathered_at, session.now + gather)
                if session.now >= gathered_at or self._has_gathered(wanted):
                    return [chunk.cursor for chunk in fetcher.ready]
            elif (
                settled
                and fetcher.ends
                and all(s.has_reached(s.stop) for s in fetcher.streams.values())
            ):
                return None
            elif session.now >= deadline:
                if not settled and (outage := session.metadata.lasting_outage(session.timeout)):
                    raise outage
                return []
            # The fetcher may begin to wait for a leader after this step, so look again by then.
            recheck_at = min(due, session.now + session.timeout)
            yield min(gathered_at if fetcher.ready else deadline, recheck_at)
        return None

    def seek(self, partition: TopicPartition, start: Start) -> Operation[None]:
        (stream,) = yield from self._find([partition])
        self._fetcher.seek(stream, start)
        yield from self._await([stream], lambda stream: stream.offset is not None)

    def position(self, partition: TopicPartition) -> Operation[int]:
        (stream,) = yield from self._find([partition])
        yield from self._await([stream], lambda stream: stream.offset is not None)
        self._fetcher.retire()
        return stream.position

    def assignment(self) -> Operation[set[TopicPartition]]:
        streams = yield from self._find(None)
        yield from self._await(streams, lambda stream: stream.is_located or not stream.leader)
        return set(self._fetcher.streams)

    def caught_up(self) -> Operation[bool]:
        streams = yield from self._find(None)
        yield from self._await(streams, lambda stream: stream.is_located or not stream.leader)
        self._fetcher.retire()
        return all(stream.has_reached(stream.first_end) for stream in streams)

    def set_paused(self, partitions: Sequence[TopicPartition], paused: bool) -> Operation[None]:
        """With no partitions it covers them all."""
        for stream in (yield from self._find(partitions or None)):
            self._fetcher.set_paused(stream, paused)

    def _find(self, partitions: Iterable[TopicPartition] | None) -> Operation[list[PartitionState]]:
        while not self._assigner.is_settled():
            yield math.inf  # Joining has a timeout of its own.
        streams = self._fetcher.streams
        if partitions is None:
            return list(streams.values())
        try:
            return [streams[partition] for partition in partitions]
        except KeyError as missing:
            raise InvalidConfig(
                f"This consumer does not read {missing}. assignment() tells what it reads."
            ) from None

    def _await(
        self, streams: list[PartitionState], is_known: Callable[[PartitionState], bool]
    ) -> Operation[None]:
        deadline = self._session.now + self._session.timeout
        for stream in streams:
            while not is_known(stream):
                self._assigner.is_settled()
                if stream.failure is not None:
                    raise self._fetcher.take_failure() or stream.failure
                if self._session.now >= deadline:
                    raise self._explain(stream)
                yield deadline

    def _check_stall(self, *, may_wait_for_ever: bool) -> None:
        """A caller whose poll returns can resume a paused parent, so that is no error for it."""
        session, stall = self._session, self._fetcher.key_order.longest_stall()
        if stall is None or not (may_wait_for_ever or stall.error.retriable):
            return
        if session.now >= max(stall.since, self._outage_raised_at) + session.timeout:
            self._outage_raised_at = session.now
            raise stall.error

    def _has_gathered(self, wanted: int) -> bool:
        fetcher = self._fetcher
        if fetcher.ready_bytes >= PREFETCH_BYTES or fetcher.failed:
            return True
        count = sum(chunk.next_offset - chunk.cursor.position for chunk in fetcher.ready)
        streams = fetcher.streams.values()
        return count >= wanted or not any(s.wants_records or not s.is_located for s in streams)

    def _explain(self, stream: PartitionState) -> Error:
        return self._session.metadata.explain(stream.topic, stream.number, stream.last_error)


def take(cursors: Iterable[RecordCursor], most: int) -> list[Record]:
    """Hand out records. Damage is raised only when no good record comes before it."""
    records: list[Record] = []
    for share in shares(cursors, most):
        records += share
    return records


def shares(cursors: Iterable[RecordCursor], most: int) -> Iterator[list[Record]]:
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
