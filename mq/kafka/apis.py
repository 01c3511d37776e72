"""The APIs that the listener serves: one table of their versions and handlers.

Produce and Fetch have codecs of their own, which copy no records. Any other API is a coroutine that
takes and returns kio's classes of its last version, whichever version the client speaks.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

from kio.index import KioIndexError, load_request_schema, load_response_schema
from kio.schema.api_versions.v4 import ApiVersionsRequest, ApiVersionsResponse
from kio.schema.api_versions.v4.response import ApiVersion
from kio.schema.errors import ErrorCode
from kio.static.primitive import i16

from mq.kafka import decoding, find_coordinator
from mq.kafka import transactions as txn
from mq.kafka.admin import configs, delete_records, topics
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.encoding import encode
from mq.kafka.error_codes import NO_THROTTLE
from mq.kafka.fetch import codec as fetch_codec
from mq.kafka.fetch import list_offsets
from mq.kafka.fetch.handler import FetchHandler
from mq.kafka.groups import admin as groups
from mq.kafka.groups import members, offsets
from mq.kafka.limits import MAX_REQUEST_BYTES
from mq.kafka.metadata import MetadataHandler
from mq.kafka.pacing import at_once
from mq.kafka.produce.handler import ProduceHandler
from mq.protocol.errors import Error, UnsupportedVersion
from mq.protocol.limits import MAX_CONTROL_BYTES
from mq.transport.futures import spawn

Request = TypeVar("Request")
Response = TypeVar("Response")

# A version's module is imported when a client first speaks it: each takes some milliseconds.
_request_schema = cache(load_request_schema)


@dataclass(frozen=True, slots=True)
class Api:
    key: int
    name: str
    versions: range
    serve: Callable[[ApiCall], object]
    """Answers the call, now or later. If it raises, the connection is closed."""

    flexible_from: int | None = None
    """The first version whose headers end in tagged fields."""

    pipelined: bool = False
    """Whether a call begins while earlier pipelined ones are unanswered. Any other runs alone on
    its connection, as all do in Kafka."""

    max_bytes: int = MAX_CONTROL_BYTES


def table(broker: Broker) -> tuple[Api, ...]:
    produce, fetch, metadata = ProduceHandler(broker), FetchHandler(broker), MetadataHandler(broker)
    member, offset = members.MemberHandler(broker), offsets.OffsetHandler(broker)

    def row(
        name: str,
        first: int,
        last: int,
        handler: Callable[[Broker, ApiCall, Request], Awaitable[Response]],
        refuse: Callable[[Request, Error], Response] | None = None,
    ) -> Api:
        return kio_api(name, first, last, partial(handler, broker), refuse)

    return (
        # Discovery. `ApiTable` adds ApiVersions.
        kio_api("Metadata", 0, 8, metadata.serve),
        row("FindCoordinator", 0, 2, find_coordinator.find, find_coordinator.refuse),
        # Records
        Api(0, "Produce", range(9), produce.serve, pipelined=True, max_bytes=MAX_REQUEST_BYTES),
        Api(1, "Fetch", fetch_codec.VERSIONS, fetch.serve),
        row("ListOffsets", 1, 5, list_offsets.list_offsets, list_offsets.refuse_offsets),
        row("OffsetForLeaderEpoch", 2, 3, list_offsets.find_epoch_ends, list_offsets.refuse_epochs),
        # Groups
        kio_api("JoinGroup", 0, 9, member.join, member.refuse_join),
        kio_api("SyncGroup", 0, 3, member.sync, member.refuse_sync),
        kio_api("Heartbeat", 0, 3, member.heartbeat, members.refuse_heartbeat),
        kio_api("LeaveGroup", 0, 2, member.leave_one, members.refuse_leave_one),
        kio_api("LeaveGroup", 3, 3, member.leave, members.refuse_leave),
        kio_api("OffsetCommit", 2, 7, offset.commit, offsets.refuse_commit),
        kio_api("OffsetFetch", 1, 7, offset.fetch, offsets.refuse_fetch),
        row("OffsetDelete", 0, 0, offsets.delete, offsets.refuse_delete),
        row("ListGroups", 0, 4, groups.list_groups, groups.refuse_list),
        row("DescribeGroups", 0, 4, groups.describe),
        row("DeleteGroups", 0, 1, groups.delete),
        # Producer ids and transactions
        row("InitProducerId", 0, 4, txn.init_producer_id, txn.refuse_init),
        row("AddPartitionsToTxn", 0, 1, txn.add_partitions, txn.refuse_partitions),
        row("AddOffsetsToTxn", 0, 1, txn.add_offsets, txn.refuse_offsets),
        row("TxnOffsetCommit", 0, 3, txn.commit_offsets, txn.refuse_commit),
        row("EndTxn", 0, 1, txn.end, txn.refuse_end),
        # Topics
        row("CreateTopics", 2, 4, topics.create),
        row("DeleteTopics", 1, 3, topics.delete),
        row("CreatePartitions", 0, 1, topics.create_partitions),
        row("DeleteRecords", 0, 1, delete_records.delete, delete_records.refuse),
        row("DescribeConfigs", 1, 2, configs.describe),
        row("AlterConfigs", 0, 1, configs.alter),
        row("IncrementalAlterConfigs", 0, 0, configs.alter_incrementally),
    )


def kio_api(
    name: str,
    first: int,
    last: int,
    handler: Callable[[ApiCall, Request], Awaitable[Response]],
    refuse: Callable[[Request, Error], Response] | None = None,
) -> Api:
    """The handler's `request` is annotated with kio's class of the `last` version.

    It returns the response, or `None` if it has replied itself. If it raises an `Error`, `refuse`
    makes the response. Without `refuse` the connection is closed.
    """
    schema: Any = inspect.signature(handler).parameters["request"].annotation
    assert (schema.__name__, schema.__version__) == (f"{name}Request", last)
    key, versions = int(schema.__api_key__), range(first, last + 1)

    async def serve(call: ApiCall) -> None:
        try:
            sent = _request_schema(key, call.version)
            request = await call.pacer.run(decoding.decode(call.body, sent, schema))
            try:
                response = await handler(call, request)
            except Error as error:
                if refuse is None:
                    raise
                response = refuse(request, error)
            if response is not None:
                call.reply(await call.pacer.run(encode(response, call.version)))
        except Exception as error:
            call.connection.fail(error)

    flexible_from = None
    for version in reversed(versions):
        if not _request_schema(key, version).__flexible__:
            break
        flexible_from = version
    return Api(key, name, versions, lambda call: spawn(serve(call)), flexible_from)


class ApiTable:
    """Finds the row for a request, answers ApiVersions, and refuses what is in no row."""

    def __init__(self, table: Iterable[Api]) -> None:
        own = self._own = kio_api("ApiVersions", 0, 4, self._serve)
        self._apis: dict[tuple[int, int], Api] = {}
        versions: dict[int, list[int]] = {}
        for api in (own, *table):
            for version in api.versions:
                assert (api.key, version) not in self._apis, f"{api.name} {version} has two rows"
                self._apis[api.key, version] = api
                versions.setdefault(api.key, []).append(version)
        self._response = ApiVersionsResponse(
            error_code=ErrorCode.none,
            api_keys=tuple(
                ApiVersion(api_key=i16(key), min_version=i16(min(of)), max_version=i16(max(of)))
                for key, of in sorted(versions.items())
            ),
            throttle_time=NO_THROTTLE,
        )

    def find(self, key: int, version: int) -> Api:
        """Raises if the protocol has no way to say no."""
        if api := self._apis.get((key, version)):
            return api
        if key == self._own.key:
            # In version 0, with the list, so that the client can ask again in one that is on it.
            refusal = replace(self._response, error_code=ErrorCode.unsupported_version)
            return Api(
                key, self._own.name, range(0), lambda call: call.reply(at_once(encode(refusal, 0)))
            )
        return _refusing(key, version)

    async def _serve(self, call: ApiCall, request: ApiVersionsRequest) -> ApiVersionsResponse:
        return self._response


def _refusing(key: int, version: int) -> Api:
    """A response with no error code of its own would look like a success, so Kafka hangs up."""
    try:
        schema = load_response_schema(key, version)
    except KioIndexError:
        raise UnsupportedVersion(
            f"It asked for API {key} in version {version}, which is unknown."
        ) from None
    name, blanks = schema.__name__.removesuffix("Response"), decoding.blanks(schema)
    if "error_code" not in blanks:
        raise UnsupportedVersion(f"It asked for {name} in version {version}, which is not served.")
    refusal = at_once(
        encode(schema(**blanks | {"error_code": ErrorCode.unsupported_version}), version)
    )
    flexible_from = version if schema.__flexible__ else None
    return Api(key, name, range(0), lambda call: call.reply(refusal), flexible_from)
