"""CreateTopics, DeleteTopics and CreatePartitions. Any node passes them on to the coordinator."""

import secrets
from operator import attrgetter

from kio.schema.create_partitions.v1.request import CreatePartitionsRequest, CreatePartitionsTopic
from kio.schema.create_partitions.v1.response import (
    CreatePartitionsResponse,
    CreatePartitionsTopicResult,
)
from kio.schema.create_topics.v4.request import CreatableTopic, CreateTopicsRequest
from kio.schema.create_topics.v4.response import CreatableTopicResult, CreateTopicsResponse
from kio.schema.delete_topics.v3.request import DeleteTopicsRequest
from kio.schema.delete_topics.v3.response import DeletableTopicResult, DeleteTopicsResponse
from kio.schema.types import TopicName

from mq.kafka.admin import settings
from mq.kafka.admin.changes import ChangeResult, TopicChanges
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.error_codes import NO_THROTTLE
from mq.protocol.control import AddPartitions, CreateTopic, DeleteTopic, Placement
from mq.protocol.errors import InvalidPartitionCount, InvalidPlacement, InvalidRequest

_BROKER_DEFAULT = -1
_NAME = attrgetter("name")


async def create(
    broker: Broker, call: ApiCall, request: CreateTopicsRequest
) -> CreateTopicsResponse:
    changes = TopicChanges(broker, call, request.timeout)

    async def create_one(topic: CreatableTopic) -> None:
        broker.rights(call).require("admin", "topic", topic.name)
        config = settings.to_native(topic.configs)
        partitions, replicas, placement = _shape_of(topic)
        id = secrets.randbelow((1 << 53) - 1) + 1
        await changes.make(
            CreateTopic(
                id, topic.name, partitions, replicas, config, placement, request.validate_only
            )
        )

    def describe(topic: CreatableTopic, result: ChangeResult) -> CreatableTopicResult:
        code, message = result
        return CreatableTopicResult(name=topic.name, error_code=code, error_message=message)

    results = await changes.each(request.topics, _NAME, create_one, describe)
    return CreateTopicsResponse(throttle_time=NO_THROTTLE, topics=results)


def _shape_of(topic: CreatableTopic) -> tuple[int, int | None, Placement | None]:
    """Its partitions, its replicas, and their nodes."""
    partitions, replicas = topic.num_partitions, topic.replication_factor
    if not topic.assignments:
        count = settings.DEFAULT_PARTITIONS if partitions == _BROKER_DEFAULT else partitions
        return count, None if replicas == _BROKER_DEFAULT else replicas, None
    if (partitions, replicas) != (_BROKER_DEFAULT, _BROKER_DEFAULT):
        raise InvalidRequest(
            "Give either a replica assignment, or the numbers of partitions and replicas."
        )
    assignments = sorted(topic.assignments, key=attrgetter("partition_index"))
    if any(each.partition_index != number for number, each in enumerate(assignments)):
        raise InvalidPlacement("An assignment names each partition once, counting from 0.")
    placement = tuple(each.broker_ids for each in assignments)
    return len(placement), len(placement[0]), placement


async def delete(
    broker: Broker, call: ApiCall, request: DeleteTopicsRequest
) -> DeleteTopicsResponse:
    changes = TopicChanges(broker, call, request.timeout)

    async def delete_one(name: TopicName) -> None:
        await changes.make(DeleteTopic(changes.topic(name).id))

    def describe(name: TopicName, result: ChangeResult) -> DeletableTopicResult:
        return DeletableTopicResult(name=name, error_code=result.code)

    results = await changes.each(request.topic_names, str, delete_one, describe)
    return DeleteTopicsResponse(throttle_time=NO_THROTTLE, responses=results)


async def create_partitions(
    broker: Broker, call: ApiCall, request: CreatePartitionsRequest
) -> CreatePartitionsResponse:
    changes = TopicChanges(broker, call, request.timeout)

    async def grow(asked: CreatePartitionsTopic) -> None:
        topic = changes.topic(asked.name)
        if asked.count == topic.partition_count:  # The coordinator would take it for a repeat.
            raise InvalidPartitionCount(
                f"Topic {topic.name!r} has {asked.count} partitions already. "
                "Give the total that it should have."
            )
        placement = tuple(each.broker_ids for each in asked.assignments or ()) or None
        await changes.make(AddPartitions(topic.id, asked.count, placement, request.validate_only))

    def describe(topic: CreatePartitionsTopic, result: ChangeResult) -> CreatePartitionsTopicResult:
        code, message = result
        return CreatePartitionsTopicResult(name=topic.name, error_code=code, error_message=message)

    results = await changes.each(request.topics, _NAME, grow, describe)
    return CreatePartitionsResponse(throttle_time=NO_THROTTLE, results=results)
