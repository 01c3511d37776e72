"""JoinGroup, SyncGroup, Heartbeat and LeaveGroup."""

from dataclasses import replace
from datetime import timedelta

from kio.schema.errors import ErrorCode
from kio.schema.heartbeat.v3 import HeartbeatRequest, HeartbeatResponse
from kio.schema.join_group.v9 import JoinGroupRequest, JoinGroupResponse
from kio.schema.join_group.v9.response import JoinGroupResponseMember
from kio.schema.leave_group import v2
from kio.schema.leave_group.v3 import LeaveGroupRequest, LeaveGroupResponse
from kio.schema.leave_group.v3.response import MemberResponse
from kio.schema.sync_group.v3 import SyncGroupRequest, SyncGroupResponse
from kio.static.primitive import i32
from msgspec import structs

from mq.kafka.broker import Broker
from mq.kafka.call import ApiCall
from mq.kafka.error_codes import NO_THROTTLE, KafkaError, member_code_of
from mq.protocol.classic_groups import (
    ClassicHeartbeat,
    ClassicMemberIdentity,
    GroupProtocol,
    IdOffered,
    JoinClassic,
    LeaveClassic,
    SyncClassic,
    Waiting,
)
from mq.protocol.errors import Error, InvalidConfig, MessageTooLarge, ProtocolMismatch, Unavailable
from mq.protocol.groups import MAX_NAME_LENGTH, SESSION_TIMEOUT_MS, check_name
from mq.transport.refusal_log import RefusalLog

_FIRST_JOIN_TAKING_OFFERS = 4
_FIRST_JOIN_SKIPPING_ASSIGNMENT = 9
"""Java's consumer notices new partitions only while it knows that it leads (KIP-814)."""

_MILLISECOND = timedelta(milliseconds=1)


class MemberHandler:
    def __init__(self, broker: Broker) -> None:
        self._coordinators = broker.coordinator
        self._refusals = RefusalLog()

    async def join(self, call: ApiCall, request: JoinGroupRequest) -> JoinGroupResponse:
        join = _native_join(call, request)
        while isinstance(reply := await self._coordinators.ask(call.connection, join), Waiting):
            _check_awaited(call)
            sender = structs.replace(join.sender, member_id=reply.member_id)
            join = structs.replace(join, sender=sender)
        if isinstance(reply, IdOffered):
            return _not_joined(ErrorCode.member_id_required, reply.member_id)
        if reply.predecessor_id and call.version < _FIRST_JOIN_SKIPPING_ASSIGNMENT:
            reply = structs.replace(reply, leader_id=reply.predecessor_id, peers=())
        return replace(
            _not_joined(ErrorCode.none, reply.member_id),
            generation_id=i32(reply.generation),
            protocol_type=request.protocol_type,
            protocol_name=reply.protocol,
            leader=reply.leader_id,
            skip_assignment=reply.predecessor_id is not None,
            members=tuple(
                JoinGroupResponseMember(
                    member_id=each.member_id,
                    group_instance_id=each.instance_id,
                    metadata=each.subscription,
                )
                for each in reply.peers
            ),
        )

    async def sync(self, call: ApiCall, request: SyncGroupRequest) -> SyncGroupResponse:
        assignments = tuple((each.member_id, each.assignment) for each in request.assignments)
        sync = SyncClassic(_sender(request), assignments)
        while isinstance(reply := await self._coordinators.ask(call.connection, sync), Waiting):
            _check_awaited(call)
        return SyncGroupResponse(
            throttle_time=NO_THROTTLE, error_code=ErrorCode.none, assignment=reply.assignment
        )

    async def heartbeat(self, call: ApiCall, request: HeartbeatRequest) -> HeartbeatResponse:
        await self._coordinators.ask(call.connection, ClassicHeartbeat(_sender(request)))
        return HeartbeatResponse(throttle_time=NO_THROTTLE, error_code=ErrorCode.none)

    async def leave_one(
        self, call: ApiCall, request: v2.LeaveGroupRequest
    ) -> v2.LeaveGroupResponse:
        (code,) = await self._remove(call, request.group_id, [(request.member_id, None)])
        return v2.LeaveGroupResponse(throttle_time=NO_THROTTLE, error_code=code)

    async def leave(self, call: ApiCall, request: LeaveGroupRequest) -> LeaveGroupResponse:
        named = [(each.member_id, each.group_instance_id) for each in request.members]
        codes = await self._remove(call, request.group_id, named)
        members = tuple(
            MemberResponse(member_id=member_id, group_instance_id=instance_id, error_code=code)
            for (member_id, instance_id), code in zip(named, codes, strict=True)
        )
        return LeaveGroupResponse(
            throttle_time=NO_THROTTLE, error_code=ErrorCode.none, members=members
        )

    async def _remove(
        self, call: ApiCall, group: str, named: list[tuple[str, str | None]]
    ) -> list[ErrorCode]:
        check_group(group)
        members = tuple((member_id or None, instance or None) for member_id, instance in named)
        failures = await self._coordinators.ask(call.connection, LeaveClassic(group, members))
        return [member_code_of(each.error()) if each else ErrorCode.none for each in failures]

    def refuse_join(self, request: JoinGroupRequest, error: Error) -> JoinGroupResponse:
        self._explain(request.group_id, error)
        is_full = isinstance(error, InvalidConfig)
        code = ErrorCode.group_max_size_reached if is_full else member_code_of(error)
        return _not_joined(code, request.member_id)

    def refuse_sync(self, request: SyncGroupRequest, error: Error) -> SyncGroupResponse:
        self._explain(request.group_id, error)
        code = member_code_of(error)
        return SyncGroupResponse(throttle_time=NO_THROTTLE, error_code=code, assignment=b"")

    def _explain(self, group: str, error: Error) -> None:
        """The responses have no room for a text, so what a person must mend goes to the log."""
        if isinstance(error, KafkaError | InvalidConfig | MessageTooLarge | ProtocolMismatch):
            self._refusals.add(f"A Kafka client of group {group[:MAX_NAME_LENGTH]!r}. {error}")


def sender_of(
    group: str, generation: int, member_id: str, instance_id: str | None
) -> ClassicMemberIdentity:
    check_group(group)
    generation_known = generation >= 0
    return ClassicMemberIdentity(
        group, generation if generation_known else None, member_id or None, instance_id or None
    )


def check_group(name: str) -> None:
    try:
        check_name(name, "group")
    except InvalidConfig as error:
        raise KafkaError(ErrorCode.invalid_group_id, str(error)) from None


def _native_join(call: ApiCall, request: JoinGroupRequest) -> JoinClassic:
    sender = sender_of(request.group_id, -1, request.member_id, request.group_instance_id)
    try:
        if sender.instance_id is not None:
            check_name(sender.instance_id, "instance")
    except InvalidConfig as error:
        raise KafkaError(ErrorCode.invalid_request, str(error)) from None
    session_ms, (low_ms, high_ms) = request.session_timeout // _MILLISECOND, SESSION_TIMEOUT_MS
    if not low_ms <= session_ms <= high_ms:
        advice = f"Set session.timeout.ms to between {low_ms} and {high_ms}, not {session_ms}."
        raise KafkaError(ErrorCode.invalid_session_timeout, advice)
    rebalance_ms = request.rebalance_timeout // _MILLISECOND
    return JoinClassic(
        sender,
        call.client_id[:MAX_NAME_LENGTH],
        call.connection.host,
        request.protocol_type,
        tuple(GroupProtocol(each.name, each.metadata) for each in request.protocols),
        session_ms,
        rebalance_ms if rebalance_ms >= 0 else session_ms,
        takes_offer=call.version >= _FIRST_JOIN_TAKING_OFFERS,
    )


def _sender(request: SyncGroupRequest | HeartbeatRequest) -> ClassicMemberIdentity:
    instance_id = request.group_instance_id
    return sender_of(request.group_id, request.generation_id, request.member_id, instance_id)


def _check_awaited(call: ApiCall) -> None:
    """To ask again would keep up the session of a member that may have died."""
    if call.connection.closed:
        raise Unavailable("The client has closed its connection.")


def _not_joined(code: ErrorCode, member_id: str) -> JoinGroupResponse:
    return JoinGroupResponse(
        throttle_time=NO_THROTTLE,
        error_code=code,
        protocol_name="",
        leader="",
        member_id=member_id,
        members=(),
    )


def refuse_heartbeat(request: HeartbeatRequest, error: Error) -> HeartbeatResponse:
    return HeartbeatResponse(throttle_time=NO_THROTTLE, error_code=member_code_of(error))


def refuse_leave_one(request: v2.LeaveGroupRequest, error: Error) -> v2.LeaveGroupResponse:
    return v2.LeaveGroupResponse(throttle_time=NO_THROTTLE, error_code=member_code_of(error))


def refuse_leave(request: LeaveGroupRequest, error: Error) -> LeaveGroupResponse:
    code = member_code_of(error)
    return LeaveGroupResponse(throttle_time=NO_THROTTLE, error_code=code, members=())
