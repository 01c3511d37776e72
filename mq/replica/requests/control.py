"""The requests that reach a shard as JSON."""

import msgspec

from mq.protocol.apis import Route, decode_request
from mq.protocol.control import AddPartitionsOnLeader, DeleteRecords, ListOffsets
from mq.protocol.errors import Error, Failure
from mq.protocol.metadata import PartitionId
from mq.protocol.shm import GetShmTicket
from mq.protocol.stats import GetShardStats, MeasureBacklogs
from mq.replica.context import ShardContext
from mq.replica.effects import Caller, IssueTicket, Reply
from mq.replica.replicas import HostedReplicas
from mq.replica.requests.backlogs import BacklogRequests
from mq.replica.requests.deletions import DeleteRecordsRequests
from mq.replica.requests.offsets import ListOffsetsRequests
from mq.replica.requests.stats import StatsRequests


class ControlRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._offsets = ListOffsetsRequests(context, replicas)
        self._deletions = DeleteRecordsRequests(context, replicas)
        self._stats = StatsRequests(context, replicas)
        self._backlogs = BacklogRequests(context, replicas)

    def receive(self, caller: Caller, body: memoryview) -> None:
        request = decode_request(Route.SHARD, body)
        self._context.authorizer.authorize(caller.client, request)
        match request:
            case ListOffsets():
                self._offsets.receive(caller, request)
            case DeleteRecords():
                self._deletions.receive(caller, request)
            case GetShardStats():
                self._stats.receive(caller)
            case MeasureBacklogs():
                self._backlogs.receive(caller, request)
            case GetShmTicket():
                self._context.effects.append(IssueTicket(caller, request))
            case AddPartitionsOnLeader():
                self._add_partitions(caller, request)

    def _add_partitions(self, caller: Caller, request: AddPartitionsOnLeader) -> None:
        self._context.check_coordinator(request.coordinator_epoch)
        reply = msgspec.json.encode([self._add_partition(request, p) for p in request.partitions])
        self._context.effects.append(Reply(caller.client, caller.header.reply(len(reply)), reply))

    def _add_partition(
        self, request: AddPartitionsOnLeader, partition: PartitionId
    ) -> Failure | None:
        leader = self._replicas.leader(partition)
        if leader is None:
            return Failure.of(self._replicas.refusal(partition))
        try:
            leader.add_to_transaction(request.producer_id, request.producer_epoch, request.round)
        except Error as error:
            return Failure.of(error)
        return None
