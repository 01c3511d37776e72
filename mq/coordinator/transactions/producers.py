"""The life of a transactional id: who owns it, what its transaction enrols, and how that ends."""

from collections.abc import Callable
from itertools import islice
from logging import INFO, WARNING
from random import Random

from msgspec.structs import replace

from mq.cluster.view import View
from mq.coordinator.effects import Log, Turn
from mq.coordinator.groups.transactional import TransactionalOffsets
from mq.coordinator.transactions import rules
from mq.coordinator.transactions.finisher import Finisher
from mq.coordinator.transactions.records import Entry
from mq.coordinator.transactions.table import Table
from mq.protocol import transactions as limits
from mq.protocol.errors import (
    Busy,
    Fenced,
    InvalidConfig,
    InvalidRequest,
    MessageTooLarge,
    NotCoordinator,
    PartitionsLost,
    TransactionAborted,
)
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import (
    AbortTransaction,
    Ended,
    EndTransaction,
    EnrolPartitions,
    GroupOffsets,
    IdInUse,
    InitProducer,
    Ticket,
)

_ENDS_PER_REVIEW = 500
_EXPIRED = "Its transactional_id had been idle for so long that the cluster forgot it."


class Producers:
    """What a method returns or raises may be told once all that was written is durable."""

    def __init__(
        self,
        turn: Turn,
        view: View,
        table: Table,
        finisher: Finisher,
        offsets: TransactionalOffsets,
        random: Random,
        wall_clock_ms: Callable[[], int],
    ) -> None:
        self._turn = turn
        self._view = view
        self._table = table
        self._finisher = finisher
        self._offsets = offsets
        self._random = random
        self._wall_clock_ms = wall_clock_ms
        self._deadlines: dict[str, float] = {}
        """Of the open transactions."""

    def resume(self) -> None:
        """Take on what the replay has found unfinished."""
        for name, entry in self._table.unfinished.items():
            if entry.decision:
                self._finisher.take_on(name, entry.decision)
            if entry.partitions:
                age_ms = max(self._wall_clock_ms() - entry.since_ms, 0)
                self._deadlines[name] = self._turn.now + (entry.timeout_ms - age_ms) / 1000
        self._offsets.all_are_held()

    def init(self, request: InitProducer) -> Ticket | IdInUse:
        name, table = request.transactional_id, self._table
        entry = table.entries.get(name)
        if entry is None:
            self._create(request)
        elif entry.owner != request.owner:
            if not rules.may_take_over(entry, request):
                return IdInUse(entry.owner)
            entry = replace(
                entry,
                owner=request.owner,
                timeout_ms=request.timeout_ms,
                former_commit=entry.last_commit,
            )
            cause = "Another producer took over its transactional_id."
            self._decide(name, entry, cause, id_space=request.id_space)
            if entry.partitions:
                self._turn.emit(Log(INFO, f"A new producer aborted the transaction of {name!r}"))
        return table.entries[name].ticket

    def enrol(self, request: EnrolPartitions) -> tuple[Ticket, list[PartitionId]]:
        """Store the partitions that exist as part of the transaction, and return those."""
        claim, name = request.claim, request.claim.transactional_id
        entry = self._find(name, claim.number)
        if entry and entry.owner != claim.owner:
            raise rules.fenced(entry, claim)
        if entry is None or not rules.is_current(entry, claim.number):
            raise TransactionAborted.because(entry.cause if entry else _EXPIRED)
        self._finisher.require_finished(name)
        existing = [each for each in request.partitions if each in self._view.partitions]
        if any(self._view.topics[each.topic_id].internal for each in existing):
            raise InvalidRequest("You can read an internal topic but not write it.")
        partitions = tuple(dict.fromkeys((*entry.partitions, *existing)))
        if len(partitions) > limits.MAX_TRANSACTION_PARTITIONS:
            raise MessageTooLarge(
                f"A transaction writes to {limits.MAX_TRANSACTION_PARTITIONS:,} partitions at "
                "most. Commit more often."
            )
        if added := len(partitions) - len(entry.partitions):
            self._check_room(name, added)
            self._widen(name, entry, partitions)
        return entry.ticket, existing

    def end(self, request: EndTransaction) -> Ended:
        claim, name = request.claim, request.claim.transactional_id
        entry = self._find(name, claim.number)
        if entry is None:
            return Ended("unknown", _EXPIRED)
        if entry.owner != claim.owner:
            if rules.outcome(claim.number, entry.former_commit) == "committed":
                return Ended("committed")
            raise rules.fenced(entry, claim)
        if rules.is_current(entry, claim.number):
            if request.commit:
                self._commit(name, entry, request.offsets)
            else:
                self._decide(name, entry, "Its producer gave it up.")
        entry = self._table.entries[name]
        return Ended(rules.outcome(claim.number, entry.last_commit), entry.cause, entry.ticket)

    def abort(self, request: AbortTransaction) -> Ended:
        name = request.transactional_id
        entry = self._find(name, request.number)
        if entry is None:
            return Ended("unknown", _EXPIRED)
        if rules.is_current(entry, request.number):
            self._decide(name, entry, "An operator ended it with `mq txn abort`.")
            self._turn.emit(Log(INFO, f"An operator aborted the transaction of {name!r}"))
        return Ended(rules.outcome(request.number, entry.last_commit))

    def abort_overdue(self) -> None:
        overdue = (
            name
            for name, deadline in self._deadlines.items()
            if deadline <= self._turn.now and self._finisher.unmarked(name) is None
        )
        for name in list(islice(overdue, _ENDS_PER_REVIEW)):
            entry = self._table.entries[name]
            limit = f"its transaction_timeout of {entry.timeout_ms / 1000:g} s"
            self._turn.emit(Log(WARNING, f"Aborted the transaction of {name!r} after {limit}"))
            self._decide(name, entry, f"It took longer than {limit}: commit sooner, or raise that.")

    def erase_idle(self) -> bool:
        """Say whether that has left none."""
        table, cutoff_ms = self._table, self._wall_clock_ms() - limits.IDLE_ID_RETENTION_MS
        idle = (
            name
            for name, entry in table.entries.items()
            if entry.since_ms <= cutoff_ms and name not in table.unfinished
        )
        names = list(islice(idle, _ENDS_PER_REVIEW))
        for name in names:
            table.write(name, None)
        return len(names) < _ENDS_PER_REVIEW

    def _find(self, name: str, number: int) -> Entry | None:
        if not self._table.has_drawn(number):
            raise NotCoordinator("Another coordinator has taken over.")
        return self._table.entries.get(name)

    def _create(self, request: InitProducer) -> None:
        table = self._table
        if len(table.entries) >= limits.MAX_TRANSACTIONAL_IDS:
            raise InvalidConfig(
                f"The cluster has its limit of {limits.MAX_TRANSACTIONAL_IDS:,} transactional "
                "ids. Give a worker the same id each time it starts; idle ones expire in 7 days."
            )
        # What became of the tickets before this number is forgotten, if the id had any.
        horizon = table.draw_number()
        ticket = rules.next_ticket(None, table.draw_number(), self._random, request.id_space)
        entry = Entry(
            request.owner, request.timeout_ms, ticket, self._wall_clock_ms(), horizon, horizon
        )
        table.write(request.transactional_id, entry)

    def _widen(self, name: str, entry: Entry, partitions: tuple[PartitionId, ...]) -> None:
        widened = replace(entry, partitions=partitions)
        if not entry.partitions:
            self._deadlines[name] = self._turn.now + entry.timeout_ms / 1000
            is_hot = entry.decision is not None
            widened = replace(widened, since_ms=self._wall_clock_ms(), is_hot=is_hot)
        if rules.is_stored(entry, partitions):
            self._table.assume(name, widened)
        else:
            self._finisher.write_finished(name, replace(widened, decision=None, reserved=()))

    def _commit(self, name: str, entry: Entry, offsets: GroupOffsets | None) -> None:
        if offsets:
            try:
                self._offsets.check(name, offsets)
            except (PartitionsLost, Fenced) as error:
                self._decide(name, entry, f"{error} Poll again.")
                return
            self._check_room(name, len(offsets.commits))
        self._decide(name, entry, None, offsets if offsets and offsets.commits else None)

    def _decide(
        self,
        name: str,
        entry: Entry,
        cause: str | None,
        offsets: GroupOffsets | None = None,
        id_space: int | None = None,
    ) -> None:
        """Abort the transaction for a `cause`, or else commit it, and draw the next ticket."""
        if entry.partitions or offsets:
            self._finisher.require_finished(name)
        ticket = rules.next_ticket(entry.ticket, self._table.draw_number(), self._random, id_space)
        ended = rules.ended(entry, ticket, self._wall_clock_ms(), cause, offsets)
        self._deadlines.pop(name, None)
        if ended.decision is None or ended.decision is entry.decision:
            self._table.write(name, ended)
        else:
            self._finisher.write_finished(name, ended)
            self._finisher.take_on(name, ended.decision)

    def _check_room(self, name: str, added: int) -> None:
        table = self._table
        count = len(table.unfinished) + (name not in table.unfinished)
        if count > limits.MAX_OPEN_TRANSACTIONS or table.enrolments + added > limits.MAX_ENROLMENTS:
            raise Busy("The cluster has too many unfinished transactions. See `mq txn list`.")
