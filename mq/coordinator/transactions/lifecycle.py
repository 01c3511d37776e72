"""The steps in the life of a transactional id, whichever kind of producer owns it."""

from collections.abc import Callable, Iterable
from itertools import islice
from logging import INFO, WARNING
from random import Random

from msgspec.structs import replace

from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.groups.transactional import TransactionalOffsets
from mq.coordinator.transactions import rules
from mq.coordinator.transactions.completion import TransactionCompleter
from mq.coordinator.transactions.records import TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol import transactions as limits
from mq.protocol.errors import Busy, InvalidConfig, InvalidRequest, MessageTooLarge
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import TransactionTicket
from mq.protocol.view import View

EXPIRED = "Its transactional_id had been idle for so long that the cluster forgot it."
GIVEN_UP = "Its producer gave it up."
_ENDS_PER_REVIEW = 500


class TransactionLifecycle:
    def __init__(
        self,
        turn: Turn,
        view: View,
        table: TransactionTable,
        completer: TransactionCompleter,
        offsets: TransactionalOffsets,
        random: Random,
        wall_clock_ms: Callable[[], int],
    ) -> None:
        self._turn = turn
        self._view = view
        self._table = table
        self._completer = completer
        self._offsets = offsets
        self._random = random
        self._wall_clock_ms = wall_clock_ms
        self._deadlines: dict[str, float] = {}
        """Of the open transactions."""

    def resume(self) -> None:
        """Take on what the replay has found unfinished."""
        for name, entry in self._table.unfinished.items():
            if entry.decision:
                self._completer.complete(name, entry.decision)
            if entry.is_open:
                age_ms = max(self._wall_clock_ms() - entry.since_ms, 0)
                self._deadlines[name] = self._turn.now + (entry.timeout_ms - age_ms) / 1000
                self._offsets.hold(name, entry.offsets)
        self._offsets.all_are_held()

    def take(
        self, name: str, owner: str, timeout_ms: int, id_space: int | None, *, is_classic: bool
    ) -> None:
        """Give an id to a new owner. The last is fenced, and its open transaction aborted."""
        table = self._table
        if old := table.entries.get(name):
            entry = replace(
                old,
                owner=owner,
                timeout_ms=timeout_ms,
                former_commit=old.last_commit,
                is_classic=is_classic,
            )
            ticket = rules.next_ticket(old.ticket, table.draw_number(), self._random, id_space)
            self._end(name, entry, ticket, "Another producer took over its transactional_id.")
            if old.is_open:
                self._turn.emit(
                    LogLine(INFO, f"A new producer aborted the transaction of {name!r}")
                )
            return
        if len(table.entries) >= limits.MAX_TRANSACTIONAL_IDS:
            raise InvalidConfig(
                f"The cluster has its limit of {limits.MAX_TRANSACTIONAL_IDS:,} transactional "
                "ids. Give a worker the same id each time it starts; idle ones expire in 7 days."
            )
        # What became of the tickets before this number is forgotten, if the id had any.
        horizon, now_ms = table.draw_number(), self._wall_clock_ms()
        ticket = rules.next_ticket(None, table.draw_number(), self._random, id_space)
        entry = TransactionMetadata(
            owner, timeout_ms, ticket, now_ms, horizon, horizon, is_classic=is_classic
        )
        table.write(name, entry)

    def add_partitions(
        self, name: str, entry: TransactionMetadata, wanted: Iterable[PartitionId]
    ) -> list[PartitionId]:
        """Store the partitions that exist as part of the transaction, and return those."""
        self._completer.require_finished(name)
        existing = [each for each in wanted if each in self._view.partitions]
        if any(self._view.topics[each.topic_id].internal for each in existing):
            raise InvalidRequest("You can read an internal topic but not write it.")
        partitions = tuple(dict.fromkeys((*entry.partitions, *existing)))
        if len(partitions) > limits.MAX_TRANSACTION_PARTITIONS:
            raise MessageTooLarge(
                f"A transaction writes to {limits.MAX_TRANSACTION_PARTITIONS:,} partitions at "
                "most. Commit more often."
            )
        if added := len(partitions) - len(entry.partitions):
            self.check_room(name, added)
            widened = replace(self._opened(name, entry), partitions=partitions)
            if rules.is_stored(entry, partitions):
                self._table.assume(name, widened)
            else:
                self._completer.write_finished(name, replace(widened, decision=None, reserved=()))
        return existing

    def stage(
        self, name: str, entry: TransactionMetadata, offsets: tuple[PendingOffsets, ...]
    ) -> None:
        """Store and hold offsets that cover all those which the transaction has had so far."""
        self._completer.require_finished(name)
        self.check_room(name, rules.count(offsets) - rules.count(entry.offsets))
        staged = replace(self._opened(name, entry), offsets=offsets, decision=None)
        self._completer.write_finished(name, staged)
        self._offsets.hold(name, offsets)

    def decide(
        self, name: str, entry: TransactionMetadata, cause: str | None, *, keep_epoch: bool = False
    ) -> None:
        """Abort the transaction for a `cause`, or else commit it. The owner keeps the id."""
        number = self._table.draw_number()
        ticket = rules.next_round(entry.ticket, number) if keep_epoch else None
        self._end(
            name, entry, ticket or rules.next_ticket(entry.ticket, number, self._random), cause
        )

    def end_epoch(self, producer_id: int, epoch: int, cause: str) -> None:
        """Unless it is over already, so that a marker may carry the next."""
        for name, entry in self._table.entries.items():
            if (entry.ticket.producer_id, entry.ticket.epoch) == (producer_id, epoch):
                if not entry.is_classic:
                    return
                if not entry.cause and not entry.is_open:
                    entry = replace(entry, after_commit=entry.ticket)
                self.decide(name, entry, cause)
                return

    def abort_overdue(self) -> None:
        overdue = (
            name
            for name, deadline in self._deadlines.items()
            if deadline <= self._turn.now and self._completer.unmarked(name) is None
        )
        for name in list(islice(overdue, _ENDS_PER_REVIEW)):
            entry = self._table.entries[name]
            limit = f"its transaction_timeout of {entry.timeout_ms / 1000:g} s"
            self._turn.emit(LogLine(WARNING, f"Aborted the transaction of {name!r} after {limit}"))
            self.decide(name, entry, f"It took longer than {limit}: commit sooner, or raise that.")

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

    def check_room(self, name: str, added: int) -> None:
        table = self._table
        count = len(table.unfinished) + (name not in table.unfinished)
        if count > limits.MAX_OPEN_TRANSACTIONS or table.size + added > limits.MAX_ADDED_PARTITIONS:
            raise Busy("The cluster has too many unfinished transactions. See `mq txn list`.")

    def _opened(self, name: str, entry: TransactionMetadata) -> TransactionMetadata:
        if entry.is_open:
            return entry
        self._deadlines[name] = self._turn.now + entry.timeout_ms / 1000
        # A successor aborts a reservation that stays unused, which would fence a classic producer.
        is_hot = entry.decision is not None and not entry.is_classic
        return replace(entry, since_ms=self._wall_clock_ms(), is_hot=is_hot)

    def _end(
        self, name: str, entry: TransactionMetadata, ticket: TransactionTicket, cause: str | None
    ) -> None:
        if entry.is_open:
            self._completer.require_finished(name)
        stored = self._table.entries[name]
        ended = rules.ended(entry, ticket, self._wall_clock_ms(), cause)
        if entry.is_classic and entry.owner == stored.owner and not ticket.round:
            ended = replace(ended, former=rules.identity_of(entry.ticket))
        self._deadlines.pop(name, None)
        if ended.decision is None or ended.decision is entry.decision:
            self._table.write(name, ended)
        else:
            self._completer.write_finished(name, ended)
            self._completer.complete(name, ended.decision)
        if cause and entry.offsets:
            self._completer.release(entry.offsets)
