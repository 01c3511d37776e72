"""All transactions for one term: takes requests and ticks, and ties the core to its journal."""

import heapq
import math
from collections.abc import Callable, Collection
from functools import partial
from itertools import islice
from random import Random
from typing import Literal

import msgspec

from mq.cluster.access import Sees, sees_all
from mq.cluster.view import View
from mq.coordinator.effects import Reply, Turn
from mq.coordinator.groups.checks import check_commits
from mq.coordinator.groups.transactional import TransactionalOffsets
from mq.coordinator.internal import TRANSACTIONS
from mq.coordinator.journal import Courier, Gate
from mq.coordinator.transactions.finisher import Finisher
from mq.coordinator.transactions.leaders import Enrolments, Markers
from mq.coordinator.transactions.producers import Producers
from mq.coordinator.transactions.records import Entry
from mq.coordinator.transactions.strays import Strays
from mq.coordinator.transactions.table import Table
from mq.protocol import transactions as limits
from mq.protocol.errors import Error, InvalidConfig, MessageTooLarge
from mq.protocol.groups import check_name
from mq.protocol.metadata import Change, PartitionId
from mq.protocol.transactions import (
    AbortTransaction,
    Ended,
    EndTransaction,
    Enrolled,
    EnrolPartitions,
    InitProducer,
    ListTransactions,
    TransactionDescription,
    TransactionRequest,
)

REVIEW_INTERVAL = 0.05
CLEANUP_INTERVAL = 60.0


class Transactions:
    """Call `end` after each event, before that of the groups, and `tick` at `due`."""

    def __init__(
        self,
        turn: Turn,
        view: View,
        courier: Courier,
        offsets: TransactionalOffsets,
        random: Random,
        wall_clock_ms: Callable[[], int],
        want_topic: Callable[[str], None],
    ) -> None:
        self._turn = turn
        self._view = view
        self._wall_clock_ms = wall_clock_ms
        self._want_topic = want_topic
        self._table = table = Table(turn, view, courier, random, wall_clock_ms)
        self._gate = Gate(turn, table.journal)
        self._enrolments = Enrolments(view, courier)
        self._markers = Markers(turn, view, courier, wall_clock_ms)
        self._finisher = finisher = Finisher(turn, table, self._markers, offsets)
        self._producers = Producers(turn, view, table, finisher, offsets, random, wall_clock_ms)
        self._strays = Strays(turn, view, courier, table, finisher, self._markers)
        self._announcing: dict[Callable[[], None], object] = {}
        """The callers whose enrolments are on their way to leaders."""

        self._open = False
        self._review_at = self._cleanup_at = -math.inf

    @property
    def due(self) -> float:
        due = min(self._table.journal.due, self._gate.due)
        if not self._open:
            return due
        review_at = self._review_at if self._table.unfinished else self._cleanup_at
        return min(due, self._markers.due, self._strays.due, review_at)

    def request(self, caller: object, request: TransactionRequest, sees: Sees = sees_all) -> None:
        try:
            _check(request)
        except Error as error:
            self._turn.emit(Reply(caller, error))
            return
        if not self._table.journal.exists:
            if isinstance(request, ListTransactions):
                self._turn.emit(Reply(caller, ()))
                return
            self._want_topic(TRANSACTIONS)
        self._gate.admit(caller, partial(self._serve, caller, request, sees))

    def follow(self, change: Change) -> None:
        """Act on a change that the view has taken in."""
        if self._open:
            self._strays.check(partition.id for partition in change.partitions)

    def tick(self) -> None:
        now = self._turn.now
        self._gate.tick()
        if self._open and now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            self._finisher.review()
            self._producers.abort_overdue()
        if self._open and now >= self._cleanup_at:
            is_clean = not self._gate.congested and self._producers.erase_idle()
            self._cleanup_at = now + (CLEANUP_INTERVAL if is_clean else REVIEW_INTERVAL)

    def end(self) -> None:
        journal = self._table.journal
        if journal.failure:
            self.close(journal.failure)
            return
        if journal.loaded and not self._open:
            self._open = True
            self._producers.resume()
            self._strays.check(self._view.partitions)
        self._table.release()
        self._gate.release()
        self._strays.advance()
        self._markers.advance()
        journal.advance()

    def close(self, error: Error) -> None:
        """Answer everyone who waits."""
        self._open = False
        self._gate.fail_all(error)
        self._finisher.fail_all(error)
        while self._announcing:
            self._turn.emit(Reply(self._announcing.popitem()[1], error))

    def _serve(self, caller: object, request: TransactionRequest, sees: Sees) -> None:
        gate, producers = self._gate, self._producers
        try:
            match request:
                case EnrolPartitions():
                    self._enrol(caller, request)
                case EndTransaction(claim):
                    self._tell(caller, claim.transactional_id, claim.number, producers.end(request))
                case AbortTransaction(name, number):
                    self._tell(caller, name, number, producers.abort(request))
                case InitProducer():
                    gate.reply(caller, producers.init(request))
                case ListTransactions(wanted):
                    gate.reply(caller, self._list(wanted, sees))
        except Error as error:
            gate.reply(caller, error)

    def _enrol(self, caller: object, request: EnrolPartitions) -> None:
        """Leaders hear of it only once it is durable: until then no marker is sure to follow."""
        ticket, partitions = self._producers.enrol(request)

        def announce() -> None:
            self._announcing[announce] = caller
            self._enrolments.announce(ticket, partitions, answer)

        def answer(enrolled: set[PartitionId]) -> None:
            if self._announcing.pop(announce, None) is not None:
                missed = tuple(each for each in request.partitions if each not in enrolled)
                self._turn.emit(Reply(caller, Enrolled(missed)))

        self._gate.then(caller, announce)

    def _tell(self, caller: object, name: str, number: int, ended: Ended) -> None:
        self._gate.then(caller, partial(self._finisher.answer, caller, name, number, ended))

    def _list(self, wanted: str | None, sees: Sees) -> tuple[TransactionDescription, ...]:
        found = []
        for name, entry in self._table.unfinished.items():
            if wanted not in (None, name) or not sees("transactional-id", name):
                continue
            if entry.decision and self._finisher.unmarked(name) is not None:
                found.append((entry.decision.opened_ms, name))
            elif entry.partitions:
                found.append((entry.since_ms, name))
        return tuple(
            self._describe(name, self._table.entries[name], opened_ms)
            for opened_ms, name in heapq.nsmallest(limits.MAX_LISTED, found)
        )

    def _describe(self, name: str, entry: Entry, opened_ms: int) -> TransactionDescription:
        state: Literal["open", "committing", "aborting"] = "open"
        partitions: Collection[PartitionId] = entry.partitions
        ticket, unmarked = entry.ticket, self._finisher.unmarked(name)
        if (decision := entry.decision) and unmarked is not None:
            state = "committing" if decision.commit else "aborting"
            ticket, partitions = decision.ticket, unmarked
        topics = self._view.topics
        existing = [each for each in partitions if each.topic_id in topics]
        named = ((topics[each.topic_id].name, each.number) for each in existing)
        return TransactionDescription(
            name,
            ticket.number,
            state,
            max(self._wall_clock_ms() - opened_ms, 0) / 1000,
            entry.timeout_ms / 1000,
            len(existing),
            tuple(sorted(islice(named, limits.MAX_LISTED_PARTITIONS))),
        )


def _check(request: TransactionRequest) -> None:
    """Refuse what is wrong whatever the state."""
    if isinstance(request, InitProducer):
        check_name(request.transactional_id, "transactional_id")
        low_ms, high_ms = limits.TRANSACTION_TIMEOUT_MS
        if not low_ms <= request.timeout_ms <= high_ms:
            raise InvalidConfig(
                f"transaction_timeout must be {low_ms / 1000:g} to {high_ms / 1000:g} seconds."
            )
    elif isinstance(request, EndTransaction) and request.offsets:
        check_commits(request.offsets.commits)
        if len(msgspec.json.encode(request.offsets)) > limits.MAX_OFFSETS_BYTES:
            raise MessageTooLarge(
                f"The offsets of a transaction take {limits.MAX_OFFSETS_BYTES:,} bytes at most. "
                "Share the partitions among more consumers."
            )
