"""The partitions that a request names, as far as they exist and its sender may use them."""

from collections.abc import Iterable, Sequence

from kio.schema.errors import ErrorCode

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.error_codes import code_of
from mq.protocol.errors import Error, Unauthorized
from mq.protocol.metadata import PartitionId
from mq.protocol.principals import Right

NamedPartition = tuple[str, int]
"""A topic's name and a partition's number."""


async def resolve_partitions(
    broker: Broker, call: ApiCall, right: Right, topics: Iterable[tuple[str, Sequence[int]]]
) -> tuple[dict[NamedPartition, PartitionId], dict[NamedPartition, ErrorCode]]:
    """Those on which the client has the right, and a code for each of the others."""
    partitions: dict[NamedPartition, PartitionId] = {}
    codes: dict[NamedPartition, ErrorCode] = {}
    async for name, numbers in call.pace.over(topics):
        try:
            broker.rights(call).require(right, "topic", name)
            topic = broker.topic(name)
            if topic.internal and right != "read":
                raise Unauthorized("You can read an internal topic but not write it.")
        except Error as error:
            codes |= dict.fromkeys([(name, number) for number in numbers], code_of(error))
            continue
        async for number in call.pace.over(numbers):
            if 0 <= number < topic.partition_count:
                partitions[name, number] = PartitionId(topic.id, number)
            else:
                codes[name, number] = ErrorCode.unknown_topic_or_partition
    return partitions, codes
