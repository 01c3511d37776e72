"""Answers `MeasureBacklogs`: how much lies beyond a reader's offset, and how old it is."""

import msgspec

from mq.log import JobResult, TimestampLookup
from mq.protocol.errors import Busy
from mq.protocol.stats import Backlog, MeasureBacklogs
from mq.replica.context import ShardContext
from mq.replica.effects import Caller, Reply
from mq.replica.replicas import HostedReplicas

_MAX_MEASURING = 2
"""They share the threads of cold reads, and must leave some to consumers."""


class BacklogRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._measuring = 0

    def receive(self, caller: Caller, request: MeasureBacklogs) -> None:
        if self._measuring >= _MAX_MEASURING:
            raise Busy(f"Node {self._context.me.node} is measuring lag for others.")
        sizes: list[int | None] = []
        lookups: list[TimestampLookup | None] = []
        for partition, offset in request.places:
            size = lookup = None
            if (leader := self._replicas.leader(partition)) and leader.knows_its_end:
                first = max(offset, leader.log.start_offset)
                if size := max(leader.log.high_watermark - first, 0):
                    lookup = leader.log.plan_timestamp_lookup(first)
            sizes.append(size)
            lookups.append(lookup)

        def reply(result: JobResult[list[int | None]]) -> None:
            self._measuring -= 1
            for lookup in filter(None, lookups):
                lookup.close()
            found = zip(sizes, result.result(), strict=True)
            body = msgspec.json.encode([None if n is None else Backlog(n, at) for n, at in found])
            self._context.effects.append(Reply(caller.client, caller.header.reply(len(body)), body))

        self._measuring += 1
        self._context.threads.submit(lambda: [d.run() if d else None for d in lookups], reply)
