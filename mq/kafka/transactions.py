"""InitProducerId and the transaction APIs. The coordinator runs the transactions."""

import time
from collections.abc import Callable
from datetime import timedelta
from random import SystemRandom
from typing import TypeVar

from kio.schema.add_offsets_to_txn.v1 import AddOffsetsToTxnRequest, AddOffsetsToTxnResponse
from kio.schema.add_partitions_to_txn.v1 import (
    AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse,
)
from kio.schema.add_partitions_to_txn.v1.response import (
    AddPartitionsToTxnPartitionResult,
    AddPartitionsToTxnTopicResult,
)
from kio.schema.end_txn.v1 import EndTxnRequest, EndTxnResponse
from kio.schema.errors import ErrorCode
from kio.schema.init_producer_id.v4 import InitProducerIdRequest, InitProducerIdResponse
from kio.schema.txn_offset_commit.v3 import TxnOffsetCommitRequest, TxnOffsetCommitResponse
from kio.schema.txn_offset_commit.v3.response import (
    TxnOffsetCommitResponsePartition,
    TxnOffsetCommitResponseTopic,
)
from kio.schema.types import ProducerId
from kio.static.primitive import i16
from msgspec.structs import replace

from mq.kafka.broker import Broker, NamedPartition
from mq.kafka.call import ApiCall
from mq.kafka.connections.connection import Connection
from mq.kafka.encoding import array
from mq.kafka.error_codes import (
    NO_THROTTLE,
    KafkaError,
    coordinator_code_of,
    transaction_code_of,
    txn_commit_code_of,
)
from mq.kafka.groups.members import check_group, sender_of
from mq.kafka.groups.offsets import offsets_to_commit, partition_codes
from mq.protocol import errors
from mq.protocol.classic_transactions import (
    AddGroupToTransaction,
    AddPartitionsAgain,
    AddPartitionsClassic,
    EndClassic,
    InitClassic,
    ProducerIdAndEpoch,
    StageOffsets,
)
from mq.protocol.control import Request
from mq.protocol.errors import Busy, Error, InvalidConfig, NotCoordinator, Unauthorized
from mq.protocol.groups import check_name
from mq.protocol.metadata import PartitionId
from mq.protocol.principals import draw_producer_id
from mq.protocol.transactions import TRANSACTION_TIMEOUT_MS, TransactionTicket
from mq.records import BatchHeader

Reply = TypeVar("Reply")
_CodeAt = Callable[[NamedPartition], ErrorCode]

_HOLD_SECONDS = 2.0
"""A request waits here for so long before its client is told to back off and ask again."""

_PAUSE_SECONDS = (0.005, 0.1)
"""The first, which doubles, and the longest."""

_ADD_AGAIN_SECONDS = 5.0
_FIRST_INIT_KNOWING_FENCED = 4


async def init_producer_id(
    broker: Broker, call: ApiCall, request: InitProducerIdRequest
) -> InitProducerIdResponse:
    """Without a transactional id it is a random number, which any node can draw. Such a producer
    gets a new id when it asks for its next epoch, as in Kafka (KIP-360)."""
    if request.transactional_id is None:
        rights = broker.rights(call)
        if rights.limited:
            rights.require_some_topic("write")
        id_space = rights.principal.id_space if broker.authorizer.secured else None
        return _initialized(ErrorCode.none, draw_producer_id(id_space, SystemRandom()), 0)
    try:
        ticket = await _init_transactional(broker, call, request)
    except Error as error:
        if isinstance(error, errors.Fenced) and call.version >= _FIRST_INIT_KNOWING_FENCED:
            return _initialized(ErrorCode.producer_fenced)
        return _initialized(transaction_code_of(error))
    return _initialized(ErrorCode.none, ticket.producer_id, ticket.epoch)


async def add_partition_again(
    broker: Broker,
    connection: Connection,
    transactional_id: str | None,
    batch: BatchHeader,
    partition: PartitionId,
) -> None:
    """For a leader that does not know that its partition is in the transaction (`NotEnrolled`).
    Kafka's clients add a partition only once. The caller then sends the batch again."""
    if transactional_id is None:
        raise KafkaError(ErrorCode.invalid_txn_state, "The request names no transactional id.")
    producer = ProducerIdAndEpoch(batch.producer_id, batch.producer_epoch)
    request = AddPartitionsAgain(transactional_id, producer, (partition,))
    try:
        await broker.coordinator.ask_active(connection, request, _ADD_AGAIN_SECONDS)
    except Error as error:
        # The coordinator's own codes would end a produce request for good.
        code = ErrorCode.not_enough_replicas if error.retriable else transaction_code_of(error)
        raise KafkaError(code, str(error)) from None


async def _init_transactional(
    broker: Broker, call: ApiCall, request: InitProducerIdRequest
) -> TransactionTicket:
    name = _allowed(broker, call, request.transactional_id or "")
    timeout_ms = request.transaction_timeout // timedelta(milliseconds=1)
    if not TRANSACTION_TIMEOUT_MS[0] <= timeout_ms <= TRANSACTION_TIMEOUT_MS[1]:
        raise KafkaError(ErrorCode.invalid_transaction_timeout, "The timeout is out of range.")
    if (request.producer_id < 0) != (request.producer_epoch < 0):
        raise errors.InvalidRequest("A producer id and its epoch go together.")
    identity = None if request.producer_id < 0 else _identity(request)
    ended = await _ask(broker, call, InitClassic(name, timeout_ms, identity))
    if not ended.finished:  # The producer's consumer is about to ask for the offsets.
        raise Busy("The last transaction has yet to reach all its partitions.")
    assert ended.next is not None
    return ended.next


async def add_partitions(
    broker: Broker, call: ApiCall, request: AddPartitionsToTxnRequest
) -> AddPartitionsToTxnResponse:
    """All of them are added, or none."""
    name = _allowed(broker, call, request.v3_and_below_transactional_id)
    named = ((topic.name, topic.partitions) for topic in request.v3_and_below_topics)
    partitions, codes = await broker.resolve_partitions(call, "write", named)
    if codes:
        return _added(request, lambda key: codes.get(key, ErrorCode.operation_not_attempted))
    if partitions:
        # A leader that misses it is told again when the first batch comes.
        identity = ProducerIdAndEpoch(
            request.v3_and_below_producer_id, request.v3_and_below_producer_epoch
        )
        await _ask(broker, call, AddPartitionsClassic(name, identity, tuple(partitions.values())))
    return _added(request, lambda _: ErrorCode.none)


async def add_offsets(
    broker: Broker, call: ApiCall, request: AddOffsetsToTxnRequest
) -> AddOffsetsToTxnResponse:
    name = _allowed(broker, call, request.transactional_id, request.group_id)
    await _ask(broker, call, AddGroupToTransaction(name, _identity(request), request.group_id))
    return AddOffsetsToTxnResponse(throttle_time=NO_THROTTLE, error_code=ErrorCode.none)


async def commit_offsets(
    broker: Broker, call: ApiCall, request: TxnOffsetCommitRequest
) -> TxnOffsetCommitResponse:
    name = _allowed(broker, call, request.transactional_id, request.group_id)
    member = request.generation_id, request.member_id, request.group_instance_id
    found, codes = await offsets_to_commit(broker, call, request.topics)
    codes |= {key: ErrorCode.offset_out_of_range for key, (_, at) in found.items() if not at}
    offsets = tuple((partition, at) for partition, at in found.values() if at)
    staging = StageOffsets(name, _identity(request), sender_of(request.group_id, *member), offsets)
    await _ask(broker, call, staging)
    return _staged(request, lambda key: codes.get(key, ErrorCode.none))


async def end(broker: Broker, call: ApiCall, request: EndTxnRequest) -> EndTxnResponse:
    name = _allowed(broker, call, request.transactional_id)
    ended = await _ask(broker, call, EndClassic(name, _identity(request), request.committed))
    as_asked = (ended.outcome == "committed") == request.committed
    code = ErrorCode.none if as_asked else ErrorCode.invalid_txn_state
    return EndTxnResponse(throttle_time=NO_THROTTLE, error_code=code)


def refuse_init(request: InitProducerIdRequest, error: Error) -> InitProducerIdResponse:
    return _initialized(coordinator_code_of(error, ErrorCode.cluster_authorization_failed))


def refuse_partitions(
    request: AddPartitionsToTxnRequest, error: Error
) -> AddPartitionsToTxnResponse:
    return _added(request, lambda _: transaction_code_of(error))


def refuse_offsets(request: AddOffsetsToTxnRequest, error: Error) -> AddOffsetsToTxnResponse:
    return AddOffsetsToTxnResponse(throttle_time=NO_THROTTLE, error_code=transaction_code_of(error))


def refuse_commit(request: TxnOffsetCommitRequest, error: Error) -> TxnOffsetCommitResponse:
    return _staged(request, lambda _: txn_commit_code_of(error))


def refuse_end(request: EndTxnRequest, error: Error) -> EndTxnResponse:
    return EndTxnResponse(throttle_time=NO_THROTTLE, error_code=transaction_code_of(error))


async def _ask(broker: Broker, call: ApiCall, request: Request[Reply]) -> Reply:
    """Not repeated once the connection is closed: its client may be in its next transaction."""
    deadline, pause_seconds = time.monotonic() + _HOLD_SECONDS, _PAUSE_SECONDS[0]
    request = replace(request, connected_at=call.connection.accepted_at)
    while True:
        try:
            return await broker.coordinator.ask(call.connection, request)
        except errors.StaleConnection as error:
            call.connection.close(str(error))
            raise
        except errors.Unavailable as error:
            if isinstance(error, NotCoordinator) or time.monotonic() >= deadline:
                raise
            await broker.loop.sleep(pause_seconds)
            if call.connection.closed:
                raise
        pause_seconds = min(2 * pause_seconds, _PAUSE_SECONDS[1])


def _allowed(broker: Broker, call: ApiCall, transactional_id: str, group: str | None = None) -> str:
    """The transactional id, if it is valid and the sender may use it, and the group."""
    rights = broker.rights(call)
    rights.require("write", "transactional-id", transactional_id)
    try:
        check_name(transactional_id, "transactional_id")
    except InvalidConfig as error:
        raise errors.InvalidRequest(str(error)) from None
    if group is not None:
        try:
            rights.require("read", "group", group)
        except Unauthorized as error:
            raise KafkaError(ErrorCode.group_authorization_failed, str(error)) from None
        check_group(group)
    return transactional_id


def _identity(
    request: InitProducerIdRequest
    | AddOffsetsToTxnRequest
    | TxnOffsetCommitRequest
    | EndTxnRequest,
) -> ProducerIdAndEpoch:
    return ProducerIdAndEpoch(request.producer_id, request.producer_epoch)


def _initialized(code: ErrorCode, producer_id: int = -1, epoch: int = -1) -> InitProducerIdResponse:
    return InitProducerIdResponse(
        throttle_time=NO_THROTTLE,
        error_code=code,
        producer_id=ProducerId(producer_id),
        producer_epoch=i16(epoch),
    )


def _added(request: AddPartitionsToTxnRequest, code: _CodeAt) -> AddPartitionsToTxnResponse:
    topics = array(
        lambda topic: AddPartitionsToTxnTopicResult(
            name=topic.name,
            results_by_partition=array(
                lambda number: AddPartitionsToTxnPartitionResult(
                    partition_index=number, partition_error_code=code((topic.name, number))
                ),
                topic.partitions,
            ),
        ),
        request.v3_and_below_topics,
    )
    return AddPartitionsToTxnResponse(
        throttle_time=NO_THROTTLE, results_by_topic_v3_and_below=topics
    )


def _staged(request: TxnOffsetCommitRequest, code: _CodeAt) -> TxnOffsetCommitResponse:
    topics = partition_codes(
        TxnOffsetCommitResponseTopic, TxnOffsetCommitResponsePartition, request.topics, code
    )
    return TxnOffsetCommitResponse(throttle_time=NO_THROTTLE, topics=topics)
