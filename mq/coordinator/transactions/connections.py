"""Keeps a Kafka producer's late requests out of its next transaction.

Nothing in such a request says which transaction it belongs to. But a connection keeps its order, so
a request is overtaken only by way of a newer connection, and that fences the older ones. A refusal
costs a live client no more than connecting again, so in any doubt the request is refused.

A connection is known by when the listener accepted it. Only the listener of the coordinator's own
node passes these requests on, so all times are those of one machine's monotonic clock.
"""

import math
from dataclasses import dataclass

from mq.coordinator.effects import Turn
from mq.coordinator.transactions.state import TransactionTable
from mq.protocol.classic_transactions import (
    AddGroupToTransaction,
    ClientRequest,
    EndClassic,
    StageOffsets,
)
from mq.protocol.errors import StaleConnection


@dataclass
class _Newest:
    """An id's newest connections. Clients send offsets over one of their own, meant for groups."""

    for_transactions: float
    for_offsets: float
    awaits_offsets: bool


class ConnectionFencing:
    """Nothing is stored. A new coordinator refuses every connection from before it took over."""

    def __init__(self, turn: Turn, table: TransactionTable) -> None:
        self._turn = turn
        self._table = table
        self._newest: dict[str, _Newest] = {}
        self._took_over_at = math.inf

    def take_over(self) -> None:
        """Call once no earlier coordinator can answer a request any more."""
        self._took_over_at = self._turn.now

    def admit(self, request: ClientRequest) -> None:
        """For a request of the id's present owner, or of one who may take it."""
        name, connected_at = request.transactional_id, request.connected_at
        if connected_at is None:
            return
        newest = self._newest_of(name)
        if isinstance(request, StageOffsets):
            refuse_older(name, connected_at, newest.for_offsets)
            newest.for_offsets, newest.awaits_offsets = connected_at, False
            return
        refuse_older(name, connected_at, newest.for_transactions)
        newest.for_transactions = connected_at
        if isinstance(request, AddGroupToTransaction):
            newest.awaits_offsets = True
        elif isinstance(request, EndClassic) and newest.awaits_offsets:
            # The client has given up on offsets, which may be on their way over any connection.
            newest.for_offsets, newest.awaits_offsets = self._turn.now, False

    def begin_owner(self, request: ClientRequest) -> None:
        """All that an earlier owner has sent is fenced by its epoch."""
        entries = self._table.entries
        if len(self._newest) > 2 * len(entries):
            self._newest = {name: each for name, each in self._newest.items() if name in entries}
        if request.connected_at is not None:
            self._newest[request.transactional_id] = _Newest(request.connected_at, -math.inf, False)

    def _newest_of(self, name: str) -> _Newest:
        if name not in self._newest:
            has_offsets = bool(self._table.entries[name].offsets)
            self._newest[name] = _Newest(self._took_over_at, self._took_over_at, has_offsets)
        return self._newest[name]


def refuse_older(name: str, connected_at: float, newest_at: float) -> None:
    if connected_at < newest_at:
        raise StaleConnection(
            f"Its request for transactional id {name!r} may have been overtaken by way of a newer "
            "connection. A client that is still running connects again."
        )
