"""What the coordinator tells partitions' leaders: enrolments once, and markers until committed."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import msgspec

from mq.coordinator.effects import Turn
from mq.coordinator.internal_topics import LeaderRequests
from mq.coordinator.transactions.records import Decision
from mq.protocol import produce
from mq.protocol.control import AddPartitionsOnLeader
from mq.protocol.errors import Error, InvalidRequest
from mq.protocol.limits import MAX_REQUEST_ENTRIES
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.transactions import TransactionTicket
from mq.protocol.view import View
from mq.protocol.wire import Kind
from mq.records import build_marker, set_producer

RETRY_SECONDS = 0.05
_MAX_REQUESTS = 256
"""Of each kind. With so many unanswered, no more are begun."""

_Shard = tuple[int, int] | None


def shard_of(view: View, partition: Partition) -> _Shard:
    leader = partition.leader
    return None if leader is None else (leader, view.shard_of(partition, leader))


class AddPartitionsSender:
    def __init__(self, view: View, leaders: LeaderRequests) -> None:
        self._view = view
        self._leaders = leaders
        self._requests = 0

    def announce(
        self,
        ticket: TransactionTicket,
        partitions: Iterable[PartitionId],
        done: Callable[[set[PartitionId]], None],
    ) -> None:
        """One attempt at each leader. `done` gets the partitions that were enrolled."""
        view = self._view
        by_shard: dict[_Shard, list[PartitionId]] = defaultdict(list)
        for partition_id in partitions:
            if partition := view.partitions.get(partition_id):
                by_shard[shard_of(view, partition)].append(partition_id)
        added: set[PartitionId] = set()
        if not by_shard or self._requests >= _MAX_REQUESTS:
            done(added)
            return
        waiting = set(by_shard)

        def on_reply(shard: _Shard, request: AddPartitionsOnLeader, reply: bytes | Error) -> None:
            self._requests -= 1
            failures = () if isinstance(reply, Error) else request.decode_reply(reply)
            pairs = zip(request.partitions, failures, strict=False)
            added.update(each for each, failure in pairs if failure is None)
            waiting.remove(shard)
            if not waiting:
                done(added)

        for shard, share in by_shard.items():
            self._requests += 1
            request = AddPartitionsOnLeader(
                view.coordinator_epoch, ticket.producer_id, ticket.epoch, tuple(share), ticket.round
            )
            body, first = msgspec.json.encode(request), view.partitions[share[0]]
            self._leaders.send(first, Kind.CONTROL, body, partial(on_reply, shard, request))


class _Marker(NamedTuple):
    partition: PartitionId
    batch: memoryview
    done: Callable[[PartitionId], None]


class MarkerSender:
    def __init__(
        self, turn: Turn, view: View, leaders: LeaderRequests, wall_clock_ms: Callable[[], int]
    ) -> None:
        self._turn = turn
        self._view = view
        self._leaders = leaders
        self._wall_clock_ms = wall_clock_ms
        self._fresh: deque[_Marker] = deque()
        self._failed: deque[_Marker] = deque()
        """These travel apart, so that a partition that is stuck holds up no other."""

        self._retry_at = -math.inf
        self._requests = 0

    @property
    def due(self) -> float:
        if self._requests >= _MAX_REQUESTS:
            return math.inf
        if self._fresh:
            return -math.inf
        return self._retry_at if self._failed else math.inf

    def write(self, decision: Decision, done: Callable[[PartitionId], None]) -> None:
        """`done` gets each partition once its marker is committed, or its topic deleted."""
        ticket = decision.ticket
        batch = build_marker(
            ticket.producer_id,
            ticket.epoch + 1,  # So that a partition refuses the transaction's late writes.
            commit=decision.commit,
            coordinator_epoch=self._view.coordinator_epoch,
            timestamp=self._wall_clock_ms(),
        )
        if decision.keeps_epoch:
            set_producer(batch, ticket.producer_id, ticket.epoch, ticket.round, True)
        self._fresh.extend(_Marker(partition, batch, done) for partition in decision.partitions)

    def advance(self) -> None:
        now = self._turn.now
        if now < self.due:
            return
        if self._failed and now >= self._retry_at:
            self._retry_at = now + RETRY_SECONDS
            self._send(self._failed)
        self._send(self._fresh)

    def _send(self, queue: deque[_Marker]) -> None:
        view = self._view
        by_shard: dict[_Shard, list[_Marker]] = defaultdict(list)
        for _ in range(min(len(queue), MAX_REQUEST_ENTRIES)):
            marker = queue.popleft()
            if partition := view.partitions.get(marker.partition):
                by_shard[shard_of(view, partition)].append(marker)
            else:
                marker.done(marker.partition)
        for share in by_shard.values():
            self._requests += 1
            batches = [(marker.partition, marker.batch) for marker in share]
            body = produce.encode_coordinator_request(view.coordinator_epoch, batches)
            first = view.partitions[share[0].partition]
            self._leaders.send(first, Kind.JOURNAL, body, partial(self._on_reply, share))

    def _on_reply(self, share: list[_Marker], reply: bytes | Error) -> None:
        self._requests -= 1
        for marker, is_committed in zip(share, _committed(reply, len(share)), strict=True):
            if is_committed:
                marker.done(marker.partition)
                continue
            if not self._failed:
                self._retry_at = self._turn.now + RETRY_SECONDS
            self._failed.append(marker)


def _committed(reply: bytes | Error, count: int) -> list[bool]:
    try:
        results = [] if isinstance(reply, Error) else produce.decode_reply(reply)
    except InvalidRequest:
        results = []
    if len(results) != count:
        return [False] * count
    return [isinstance(result, int) for result in results]
