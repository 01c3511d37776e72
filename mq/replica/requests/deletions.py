"""Answers `DeleteRecords`, once the leader of each partition has seen its deletion through."""

from functools import partial

import msgspec

from mq.protocol.control import DeleteRecords
from mq.protocol.errors import Busy, Error, Failure, InvalidConfig, InvalidTopic
from mq.protocol.metadata import PartitionId
from mq.replica.context import ShardContext
from mq.replica.effects import Caller, Reply
from mq.replica.leader import Leader, Resolve
from mq.replica.replicas import HostedReplicas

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
                reply = Reply(caller.client, caller.header.reply(len(body)), body)
                self._context.effects.append(reply)

        self._open_requests += 1
        for number, (partition, offset) in enumerate(request.below):
            self._delete(partition, offset, partial(resolve, number))

    def _delete(self, partition: PartitionId, offset: int | None, resolve: Resolve) -> None:
        try:
            self._leader_of(partition).delete_records(offset, resolve)
        except Error as error:
            resolve(error)

    def _leader_of(self, partition: PartitionId) -> Leader:
        leader = self._replicas.leader(partition)
        if leader is None:
            raise self._replicas.refusal(partition)
        name = self._context.view.topics[partition.topic_id].name
        if leader.internal:
            raise InvalidTopic(f"Topic {name!r} is internal, so its records cannot be deleted.")
        if not leader.config.deletes:
            raise InvalidConfig(
                f"Topic {name!r} keeps the latest record of each key. To delete records by "
                "offset, set cleanup.policy=compact,delete."
            )
        return leader
