"""CreateTopics, DeleteTopics and CreatePartitions. Any node passes them on to the coordinator."""

import secrets
from collections.abc import Sequence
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
from mq.kafka.encoding import array
from mq.kafka.error_codes import NO_THROTTLE
from mq.protocol.control import AddPartitions, CreateTopic, DeleteTopic, Placement
from mq.protocol.errors import Error, InvalidPartitionCount, InvalidPlacement, InvalidRequest

_UNSAID = -1
"""Kafka's count for "as the broker likes"."""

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

    return _created(await changes.each(request.topics, _NAME, create_one))


def _shape_of(topic: CreatableTopic) -> tuple[int, int | None, Placement | None]:
    """Its partitions, its replicas, and their nodes."""
    partitions, replicas = topic.num_partitions, topic.replication_factor
    if not topic.assignments:
        count = settings.DEFAULT_PARTITIONS if partitions == _UNSAID else partitions
        return count, None if replicas == _UNSAID else replicas, None
    if (partitions, replicas) != (_UNSAID, _UNSAID):
        raise InvalidRequest(
            "Give either a replica assignment, or the numbers of partitions and replicas."
        )
    assignments = sorted(topic.assignments, key=attrgetter("partition_index"))
    if any(each.partition_index != number for number, each in enumerate(assignments)):
        raise InvalidPlacement("An assignment names each partition once, counting from 0.")
    placement = tuple(each.broker_ids for each in assignments)
    return len(placement), len(placement[0]), placement


def refuse_create(request: CreateTopicsRequest, error: Error) -> CreateTopicsResponse:
    return _created([(topic, ChangeResult.of(error)) for topic in request.topics])


def _created(results: Sequence[tuple[CreatableTopic, ChangeResult]]) -> CreateTopicsResponse:
    def entry(result: tuple[CreatableTopic, ChangeResult]) -> CreatableTopicResult:
        topic, (code, message) = result
        return CreatableTopicResult(name=topic.name, error_code=code, error_message=message)

    return CreateTopicsResponse(throttle_time=NO_THROTTLE, topics=array(entry, results))


async def delete(
    broker: Broker, call: ApiCall, request: DeleteTopicsRequest
) -> DeleteTopicsResponse:
    changes = TopicChanges(broker, call, request.timeout)

    async def delete_one(name: TopicName) -> None:
        await changes.make(DeleteTopic(changes.topic(name).id))

    return _deleted(await changes.each(request.topic_names, str, delete_one))


def refuse_delete(request: DeleteTopicsRequest, error: Error) -> DeleteTopicsResponse:
    return _deleted([(name, ChangeResult.of(error)) for name in request.topic_names])


def _deleted(results: Sequence[tuple[TopicName, ChangeResult]]) -> DeleteTopicsResponse:
    def entry(result: tuple[TopicName, ChangeResult]) -> DeletableTopicResult:
        name, (code, _) = result
        return DeletableTopicResult(name=name, error_code=code)

    return DeleteTopicsResponse(throttle_time=NO_THROTTLE, responses=array(entry, results))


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

    return _grown(await changes.each(request.topics, _NAME, grow))


def refuse_partitions(request: CreatePartitionsRequest, error: Error) -> CreatePartitionsResponse:
    return _grown([(topic, ChangeResult.of(error)) for topic in request.topics])


def _grown(
    results: Sequence[tuple[CreatePartitionsTopic, ChangeResult]],
) -> CreatePartitionsResponse:
    def entry(result: tuple[CreatePartitionsTopic, ChangeResult]) -> CreatePartitionsTopicResult:
        topic, (code, message) = result
        return CreatePartitionsTopicResult(name=topic.name, error_code=code, error_message=message)

    return CreatePartitionsResponse(throttle_time=NO_THROTTLE, results=array(entry, results))
