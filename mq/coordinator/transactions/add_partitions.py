"""Tells the leaders of partitions that these have been added to a transaction.

A leader refuses a transaction's batches until it has been told (KIP-890).
"""

from collections import defaultdict
from collections.abc import Collection
from functools import partial

import msgspec

from mq.coordinator.effects import Reply, Turn
from mq.coordinator.leader_requests import LeaderRequests, Shard, leader_shard
from mq.protocol.control import AddPartitionsOnLeader
from mq.protocol.errors import Error
from mq.protocol.metadata import PartitionId
from mq.protocol.transactions import PartitionsAdded, TransactionTicket
from mq.protocol.view import View
from mq.protocol.wire import Kind

_MAX_REQUESTS = 256
"""With so many unanswered, no more are begun."""


class AddPartitionsSender:
    def __init__(self, turn: Turn, view: View, leaders: LeaderRequests) -> None:
        self._turn = turn
        self._view = view
        self._leaders = leaders
        self._requests = 0
        self._callers: dict[object, object] = {}
        """Those that wait for leaders, each under a token for its request."""

    def send(
        self,
        caller: object,
        wanted: Collection[PartitionId],
        ticket: TransactionTicket,
        stored: Collection[PartitionId],
    ) -> None:
        """Try each leader of `stored` once, then tell the caller which of `wanted` were missed.

        Call it only once the partitions are durable. Until then no marker is sure to follow.
        """
        view = self._view
        by_shard: dict[Shard, list[PartitionId]] = defaultdict(list)
        for partition_id in stored:
            if partition := view.partitions.get(partition_id):
                by_shard[leader_shard(view, partition)].append(partition_id)
        if not by_shard or self._requests >= _MAX_REQUESTS:
            self._turn.emit(Reply(caller, PartitionsAdded(tuple(wanted))))
            return
        added: set[PartitionId] = set()
        token, waiting = object(), set(by_shard)
        self._callers[token] = caller

        def on_reply(shard: Shard, request: AddPartitionsOnLeader, reply: bytes | Error) -> None:
            self._requests -= 1
            failures = () if isinstance(reply, Error) else request.decode_reply(reply)
            pairs = zip(request.partitions, failures, strict=False)
            added.update(each for each, failure in pairs if failure is None)
            waiting.remove(shard)
            if not waiting and self._callers.pop(token, None) is not None:
                missed = tuple(each for each in wanted if each not in added)
                self._turn.emit(Reply(caller, PartitionsAdded(missed)))

        for shard, share in by_shard.items():
            self._requests += 1
            request = AddPartitionsOnLeader(
                view.coordinator_epoch, ticket.producer_id, ticket.epoch, tuple(share), ticket.round
            )
            body, first = msgspec.json.encode(request), view.partitions[share[0]]
            self._leaders.send(first, Kind.CONTROL, body, partial(on_reply, shard, request))

    def fail_all(self, error: Error) -> None:
        while self._callers:
            self._turn.emit(Reply(self._callers.popitem()[1], error))
