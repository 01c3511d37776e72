"""DescribeConfigs, from this node's view, and the two requests that alter a topic's settings."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import partial
from typing import TypeVar

from kio.schema.alter_configs.v1 import request as whole
from kio.schema.alter_configs.v1 import response as whole_response
from kio.schema.describe_configs.v2.request import DescribeConfigsRequest, DescribeConfigsResource
from kio.schema.describe_configs.v2.response import (
    DescribeConfigsResourceResult,
    DescribeConfigsResponse,
    DescribeConfigsResult,
    DescribeConfigsSynonym,
)
from kio.schema.errors import ErrorCode
from kio.schema.incremental_alter_configs.v0 import request as incremental
from kio.schema.incremental_alter_configs.v0 import response as incremental_response
from kio.static.primitive import i8

from mq.kafka.admin import settings
from mq.kafka.admin.changes import ChangeResult, TopicChanges
from mq.kafka.admin.settings import ConfigEntry
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.error_codes import NO_THROTTLE, KafkaError
from mq.protocol.control import AlterTopic
from mq.protocol.errors import Error, InvalidConfig, InvalidRequest, Unauthorized
from mq.protocol.settings import SETTINGS, find_setting

Response = TypeVar("Response")
_Resource = DescribeConfigsResource | whole.AlterConfigsResource | incremental.AlterConfigsResource

_TOPIC, _BROKER = 2, 4
_EVERY_BROKER = ""
"""The name of the settings that a Kafka cluster changes at run time for all its brokers."""


class _ConfigOperation(IntEnum):
    SET = 0
    DELETE = 1
    APPEND = 2
    SUBTRACT = 3


def _subject(resource: _Resource) -> tuple[int, str]:
    return resource.resource_type, resource.resource_name


async def describe(
    broker: Broker, call: ApiCall, request: DescribeConfigsRequest
) -> DescribeConfigsResponse:
    results = []
    distinct = {_subject(each): each for each in request.resources}
    async for resource in call.pacer.over(distinct.values(), steps_each=len(SETTINGS)):
        wanted, result = set(resource.configuration_keys or ()), ChangeResult()
        try:
            shown = sorted(_settings_of(broker, call, resource))
        except Error as error:
            shown, result = [], ChangeResult.of(error)
        listed = (each for each in shown if not wanted or each.value.name in wanted)
        entries = tuple(_entry(each, request.include_synonyms) for each in listed)
        results.append(_result(partial(DescribeConfigsResult, configs=entries), resource, result))
    return DescribeConfigsResponse(throttle_time=NO_THROTTLE, results=tuple(results))


def _settings_of(broker: Broker, call: ApiCall, resource: _Resource) -> Iterator[ConfigEntry]:
    rights, view, (kind, name) = broker.rights(call), broker.view, _subject(resource)
    if kind == _TOPIC:
        rights.require("see", "topic", name)
        return settings.of_topic(view, broker.topic(name))
    if kind != _BROKER:
        raise InvalidRequest("mq has settings for topics and brokers only.")
    try:
        rights.require("see", "cluster")
    except Unauthorized as error:
        raise KafkaError(ErrorCode.cluster_authorization_failed, str(error)) from None
    if name == _EVERY_BROKER:
        return iter(())
    if not (name.isdecimal() and len(name) <= 10 and (node := view.nodes.get(int(name)))):
        raise InvalidRequest(f"There is no broker {name[:80]!r}. Give a node's id.")
    return settings.of_broker(view, node)


def _entry(shown: ConfigEntry, with_synonyms: bool) -> DescribeConfigsResourceResult:
    return DescribeConfigsResourceResult(
        name=shown.value.name,
        value=shown.value.text,
        read_only=shown.read_only,
        config_source=i8(shown.value.source),
        is_sensitive=False,
        synonyms=tuple(
            DescribeConfigsSynonym(name=name, value=text, source=i8(source))
            for name, text, source in (shown.synonyms if with_synonyms else ())
        ),
    )


def _result(make: Callable[..., Response], resource: _Resource, result: ChangeResult) -> Response:
    return make(
        error_code=result.code,
        error_message=result.message,
        resource_type=resource.resource_type,
        resource_name=resource.resource_name,
    )


def _topic_id(changes: TopicChanges, resource: _Resource) -> int:
    if resource.resource_type != _TOPIC:
        raise InvalidRequest(
            "mq changes the settings of topics only. A node reads its own when it starts."
        )
    return changes.topic(resource.resource_name).id


async def alter(
    broker: Broker, call: ApiCall, request: whole.AlterConfigsRequest
) -> whole_response.AlterConfigsResponse:
    changes = TopicChanges(broker, call)

    async def replace(resource: whole.AlterConfigsResource) -> None:
        id = _topic_id(changes, resource)
        defaults = dict.fromkeys(setting.name for setting in SETTINGS)
        config = defaults | settings.to_native(resource.configs)
        await changes.make(AlterTopic(id, config, dry_run=request.validate_only))

    result = partial(_result, whole_response.AlterConfigsResourceResponse)
    results = await changes.each(request.resources, _subject, replace, result)
    return whole_response.AlterConfigsResponse(throttle_time=NO_THROTTLE, responses=results)


async def alter_incrementally(
    broker: Broker, call: ApiCall, request: incremental.IncrementalAlterConfigsRequest
) -> incremental_response.IncrementalAlterConfigsResponse:
    changes = TopicChanges(broker, call)

    async def edit(resource: incremental.AlterConfigsResource) -> None:
        id = _topic_id(changes, resource)
        await changes.make(_alteration(id, resource.configs, request.validate_only))

    result = partial(_result, incremental_response.AlterConfigsResourceResponse)
    results = await changes.each(request.resources, _subject, edit, result)
    return incremental_response.IncrementalAlterConfigsResponse(
        throttle_time=NO_THROTTLE, responses=results
    )


def _alteration(id: int, edits: Sequence[incremental.AlterableConfig], dry_run: bool) -> AlterTopic:
    settings.check_distinct(edits)
    config: dict[str, str | None] = {}
    added: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    for edit in edits:
        match edit.config_operation:
            case _ConfigOperation.SET:
                config |= settings.setting_to(edit.name, settings.require_value(edit))
            case _ConfigOperation.DELETE:
                config |= settings.setting_to(edit.name, None)
            case _ConfigOperation.APPEND:
                added = (_policies_in(edit),)
            case _ConfigOperation.SUBTRACT:
                dropped = (_policies_in(edit),)
            case unknown:
                raise InvalidRequest(f"There is no operation {unknown} on a setting.")
    return AlterTopic(id, config, added, dropped, dry_run)


def _policies_in(edit: incremental.AlterableConfig) -> str:
    if edit.name != "cleanup.policy":
        raise InvalidConfig(f"Only cleanup.policy is a list. Set {edit.name[:80]!r} instead.")
    return str(find_setting(edit.name).read(settings.require_value(edit)))
