"""Kafka's senders, partitions, offsets and error codes for groups, in mq's terms and back."""

from collections.abc import Iterable

from kio.schema.errors import ErrorCode
from kio.schema.offset_commit.v7.request import OffsetCommitRequestTopic
from kio.schema.offset_delete.v0.request import OffsetDeleteRequestTopic
from kio.schema.txn_offset_commit.v3.request import TxnOffsetCommitRequestTopic

from mq.kafka.broker import Broker
from mq.kafka.call import Call
from mq.kafka.codes import Refusal, code_of
from mq.kafka.places import Place, find_places
from mq.protocol import errors
from mq.protocol.classic import ClassicSender
from mq.protocol.errors import Error, InvalidConfig
from mq.protocol.groups import Bookmark, check_name
from mq.protocol.metadata import PartitionId

_Topic = OffsetCommitRequestTopic | OffsetDeleteRequestTopic | TxnOffsetCommitRequestTopic

_CODES: dict[type[Error], ErrorCode] = {
    errors.StaleGeneration: ErrorCode.illegal_generation,
    errors.Rebalancing: ErrorCode.rebalance_in_progress,
    errors.ProtocolMismatch: ErrorCode.inconsistent_group_protocol,
    errors.Fenced: ErrorCode.fenced_instance_id,
}


def sender_of(
    group: str, generation: int, member_id: str, instance_id: str | None
) -> ClassicSender:
    check_group(group)
    generation_known = generation >= 0
    return ClassicSender(
        group, generation if generation_known else None, member_id or None, instance_id or None
    )


def check_group(name: str) -> None:
    try:
        check_name(name, "group")
    except InvalidConfig as error:
        raise Refusal(ErrorCode.invalid_group_id, str(error)) from None


async def locate(
    broker: Broker, call: Call, topics: Iterable[_Topic]
) -> tuple[dict[Place, PartitionId], dict[Place, ErrorCode]]:
    """The partitions whose offsets the client may change, and a code for each of the others."""
    named = ((topic.name, [each.partition_index for each in topic.partitions]) for topic in topics)
    return await find_places(broker, call, "read", named)


def bookmark_of(offset: int, leader_epoch: int, metadata: str | None) -> Bookmark | None:
    """Kafka stores a negative offset, which its clients then read as none."""
    if offset < 0:
        return None
    return Bookmark(offset, leader_epoch if leader_epoch >= 0 else None, metadata or "")


def member_code_of(error: Error) -> ErrorCode:
    """Only NOT_COORDINATOR makes every client retry each of a member's requests."""
    if error.retriable:
        return ErrorCode.not_coordinator
    return _CODES.get(type(error)) or code_of(error, ErrorCode.group_authorization_failed)
