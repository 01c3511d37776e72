"""Carries out decisions, this coordinator's and its predecessors' alike, and answers who waits.

Every step may be repeated. So the record that a decision is finished holds up nobody: it goes with
the producer's next record, or on its own a moment later.
"""

import math
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from mq.coordinator.effects import Reply, Turn
from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.groups.transactional import TransactionalOffsets
from mq.coordinator.transactions.markers import MarkerSender
from mq.coordinator.transactions.records import Decision, TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol.errors import Busy, Error
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import Ended

REPLY_SECONDS = 2.0
"""After so long a caller gets the outcome, although readers may not see it yet."""

_MAX_CALLERS = 4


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
        self._table.when_durable(partial(self._begin, completion))

    def unmarked(self, name: str) -> set[PartitionId] | None:
        """The partitions that lack their marker, or `None` if no work is left."""
        completion = self._completions.get(name)
        return None if completion is None or completion.is_done else completion.unmarked

    def require_finished(self, name: str) -> None:
        if self.unmarked(name) is not None:
            raise Busy(
                f"The last transaction of {name!r} has yet to reach all its partitions. "
                "See `mq txn list` and `mq cluster health`."
            )

    def write_finished(self, name: str, entry: TransactionMetadata) -> None:
        """Store an entry that no longer has the last decision, which must be finished."""
        self._table.write(name, entry)
        if completion := self._completions.pop(name, None):
            assert completion.is_done, "a decision was dropped with work left"
            self._release(completion)

    def release(self, offsets: tuple[PendingOffsets, ...]) -> None:
        """Call once the table no longer has them."""
        self._table.when_durable(partial(self._offsets.release, offsets))

    def reply(self, caller: object, name: str, number: int, ended: Ended) -> None:
        """Tell a durable outcome, if possible once readers see it."""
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
                self.write_finished(name, replace(entry, decision=None, reserved=()))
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
