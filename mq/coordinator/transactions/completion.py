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

ANSWER_SECONDS = 2.0
"""After so long a caller gets the outcome, although readers may not see it yet."""

_MAX_CALLERS = 4


@dataclass(eq=False)
class _Work:
    name: str
    decision: Decision
    unmarked: set[PartitionId]
    held: tuple[PendingOffsets, ...]
    """Its offsets, for as long as a successor would store them again."""

    has_stored_offsets: bool
    callers: list[tuple[object, Ended]] = field(default_factory=list)
    answer_at: float = math.inf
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
        self._work: dict[str, _Work] = {}

    def take_on(self, name: str, decision: Decision) -> None:
        """Call as soon as the decision is in the table."""
        offsets = decision.offsets
        work = _Work(name, decision, set(decision.partitions), offsets, not offsets)
        self._work[name] = work
        self._offsets.hold(name, offsets)
        self._table.when_durable(partial(self._begin, work))

    def unmarked(self, name: str) -> set[PartitionId] | None:
        """The partitions that lack their marker, or `None` if no work is left."""
        work = self._work.get(name)
        return None if work is None or work.is_done else work.unmarked

    def require_finished(self, name: str) -> None:
        if self.unmarked(name) is not None:
            raise Busy(
                f"The last transaction of {name!r} has yet to reach all its partitions. "
                "See `mq txn list` and `mq cluster health`."
            )

    def write_finished(self, name: str, entry: TransactionMetadata) -> None:
        """Store an entry that no longer has the last decision, which must be finished."""
        self._table.write(name, entry)
        if work := self._work.pop(name, None):
            assert work.is_done, "a decision was dropped with work left"
            self._release(work)

    def release(self, offsets: tuple[PendingOffsets, ...]) -> None:
        """Call once the table no longer has them."""
        self._table.when_durable(partial(self._offsets.release, offsets))

    def answer(self, caller: object, name: str, number: int, ended: Ended) -> None:
        """Tell a durable outcome, if possible once readers see it."""
        work = self._work.get(name)
        if work is None or work.is_done or work.decision.ticket.number != number:
            self._turn.emit(Reply(caller, ended))
            return
        work.callers.append((caller, ended))
        work.answer_at = min(work.answer_at, self._turn.now + ANSWER_SECONDS)
        if len(work.callers) > _MAX_CALLERS:
            self._answer(work)

    def review(self) -> None:
        """Call now and then while any transaction is unfinished."""
        for name, work in list(self._work.items()):
            entry = self._table.entries[name]
            if self._turn.now >= work.answer_at:
                self._answer(work)
            if not work.was_reviewed:
                work.was_reviewed = True
            elif work.is_done:
                self.write_finished(name, replace(entry, decision=None, reserved=()))
            elif work.held and work.has_stored_offsets:
                # The group need not wait for a partition that cannot take its marker.
                decision = replace(work.decision, offsets=())
                self._table.write(name, replace(entry, decision=decision))
                self._release(work)

    def fail_all(self, error: Error) -> None:
        for work in self._work.values():
            while work.callers:
                self._turn.emit(Reply(work.callers.pop()[0], error))

    def _begin(self, work: _Work) -> None:
        def marked(partition: PartitionId) -> None:
            work.unmarked.remove(partition)
            if work.is_done:
                self._answer(work)

        def stored() -> None:
            work.has_stored_offsets = True
            if work.is_done:
                self._answer(work)

        self._markers.write(work.decision, marked)
        if work.held:
            self._offsets.store(work.held, stored)

    def _release(self, work: _Work) -> None:
        if work.held:
            self.release(work.held)
            work.held = ()

    def _answer(self, work: _Work) -> None:
        for caller, ended in work.callers:
            self._turn.emit(Reply(caller, replace(ended, finished=work.is_done)))
        work.callers, work.answer_at = [], math.inf
