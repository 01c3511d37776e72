"""ListGroups, DescribeGroups and DeleteGroups. A native group appears as one of consumers."""

from collections import defaultdict
from dataclasses import replace
from io import BytesIO
from typing import Any

from kio.schema.consumer_protocol_assignment.v0.data import (
    ConsumerProtocolAssignment,
    TopicPartition,
)
from kio.schema.consumer_protocol_subscription.v0.data import ConsumerProtocolSubscription
from kio.schema.delete_groups.v1 import DeleteGroupsRequest, DeleteGroupsResponse
from kio.schema.delete_groups.v1.response import DeletableGroupResult
from kio.schema.describe_groups.v4 import DescribeGroupsRequest, DescribeGroupsResponse
from kio.schema.describe_groups.v4.response import DescribedGroup, DescribedGroupMember
from kio.schema.errors import ErrorCode
from kio.schema.list_groups.v4 import ListGroupsRequest, ListGroupsResponse
from kio.schema.list_groups.v4.response import ListedGroup
from kio.schema.types import GroupId, TopicName
from kio.serial import entity_writer
from kio.static.primitive import i32

from mq.kafka.authorized_operations import authorized_operations
from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.error_codes import NO_THROTTLE, coordinator_code_of
from mq.kafka.groups.members import check_group
from mq.protocol.classic_groups import CONSUMER_PROTOCOL
from mq.protocol.errors import Error, NotCoordinator, UnknownGroup
from mq.protocol.groups import (
    DeleteGroup,
    DescribeGroup,
    GroupInfo,
    ListGroups,
    MemberInfo,
    Payloads,
    Phase,
)

_NATIVE_ASSIGNOR = "mq"
_STATES: dict[Phase, str] = {
    "joining": "PreparingRebalance",
    "syncing": "CompletingRebalance",
    "stable": "Stable",
}

_Owned = dict[str, list[i32]]
"""The partitions' numbers by topic."""


async def list_groups(
    broker: Broker, call: ApiCall, request: ListGroupsRequest
) -> ListGroupsResponse:
    """A client asks every node and adds up the replies, so only the coordinator's has any."""
    is_here = broker.view.coordinator == broker.node_id
    summaries = await broker.coordinator.ask(call.connection, ListGroups()) if is_here else ()
    states = {each.strip().lower() for each in request.states_filter}
    groups = tuple(
        ListedGroup(
            group_id=GroupId(each.name), protocol_type=each.protocol_type, group_state=state
        )
        for each in summaries
        if (state := _state(each.members, each.phase)).lower() in states or not states
    )
    return ListGroupsResponse(throttle_time=NO_THROTTLE, error_code=ErrorCode.none, groups=groups)


async def describe(
    broker: Broker, call: ApiCall, request: DescribeGroupsRequest
) -> DescribeGroupsResponse:
    groups = []
    async for name in call.pacer.over(dict.fromkeys(request.groups)):
        try:
            group = await _describe_one(broker, call, name)
            if request.include_authorized_operations:
                allowed = authorized_operations(broker.rights(call), "group", name)
                group = replace(group, authorized_operations=i32(allowed))
        except Error as error:
            group = _undescribed(name, coordinator_code_of(error))
        groups.append(group)
    return DescribeGroupsResponse(throttle_time=NO_THROTTLE, groups=tuple(groups))


async def _describe_one(broker: Broker, call: ApiCall, name: str) -> DescribedGroup:
    check_group(name)
    may_join = broker.rights(call).allows("read", "group", name)
    try:
        asked = DescribeGroup(name, with_payloads=may_join)
        return _described(await broker.coordinator.ask(call.connection, asked))
    except UnknownGroup:
        return replace(_undescribed(name, ErrorCode.none), group_state="Dead")


async def delete(
    broker: Broker, call: ApiCall, request: DeleteGroupsRequest
) -> DeleteGroupsResponse:
    ask, results = broker.coordinator.ask, []
    async for name in call.pacer.over(dict.fromkeys(request.groups_names)):
        code = ErrorCode.none
        try:
            check_group(name)
            broker.rights(call).require("admin", "group", name)
            group = await ask(call.connection, DescribeGroup(name))
            await ask(call.connection, DeleteGroup(name, group.token))
        except Error as error:
            code = coordinator_code_of(error)
        results.append(DeletableGroupResult(group_id=name, error_code=code))
    return DeleteGroupsResponse(throttle_time=NO_THROTTLE, results=tuple(results))


def _state(members: int, phase: Phase) -> str:
    return _STATES[phase] if members else "Empty"


def _described(group: GroupInfo) -> DescribedGroup:
    generation = group.generation
    protocol_type = generation.protocol_type if generation else CONSUMER_PROTOCOL
    protocol = generation.protocol if generation else _NATIVE_ASSIGNOR
    state = _state(len(group.members), generation.phase if generation else "stable")
    owned: dict[str | None, _Owned] = defaultdict(lambda: defaultdict(list))
    for each in group.partitions:
        topic_id, number = each.partition
        owned[each.owner][group.topic_names[topic_id]].append(i32(number))

    def member(info: MemberInfo) -> DescribedGroupMember:
        payloads = Payloads(b"", b"")
        if state == "Stable" and info.payloads:
            payloads = info.payloads
        elif state == "Stable" and protocol_type == CONSUMER_PROTOCOL:
            payloads = _as_a_consumers(info, owned[info.member_id])
        return DescribedGroupMember(
            member_id=info.member_id,
            group_instance_id=info.instance_id,
            client_id=info.name,
            client_host=f"/{info.host}" if info.host else "",
            member_metadata=payloads.subscription,
            member_assignment=payloads.assignment,
        )

    return replace(
        _undescribed(group.name, ErrorCode.none),
        group_state=state,
        protocol_type=protocol_type,
        protocol_data=(protocol or "") if state == "Stable" else "",
        members=tuple(map(member, group.members)),
    )


def _as_a_consumers(member: MemberInfo, owned: _Owned) -> Payloads:
    partitions = tuple(
        TopicPartition(topic=TopicName(name), partitions=tuple(numbers))
        for name, numbers in owned.items()
    )
    return Payloads(
        _payload(ConsumerProtocolSubscription(topics=member.topics)),
        _payload(ConsumerProtocolAssignment(assigned_partitions=partitions)),
    )


def _payload(entity: Any) -> bytes:
    written = BytesIO()
    written.write(entity.__version__.to_bytes(2))
    entity_writer(type(entity))(written, entity)
    return written.getvalue()


def _undescribed(name: str, code: ErrorCode) -> DescribedGroup:
    return DescribedGroup(
        error_code=code,
        group_id=GroupId(name),
        group_state="",
        protocol_type="",
        protocol_data="",
        members=(),
    )


def refuse_list(request: ListGroupsRequest, error: Error) -> ListGroupsResponse:
    """Clients take NOT_COORDINATOR for final here, since they did not look for one."""
    is_moving = isinstance(error, NotCoordinator)
    code = ErrorCode.coordinator_not_available if is_moving else coordinator_code_of(error)
    return ListGroupsResponse(throttle_time=NO_THROTTLE, error_code=code, groups=())
