"""DeleteRecords, which a client sends to each partition's leader."""

import time
from collections.abc import Mapping

from kio.schema.delete_records.v1.request import DeleteRecordsRequest
from kio.schema.delete_records.v1.response import (
    DeleteRecordsPartitionResult,
    DeleteRecordsResponse,
    DeleteRecordsTopicResult,
)
from kio.schema.errors import ErrorCode
from kio.static.primitive import i32, i64

from mq.kafka.admin.changes import RETRY_SECONDS, ChangeResult, deadline_of
from mq.kafka.broker import Broker, NamedPartition
from mq.kafka.call import ApiCall
from mq.kafka.encoding import array
from mq.kafka.error_codes import NO_THROTTLE
from mq.protocol.control import DeleteRecords
from mq.protocol.errors import Error, InvalidConfig, NotLeader, OffsetOutOfRange, TimedOut
from mq.protocol.limits import MAX_REQUEST_ENTRIES
from mq.protocol.metadata import PartitionId
from mq.transport.futures import Future, gather, spawn

_HIGH_WATERMARK = -1
_NO_OFFSET = -1

_Wanted = dict[NamedPartition, tuple[PartitionId, int | None]]


async def delete(
    broker: Broker, call: ApiCall, request: DeleteRecordsRequest
) -> DeleteRecordsResponse:
    rights, deadline = broker.rights(call), deadline_of(request.timeout)
    offsets = {(t.name, p.partition_index): p.offset for t in request.topics for p in t.partitions}
    results: dict[NamedPartition, int | Error] = {}
    by_shard: dict[int, _Wanted] = {}
    async for key, offset in call.pacer.over(offsets.items()):
        name, number = key
        try:
            rights.require("admin", "topic", name)
            partition = PartitionId(broker.topic(name).id, number)
            shard = broker.shard_leading(partition)
            if offset < _HIGH_WATERMARK:
                raise OffsetOutOfRange(f"{offset} is not an offset.")
        except Error as error:
            results[key] = error.with_traceback(None)
        else:
            below = None if offset == _HIGH_WATERMARK else offset
            by_shard.setdefault(shard, {})[key] = partition, below

    async def ask(shard: int, wanted: _Wanted) -> None:
        while wanted and not (ended.done or call.connection.closed):
            keys = list(wanted)[:MAX_REQUEST_ENTRIES]
            starts = await _ask_shard(broker, call, shard, [wanted[key] for key in keys])
            for key, result in zip(keys, starts, strict=True):
                results[key] = result
                if not _is_transient(result):
                    del wanted[key]
            if wanted:
                await broker.loop.sleep(RETRY_SECONDS)

    ended: Future[None] = Future()
    timer = broker.loop.after(deadline - time.monotonic(), lambda: ended.settle(None))
    asking = spawn(gather(ask(shard, wanted) for shard, wanted in by_shard.items()))
    asking.when_done(lambda: ended.settle(None))
    await ended
    timer.cancel()
    return _response(
        request, dict(results), TimedOut("The replicas have yet to save the deletion.")
    )


def refuse(request: DeleteRecordsRequest, error: Error) -> DeleteRecordsResponse:
    return _response(request, {}, error)


async def _ask_shard(
    broker: Broker, call: ApiCall, shard: int, below: list[tuple[PartitionId, int | None]]
) -> list[int | Error]:
    try:
        starts = await broker.shards.ask(call.connection, shard, DeleteRecords(tuple(below)))
    except Error as error:
        return [error] * len(below)
    return [start if isinstance(start, int) else start.error() for start in starts]


def _is_transient(result: int | Error) -> bool:
    """Whether this same leader may succeed later."""
    return isinstance(result, Error) and result.retriable and not isinstance(result, NotLeader)


def _response(
    request: DeleteRecordsRequest, results: Mapping[NamedPartition, int | Error], otherwise: Error
) -> DeleteRecordsResponse:
    def result(name: str, number: i32) -> DeleteRecordsPartitionResult:
        start, code = _start_and_code(results.get((name, number), otherwise))
        return DeleteRecordsPartitionResult(
            partition_index=number, low_watermark=i64(start), error_code=code
        )

    topics = array(
        lambda topic: DeleteRecordsTopicResult(
            name=topic.name,
            partitions=array(
                lambda each: result(topic.name, each.partition_index), topic.partitions
            ),
        ),
        request.topics,
    )
    return DeleteRecordsResponse(throttle_time=NO_THROTTLE, topics=topics)


def _start_and_code(result: int | Error) -> tuple[int, ErrorCode]:
    if isinstance(result, int):
        return result, ErrorCode.none
    if type(result) is InvalidConfig:  # The topic is only compacted.
        return _NO_OFFSET, ErrorCode.policy_violation
    return _NO_OFFSET, ChangeResult.of(result).code
