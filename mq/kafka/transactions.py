"""A transactional producer's requests, and its enrolment with a leader that has forgotten it."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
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

from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.connections.connection import Connection
from mq.kafka.control import control
from mq.kafka.encoding import array
from mq.kafka.error_codes import NO_THROTTLE, KafkaError, coordinator_code_of
from mq.kafka.groups.offsets import offsets_to_commit
from mq.kafka.groups.terms import check_group, sender_of
from mq.kafka.places import NamedPartition, resolve_partitions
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
from mq.protocol.transactions import TRANSACTION_TIMEOUT_MS, TransactionTicket

Reply = TypeVar("Reply")
_CodeAt = Callable[[NamedPartition], ErrorCode]

_HOLD_SECONDS = 2.0
"""A request waits here for so long before its client is told to back off and ask again."""

_PAUSE_SECONDS = (0.005, 0.1)
"""The first, which doubles, and the longest."""

_REENROL_SECONDS = 5.0
_FIRST_INIT_KNOWING_FENCED = 4

_CODES: dict[type[Error], ErrorCode] = {
    errors.Busy: ErrorCode.concurrent_transactions,
    errors.TransactionAborted: ErrorCode.invalid_producer_id_mapping,
    errors.StaleGeneration: ErrorCode.illegal_generation,
    errors.InstanceFenced: ErrorCode.fenced_instance_id,
}


def apis(broker: Broker) -> tuple[Api, ...]:
    return (
        control(
            AddPartitionsToTxnRequest,
            AddPartitionsToTxnResponse,
            partial(_add_partitions, broker),
            lambda request, error: _added(request, lambda _: _code_of(error)),
        ),
        control(
            AddOffsetsToTxnRequest,
            AddOffsetsToTxnResponse,
            partial(_add_group, broker),
            lambda _, error: _group_added(_code_of(error)),
        ),
        control(
            TxnOffsetCommitRequest,
            TxnOffsetCommitResponse,
            partial(_stage, broker),
            lambda request, error: _staged(request, lambda _: _staging_code_of(error)),
        ),
        control(
            EndTxnRequest,
            EndTxnResponse,
            partial(_end, broker),
            lambda _, error: _ended(_code_of(error)),
        ),
    )


async def init_transactional(
    broker: Broker, call: ApiCall, request: InitProducerIdRequest
) -> InitProducerIdResponse:
    try:
        ticket = await _init(broker, call, request)
    except Error as error:
        code, producer_id, epoch = _code_of(error), -1, -1
        if isinstance(error, errors.Fenced) and call.version >= _FIRST_INIT_KNOWING_FENCED:
            code = ErrorCode.producer_fenced
    else:
        code, producer_id, epoch = ErrorCode.none, ticket.producer_id, ticket.epoch
    return InitProducerIdResponse(
        throttle_time=NO_THROTTLE,
        error_code=code,
        producer_id=ProducerId(producer_id),
        producer_epoch=i16(epoch),
    )


async def add_partition_again(
    broker: Broker,
    connection: Connection,
    transactional_id: str | None,
    producer_id: int,
    epoch: int,
    partition: PartitionId,
) -> None:
    """After `NotEnrolled`, since Kafka's clients enrol only once. Then send the batch again."""
    if transactional_id is None:
        raise KafkaError(ErrorCode.invalid_txn_state, "The request names no transactional id.")
    request = AddPartitionsAgain(
        transactional_id, ProducerIdAndEpoch(producer_id, epoch), (partition,)
    )
    try:
        await broker.coordinators.ask_active(connection, request, _REENROL_SECONDS)
    except Error as error:
        # The coordinator's own codes would end a produce request for good.
        code = ErrorCode.not_enough_replicas if error.retriable else _code_of(error)
        raise KafkaError(code, str(error)) from None


async def _init(broker: Broker, call: ApiCall, request: InitProducerIdRequest) -> TransactionTicket:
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


async def _add_partitions(
    broker: Broker, call: ApiCall, request: AddPartitionsToTxnRequest
) -> AddPartitionsToTxnResponse:
    """All of them are added, or none."""
    name = _allowed(broker, call, request.v3_and_below_transactional_id)
    named = ((topic.name, topic.partitions) for topic in request.v3_and_below_topics)
    partitions, codes = await resolve_partitions(broker, call, "write", named)
    if codes:
        return _added(request, lambda place: codes.get(place, ErrorCode.operation_not_attempted))
    if partitions:
        # A leader that misses it is told again when the first batch comes.
        identity = ProducerIdAndEpoch(
            request.v3_and_below_producer_id, request.v3_and_below_producer_epoch
        )
        await _ask(broker, call, AddPartitionsClassic(name, identity, tuple(partitions.values())))
    return _added(request, lambda _: ErrorCode.none)


async def _add_group(
    broker: Broker, call: ApiCall, request: AddOffsetsToTxnRequest
) -> AddOffsetsToTxnResponse:
    name = _allowed(broker, call, request.transactional_id, request.group_id)
    await _ask(broker, call, AddGroupToTransaction(name, _identity(request), request.group_id))
    return _group_added(ErrorCode.none)


async def _stage(
    broker: Broker, call: ApiCall, request: TxnOffsetCommitRequest
) -> TxnOffsetCommitResponse:
    name = _allowed(broker, call, request.transactional_id, request.group_id)
    member = request.generation_id, request.member_id, request.group_instance_id
    found, codes = await offsets_to_commit(broker, call, request.topics)
    codes |= {place: ErrorCode.offset_out_of_range for place, (_, at) in found.items() if not at}
    offsets = tuple((partition, at) for partition, at in found.values() if at)
    staging = StageOffsets(name, _identity(request), sender_of(request.group_id, *member), offsets)
    await _ask(broker, call, staging)
    return _staged(request, lambda place: codes.get(place, ErrorCode.none))


async def _end(broker: Broker, call: ApiCall, request: EndTxnRequest) -> EndTxnResponse:
    name = _allowed(broker, call, request.transactional_id)
    ended = await _ask(broker, call, EndClassic(name, _identity(request), request.committed))
    as_asked = (ended.outcome == "committed") == request.committed
    return _ended(ErrorCode.none if as_asked else ErrorCode.invalid_txn_state)


async def _ask(broker: Broker, call: ApiCall, request: Request[Reply]) -> Reply:
    """It is never repeated once its client has gone, and so may be in its next transaction."""
    deadline, pause_seconds = time.monotonic() + _HOLD_SECONDS, _PAUSE_SECONDS[0]
    request = replace(request, connected_at=call.connection.accepted_at)
    while True:
        try:
            return await broker.coordinators.ask(call.connection, request)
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


def _code_of(error: Error) -> ErrorCode:
    denied = ErrorCode.transactional_id_authorization_failed
    return _CODES.get(type(error)) or coordinator_code_of(error, denied)


def _staging_code_of(error: Error) -> ErrorCode:
    """In Kafka the group's coordinator answers this request, so clients expect its codes."""
    if isinstance(error, Busy):
        return ErrorCode.coordinator_load_in_progress
    if isinstance(error, errors.MessageTooLarge | InvalidConfig):
        return ErrorCode.invalid_commit_offset_size
    return _code_of(error)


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


def _group_added(code: ErrorCode) -> AddOffsetsToTxnResponse:
    return AddOffsetsToTxnResponse(throttle_time=NO_THROTTLE, error_code=code)


def _staged(request: TxnOffsetCommitRequest, code: _CodeAt) -> TxnOffsetCommitResponse:
    topics = array(
        lambda topic: TxnOffsetCommitResponseTopic(
            name=topic.name,
            partitions=array(
                lambda each: TxnOffsetCommitResponsePartition(
                    partition_index=each.partition_index,
                    error_code=code((topic.name, each.partition_index)),
                ),
                topic.partitions,
            ),
        ),
        request.topics,
    )
    return TxnOffsetCommitResponse(throttle_time=NO_THROTTLE, topics=topics)


def _ended(code: ErrorCode) -> EndTxnResponse:
    return EndTxnResponse(throttle_time=NO_THROTTLE, error_code=code)
