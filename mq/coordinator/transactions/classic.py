"""The requests of Kafka's producers, which name an epoch where native ones name a ticket."""

import msgspec
from msgspec.structs import replace

from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.groups.transactional import TransactionalOffsets
from mq.coordinator.transactions import rules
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
    NotEnrolled,
    TransactionAborted,
    UnknownTopic,
)
from mq.protocol.groups import Commit
from mq.protocol.transactions import MAX_OFFSETS_BYTES, Ended, TransactionTicket
from mq.protocol.view import View


class ClassicProducers:
    """What a method returns or raises may be told once all that was written is durable."""

    def __init__(
        self,
        view: View,
        table: TransactionTable,
        lifecycle: TransactionLifecycle,
        offsets: TransactionalOffsets,
        connections: ConnectionFencing,
    ) -> None:
        self._view = view
        self._table = table
        self._lifecycle = lifecycle
        self._offsets = offsets
        self._connections = connections

    def init(self, request: InitClassic) -> Ended:
        name, table = request.transactional_id, self._table
        entry = table.entries.get(name)
        if entry is None or request.identity is None:
            if entry:
                self._connections.admit(request)
            owner = f"classic-{table.draw_number()}"
            self._lifecycle.take(name, owner, request.timeout_ms, request.id_space, is_classic=True)
            self._connections.begin_owner(request)
        elif request.identity != entry.former:
            entry = replace(self._owned(request, request.identity), timeout_ms=request.timeout_ms)
            self._lifecycle.decide(name, entry, GIVEN_UP)
        return Ended("aborted", next=table.entries[name].ticket)

    def add_partitions(
        self, request: AddPartitionsClassic | AddPartitionsAgain
    ) -> TransactionTicket:
        """`AddPartitionsAgain` adds nothing, so that a late write begins no transaction
        (KIP-890)."""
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

    def stage(self, request: StageOffsets) -> None:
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

    def end(self, request: EndClassic) -> Ended:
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
        if not entry.is_classic or identity != rules.identity_of(entry.ticket):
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
