"""Completes decided transactions, this coordinator's and its predecessors' alike.

    decision durable ─┬─► markers to its partitions ─┬─► complete: the producer gets its reply
                      └─► offsets to `__offsets` ────┘

Every step may be repeated. So nobody waits for the record that a transaction is complete: it goes
with the producer's next record, or on its own a moment later.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from mq.coordinator.effects import Reply, Turn
from mq.coordinator.groups.offsets import TransactionalOffsets
from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.leader_requests import LeaderRequests, Shard, leader_shard
from mq.coordinator.transactions.records import Decision, TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol import produce
from mq.protocol.errors import Busy, Error, InvalidRequest
from mq.protocol.limits import MAX_REQUEST_ENTRIES
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import Ended
from mq.protocol.view import View
from mq.protocol.wire import Kind
from mq.records import build_marker, set_producer

REPLY_SECONDS = 2.0
"""After so long a caller gets the outcome, although readers may not see it yet."""

_MAX_CALLERS = 4

RETRY_SECONDS = 0.05
_MAX_REQUESTS = 256
"""With so many requests for markers unanswered, no more are begun."""


class _Marker(NamedTuple):
    partition: PartitionId
    batch: memoryview
    done: Callable[[PartitionId], None]


class MarkerSender:
    """Sends markers to leaders, and repeats each until it is committed."""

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
        by_shard: dict[Shard, list[_Marker]] = defaultdict(list)
        for _ in range(min(len(queue), MAX_REQUEST_ENTRIES)):
            marker = queue.popleft()
            if partition := view.partitions.get(marker.partition):
                by_shard[leader_shard(view, partition)].append(marker)
            else:
                marker.done(marker.partition)
        for share in by_shard.values():
            self._requests += 1
            batches = [(marker.partition, marker.batch) for marker in share]
            body = produce.encode_coordinator_request(view.coordinator_epoch, batches)
            first = view.partitions[share[0].partition]
            self._leaders.send(
                first, Kind.COORDINATOR_PRODUCE, body, partial(self._on_reply, share)
            )

    def _on_reply(self, share: list[_Marker], reply: bytes | Error) -> None:
        self._requests -= 1
        for marker, is_committed in zip(share, _committed(reply, len(share)), strict=True):
            if is_committed:
                marker.done(marker.partition)
                continue
            if not self._failed:
                self._retry_at = self._turn.now + RETRY_SECONDS
            self._failed.append(marker)


@dataclass(eq=False)
class _Completion:
    name: str
    decision: Decision
    unmarked: set[PartitionId]
    held: tuple[PendingOffsets, ...]
    """Its offsets, for as long as a successor would store them again."""

    has_stored_offsets: bool
    callers: list[tuple[object, Ended]] = field(default_factory=list)
    reply_at: float = math.inf
    was_reviewed: bool = False

    @property
    def is_done(self) -> bool:
        return self.has_stored_offsets and not self.unmarked


class TransactionCompleter:
    def __init__(
        self,
        turn: Turn,
        table: TransactionTable,
        markers: MarkerSender,
        offsets: TransactionalOffsets,
    ) -> None:
        self._turn = turn
        self._table = table
        self._markers = markers
        self._offsets = offsets
        self._completions: dict[str, _Completion] = {}

    def complete(self, name: str, decision: Decision) -> None:
        """Call as soon as the decision is in the table."""
        offsets = decision.offsets
        completion = _Completion(name, decision, set(decision.partitions), offsets, not offsets)
        self._completions[name] = completion
        self._offsets.hold(name, offsets)
        self._table.log.when_durable(partial(self._begin, completion))

    def unmarked(self, name: str) -> set[PartitionId] | None:
        """The partitions that lack their marker, or `None` if no work is left."""
        completion = self._completions.get(name)
        return None if completion is None or completion.is_done else completion.unmarked

    def require_complete(self, name: str) -> None:
        if self.unmarked(name) is not None:
            raise Busy(
                f"The last transaction of {name!r} has yet to reach all its partitions. "
                "See `mq txn list` and `mq cluster health`."
            )

    def write_completed(self, name: str, entry: TransactionMetadata) -> None:
        """Store an entry that no longer has the last decision, which must be finished."""
        self._table.write(name, entry)
        if completion := self._completions.pop(name, None):
            assert completion.is_done, "a decision was dropped with work left"
            self._release(completion)

    def release(self, offsets: tuple[PendingOffsets, ...]) -> None:
        """Call once the table no longer has them."""
        self._table.log.when_durable(partial(self._offsets.release, offsets))

    def reply(self, caller: object, name: str, number: int, ended: Ended) -> None:
        """Reply with a durable result, if possible only once readers can see it."""
        completion = self._completions.get(name)
        if completion is None or completion.is_done or completion.decision.ticket.number != number:
            self._turn.emit(Reply(caller, ended))
            return
        completion.callers.append((caller, ended))
        completion.reply_at = min(completion.reply_at, self._turn.now + REPLY_SECONDS)
        if len(completion.callers) > _MAX_CALLERS:
            self._reply(completion)

    def review(self) -> None:
        """Call now and then while any transaction is unfinished."""
        for name, completion in list(self._completions.items()):
            entry = self._table.entries[name]
            if self._turn.now >= completion.reply_at:
                self._reply(completion)
            if not completion.was_reviewed:
                completion.was_reviewed = True
            elif completion.is_done:
                self.write_completed(name, replace(entry, decision=None, reserved=()))
            elif completion.held and completion.has_stored_offsets:
                # The group need not wait for a partition that cannot take its marker.
                decision = replace(completion.decision, offsets=())
                self._table.write(name, replace(entry, decision=decision))
                self._release(completion)

    def fail_all(self, error: Error) -> None:
        for completion in self._completions.values():
            while completion.callers:
                self._turn.emit(Reply(completion.callers.pop()[0], error))

    def _begin(self, completion: _Completion) -> None:
        def marked(partition: PartitionId) -> None:
            completion.unmarked.remove(partition)
            if completion.is_done:
                self._reply(completion)

        def stored() -> None:
            completion.has_stored_offsets = True
            if completion.is_done:
                self._reply(completion)

        self._markers.write(completion.decision, marked)
        if completion.held:
            self._offsets.store(completion.held, stored)

    def _release(self, completion: _Completion) -> None:
        if completion.held:
            self.release(completion.held)
            completion.held = ()

    def _reply(self, completion: _Completion) -> None:
        for caller, ended in completion.callers:
            self._turn.emit(Reply(caller, replace(ended, finished=completion.is_done)))
        completion.callers, completion.reply_at = [], math.inf


def _committed(reply: bytes | Error, count: int) -> list[bool]:
    try:
        results = [] if isinstance(reply, Error) else produce.decode_reply(reply)
    except InvalidRequest:
        results = []
    if len(results) != count:
        return [False] * count
    return [isinstance(result, int) for result in results]
