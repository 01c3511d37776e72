"""All transactions for one term: takes requests and ticks, and ties the core to its journal."""

import math
from collections.abc import Callable, Collection
from functools import partial
from random import Random

import msgspec

from mq.auth.authorizer import Sees, sees_all
from mq.coordinator.effects import Reply, Turn
from mq.coordinator.groups.transactional import TransactionalOffsets
from mq.coordinator.groups.validation import check_commits
from mq.coordinator.internal_topics import Gate, LeaderRequests
from mq.coordinator.internal_topics.creation import OFFSETS, TRANSACTIONS
from mq.coordinator.transactions.classic import ClassicProducers
from mq.coordinator.transactions.completion import TransactionCompleter
from mq.coordinator.transactions.connections import ConnectionFencing
from mq.coordinator.transactions.hanging import HangingTransactions
from mq.coordinator.transactions.lifecycle import Lifecycle
from mq.coordinator.transactions.listing import Listing
from mq.coordinator.transactions.markers import AddPartitionsSender, MarkerSender
from mq.coordinator.transactions.producers import NativeProducers
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol import transactions as limits
from mq.protocol.classic_transactions import (
    AddGroupToTransaction,
    AddPartitionsAgain,
    AddPartitionsClassic,
    ClassicTransactionRequest,
    InitClassic,
    StageOffsets,
)
from mq.protocol.control import Done
from mq.protocol.errors import Error, InvalidConfig, MessageTooLarge
from mq.protocol.groups import Commit, check_name
from mq.protocol.metadata import MetadataDelta, PartitionId
from mq.protocol.transactions import (
    AbortTransaction,
    AddPartitionsToTransaction,
    Ended,
    EndTransaction,
    InitProducer,
    ListTransactions,
    PartitionsAdded,
    TransactionRequest,
    TransactionTicket,
)
from mq.protocol.view import View

REVIEW_INTERVAL = 0.05
CLEANUP_INTERVAL = 60.0

TransactionalRequest = TransactionRequest | ClassicTransactionRequest


class TransactionCoordinator:
    """Call `end` after each event, before that of the groups, and `tick` at `due`."""

    def __init__(
        self,
        turn: Turn,
        view: View,
        courier: LeaderRequests,
        offsets: TransactionalOffsets,
        random: Random,
        wall_clock_ms: Callable[[], int],
        want_topic: Callable[[str], None],
    ) -> None:
        self._turn = turn
        self._view = view
        self._want_topic = want_topic
        self._table = table = TransactionTable(turn, view, courier, random, wall_clock_ms)
        self._gate = Gate(turn, table.journal)
        self._enrolments = AddPartitionsSender(view, courier)
        self._markers = MarkerSender(turn, view, courier, wall_clock_ms)
        self._finisher = finisher = TransactionCompleter(turn, table, self._markers, offsets)
        self._lifecycle = Lifecycle(turn, view, table, finisher, offsets, random, wall_clock_ms)
        self._producers = NativeProducers(turn, view, table, self._lifecycle, offsets)
        self._connections = ConnectionFencing(turn, table)
        self._classic = ClassicProducers(view, table, self._lifecycle, offsets, self._connections)
        self._listing = Listing(view, table, finisher, wall_clock_ms)
        self._strays = HangingTransactions(
            turn, view, courier, table, finisher, self._markers, self._lifecycle
        )
        self._announcing: dict[Callable[[], None], object] = {}
        """The callers whose enrolments are on their way to leaders."""

        self._open = False
        self._review_at = self._cleanup_at = -math.inf

    @property
    def refusal(self) -> Error | None:
        return self._gate.refusal

    @property
    def due(self) -> float:
        due = min(self._table.journal.due, self._gate.due)
        if not self._open:
            return due
        review_at = self._review_at if self._table.unfinished else self._cleanup_at
        return min(due, self._markers.due, self._strays.due, review_at)

    def request(self, caller: object, request: TransactionalRequest, sees: Sees = sees_all) -> None:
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
        if (
            isinstance(request, AddGroupToTransaction | StageOffsets)
            and OFFSETS not in self._view.topic_ids
        ):
            self._want_topic(OFFSETS)
        if isinstance(request, ClassicTransactionRequest):
            self._gate.admit(caller, partial(self._serve_classic, caller, request))
        else:
            self._gate.admit(caller, partial(self._serve, caller, request, sees))

    def follow(self, change: MetadataDelta) -> None:
        """Act on a change that the view has taken in."""
        if self._open:
            self._strays.check(partition.id for partition in change.partitions)

    def tick(self) -> None:
        now = self._turn.now
        self._gate.tick()
        if self._open and now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            self._finisher.review()
            self._lifecycle.abort_overdue()
        if self._open and now >= self._cleanup_at:
            is_clean = not self._gate.congested and self._lifecycle.erase_idle()
            self._cleanup_at = now + (CLEANUP_INTERVAL if is_clean else REVIEW_INTERVAL)

    def end(self) -> None:
        journal = self._table.journal
        if journal.failure:
            self.close(journal.failure)
            return
        if journal.loaded and not self._open:
            self._open = True
            self._connections.take_over()
            self._lifecycle.resume()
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
                case AddPartitionsToTransaction():
                    self._announce(caller, request.partitions, *producers.enrol(request))
                case EndTransaction(claim):
                    self._tell(caller, claim.transactional_id, claim.number, producers.end(request))
                case AbortTransaction(name, number):
                    self._tell(caller, name, number, producers.abort(request))
                case InitProducer():
                    gate.reply(caller, producers.init(request))
                case ListTransactions(wanted):
                    gate.reply(caller, self._listing.unfinished(wanted, sees))
        except Error as error:
            gate.reply(caller, error)

    def _serve_classic(self, caller: object, request: ClassicTransactionRequest) -> None:
        """No number in these shows that another coordinator has taken over. Only a write can."""
        journal = self._table.journal
        appended = journal.appended
        try:
            respond = self._decide_classic(caller, request)
        except Error as error:
            if error.retriable:
                self._gate.reply(caller, error)
                return
            respond = partial(self._gate.reply, caller, error)
        if journal.appended == appended:
            journal.append_barrier()
        respond()

    def _decide_classic(
        self, caller: object, request: ClassicTransactionRequest
    ) -> Callable[[], None]:
        classic, name = self._classic, request.transactional_id
        if isinstance(request, AddPartitionsClassic | AddPartitionsAgain):
            ticket = classic.enrol(request)
            return partial(self._announce, caller, request.partitions, ticket, request.partitions)
        if isinstance(request, AddGroupToTransaction | StageOffsets):
            if isinstance(request, AddGroupToTransaction):
                classic.enrol_group(request)
            else:
                classic.stage(request)
            return partial(self._gate.reply, caller, Done())
        ended = classic.init(request) if isinstance(request, InitClassic) else classic.end(request)
        decision = self._table.entries[name].decision
        return partial(self._tell, caller, name, decision.ticket.number if decision else 0, ended)

    def _announce(
        self,
        caller: object,
        wanted: Collection[PartitionId],
        ticket: TransactionTicket,
        partitions: Collection[PartitionId],
    ) -> None:
        """Leaders hear of it only once it is durable: until then no marker is sure to follow."""

        def announce() -> None:
            self._announcing[announce] = caller
            self._enrolments.announce(ticket, partitions, answer)

        def answer(enrolled: set[PartitionId]) -> None:
            if self._announcing.pop(announce, None) is not None:
                missed = tuple(each for each in wanted if each not in enrolled)
                self._turn.emit(Reply(caller, PartitionsAdded(missed)))

        self._gate.then(caller, announce)

    def _tell(self, caller: object, name: str, number: int, ended: Ended) -> None:
        self._gate.then(caller, partial(self._finisher.answer, caller, name, number, ended))


def _check(request: TransactionalRequest) -> None:
    """Refuse what is wrong whatever the state."""
    if isinstance(request, InitProducer | InitClassic):
        check_name(request.transactional_id, "transactional_id")
        low_ms, high_ms = limits.TRANSACTION_TIMEOUT_MS
        if not low_ms <= request.timeout_ms <= high_ms:
            raise InvalidConfig(
                f"transaction_timeout must be {low_ms / 1000:g} to {high_ms / 1000:g} seconds."
            )
    elif isinstance(request, AddGroupToTransaction):
        check_name(request.group, "group")
    elif isinstance(request, StageOffsets):
        check_commits(tuple(Commit(place, 0, bookmark) for place, bookmark in request.offsets))
    elif isinstance(request, EndTransaction) and request.offsets:
        check_commits(request.offsets.commits)
        if len(msgspec.json.encode(request.offsets)) > limits.MAX_OFFSETS_BYTES:
            raise MessageTooLarge(
                f"The offsets of a transaction take {limits.MAX_OFFSETS_BYTES:,} bytes at most. "
                "Share the partitions among more consumers."
            )
