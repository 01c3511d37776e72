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

    def _ensure_assigned(self) -> bool:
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
            is_assigned = self._assigner._ensure_assigned()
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
                raise self._explain(unserved.partition)
            if not fetcher.ready:
                self._raise_if_stalled(may_wait_for_ever=timeout == math.inf)
            if fetcher.ready:
                gathered_at = min(gathered_at, session.now + gather)
                if session.now >= gathered_at or self._has_gathered(wanted):
                    return [fetched.cursor for fetched in fetcher.ready]
            elif (
                is_assigned
                and fetcher.ends
                and all(p.has_reached(p.stop) for p in fetcher.partitions.values())
            ):
                return None
            elif session.now >= deadline:
                if not is_assigned and (outage := session.metadata.lasting_outage(session.timeout)):
                    raise outage
                return []
            # The fetcher may begin to wait for a leader after this step, so look again by then.
            recheck_at = min(due, session.now + session.timeout)
            yield min(gathered_at if fetcher.ready else deadline, recheck_at)
        return None

    def seek(self, name: TopicPartition, start: Start) -> Operation[None]:
        (partition,) = yield from self._find([name])
        self._fetcher.seek(partition, start)
        yield from self._await([partition], lambda partition: partition.offset is not None)

    def position(self, name: TopicPartition) -> Operation[int]:
        (partition,) = yield from self._find([name])
        yield from self._await([partition], lambda partition: partition.offset is not None)
        self._fetcher.retire()
        return partition.position

    def assignment(self) -> Operation[set[TopicPartition]]:
        partitions = yield from self._find(None)
        yield from self._await(
            partitions, lambda partition: partition.is_located or not partition.leader
        )
        return set(self._fetcher.partitions)

    def caught_up(self) -> Operation[bool]:
        partitions = yield from self._find(None)
        yield from self._await(
            partitions, lambda partition: partition.is_located or not partition.leader
        )
        self._fetcher.retire()
        return all(partition.has_reached(partition.first_end) for partition in partitions)

    def set_paused(self, names: Sequence[TopicPartition], paused: bool) -> Operation[None]:
        """With no partitions it covers them all."""
        for partition in (yield from self._find(names or None)):
            self._fetcher.set_paused(partition, paused)

    def _find(self, names: Iterable[TopicPartition] | None) -> Operation[list[PartitionState]]:
        while not self._assigner._ensure_assigned():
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
                self._assigner._ensure_assigned()
                if partition.failure is not None:
                    raise self._fetcher.take_failure() or partition.failure
                if self._session.now >= deadline:
                    raise self._explain(partition)
                yield deadline

    def _raise_if_stalled(self, *, may_wait_for_ever: bool) -> None:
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
        count = sum(fetched.next_offset - fetched.cursor.position for fetched in fetcher.ready)
        partitions = fetcher.partitions.values()
        return count >= wanted or not any(p.wants_records or not p.is_located for p in partitions)

    def _explain(self, partition: PartitionState) -> Error:
        return self._session.metadata.explain(
            partition.topic, partition.number, partition.last_error
        )


def take(cursors: Iterable[RecordCursor], most: int) -> list[Record]:
    """Hand out records. Damage is raised only when no good record comes before it."""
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
