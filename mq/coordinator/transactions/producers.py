"""The requests of native producers and of operators, each of which names one transaction."""

from logging import INFO

from msgspec.structs import replace

from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.groups.transactional import TransactionalOffsets
from mq.coordinator.transactions import rules
from mq.coordinator.transactions.lifecycle import EXPIRED, GIVEN_UP, TransactionLifecycle
from mq.coordinator.transactions.records import TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol.errors import Fenced, NotCoordinator, PartitionsLost, TransactionAborted
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import (
    AbortTransaction,
    AddPartitionsToTransaction,
    Ended,
    EndTransaction,
    GroupOffsets,
    IdInUse,
    InitProducer,
    TransactionTicket,
)
from mq.protocol.view import View


class NativeProducers:
    """What a method returns or raises may be told once all that was written is durable."""

    def __init__(
        self,
        turn: Turn,
        view: View,
        table: TransactionTable,
        lifecycle: TransactionLifecycle,
        offsets: TransactionalOffsets,
    ) -> None:
        self._turn = turn
        self._view = view
        self._table = table
        self._lifecycle = lifecycle
        self._offsets = offsets

    def init(self, request: InitProducer) -> TransactionTicket | IdInUse:
        name, owner = request.transactional_id, request.owner
        entry = self._table.entries.get(name)
        if entry is None or entry.owner != owner:
            if entry and not rules.may_take_over(entry, request):
                return IdInUse(entry.owner)
            self._lifecycle.take(
                name, owner, request.timeout_ms, request.id_space, is_classic=False
            )
        return self._table.entries[name].ticket

    def add_partitions(
        self, request: AddPartitionsToTransaction
    ) -> tuple[TransactionTicket, list[PartitionId]]:
        """Store the partitions that exist as part of the transaction, and return those."""
        claim, name = request.claim, request.claim.transactional_id
        entry = self._find(name, claim.number)
        if entry and entry.owner != claim.owner:
            raise rules.fenced(entry, claim)
        if entry is None or not rules.is_current(entry, claim.number):
            raise TransactionAborted.because(entry.cause if entry else EXPIRED)
        return entry.ticket, self._lifecycle.add_partitions(name, entry, request.partitions)

    def end(self, request: EndTransaction) -> Ended:
        claim, name = request.claim, request.claim.transactional_id
        entry = self._find(name, claim.number)
        if entry is None:
            return Ended("unknown", EXPIRED)
        if entry.owner != claim.owner:
            if rules.outcome(claim.number, entry.former_commit) == "committed":
                return Ended("committed")
            raise rules.fenced(entry, claim)
        if rules.is_current(entry, claim.number):
            if request.commit:
                self._commit(name, entry, request.offsets)
            else:
                self._lifecycle.decide(name, entry, GIVEN_UP)
        entry = self._table.entries[name]
        return Ended(rules.outcome(claim.number, entry.last_commit), entry.cause, entry.ticket)

    def abort(self, request: AbortTransaction) -> Ended:
        name = request.transactional_id
        entry = self._find(name, request.number)
        if entry is None:
            return Ended("unknown", EXPIRED)
        if rules.is_current(entry, request.number):
            self._lifecycle.decide(name, entry, "An operator ended it with `mq txn abort`.")
            self._turn.emit(LogLine(INFO, f"An operator aborted the transaction of {name!r}"))
        return Ended(rules.outcome(request.number, entry.last_commit))

    def _find(self, name: str, number: int) -> TransactionMetadata | None:
        if not self._table.has_drawn(number):
            raise NotCoordinator("Another coordinator has taken over.")
        return self._table.entries.get(name)

    def _commit(self, name: str, entry: TransactionMetadata, offsets: GroupOffsets | None) -> None:
        if offsets:
            try:
                self._offsets.check(name, offsets)
            except (PartitionsLost, Fenced) as error:
                self._lifecycle.decide(name, entry, f"{error} Poll again.")
                return
            self._lifecycle.check_room(name, len(offsets.commits))
            if offsets.commits:
                pending = PendingOffsets(offsets.sender.group, offsets.commits, self._view.revision)
                entry = replace(entry, offsets=(pending,))
        self._lifecycle.decide(name, entry, None)
