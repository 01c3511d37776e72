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

_Outcomes = dict[NamedPartition, Offsets | Error]


class _Question(NamedTuple):
    topic: str
    number: int
    current_epoch: int
    timestamp_ms: int | None = None
    epoch: int | None = None


async def list_offsets(
    broker: Broker, call: ApiCall, request: offsets_request.ListOffsetsRequest
) -> offsets_response.ListOffsetsResponse:
    questions = [
        _Question(
            topic.name,
            asked.partition_index,
            asked.current_leader_epoch,
            timestamp_ms=asked.timestamp if asked.timestamp >= 0 else None,
        )
        for topic in request.topics
        async for asked in call.pace.over(topic.partitions)
    ]
    return _offsets(request, await _ask(broker, call, questions), call.version)


async def find_epoch_ends(
    broker: Broker, call: ApiCall, request: epochs_request.OffsetForLeaderEpochRequest
) -> epochs_response.OffsetForLeaderEpochResponse:
    questions = [
        _Question(
            topic.topic,
            asked.partition,
            asked.current_leader_epoch,
            epoch=asked.leader_epoch if asked.leader_epoch >= 0 else None,
        )
        for topic in request.topics
        async for asked in call.pace.over(topic.partitions)
    ]
    return _epochs(request, await _ask(broker, call, questions))


def refuse_offsets(
    request: offsets_request.ListOffsetsRequest, error: Error
) -> offsets_response.ListOffsetsResponse:
    return _offsets(request, defaultdict(lambda: error), version=1)


def refuse_epochs(
    request: epochs_request.OffsetForLeaderEpochRequest, error: Error
) -> epochs_response.OffsetForLeaderEpochResponse:
    return _epochs(request, defaultdict(lambda: error))


async def _ask(broker: Broker, call: ApiCall, questions: list[_Question]) -> _Outcomes:
    """One native request at a time, since a shard runs only so many searches."""
    rights, outcomes = broker.rights(call), _Outcomes()
    times_named = Counter((question.topic, question.number) for question in questions)
    alike: dict[tuple[int, int | None, int | None], dict[PartitionId, NamedPartition]] = (
        defaultdict(dict)
    )
    async for topic, number, current_epoch, timestamp_ms, epoch in call.pace.over(questions):
        try:
            if times_named[topic, number] > 1:
                raise InvalidRequest("The request names the partition twice.")
            led = broker.local_leader(rights, "see", topic, number, current_epoch)
        except Error as error:
            outcomes[topic, number] = error.with_traceback(None)
        else:
            alike[led.shard, timestamp_ms, epoch][led.partition] = topic, number
    for (shard, timestamp_ms, epoch), keys in alike.items():
        request = ListOffsets(tuple(keys), timestamp_ms, leader_epoch=epoch)
        found = await broker.shards.ask(call.connection, shard, request)
        for key, offsets in zip(keys.values(), found, strict=True):
            outcomes[key] = offsets if isinstance(offsets, Offsets) else offsets.failure.error()
    return outcomes


def _offsets(
    request: offsets_request.ListOffsetsRequest, outcomes: _Outcomes, version: int
) -> offsets_response.ListOffsetsResponse:
    def answer(
        topic: str, asked: offsets_request.ListOffsetsPartition
    ) -> offsets_response.ListOffsetsPartitionResponse:
        outcome = outcomes[topic, asked.partition_index]
        code, offset, timestamp_ms, epoch = ErrorCode.none, _UNKNOWN, _UNKNOWN, _UNKNOWN
        if isinstance(outcome, Error):
            code = _offsets_code(outcome, version)
        elif asked.timestamp < _EARLIEST:
            code = code_of(UnsupportedVersion("Later versions have other special times."))
        else:
            end = outcome.stable if request.isolation_level else outcome.end
            if asked.timestamp == _EARLIEST:
                offset, epoch = outcome.start, outcome.start_epoch
            elif asked.timestamp == _LATEST:
                offset, epoch = end, outcome.leader_epoch
            elif outcome.record_at_time and outcome.at_time is not None and outcome.at_time < end:
                offset, (timestamp_ms, epoch) = outcome.at_time, outcome.record_at_time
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
            partitions=array(lambda each: answer(topic.name, each), topic.partitions),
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
    request: epochs_request.OffsetForLeaderEpochRequest, outcomes: _Outcomes
) -> epochs_response.OffsetForLeaderEpochResponse:
    def answer(
        topic: str, asked: epochs_request.OffsetForLeaderPartition
    ) -> epochs_response.EpochEndOffset:
        outcome = outcomes[topic, asked.partition]
        code, epoch, end_offset = ErrorCode.none, _UNKNOWN, _UNKNOWN
        if isinstance(outcome, Unavailable):  # The one code after which every client asks again.
            code = ErrorCode.not_leader_or_follower
        elif isinstance(outcome, Error):
            code = code_of(outcome)
        elif outcome.epoch_end:
            epoch, end_offset = outcome.epoch_end
        return epochs_response.EpochEndOffset(
            error_code=code,
            partition=asked.partition,
            leader_epoch=i32(epoch),
            end_offset=i64(end_offset),
        )

    topics = array(
        lambda each: epochs_response.OffsetForLeaderTopicResult(
            topic=each.topic, partitions=array(lambda one: answer(each.topic, one), each.partitions)
        ),
        request.topics,
    )
    return epochs_response.OffsetForLeaderEpochResponse(throttle_time=NO_THROTTLE, topics=topics)
