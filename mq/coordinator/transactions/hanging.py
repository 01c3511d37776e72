"""Ends the transactions that are open in a log although the coordinator has finished them.

A partition that loses its tail, in a power cut or an unclean election, can keep a transaction's
batches and lose its marker. Readers would wait for ever, so each new leader is asked what is open.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import islice
from logging import WARNING

import msgspec

from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.leader_requests import LeaderRequests, leader_shard
from mq.coordinator.transactions.completion import MarkerSender, TransactionCompleter
from mq.coordinator.transactions.lifecycle import TransactionLifecycle
from mq.coordinator.transactions.records import Decision, TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol.control import ListOffsets, Offsets, OpenTransaction
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import TransactionTicket
from mq.protocol.view import View
from mq.protocol.wire import Kind

ROUND_SECONDS = 0.25
_PARTITIONS_PER_ROUND = 1000

_Producer = tuple[int, int]
"""Its id and its epoch."""


class HangingTransactions:
    def __init__(
        self,
        turn: Turn,
        view: View,
        leaders: LeaderRequests,
        table: TransactionTable,
        completer: TransactionCompleter,
        markers: MarkerSender,
        lifecycle: TransactionLifecycle,
    ) -> None:
        self._turn = turn
        self._view = view
        self._leaders = leaders
        self._table = table
        self._completer = completer
        self._markers = markers
        self._lifecycle = lifecycle
        self._unchecked: dict[PartitionId, None] = {}
        self._suspects: dict[PartitionId, set[OpenTransaction]] = {}
        """One sighting proves nothing: the marker may have been written since."""

        self._ending: set[tuple[_Producer, PartitionId]] = set()
        self._round_at = -math.inf

    @property
    def due(self) -> float:
        return self._round_at if self._unchecked else math.inf

    def check(self, partitions: Iterable[PartitionId]) -> None:
        self._unchecked.update(dict.fromkeys(partitions))

    def advance(self) -> None:
        if self._turn.now < self.due:
            return
        self._round_at = self._turn.now + ROUND_SECONDS
        view = self._view
        by_shard: dict[object, list[PartitionId]] = defaultdict(list)
        for partition_id in list(islice(self._unchecked, _PARTITIONS_PER_ROUND)):
            del self._unchecked[partition_id]
            partition = view.partitions.get(partition_id)
            if partition and partition.leader is not None:
                by_shard[leader_shard(view, partition)].append(partition_id)
            else:
                self._suspects.pop(partition_id, None)
        for share in by_shard.values():
            request = ListOffsets(tuple(share), with_transactions=True)
            body, first = msgspec.json.encode(request), view.partitions[share[0]]
            self._leaders.send(first, Kind.CONTROL, body, partial(self._on_reply, request))

    def _on_reply(self, request: ListOffsets, reply: bytes | Error) -> None:
        results = () if isinstance(reply, Error) else request.decode_reply(reply)
        found = {
            partition: result.transactions
            for partition, result in zip(request.partitions, results, strict=False)
            if isinstance(result, Offsets)
        }
        self.check(each for each in request.partitions if each not in found)
        expected = self._expected_markers() if any(found.values()) else {}
        for partition, transactions in found.items():
            hanging = [
                each
                for each in transactions
                if partition not in expected.get((each.producer_id, each.producer_epoch), ())
            ]
            earlier = self._suspects.pop(partition, set())
            for transaction in filter(earlier.__contains__, hanging):
                self._end(transaction, partition)
            if suspects := set(hanging) - earlier:
                self._suspects[partition] = suspects
                self.check([partition])

    def _expected_markers(self) -> dict[_Producer, set[PartitionId]]:
        """The markers that are sure to be written."""
        expected: dict[_Producer, set[PartitionId]] = defaultdict(set)
        for name, entry in self._table.unfinished.items():
            expected[_producer_of(entry.ticket)].update(entry.partitions)
            if entry.decision and (unmarked := self._completer.unmarked(name)):
                expected[_producer_of(entry.decision.ticket)].update(unmarked)
        return expected

    def _end(self, transaction: OpenTransaction, partition: PartitionId) -> None:
        """Only an id's last result is remembered, so anything that may be older is aborted."""
        producer = producer_id, epoch = transaction.producer_id, transaction.producer_epoch
        if (producer, partition) in self._ending:
            return
        self._ending.add((producer, partition))
        commit = any(_has_committed(entry, transaction) for entry in self._table.entries.values())
        line = (
            f"{self._view.name_of(partition)} has lost the end of a transaction of producer "
            f"{producer_id}. What is left of it there is {'committed' if commit else 'aborted'}"
        )
        self._turn.emit(LogLine(WARNING, line))
        decision = Decision(TransactionTicket(0, producer_id, epoch), commit, 0, (partition,))
        # Under a live epoch, the producer's next transaction could get ahead of this marker.
        self._lifecycle.end_epoch(*producer, "A partition lost the end of an earlier transaction.")
        self._table.log.when_durable(
            lambda: self._markers.write(
                decision, lambda _: self._ending.remove((producer, partition))
            )
        )


def _has_committed(entry: TransactionMetadata, transaction: OpenTransaction) -> bool:
    """Whether the ticket right after this transaction's is known to have followed a commit."""
    id, epoch = transaction.producer_id, transaction.producer_epoch
    following = (id, epoch + 1, 0), (id, epoch, transaction.round + 1)
    tickets = None if entry.cause else entry.ticket, entry.after_commit
    return any(each and (*_producer_of(each), each.round) in following for each in tickets)


def _producer_of(ticket: TransactionTicket) -> _Producer:
    return ticket.producer_id, ticket.epoch
