"""Kafka's senders, partitions, offsets and error codes for groups, in mq's terms and back."""

from collections.abc import Iterable

from kio.schema.errors import ErrorCode
from kio.schema.offset_commit.v7.request import OffsetCommitRequestTopic
from kio.schema.offset_delete.v0.request import OffsetDeleteRequestTopic
from kio.schema.txn_offset_commit.v3.request import TxnOffsetCommitRequestTopic

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.error_codes import KafkaError, code_of
from mq.kafka.places import NamedPartition, resolve_partitions
from mq.protocol import errors
from mq.protocol.classic_groups import ClassicMemberIdentity
from mq.protocol.errors import Error, InvalidConfig
from mq.protocol.groups import CommittedOffset, check_name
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
) -> ClassicMemberIdentity:
    check_group(group)
    generation_known = generation >= 0
    return ClassicMemberIdentity(
        group, generation if generation_known else None, member_id or None, instance_id or None
    )


def check_group(name: str) -> None:
    try:
        check_name(name, "group")
    except InvalidConfig as error:
        raise KafkaError(ErrorCode.invalid_group_id, str(error)) from None


async def locate(
    broker: Broker, call: ApiCall, topics: Iterable[_Topic]
) -> tuple[dict[NamedPartition, PartitionId], dict[NamedPartition, ErrorCode]]:
    """The partitions whose offsets the client may change, and a code for each of the others."""
    named = ((topic.name, [each.partition_index for each in topic.partitions]) for topic in topics)
    return await resolve_partitions(broker, call, "read", named)


def committed_offset_of(
    offset: int, leader_epoch: int, metadata: str | None
) -> CommittedOffset | None:
    """Kafka stores a negative offset, which its clients then read as none."""
    if offset < 0:
        return None
    return CommittedOffset(offset, leader_epoch if leader_epoch >= 0 else None, metadata or "")


def member_code_of(error: Error) -> ErrorCode:
    """Only NOT_COORDINATOR makes every client retry each of a member's requests."""
    if error.retriable:
        return ErrorCode.not_coordinator
    return _CODES.get(type(error)) or code_of(error, ErrorCode.group_authorization_failed)
