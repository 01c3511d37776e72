"""`DeleteRecords`. The reply waits until each partition's deletion is durable, or has failed."""

from functools import partial

import msgspec

from mq.protocol.control import DeleteRecords
from mq.protocol.errors import Busy, Error, Failure, InvalidConfig, InvalidTopic
from mq.protocol.metadata import PartitionId
from mq.replica.context import ShardContext
from mq.replica.effects import Caller
from mq.replica.leader import Leader
from mq.replica.partition import HostedReplicas

_MAX_OPEN_REQUESTS = 64


class DeleteRecordsRequests:
    def __init__(self, context: ShardContext, replicas: HostedReplicas) -> None:
        self._context = context
        self._replicas = replicas
        self._open_requests = 0

    def receive(self, caller: Caller, request: DeleteRecords) -> None:
        if self._open_requests >= _MAX_OPEN_REQUESTS:
            raise Busy(f"Node {self._context.me.node} has too many deletions under way.")
        results: dict[int, int | Failure] = {}

        def resolve(number: int, result: int | Error) -> None:
            results[number] = Failure.of(result) if isinstance(result, Error) else result
            if len(results) == len(request.below):
                self._open_requests -= 1
                body = msgspec.json.encode([results[each] for each in range(len(results))])
                self._context.reply(caller, body)

        self._open_requests += 1
        for number, (partition, offset) in enumerate(request.below):
            try:
                self._leader_of(partition).delete_records(offset, partial(resolve, number))
            except Error as error:
                resolve(number, error)

    def _leader_of(self, partition: PartitionId) -> Leader:
        leader = self._replicas.require_leader(partition)
        name = self._context.view.topics[partition.topic_id].name
        if leader.internal:
            raise InvalidTopic(f"Topic {name!r} is internal, so its records cannot be deleted.")
        if not leader.config.deletes:
            raise InvalidConfig(
                f"Topic {name!r} keeps the latest record of each key. To delete records by "
                "offset, set cleanup.policy=compact,delete."
            )
        return leader
