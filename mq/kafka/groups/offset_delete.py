"""OffsetDelete: a group forgets its offsets in topics that it no longer reads."""

from functools import partial

from kio.schema.errors import ErrorCode
from kio.schema.offset_delete.v0 import OffsetDeleteRequest, OffsetDeleteResponse
from kio.schema.offset_delete.v0.response import (
    OffsetDeleteResponsePartition,
    OffsetDeleteResponseTopic,
)

from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.control import control
from mq.kafka.encoding import array
from mq.kafka.error_codes import NO_THROTTLE, coordinator_code_of
from mq.kafka.groups.terms import check_group, locate
from mq.protocol.classic_groups import DeleteOffsets
from mq.protocol.errors import Error


def api(broker: Broker) -> Api:
    return control(OffsetDeleteRequest, OffsetDeleteResponse, partial(_delete, broker), _refuse)


async def _delete(
    broker: Broker, call: ApiCall, request: OffsetDeleteRequest
) -> OffsetDeleteResponse:
    check_group(request.group_id)
    broker.rights(call).require("admin", "group", request.group_id)
    partitions, codes = await locate(broker, call, request.topics)
    asked = DeleteOffsets(request.group_id, tuple(partitions.values()))
    refused = set((await broker.coordinators.ask(call.connection, asked)).refused)
    for place, partition in partitions.items():
        codes[place] = (
            ErrorCode.group_subscribed_to_topic if partition in refused else ErrorCode.none
        )
    topics = array(
        lambda topic: OffsetDeleteResponseTopic(
            name=topic.name,
            partitions=array(
                lambda each: OffsetDeleteResponsePartition(
                    partition_index=each.partition_index,
                    error_code=codes[topic.name, each.partition_index],
                ),
                topic.partitions,
            ),
        ),
        request.topics,
    )
    return OffsetDeleteResponse(error_code=ErrorCode.none, throttle_time=NO_THROTTLE, topics=topics)


def _refuse(request: OffsetDeleteRequest, error: Error) -> OffsetDeleteResponse:
    code = coordinator_code_of(error)
    return OffsetDeleteResponse(error_code=code, throttle_time=NO_THROTTLE, topics=())
