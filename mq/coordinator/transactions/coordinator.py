"""The transaction coordinator: dispatches each request, and runs the timers of transactions."""

import math
from collections.abc import Callable, Collection
from functools import partial
from random import Random

import msgspec

from mq.auth.authorizer import Sees, sees_all
from mq.coordinator.effects import Reply, Turn
from mq.coordinator.groups.offsets import TransactionalOffsets
from mq.coordinator.groups.validation import check_commits
from mq.coordinator.internal_topics.creation import OFFSETS, TRANSACTIONS
from mq.coordinator.internal_topics.service import InternalTopicService
from mq.coordinator.leader_requests import LeaderRequests
from mq.coordinator.transactions.add_partitions import AddPartitionsSender
from mq.coordinator.transactions.completion import MarkerSender, TransactionCompleter
from mq.coordinator.transactions.connections import ConnectionFencing
from mq.coordinator.transactions.hanging import HangingTransactions
from mq.coordinator.transactions.lifecycle import TransactionLifecycle
from mq.coordinator.transactions.producers import ProducerRequests
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol import transactions as limits
from mq.protocol.classic_transactions import (
    AddGroupToTransaction,
    AddPartitionsAgain,
    AddPartitionsClassic,
    ClassicTransactionRequest,
    EndClassic,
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
    TransactionRequest,
    TransactionTicket,
)
from mq.protocol.view import View

REVIEW_INTERVAL = 0.05
CLEANUP_INTERVAL = 60.0

TransactionalRequest = TransactionRequest | ClassicTransactionRequest


class TransactionCoordinator(InternalTopicService):
    """All transactions, for one term. Call its `end` before that of the group coordinator."""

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
        self._table = table = TransactionTable(turn, view, leaders, random, wall_clock_ms)
        super().__init__(turn, table.log)
        self._view = view
        self._want_topic = want_topic
        self._add_partitions = AddPartitionsSender(turn, view, leaders)
        self._markers = markers = MarkerSender(turn, view, leaders, wall_clock_ms)
        self._completer = completer = TransactionCompleter(turn, table, markers, offsets)
        self._lifecycle = lifecycle = TransactionLifecycle(
            turn, view, table, completer, offsets, random, wall_clock_ms
        )
        self._connections = ConnectionFencing(turn, table)
        self._producers = ProducerRequests(turn, view, table, lifecycle, offsets, self._connections)
        self._hanging = HangingTransactions(
            turn, view, leaders, table, completer, markers, lifecycle
        )
        self._review_at = self._cleanup_at = -math.inf

    def request(self, caller: object, request: TransactionalRequest, sees: Sees = sees_all) -> None:
        try:
            _check(request)
        except Error as error:
            self._turn.emit(Reply(caller, error))
            return
        if not self._log.exists:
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
            self._admit(caller, partial(self._serve_classic, caller, request))
        else:
            self._admit(caller, partial(self._serve, caller, request, sees))

    def follow(self, change: MetadataDelta) -> None:
        """Act on a change that the view has taken in."""
        if self._is_open:
            self._hanging.check(partition.id for partition in change.partitions)

    def close(self, error: Error) -> None:
        super().close(error)
        self._completer.fail_all(error)
        self._add_partitions.fail_all(error)

    def _resume(self) -> None:
        self._connections.take_over()
        self._lifecycle.resume()
        self._hanging.check(self._view.partitions)

    def _advance(self) -> None:
        self._log.run_durable_actions()
        self._release_replies()
        self._hanging.advance()
        self._markers.advance()

    def _work_due(self) -> float:
        review_at = self._review_at if self._table.unfinished else self._cleanup_at
        return min(self._markers.due, self._hanging.due, review_at)

    def _do_timed_work(self) -> None:
        now = self._turn.now
        if now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            self._completer.review()
            self._lifecycle.abort_overdue()
        if now >= self._cleanup_at:
            is_clean = not self._is_congested and self._lifecycle.erase_idle()
            self._cleanup_at = now + (CLEANUP_INTERVAL if is_clean else REVIEW_INTERVAL)

    def _serve(self, caller: object, request: TransactionRequest, sees: Sees) -> None:
        producers = self._producers
        match request:
            case AddPartitionsToTransaction():
                ticket, stored = producers.add_partitions(request)
                self._tell_leaders(caller, request.partitions, ticket, stored)
            case EndTransaction(ref):
                ended = producers.end(request)
                self._reply_when_complete(caller, ref.transactional_id, ref.number, ended)
            case AbortTransaction(name, number):
                self._reply_when_complete(caller, name, number, producers.abort(request))
            case InitProducer():
                self._reply(caller, producers.init(request))
            case ListTransactions(wanted):
                self._reply(caller, self._lifecycle.describe_unfinished(wanted, sees))

    def _serve_classic(self, caller: object, request: ClassicTransactionRequest) -> None:
        """These requests carry no ticket number that could show that a successor has taken over.

        Only a write can show that, so a request that writes nothing waits for a barrier.
        """
        log = self._log
        appended = log.appended
        try:
            respond = self._decide_classic(caller, request)
        except Error as error:
            if error.retriable:
                self._reply(caller, error)
                return
            respond = partial(self._reply, caller, error)
        if log.appended == appended:
            log.append_barrier()
        respond()

    def _decide_classic(
        self, caller: object, request: ClassicTransactionRequest
    ) -> Callable[[], None]:
        """Returns what responds. The caller runs that after it has appended any barrier."""
        producers, name = self._producers, request.transactional_id
        match request:
            case AddPartitionsClassic() | AddPartitionsAgain():
                ticket, partitions = producers.add_partitions_classic(request), request.partitions
                return partial(self._tell_leaders, caller, partitions, ticket, partitions)
            case AddGroupToTransaction():
                producers.add_group(request)
                return partial(self._reply, caller, Done())
            case StageOffsets():
                producers.stage_offsets(request)
                return partial(self._reply, caller, Done())
            case InitClassic():
                ended = producers.init_classic(request)
            case EndClassic():
                ended = producers.end_classic(request)
        decision = self._table.entries[name].decision
        number = decision.ticket.number if decision else 0
        return partial(self._reply_when_complete, caller, name, number, ended)

    def _tell_leaders(
        self,
        caller: object,
        wanted: Collection[PartitionId],
        ticket: TransactionTicket,
        stored: Collection[PartitionId],
    ) -> None:
        self._hold(caller, partial(self._add_partitions.send, caller, wanted, ticket, stored))

    def _reply_when_complete(self, caller: object, name: str, number: int, ended: Ended) -> None:
        self._hold(caller, partial(self._completer.reply, caller, name, number, ended))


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
