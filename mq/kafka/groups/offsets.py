"""OffsetCommit, OffsetFetch and OffsetDelete."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from kio.schema.errors import ErrorCode
from kio.schema.offset_commit.v7 import OffsetCommitRequest, OffsetCommitResponse
from kio.schema.offset_commit.v7.request import OffsetCommitRequestTopic
from kio.schema.offset_commit.v7.response import (
    OffsetCommitResponsePartition,
    OffsetCommitResponseTopic,
)
from kio.schema.offset_delete.v0 import OffsetDeleteRequest, OffsetDeleteResponse
from kio.schema.offset_delete.v0.request import OffsetDeleteRequestTopic
from kio.schema.offset_delete.v0.response import (
    OffsetDeleteResponsePartition,
    OffsetDeleteResponseTopic,
)
from kio.schema.offset_fetch.v7 import OffsetFetchRequest, OffsetFetchResponse
from kio.schema.offset_fetch.v7.response import (
    OffsetFetchResponsePartition,
    OffsetFetchResponseTopic,
)
from kio.schema.txn_offset_commit.v3.request import TxnOffsetCommitRequestTopic
from kio.schema.types import TopicName
from kio.static.primitive import i32, i64

from mq.kafka.broker import Broker, NamedPartition
from mq.kafka.call import ApiCall
from mq.kafka.encoding import array
from mq.kafka.error_codes import (
    NO_THROTTLE,
    commit_code_of,
    coordinator_code_of,
    member_code_of,
)
from mq.kafka.groups.members import check_group, sender_of
from mq.protocol.classic_groups import (
    CommitClassic,
    DeleteOffsets,
    FetchedOffsets,
    FetchOffsets,
)
from mq.protocol.errors import Busy, Error, InvalidConfig, MessageTooLarge, Unauthorized
from mq.protocol.groups import MAX_METADATA_BYTES, MAX_NAME_LENGTH, CommittedOffset
from mq.protocol.metadata import PartitionId
from mq.transport.refusal_log import RefusalLog

_FIRST_FETCH_KNOWING_UNSTABLE = 7
_STABILITY_PAUSES_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 1.0)
"""An older client cannot say whether it minds pending offsets, so it waits them out here."""

_Topic = OffsetCommitRequestTopic | OffsetDeleteRequestTopic | TxnOffsetCommitRequestTopic
_TopicResult = TypeVar("_TopicResult")

_Wanted = dict[str, dict[int, None]]
"""The partitions' numbers by topic, each once."""


class OffsetHandler:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._refusals = RefusalLog()

    async def commit(self, call: ApiCall, request: OffsetCommitRequest) -> OffsetCommitResponse:
        generation, instance_id = request.generation_id_or_member_epoch, request.group_instance_id
        sender = sender_of(request.group_id, generation, request.member_id, instance_id)
        self._broker.rights(call).require("read", "group", sender.group)
        offsets, codes = await offsets_to_commit(self._broker, call, request.topics)
        keys = {partition: key for key, (partition, _) in offsets.items()}
        try:
            commit = CommitClassic(sender, tuple(offsets.values()))
            committed = await self._broker.coordinator.ask(call.connection, commit)
        except Error as error:
            if isinstance(error, MessageTooLarge | InvalidConfig):
                self._refusals.add(f"A commit to group {sender.group[:MAX_NAME_LENGTH]!r}. {error}")
            codes |= dict.fromkeys(offsets, commit_code_of(error))
        else:
            unknown = ErrorCode.unknown_topic_or_partition
            codes |= {keys[partition]: unknown for partition in committed.refused}
        return _commit_response(request, lambda key: codes.get(key, ErrorCode.none))

    async def fetch(self, call: ApiCall, request: OffsetFetchRequest) -> OffsetFetchResponse:
        check_group(request.group_id)
        view, rights = self._broker.view, self._broker.rights(call)
        rights.require("see", "group", request.group_id)
        wanted, denied = _wanted(request), set()
        async for name in call.pacer.over(wanted):
            try:
                rights.require("see", "topic", name)
            except Unauthorized:
                denied.add(name)
        ids = {name: view.topic_ids[name] for name in wanted if name in view.topic_ids}
        named = (PartitionId(ids[name], number) for name in ids for number in wanted[name])
        existing = tuple(each for each in named if each in view.partitions)
        asked = FetchOffsets(request.group_id, None if request.topics is None else existing)
        fetched = await self._read(call, asked)
        found = dict(fetched.offsets)
        unstable = set(fetched.unstable if request.require_stable else ())
        if request.topics is None:
            for partition in sorted({*found, *unstable}):
                if topic := view.topics.get(partition.topic_id):
                    ids[topic.name] = topic.id
                    wanted[topic.name][partition.number] = None

        def result_of(name: str, number: int) -> CommittedOffset | ErrorCode:
            if name in denied:
                return ErrorCode.topic_authorization_failed
            if name not in ids:
                return ErrorCode.none
            if (partition := PartitionId(ids[name], number)) in unstable:
                return ErrorCode.unstable_offset_commit
            return found.get(partition) or ErrorCode.none

        return _fetch_response(wanted, result_of, ErrorCode.none)

    async def _read(self, call: ApiCall, asked: FetchOffsets) -> FetchedOffsets:
        for pause_seconds in _STABILITY_PAUSES_SECONDS:
            fetched = await self._broker.coordinator.ask(call.connection, asked)
            if not fetched.unstable or call.version >= _FIRST_FETCH_KNOWING_UNSTABLE:
                return fetched
            await self._broker.loop.sleep(pause_seconds)
        raise Busy("The offsets wait for the outcome of a transaction.")


async def delete(
    broker: Broker, call: ApiCall, request: OffsetDeleteRequest
) -> OffsetDeleteResponse:
    """A group forgets its offsets in topics that it no longer reads."""
    check_group(request.group_id)
    broker.rights(call).require("admin", "group", request.group_id)
    partitions, codes = await _resolve(broker, call, request.topics)
    asked = DeleteOffsets(request.group_id, tuple(partitions.values()))
    refused = set((await broker.coordinator.ask(call.connection, asked)).refused)
    for key, partition in partitions.items():
        codes[key] = ErrorCode.group_subscribed_to_topic if partition in refused else ErrorCode.none
    topics = partition_codes(
        OffsetDeleteResponseTopic, OffsetDeleteResponsePartition, request.topics, codes.__getitem__
    )
    return OffsetDeleteResponse(error_code=ErrorCode.none, throttle_time=NO_THROTTLE, topics=topics)


def refuse_delete(request: OffsetDeleteRequest, error: Error) -> OffsetDeleteResponse:
    code = coordinator_code_of(error)
    return OffsetDeleteResponse(error_code=code, throttle_time=NO_THROTTLE, topics=())


async def offsets_to_commit(
    broker: Broker,
    call: ApiCall,
    topics: Sequence[OffsetCommitRequestTopic | TxnOffsetCommitRequestTopic],
) -> tuple[
    dict[NamedPartition, tuple[PartitionId, CommittedOffset | None]],
    dict[NamedPartition, ErrorCode],
]:
    """The offsets to store, and why each of the others is not."""
    partitions, codes = await _resolve(broker, call, topics)
    offsets: dict[NamedPartition, tuple[PartitionId, CommittedOffset | None]] = {}
    named = ((topic.name, each) for topic in topics for each in topic.partitions)
    async for name, each in call.pacer.over(named):
        key: NamedPartition = name, each.partition_index
        metadata = each.committed_metadata
        if key not in partitions:
            continue
        if len((metadata or "").encode()) > MAX_METADATA_BYTES:
            codes[key] = ErrorCode.offset_metadata_too_large
        else:
            at = _committed_offset_of(each.committed_offset, each.committed_leader_epoch, metadata)
            offsets[key] = partitions[key], at
    return offsets, codes


def partition_codes(
    topic_result: Callable[..., _TopicResult],
    partition_result: Callable[..., object],
    topics: Sequence[_Topic],
    code: Callable[[NamedPartition], ErrorCode],
) -> tuple[_TopicResult, ...]:
    """The topics of a response that has only an error code for each partition."""

    def result(topic: _Topic) -> _TopicResult:
        entries: Sequence[Any] = topic.partitions
        partitions = array(
            lambda each: partition_result(
                partition_index=each.partition_index,
                error_code=code((topic.name, each.partition_index)),
            ),
            entries,
        )
        return topic_result(name=topic.name, partitions=partitions)

    return array(result, topics)


async def _resolve(
    broker: Broker, call: ApiCall, topics: Iterable[_Topic]
) -> tuple[dict[NamedPartition, PartitionId], dict[NamedPartition, ErrorCode]]:
    """The partitions whose offsets the client may change, and a code for each of the others."""
    named = ((topic.name, [each.partition_index for each in topic.partitions]) for topic in topics)
    return await broker.resolve_partitions(call, "read", named)


def _committed_offset_of(
    offset: int, leader_epoch: int, metadata: str | None
) -> CommittedOffset | None:
    """Kafka stores a negative offset, which its clients then read as none."""
    if offset < 0:
        return None
    return CommittedOffset(offset, leader_epoch if leader_epoch >= 0 else None, metadata or "")


def _wanted(request: OffsetFetchRequest) -> _Wanted:
    wanted: _Wanted = defaultdict(dict)
    for topic in request.topics or ():
        wanted[topic.name].update(dict.fromkeys(topic.partition_indexes))
    return wanted


def _commit_response(
    request: OffsetCommitRequest, code: Callable[[NamedPartition], ErrorCode]
) -> OffsetCommitResponse:
    topics = partition_codes(
        OffsetCommitResponseTopic, OffsetCommitResponsePartition, request.topics, code
    )
    return OffsetCommitResponse(throttle_time=NO_THROTTLE, topics=topics)


def _fetch_response(
    wanted: _Wanted, result: Callable[[str, int], CommittedOffset | ErrorCode], code: ErrorCode
) -> OffsetFetchResponse:
    topics = array(
        lambda name: OffsetFetchResponseTopic(
            name=TopicName(name),
            partitions=array(lambda number: _fetched(number, result(name, number)), wanted[name]),
        ),
        wanted,
    )
    return OffsetFetchResponse(throttle_time=NO_THROTTLE, topics=topics, error_code=code)


def _fetched(number: int, result: CommittedOffset | ErrorCode) -> OffsetFetchResponsePartition:
    if isinstance(result, ErrorCode):
        return OffsetFetchResponsePartition(
            partition_index=i32(number), committed_offset=i64(-1), metadata="", error_code=result
        )
    return OffsetFetchResponsePartition(
        partition_index=i32(number),
        committed_offset=i64(result.offset),
        committed_leader_epoch=i32(-1 if result.leader_epoch is None else result.leader_epoch),
        metadata=result.metadata,
        error_code=ErrorCode.none,
    )


def refuse_commit(request: OffsetCommitRequest, error: Error) -> OffsetCommitResponse:
    return _commit_response(request, lambda _: commit_code_of(error))


def refuse_fetch(request: OffsetFetchRequest, error: Error) -> OffsetFetchResponse:
    """Version 1 has a code only for each partition."""
    code = member_code_of(error) if isinstance(error, InvalidConfig) else commit_code_of(error)
    return _fetch_response(_wanted(request), lambda *_: code, code)
