"""Produce requests: each batch is checked and given to its leader, and one reply covers them all.

The coordinator writes its internal topics and the transactions' markers the same way.
"""

from collections import deque
from functools import partial

import msgspec

from mq.protocol import produce
from mq.protocol.control import AddPartitionsOnLeader
from mq.protocol.errors import Busy, Error, Failure, InvalidRequest
from mq.protocol.limits import MAX_BATCH_BYTES, MAX_BODY_BYTES
from mq.protocol.metadata import PartitionId
from mq.protocol.produce import NO_START, Mode, ProduceResult
from mq.records import check_produced, read_header
from mq.replica import transactions
from mq.replica.context import ShardContext, observe
from mq.replica.effects import Caller, Reply
from mq.replica.partition import HostedReplicas

_MAX_WITHHELD = 4096

_Finished = deque[tuple[Reply, float]]
"""Replies, each with the time at which its request came."""


class _PendingProduce:
    __slots__ = (
        "_caller",
        "_metrics",
        "_received_at",
        "_replies",
        "_results",
        "_unresolved",
        "starts",
    )

    def __init__(
        self,
        context: ShardContext,
        caller: Caller,
        batch_count: int,
        mode: Mode,
        replies: _Finished,
    ) -> None:
        self._received_at = context.clock.monotonic()
        self._metrics = context.metrics
        self._caller = caller
        self._results: list[ProduceResult] = [0] * batch_count
        self._unresolved = batch_count
        self._replies = replies
        self.starts = [NO_START] * batch_count if mode.tell_starts else []

    def resolve(self, number: int, result: ProduceResult) -> None:
        self._results[number] = result
        self._unresolved -= 1
        if not isinstance(result, int):
            self._metrics.refused(result)
        if not self._unresolved:
            client, header = self._caller
            body = produce.encode_reply(self._results, self.starts)
            self._replies.append((Reply(client, header.reply(len(body)), body), self._received_at))


class ProduceRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._replies: _Finished = deque()

    def receive(self, caller: Caller, body: memoryview) -> None:
        self._append(caller, *produce.decode_request(body), from_coordinator=False)

    def receive_from_coordinator(self, caller: Caller, body: memoryview) -> None:
        epoch, request = produce.decode_coordinator_request(body)
        self._context.check_coordinator(epoch)
        self._append(caller, *request, from_coordinator=True)

    def add_partitions(self, caller: Caller, request: AddPartitionsOnLeader) -> None:
        """The coordinator has added partitions to a transaction, which may now write to them."""
        self._context.check_coordinator(request.coordinator_epoch)
        failures: list[Failure | None] = []
        for partition in request.partitions:
            try:
                leader = self._replicas.require_leader(partition)
                leader.add_to_transaction(
                    request.producer_id, request.producer_epoch, request.round
                )
                failures.append(None)
            except Error as error:
                failures.append(Failure.of(error))
        self._context.reply(caller, msgspec.json.encode(failures))

    def _append(
        self,
        caller: Caller,
        mode: Mode,
        batches: list[tuple[PartitionId, memoryview]],
        placed_for: list[int],
        *,
        from_coordinator: bool,
    ) -> None:
        if len(self._replies) >= _MAX_WITHHELD:
            raise Busy(f"The disk of node {self._context.me.node} is behind.")
        request = _PendingProduce(self._context, caller, len(batches), mode, self._replies)
        rights = self._context.authorizer.rights_of(caller.client)
        checked_bytes = 0
        for number, (partition, batch) in enumerate(batches):
            try:
                if rights.limited:
                    rights.require_topic("write", partition.topic_id)
                leader = self._replicas.leader(partition)
                if leader is None:
                    raise self._replicas.refusal(partition)
                if leader.internal and not from_coordinator:
                    raise InvalidRequest(
                        f"{self._context.view.name_of(partition)} belongs to an internal topic, "
                        "which you can read but not write. Send to another topic."
                    )
                if mode.tell_starts:  # Only the Kafka listener asks for them.
                    request.starts[number] = leader.log.start_offset
                    self._context.metrics.kafka_topics.add(partition.topic_id)
                resolve = partial(request.resolve, number)
                if from_coordinator and read_header(batch).control:
                    epoch = self._context.view.coordinator_epoch
                    leader.append_marker(batch, transactions.check_marker(batch, epoch), resolve)
                    continue
                if checked_bytes >= MAX_BODY_BYTES:
                    raise Busy("The request expands to more than a shard checks at one time.")
                # A batch that fails its check may have been expanded to the limit first.
                checked_bytes += MAX_BATCH_BYTES
                config = leader.config
                header, expanded_bytes = check_produced(
                    batch, config.max_message_bytes, config.compacts
                )
                checked_bytes += expanded_bytes - MAX_BATCH_BYTES
                if rights.limited:
                    rights.require_producer(header.producer_id)
                if from_coordinator and header.transactional:
                    leader.add_to_transaction(header.producer_id, header.producer_epoch)
                leader.append(batch, header, mode, resolve, placed_for[number], caller.client)
            except Error as error:
                request.resolve(number, error)

    def release(self, *, despite_the_disk: bool = False) -> None:
        """Send the finished replies. While the disk is behind they wait, and so do producers."""
        if self._replies and (despite_the_disk or not self._context.storage.congested):
            context = self._context
            now = context.clock.monotonic()
            for reply, received_at in self._replies:
                context.effects.append(reply)
                observe(context.metrics.produce_latencies, now - received_at)
            self._replies.clear()
