"""ListOffsets and OffsetForLeaderEpoch: where a partition starts and ends, and where a time or a
leader epoch falls in it. Both are the native `ListOffsets`."""

from collections import Counter, defaultdict
from typing import NamedTuple

from kio.schema.errors import ErrorCode
from kio.schema.list_offsets.v5 import request as offsets_request
from kio.schema.list_offsets.v5 import response as offsets_response
from kio.schema.offset_for_leader_epoch.v3 import request as epochs_request
from kio.schema.offset_for_leader_epoch.v3 import response as epochs_response
from kio.static.primitive import i32, i64

from mq.kafka.broker import Broker, NamedPartition
from mq.kafka.call import ApiCall
from mq.kafka.encoding import array
from mq.kafka.error_codes import NO_THROTTLE, code_of
from mq.protocol.control import ListOffsets, Offsets
from mq.protocol.errors import Error, InvalidRequest, NotLeader, Unavailable, UnsupportedVersion
from mq.protocol.metadata import PartitionId

_LATEST, _EARLIEST = -1, -2
_UNKNOWN = -1

_Results = dict[NamedPartition, Offsets | Error]


class _Query(NamedTuple):
    topic: str
    number: int
    current_epoch: int
    timestamp_ms: int | None = None
    epoch: int | None = None


async def list_offsets(
    broker: Broker, call: ApiCall, request: offsets_request.ListOffsetsRequest
) -> offsets_response.ListOffsetsResponse:
    queries = [
        _Query(
            topic.name,
            asked.partition_index,
            asked.current_leader_epoch,
            timestamp_ms=asked.timestamp if asked.timestamp >= 0 else None,
        )
        for topic in request.topics
        async for asked in call.pacer.over(topic.partitions)
    ]
    return _offsets(request, await _ask(broker, call, queries), call.version)


async def find_epoch_ends(
    broker: Broker, call: ApiCall, request: epochs_request.OffsetForLeaderEpochRequest
) -> epochs_response.OffsetForLeaderEpochResponse:
    queries = [
        _Query(
            topic.topic,
            asked.partition,
            asked.current_leader_epoch,
            epoch=asked.leader_epoch if asked.leader_epoch >= 0 else None,
        )
        for topic in request.topics
        async for asked in call.pacer.over(topic.partitions)
    ]
    return _epochs(request, await _ask(broker, call, queries))


def refuse_offsets(
    request: offsets_request.ListOffsetsRequest, error: Error
) -> offsets_response.ListOffsetsResponse:
    return _offsets(request, defaultdict(lambda: error), version=1)


def refuse_epochs(
    request: epochs_request.OffsetForLeaderEpochRequest, error: Error
) -> epochs_response.OffsetForLeaderEpochResponse:
    return _epochs(request, defaultdict(lambda: error))


async def _ask(broker: Broker, call: ApiCall, queries: list[_Query]) -> _Results:
    """One native request at a time, since a shard runs only so many searches."""
    rights, results = broker.rights(call), _Results()
    times_named = Counter((query.topic, query.number) for query in queries)
    alike: dict[tuple[int, int | None, int | None], dict[PartitionId, NamedPartition]] = (
        defaultdict(dict)
    )
    async for topic, number, current_epoch, timestamp_ms, epoch in call.pacer.over(queries):
        try:
            if times_named[topic, number] > 1:
                raise InvalidRequest("The request names the partition twice.")
            leader = broker.local_leader(rights, "see", topic, number, current_epoch)
        except Error as error:
            results[topic, number] = error.with_traceback(None)
        else:
            alike[leader.shard, timestamp_ms, epoch][leader.partition] = topic, number
    for (shard, timestamp_ms, epoch), keys in alike.items():
        request = ListOffsets(tuple(keys), timestamp_ms, leader_epoch=epoch)
        found = await broker.shards.ask(call.connection, shard, request)
        for key, offsets in zip(keys.values(), found, strict=True):
            results[key] = offsets if isinstance(offsets, Offsets) else offsets.failure.error()
    return results


def _offsets(
    request: offsets_request.ListOffsetsRequest, results: _Results, version: int
) -> offsets_response.ListOffsetsResponse:
    def response(
        topic: str, asked: offsets_request.ListOffsetsPartition
    ) -> offsets_response.ListOffsetsPartitionResponse:
        result = results[topic, asked.partition_index]
        code, offset, timestamp_ms, epoch = ErrorCode.none, _UNKNOWN, _UNKNOWN, _UNKNOWN
        if isinstance(result, Error):
            code = _offsets_code(result, version)
        elif asked.timestamp < _EARLIEST:
            code = code_of(UnsupportedVersion("Later versions have other special times."))
        else:
            end = result.stable if request.isolation_level else result.end
            if asked.timestamp == _EARLIEST:
                offset, epoch = result.start, result.start_epoch
            elif asked.timestamp == _LATEST:
                offset, epoch = end, result.leader_epoch
            elif result.record_at_time and result.at_time is not None and result.at_time < end:
                offset, (timestamp_ms, epoch) = result.at_time, result.record_at_time
        return offsets_response.ListOffsetsPartitionResponse(
            partition_index=asked.partition_index,
            error_code=code,
            timestamp=i64(timestamp_ms),
            offset=i64(offset),
            leader_epoch=i32(epoch),
        )

    topics = array(
        lambda topic: offsets_response.ListOffsetsTopicResponse(
            name=topic.name,
            partitions=array(lambda each: response(topic.name, each), topic.partitions),
        ),
        request.topics,
    )
    return offsets_response.ListOffsetsResponse(throttle_time=NO_THROTTLE, topics=topics)


def _offsets_code(error: Error, version: int) -> ErrorCode:
    """Above all, a new leader does not know its end yet (KIP-207)."""
    if isinstance(error, Unavailable) and not isinstance(error, NotLeader):
        return ErrorCode.offset_not_available if version >= 5 else ErrorCode.leader_not_available
    return code_of(error)


def _epochs(
    request: epochs_request.OffsetForLeaderEpochRequest, results: _Results
) -> epochs_response.OffsetForLeaderEpochResponse:
    def response(
        topic: str, asked: epochs_request.OffsetForLeaderPartition
    ) -> epochs_response.EpochEndOffset:
        result = results[topic, asked.partition]
        code, epoch, end_offset = ErrorCode.none, _UNKNOWN, _UNKNOWN
        if isinstance(result, Unavailable):  # The one code after which every client asks again.
            code = ErrorCode.not_leader_or_follower
        elif isinstance(result, Error):
            code = code_of(result)
        elif result.epoch_end:
            epoch, end_offset = result.epoch_end
        return epochs_response.EpochEndOffset(
            error_code=code,
            partition=asked.partition,
            leader_epoch=i32(epoch),
            end_offset=i64(end_offset),
        )

    topics = array(
        lambda each: epochs_response.OffsetForLeaderTopicResult(
            topic=each.topic,
            partitions=array(lambda one: response(each.topic, one), each.partitions),
        ),
        request.topics,
    )
    return epochs_response.OffsetForLeaderEpochResponse(throttle_time=NO_THROTTLE, topics=topics)
