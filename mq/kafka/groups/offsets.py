"""OffsetCommit and OffsetFetch."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from kio.schema.errors import ErrorCode
from kio.schema.offset_commit.v7 import OffsetCommitRequest, OffsetCommitResponse
from kio.schema.offset_commit.v7.request import OffsetCommitRequestTopic
from kio.schema.offset_commit.v7.response import (
    OffsetCommitResponsePartition,
    OffsetCommitResponseTopic,
)
from kio.schema.offset_fetch.v7 import OffsetFetchRequest, OffsetFetchResponse
from kio.schema.offset_fetch.v7.response import (
    OffsetFetchResponsePartition,
    OffsetFetchResponseTopic,
)
from kio.schema.txn_offset_commit.v3.request import TxnOffsetCommitRequestTopic
from kio.schema.types import TopicName
from kio.static.primitive import i32, i64

from mq.kafka.api import Api
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.control import control
from mq.kafka.encoding import array
from mq.kafka.error_codes import NO_THROTTLE
from mq.kafka.groups.terms import (
    check_group,
    committed_offset_of,
    locate,
    member_code_of,
    sender_of,
)
from mq.kafka.places import NamedPartition
from mq.protocol.classic_groups import CommitClassic, FetchedOffsets, FetchOffsets
from mq.protocol.errors import Busy, Error, InvalidConfig, MessageTooLarge, Unauthorized
from mq.protocol.groups import MAX_METADATA_BYTES, MAX_NAME_LENGTH, CommittedOffset
from mq.protocol.metadata import PartitionId
from mq.transport.refusal_log import RefusalLog

_FIRST_FETCH_KNOWING_UNSTABLE = 7
_STABILITY_PAUSES_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 1.0)
"""An older client cannot say whether it minds pending offsets, so it waits them out here."""

_Wanted = dict[str, dict[int, None]]
"""The partitions' numbers by topic, each once."""


class OffsetHandler:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._refusals = RefusalLog()

    def apis(self) -> tuple[Api, ...]:
        return (
            control(OffsetCommitRequest, OffsetCommitResponse, self._commit, _refuse, first=2),
            control(OffsetFetchRequest, OffsetFetchResponse, self._fetch, _refuse_fetch, first=1),
        )

    async def _commit(self, call: ApiCall, request: OffsetCommitRequest) -> OffsetCommitResponse:
        generation, instance_id = request.generation_id_or_member_epoch, request.group_instance_id
        sender = sender_of(request.group_id, generation, request.member_id, instance_id)
        self._broker.rights(call).require("read", "group", sender.group)
        offsets, codes = await offsets_to_commit(self._broker, call, request.topics)
        places = {partition: place for place, (partition, _) in offsets.items()}
        try:
            commit = CommitClassic(sender, tuple(offsets.values()))
            committed = await self._broker.coordinators.ask(call.connection, commit)
        except Error as error:
            if isinstance(error, MessageTooLarge | InvalidConfig):
                self._refusals.add(f"A commit to group {sender.group[:MAX_NAME_LENGTH]!r}. {error}")
            codes |= dict.fromkeys(offsets, _code_of(error))
        else:
            unknown = ErrorCode.unknown_topic_or_partition
            codes |= {places[partition]: unknown for partition in committed.refused}
        return _commit_response(request, lambda place: codes.get(place, ErrorCode.none))

    async def _fetch(self, call: ApiCall, request: OffsetFetchRequest) -> OffsetFetchResponse:
        check_group(request.group_id)
        view, rights = self._broker.view, self._broker.rights(call)
        rights.require("see", "group", request.group_id)
        wanted, denied = _wanted(request), set()
        async for name in call.pace.over(wanted):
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

        def outcome(name: str, number: int) -> CommittedOffset | ErrorCode:
            if name in denied:
                return ErrorCode.topic_authorization_failed
            if name not in ids:
                return ErrorCode.none
            if (partition := PartitionId(ids[name], number)) in unstable:
                return ErrorCode.unstable_offset_commit
            return found.get(partition) or ErrorCode.none

        return _fetch_response(wanted, outcome, ErrorCode.none)

    async def _read(self, call: ApiCall, asked: FetchOffsets) -> FetchedOffsets:
        for pause_seconds in _STABILITY_PAUSES_SECONDS:
            fetched = await self._broker.coordinators.ask(call.connection, asked)
            if not fetched.unstable or call.version >= _FIRST_FETCH_KNOWING_UNSTABLE:
                return fetched
            await self._broker.loop.sleep(pause_seconds)
        raise Busy("The offsets wait for the outcome of a transaction.")


async def offsets_to_commit(
    broker: Broker,
    call: ApiCall,
    topics: Sequence[OffsetCommitRequestTopic | TxnOffsetCommitRequestTopic],
) -> tuple[
    dict[NamedPartition, tuple[PartitionId, CommittedOffset | None]],
    dict[NamedPartition, ErrorCode],
]:
    """The offsets to store, and why each of the others is not."""
    partitions, codes = await locate(broker, call, topics)
    offsets: dict[NamedPartition, tuple[PartitionId, CommittedOffset | None]] = {}
    named = ((topic.name, each) for topic in topics for each in topic.partitions)
    async for name, each in call.pace.over(named):
        place: NamedPartition = name, each.partition_index
        metadata = each.committed_metadata
        if place not in partitions:
            continue
        if len((metadata or "").encode()) > MAX_METADATA_BYTES:
            codes[place] = ErrorCode.offset_metadata_too_large
        else:
            at = committed_offset_of(each.committed_offset, each.committed_leader_epoch, metadata)
            offsets[place] = partitions[place], at
    return offsets, codes


def _wanted(request: OffsetFetchRequest) -> _Wanted:
    wanted: _Wanted = defaultdict(dict)
    for topic in request.topics or ():
        wanted[topic.name].update(dict.fromkeys(topic.partition_indexes))
    return wanted


def _code_of(error: Error) -> ErrorCode:
    if isinstance(error, Busy):
        return ErrorCode.coordinator_load_in_progress
    if isinstance(error, MessageTooLarge | InvalidConfig):
        return ErrorCode.invalid_commit_offset_size
    return member_code_of(error)


def _commit_response(
    request: OffsetCommitRequest, code: Callable[[NamedPartition], ErrorCode]
) -> OffsetCommitResponse:
    topics = array(
        lambda topic: OffsetCommitResponseTopic(
            name=topic.name,
            partitions=array(
                lambda each: OffsetCommitResponsePartition(
                    partition_index=each.partition_index,
                    error_code=code((topic.name, each.partition_index)),
                ),
                topic.partitions,
            ),
        ),
        request.topics,
    )
    return OffsetCommitResponse(throttle_time=NO_THROTTLE, topics=topics)


def _fetch_response(
    wanted: _Wanted, outcome: Callable[[str, int], CommittedOffset | ErrorCode], code: ErrorCode
) -> OffsetFetchResponse:
    topics = array(
        lambda name: OffsetFetchResponseTopic(
            name=TopicName(name),
            partitions=array(lambda number: _fetched(number, outcome(name, number)), wanted[name]),
        ),
        wanted,
    )
    return OffsetFetchResponse(throttle_time=NO_THROTTLE, topics=topics, error_code=code)


def _fetched(number: int, outcome: CommittedOffset | ErrorCode) -> OffsetFetchResponsePartition:
    if isinstance(outcome, ErrorCode):
        return OffsetFetchResponsePartition(
            partition_index=i32(number), committed_offset=i64(-1), metadata="", error_code=outcome
        )
    return OffsetFetchResponsePartition(
        partition_index=i32(number),
        committed_offset=i64(outcome.offset),
        committed_leader_epoch=i32(-1 if outcome.leader_epoch is None else outcome.leader_epoch),
        metadata=outcome.metadata,
        error_code=ErrorCode.none,
    )


def _refuse(request: OffsetCommitRequest, error: Error) -> OffsetCommitResponse:
    return _commit_response(request, lambda _: _code_of(error))


def _refuse_fetch(request: OffsetFetchRequest, error: Error) -> OffsetFetchResponse:
    """Version 1 has a code only for each partition."""
    code = member_code_of(error) if isinstance(error, InvalidConfig) else _code_of(error)
    return _fetch_response(_wanted(request), lambda *_: code, code)
