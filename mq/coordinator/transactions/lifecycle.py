"""The life of a transactional id, whichever kind of producer owns it.

    State        Event                               Next state                 Method
    (no entry)   A producer takes the id             EMPTY                      take
    EMPTY, OPEN  Partitions or offsets are added     OPEN                       add_partitions,
                                                                                stage
    OPEN         The producer commits                COMMITTING                 decide
    OPEN         The producer or an operator aborts  ABORTING                   decide
    OPEN         The timeout passes                  ABORTING                   abort_overdue
    OPEN         Another producer takes the id       ABORTING                   take
    COMMITTING,  All markers and offsets are         EMPTY                      (completion.py)
    ABORTING     durable
    EMPTY        The id has been idle for 7 days     (no entry)                 erase_idle

`state_of` reads the state off the id's record and the completion's progress. A transaction that
leaves nothing to write goes straight to EMPTY. While one is COMMITTING or ABORTING, requests for
the next get `Busy`. If a commit reserved partitions for the next transaction, a new coordinator
finds that one OPEN once the commit is complete.

Each end draws the next *ticket*: the number, producer id and epoch that are good for one
transaction. So a late request or write cannot reach the next transaction (KIP-890).
"""

import heapq
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from itertools import islice
from logging import INFO, WARNING
from random import Random

from msgspec.structs import replace

from mq.auth.authorizer import Sees
from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.groups.offsets import TransactionalOffsets
from mq.coordinator.groups.pending import PendingOffsets
from mq.coordinator.transactions.completion import TransactionCompleter
from mq.coordinator.transactions.records import Decision, TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable, count_offsets
from mq.protocol import transactions as limits
from mq.protocol.classic_transactions import ProducerIdAndEpoch
from mq.protocol.errors import Busy, Fenced, InvalidConfig, InvalidRequest, MessageTooLarge
from mq.protocol.limits import MAX_TRANSACTION_EPOCH, MAX_TRANSACTION_ROUND
from mq.protocol.metadata import PartitionId
from mq.protocol.principals import draw_producer_id, id_space_of
from mq.protocol.transactions import (
    InitProducer,
    TransactionDescription,
    TransactionRef,
    TransactionResult,
    TransactionTicket,
)
from mq.protocol.view import View

EXPIRED = "Its transactional_id had been idle for so long that the cluster forgot it."
GIVEN_UP = "Its producer gave it up."
_ENDS_PER_REVIEW = 500

_MAX_RESERVED = 1000
"""With the most partitions and offsets of a decision, so many still fit one record."""


class TransactionState(Enum):
    EMPTY = "empty"
    OPEN = "open"
    COMMITTING = "committing"
    ABORTING = "aborting"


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

    def state_of(self, name: str) -> TransactionState:
        entry = self._table.entries[name]
        if entry.decision and self._completer.unmarked(name) is not None:
            commit = entry.decision.commit
            return TransactionState.COMMITTING if commit else TransactionState.ABORTING
        return TransactionState.OPEN if entry.is_open else TransactionState.EMPTY

    def resume(self) -> None:
        """Take up the transactions that the replay has found unfinished."""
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
            ticket = next_ticket(old.ticket, table.log.draw_number(), self._random, id_space)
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
        horizon, now_ms = table.log.draw_number(), self._wall_clock_ms()
        ticket = next_ticket(None, table.log.draw_number(), self._random, id_space)
        entry = TransactionMetadata(
            owner, timeout_ms, ticket, now_ms, horizon, horizon, is_classic=is_classic
        )
        table.write(name, entry)

    def add_partitions(
        self, name: str, entry: TransactionMetadata, wanted: Iterable[PartitionId]
    ) -> list[PartitionId]:
        """Store the partitions that exist as part of the transaction, and return those."""
        self._completer.require_complete(name)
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
            if is_stored(entry, partitions):
                self._table.apply(name, widened)
            else:
                self._completer.write_completed(name, replace(widened, decision=None, reserved=()))
        return existing

    def stage(
        self, name: str, entry: TransactionMetadata, offsets: tuple[PendingOffsets, ...]
    ) -> None:
        """Store and hold offsets that cover all those which the transaction has had so far."""
        self._completer.require_complete(name)
        self.check_room(name, count_offsets(offsets) - count_offsets(entry.offsets))
        staged = replace(self._opened(name, entry), offsets=offsets, decision=None)
        self._completer.write_completed(name, staged)
        self._offsets.hold(name, offsets)

    def decide(
        self, name: str, entry: TransactionMetadata, cause: str | None, *, keep_epoch: bool = False
    ) -> None:
        """Abort the transaction for a `cause`, or else commit it. The owner keeps the id."""
        number = self._table.log.draw_number()
        ticket = next_round(entry.ticket, number) if keep_epoch else None
        self._end(name, entry, ticket or next_ticket(entry.ticket, number, self._random), cause)

    def end_epoch(self, producer_id: int, epoch: int, cause: str) -> None:
        """End a Kafka producer's epoch if it is still live, so that a marker may carry the next."""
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
            if deadline <= self._turn.now and self.state_of(name) is TransactionState.OPEN
        )
        for name in list(islice(overdue, _ENDS_PER_REVIEW)):
            entry = self._table.entries[name]
            limit = f"its transaction_timeout of {entry.timeout_ms / 1000:g} s"
            self._turn.emit(LogLine(WARNING, f"Aborted the transaction of {name!r} after {limit}"))
            self.decide(name, entry, f"It took longer than {limit}: commit sooner, or raise that.")

    def erase_idle(self) -> bool:
        """Forget some ids that have long been idle, and return whether none is left."""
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

    def describe_unfinished(
        self, wanted: str | None, sees: Sees
    ) -> tuple[TransactionDescription, ...]:
        """What `mq txn list` shows, the oldest first."""
        found = []
        for name, entry in self._table.unfinished.items():
            if wanted not in (None, name) or not sees("transactional-id", name):
                continue
            if (state := self.state_of(name)) is TransactionState.OPEN:
                found.append((entry.since_ms, name))
            elif entry.decision and state is not TransactionState.EMPTY:
                found.append((entry.decision.opened_ms, name))
        oldest = heapq.nsmallest(limits.MAX_LISTED, found)
        return tuple(self._describe(name, opened_ms) for opened_ms, name in oldest)

    def _describe(self, name: str, opened_ms: int) -> TransactionDescription:
        entry, state = self._table.entries[name], self.state_of(name)
        assert state is not TransactionState.EMPTY
        partitions: Collection[PartitionId] = entry.partitions
        ticket = entry.ticket
        if entry.decision and (unmarked := self._completer.unmarked(name)) is not None:
            ticket, partitions = entry.decision.ticket, unmarked
        topics = self._view.topics
        existing = [each for each in partitions if each.topic_id in topics]
        named = ((topics[each.topic_id].name, each.number) for each in existing)
        return TransactionDescription(
            name,
            ticket.number,
            state.value,
            max(self._wall_clock_ms() - opened_ms, 0) / 1000,
            entry.timeout_ms / 1000,
            len(existing),
            tuple(sorted(islice(named, limits.MAX_LISTED_PARTITIONS))),
        )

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
            self._completer.require_complete(name)
        stored = self._table.entries[name]
        ended = after_end(entry, ticket, self._wall_clock_ms(), cause)
        if entry.is_classic and entry.owner == stored.owner and not ticket.round:
            ended = replace(ended, former=identity_of(entry.ticket))
        self._deadlines.pop(name, None)
        if ended.decision is None or ended.decision is entry.decision:
            self._table.write(name, ended)
        else:
            self._completer.write_completed(name, ended)
            self._completer.complete(name, ended.decision)
        if cause and entry.offsets:
            self._completer.release(entry.offsets)


# The rules, as pure functions.


def is_current(entry: TransactionMetadata, number: int) -> bool:
    """A request for any other ticket is late, and must leave the present transaction alone."""
    return number == entry.ticket.number


def may_take_over(entry: TransactionMetadata, request: InitProducer) -> bool:
    """Only from the owner that the producer has seen, so not by a request that was long delayed."""
    return request.replaces == entry.owner


def is_stored(entry: TransactionMetadata, partitions: tuple[PartitionId, ...]) -> bool:
    """Whether any successor would give these partitions a marker, as it must once leaders know."""
    return {*entry.partitions, *entry.reserved}.issuperset(partitions)


def next_ticket(
    last: TransactionTicket | None, number: int, random: Random, id_space: int | None = None
) -> TransactionTicket:
    """In the id space of the last, unless a new owner brings its own."""
    if last is None or id_space not in (None, id_space_of(last.producer_id)):
        return TransactionTicket(number, draw_producer_id(id_space, random), 0)
    if last.epoch >= MAX_TRANSACTION_EPOCH:
        return TransactionTicket(number, draw_producer_id(id_space_of(last.producer_id), random), 0)
    return TransactionTicket(number, last.producer_id, last.epoch + 1)


def next_round(last: TransactionTicket, number: int) -> TransactionTicket | None:
    """Under the same epoch, unless that has run out of rounds."""
    if last.round >= MAX_TRANSACTION_ROUND:
        return None
    return replace(last, number=number, round=last.round + 1)


def identity_of(ticket: TransactionTicket) -> ProducerIdAndEpoch:
    return ProducerIdAndEpoch(ticket.producer_id, ticket.epoch)


def after_end(
    entry: TransactionMetadata, ticket: TransactionTicket, now_ms: int, cause: str | None
) -> TransactionMetadata:
    """The entry once its transaction is aborted for a `cause`, or else committed."""
    decision = entry.decision
    reserves = entry.is_hot and cause is None and len(entry.partitions) <= _MAX_RESERVED
    offsets = tuple(each for each in entry.offsets if each.commits and cause is None)
    if entry.partitions or offsets:
        opened_ms = entry.since_ms if entry.partitions else now_ms
        commit, keeps_epoch = cause is None, ticket.round > 0
        decision = Decision(entry.ticket, commit, opened_ms, entry.partitions, offsets, keeps_epoch)
    return replace(
        entry,
        ticket=ticket,
        since_ms=now_ms,
        last_commit=entry.ticket.number if cause is None else entry.last_commit,
        partitions=(),
        offsets=(),
        reserved=entry.partitions if reserves else (),
        is_hot=False,
        decision=decision,
        cause=cause or "",
        former=None,
    )


def outcome(number: int, last_commit: int) -> TransactionResult:
    """Of a transaction that has ended."""
    if number == last_commit:
        return "committed"
    return "aborted" if number > last_commit else "unknown"


def fenced(entry: TransactionMetadata, claim: TransactionRef) -> Fenced:
    return Fenced(
        f"Another producer has taken over the transactional_id {claim.transactional_id!r}. Close "
        "this one, and give each running producer an id of its own.",
        maybe_written=outcome(claim.number, entry.former_commit) != "aborted",
    )
