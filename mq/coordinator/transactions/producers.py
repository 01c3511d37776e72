"""The requests of producers, native and Kafka's, and an operator's abort."""

from logging import INFO

import msgspec
from msgspec.structs import replace

from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.groups.offsets import TransactionalOffsets
from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.transactions import lifecycle
from mq.coordinator.transactions.connections import ConnectionFencing
from mq.coordinator.transactions.lifecycle import EXPIRED, GIVEN_UP, TransactionLifecycle
from mq.coordinator.transactions.records import TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol.classic_transactions import (
    AddGroupToTransaction,
    AddPartitionsAgain,
    AddPartitionsClassic,
    ClassicTransactionRequest,
    EndClassic,
    InitClassic,
    ProducerIdAndEpoch,
    StageOffsets,
)
from mq.protocol.errors import (
    Fenced,
    MessageTooLarge,
    NotCoordinator,
    NotEnrolled,
    PartitionsLost,
    TransactionAborted,
    UnknownTopic,
)
from mq.protocol.groups import Commit
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import (
    MAX_OFFSETS_BYTES,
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


class ProducerRequests:
    """What a method returns or raises is sent once all that it wrote is durable."""

    def __init__(
        self,
        turn: Turn,
        view: View,
        table: TransactionTable,
        lifecycle: TransactionLifecycle,
        offsets: TransactionalOffsets,
        connections: ConnectionFencing,
    ) -> None:
        self._turn = turn
        self._view = view
        self._table = table
        self._lifecycle = lifecycle
        self._offsets = offsets
        self._connections = connections

    def init(self, request: InitProducer) -> TransactionTicket | IdInUse:
        name, owner = request.transactional_id, request.owner
        entry = self._table.entries.get(name)
        if entry is None or entry.owner != owner:
            if entry and not lifecycle.may_take_over(entry, request):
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
            raise lifecycle.fenced(entry, claim)
        if entry is None or not lifecycle.is_current(entry, claim.number):
            raise TransactionAborted.because(entry.cause if entry else EXPIRED)
        return entry.ticket, self._lifecycle.add_partitions(name, entry, request.partitions)

    def end(self, request: EndTransaction) -> Ended:
        claim, name = request.claim, request.claim.transactional_id
        entry = self._find(name, claim.number)
        if entry is None:
            return Ended("unknown", EXPIRED)
        if entry.owner != claim.owner:
            if lifecycle.outcome(claim.number, entry.former_commit) == "committed":
                return Ended("committed")
            raise lifecycle.fenced(entry, claim)
        if lifecycle.is_current(entry, claim.number):
            if request.commit:
                self._commit(name, entry, request.offsets)
            else:
                self._lifecycle.decide(name, entry, GIVEN_UP)
        entry = self._table.entries[name]
        return Ended(lifecycle.outcome(claim.number, entry.last_commit), entry.cause, entry.ticket)

    def abort(self, request: AbortTransaction) -> Ended:
        name = request.transactional_id
        entry = self._find(name, request.number)
        if entry is None:
            return Ended("unknown", EXPIRED)
        if lifecycle.is_current(entry, request.number):
            self._lifecycle.decide(name, entry, "An operator ended it with `mq txn abort`.")
            self._turn.emit(LogLine(INFO, f"An operator aborted the transaction of {name!r}"))
        return Ended(lifecycle.outcome(request.number, entry.last_commit))

    def _find(self, name: str, number: int) -> TransactionMetadata | None:
        if number > self._table.log.last_number:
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

    # Kafka's producers name an epoch, where native ones name a ticket.

    def init_classic(self, request: InitClassic) -> Ended:
        name, table = request.transactional_id, self._table
        entry = table.entries.get(name)
        if entry is None or request.identity is None:
            if entry:
                self._connections.admit(request)
            owner = f"classic-{table.log.draw_number()}"
            self._lifecycle.take(name, owner, request.timeout_ms, request.id_space, is_classic=True)
            self._connections.begin_owner(request)
        elif request.identity != entry.former:
            entry = replace(self._owned(request, request.identity), timeout_ms=request.timeout_ms)
            self._lifecycle.decide(name, entry, GIVEN_UP)
        return Ended("aborted", next=table.entries[name].ticket)

    def add_partitions_classic(
        self, request: AddPartitionsClassic | AddPartitionsAgain
    ) -> TransactionTicket:
        """`AddPartitionsAgain` adds nothing, so a late write begins no transaction (KIP-890)."""
        entry = self._owned(request, request.identity)
        if any(each not in self._view.partitions for each in request.partitions):
            raise UnknownTopic("A partition of the transaction does not exist.")
        if isinstance(request, AddPartitionsClassic):
            self._lifecycle.add_partitions(request.transactional_id, entry, request.partitions)
        elif not set(entry.partitions).issuperset(request.partitions):
            raise NotEnrolled("The partition is not part of an open transaction of this producer.")
        return entry.ticket

    def add_group(self, request: AddGroupToTransaction) -> None:
        entry = self._owned(request, request.identity)
        if all(each.group != request.group for each in entry.offsets):
            offsets = _within_limit((*entry.offsets, PendingOffsets(request.group)))
            self._lifecycle.stage(request.transactional_id, entry, offsets)

    def stage_offsets(self, request: StageOffsets) -> None:
        name, group = request.transactional_id, request.sender.group
        entry = self._owned(request, request.identity)
        by_group = {each.group: each for each in entry.offsets}
        if group not in by_group:
            raise NotEnrolled(f"Group {group!r} is not part of an open transaction of {name!r}.")
        commits = {each.partition: each for each in by_group[group].commits}
        commits |= {place: Commit(place, 0, committed) for place, committed in request.offsets}
        by_group[group] = PendingOffsets(group, tuple(commits.values()), self._view.revision)
        self._offsets.check_classic(name, request.sender, by_group[group])
        self._lifecycle.stage(name, entry, _within_limit(tuple(by_group.values())))

    def end_classic(self, request: EndClassic) -> Ended:
        name = request.transactional_id
        entry = self._table.entries.get(name)
        # An epoch may have ended with the very outcome that its producer asks for.
        if entry and entry.former == request.identity and request.commit != bool(entry.cause):
            return _last_outcome(entry)
        entry = self._owned(request, request.identity)
        if entry.is_open:
            cause = None if request.commit else GIVEN_UP
            self._lifecycle.decide(name, entry, cause, keep_epoch=True)
        elif entry.ticket.round == 0:
            return Ended("committed" if request.commit else "aborted")
        return _last_outcome(self._table.entries[name])

    def _owned(
        self, request: ClassicTransactionRequest, identity: ProducerIdAndEpoch
    ) -> TransactionMetadata:
        name = request.transactional_id
        entry = self._table.entries.get(name)
        if entry is None:
            raise TransactionAborted.because(EXPIRED)
        if not entry.is_classic or identity != lifecycle.identity_of(entry.ticket):
            raise Fenced(f"Epoch {identity.epoch} of {name!r} is over. {entry.cause}".strip())
        if not isinstance(request, AddPartitionsAgain):
            self._connections.admit(request)
        return entry


def _last_outcome(entry: TransactionMetadata) -> Ended:
    return Ended("aborted" if entry.cause else "committed", entry.cause)


def _within_limit(offsets: tuple[PendingOffsets, ...]) -> tuple[PendingOffsets, ...]:
    if len(msgspec.json.encode(offsets)) > MAX_OFFSETS_BYTES:
        raise MessageTooLarge(
            f"The offsets of a transaction take {MAX_OFFSETS_BYTES:,} bytes at most."
        )
    return offsets
