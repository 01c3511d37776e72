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
from mq.coordinator.transactions.lifecycle import TransactionLifecycle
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
        leaders: LeaderRequests,
        offsets: TransactionalOffsets,
        random: Random,
        wall_clock_ms: Callable[[], int],
        want_topic: Callable[[str], None],
    ) -> None:
        self._turn = turn
        self._view = view
        self._want_topic = want_topic
        self._table = table = TransactionTable(turn, view, leaders, random, wall_clock_ms)
        self._gate = Gate(turn, table.log)
        self._add_partitions = AddPartitionsSender(view, leaders)
        self._markers = MarkerSender(turn, view, leaders, wall_clock_ms)
        self._completer = completer = TransactionCompleter(turn, table, self._markers, offsets)
        self._lifecycle = TransactionLifecycle(
            turn, view, table, completer, offsets, random, wall_clock_ms
        )
        self._producers = NativeProducers(turn, view, table, self._lifecycle, offsets)
        self._connections = ConnectionFencing(turn, table)
        self._classic = ClassicProducers(view, table, self._lifecycle, offsets, self._connections)
        self._listing = Listing(view, table, completer, wall_clock_ms)
        self._hanging = HangingTransactions(
            turn, view, leaders, table, completer, self._markers, self._lifecycle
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
        due = min(self._table.log.due, self._gate.due)
        if not self._open:
            return due
        review_at = self._review_at if self._table.unfinished else self._cleanup_at
        return min(due, self._markers.due, self._hanging.due, review_at)

    def request(self, caller: object, request: TransactionalRequest, sees: Sees = sees_all) -> None:
        try:
            _check(request)
        except Error as error:
            self._turn.emit(Reply(caller, error))
            return
        if not self._table.log.exists:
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
            self._hanging.check(partition.id for partition in change.partitions)

    def tick(self) -> None:
        now = self._turn.now
        self._gate.tick()
        if self._open and now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            self._completer.review()
            self._lifecycle.abort_overdue()
        if self._open and now >= self._cleanup_at:
            is_clean = not self._gate.congested and self._lifecycle.erase_idle()
            self._cleanup_at = now + (CLEANUP_INTERVAL if is_clean else REVIEW_INTERVAL)

    def end(self) -> None:
        log = self._table.log
        if log.failure:
            self.close(log.failure)
            return
        if log.loaded and not self._open:
            self._open = True
            self._connections.take_over()
            self._lifecycle.resume()
            self._hanging.check(self._view.partitions)
        self._table.release()
        self._gate.release()
        self._hanging.advance()
        self._markers.advance()
        log.advance()

    def close(self, error: Error) -> None:
        """Answer everyone who waits."""
        self._open = False
        self._gate.fail_all(error)
        self._completer.fail_all(error)
        while self._announcing:
            self._turn.emit(Reply(self._announcing.popitem()[1], error))

    def _serve(self, caller: object, request: TransactionRequest, sees: Sees) -> None:
        gate, producers = self._gate, self._producers
        try:
            match request:
                case AddPartitionsToTransaction():
                    self._announce(caller, request.partitions, *producers.add_partitions(request))
                case EndTransaction(claim):
                    self._reply_when_complete(
                        caller, claim.transactional_id, claim.number, producers.end(request)
                    )
                case AbortTransaction(name, number):
                    self._reply_when_complete(caller, name, number, producers.abort(request))
                case InitProducer():
                    gate.reply(caller, producers.init(request))
                case ListTransactions(wanted):
                    gate.reply(caller, self._listing.unfinished(wanted, sees))
        except Error as error:
            gate.reply(caller, error)

    def _serve_classic(self, caller: object, request: ClassicTransactionRequest) -> None:
        """No number in these shows that another coordinator has taken over. Only a write can."""
        log = self._table.log
        appended = log.appended
        try:
            respond = self._decide_classic(caller, request)
        except Error as error:
            if error.retriable:
                self._gate.reply(caller, error)
                return
            respond = partial(self._gate.reply, caller, error)
        if log.appended == appended:
            log.append_barrier()
        respond()

    def _decide_classic(
        self, caller: object, request: ClassicTransactionRequest
    ) -> Callable[[], None]:
        classic, name = self._classic, request.transactional_id
        if isinstance(request, AddPartitionsClassic | AddPartitionsAgain):
            ticket = classic.add_partitions(request)
            return partial(self._announce, caller, request.partitions, ticket, request.partitions)
        if isinstance(request, AddGroupToTransaction | StageOffsets):
            if isinstance(request, AddGroupToTransaction):
                classic.add_group(request)
            else:
                classic.stage(request)
            return partial(self._gate.reply, caller, Done())
        ended = classic.init(request) if isinstance(request, InitClassic) else classic.end(request)
        decision = self._table.entries[name].decision
        return partial(
            self._reply_when_complete,
            caller,
            name,
            decision.ticket.number if decision else 0,
            ended,
        )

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
            self._add_partitions.announce(ticket, partitions, reply)

        def reply(added: set[PartitionId]) -> None:
            if self._announcing.pop(announce, None) is not None:
                missed = tuple(each for each in wanted if each not in added)
                self._turn.emit(Reply(caller, PartitionsAdded(missed)))

        self._gate.then(caller, announce)

    def _reply_when_complete(self, caller: object, name: str, number: int, ended: Ended) -> None:
        self._gate.then(caller, partial(self._completer.reply, caller, name, number, ended))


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
        check_commits(tuple(Commit(place, 0, committed) for place, committed in request.offsets))
    elif isinstance(request, EndTransaction) and request.offsets:
        check_commits(request.offsets.commits)
        if len(msgspec.json.encode(request.offsets)) > limits.MAX_OFFSETS_BYTES:
            raise MessageTooLarge(
                f"The offsets of a transaction take {limits.MAX_OFFSETS_BYTES:,} bytes at most. "
                "Share the partitions among more consumers."
            )
