"""What `mq txn list` shows."""

import heapq
from collections.abc import Callable, Collection
from itertools import islice
from typing import Literal

from mq.auth.authorizer import Sees
from mq.coordinator.transactions.completion import TransactionCompleter
from mq.coordinator.transactions.records import TransactionMetadata
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol import transactions as limits
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import TransactionDescription
from mq.protocol.view import View


class Listing:
    def __init__(
        self,
        view: View,
        table: TransactionTable,
        completer: TransactionCompleter,
        wall_clock_ms: Callable[[], int],
    ) -> None:
        self._view = view
        self._table = table
        self._completer = completer
        self._wall_clock_ms = wall_clock_ms

    def unfinished(self, wanted: str | None, sees: Sees) -> tuple[TransactionDescription, ...]:
        found = []
        for name, entry in self._table.unfinished.items():
            if wanted not in (None, name) or not sees("transactional-id", name):
                continue
            if entry.decision and self._completer.unmarked(name) is not None:
                found.append((entry.decision.opened_ms, name))
            elif entry.is_open:
                found.append((entry.since_ms, name))
        return tuple(
            self._describe(name, self._table.entries[name], opened_ms)
            for opened_ms, name in heapq.nsmallest(limits.MAX_LISTED, found)
        )

    def _describe(
        self, name: str, entry: TransactionMetadata, opened_ms: int
    ) -> TransactionDescription:
        state: Literal["open", "committing", "aborting"] = "open"
        partitions: Collection[PartitionId] = entry.partitions
        ticket, unmarked = entry.ticket, self._completer.unmarked(name)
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
