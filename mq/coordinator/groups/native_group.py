"""Who is in a native group: joins, heartbeats, leaves and expiry.

A static member goes on returning records for as long as it can prove its session, with or without
a connection. So replacing it takes two steps. The first stores its departure, which fences it and
stops its session from being renewed, but leaves it its partitions. The successor gets those once
the member has left, has run out of session, or is known to be dead.
"""

from logging import INFO, WARNING

from msgspec.structs import replace

from mq.coordinator.effects import LogLine, Result
from mq.coordinator.groups import limits, ownership, records
from mq.coordinator.groups.context import GroupContext, HeldPoll, NativeSession
from mq.coordinator.groups.records import (
    Departure,
    DepartureKey,
    NativeMember,
    NativeMemberKey,
    Reason,
)
from mq.coordinator.groups.state import Group
from mq.protocol import groups
from mq.protocol.errors import Busy, Error, Fenced, GroupInUse, InvalidConfig, PartitionsLost
from mq.protocol.groups import (
    GroupHeartbeat,
    InstanceInUse,
    JoinGroup,
    LeaveGroup,
    MemberIdentity,
    PatternMatches,
    Unchanged,
)

REMEMBERED_DEPARTURES = 10_000

_REPLACED = Departure("replaced")
_WHY: dict[Reason, str] = {
    "closed": "it has left",
    "stalled": "it went longer than max_poll_interval without polling",
    "unsure": "it left to learn the outcome of a transaction",
    "expired": "no heartbeat came within its session_timeout",
    "unyielding": "it did not give up a partition within its max_poll_interval",
    "replaced": "another process took over its instance_id",
}


def identify(context: GroupContext, sender: MemberIdentity) -> tuple[Group, NativeSession]:
    """Count a request as a sign of life, or raise why its sender is no member."""
    group, member = _find_member(context, sender)
    is_current = member and member.member_id == sender.member_id
    if group and member and is_current and not _departure(context, sender):
        session = context.sessions[group.name, _key_of(sender)]
        session.expires_at = context.clock.now + member.session_timeout_ms / 1000
        return group, session
    raise _rejection(context, sender)


def join(context: GroupContext, caller: object, request: JoinGroup) -> None:
    sender = request.sender
    if _departure(context, sender):
        raise _rejection(context, sender)
    group, former = _find_member(context, sender)
    if group and former and former.member_id != sender.member_id:
        is_named = former.member_id == request.replaces
        if is_named:
            key = _key_of(sender)
            _check_subscription(context, group, key, _member_from(request))
            _end_membership(context, group, context.sessions[group.name, key], "replaced")
        if not (is_named and (former.away or request.is_dead)):
            context.reply(caller, InstanceInUse(former.member_id))
            return
    if former is None or former.member_id != sender.member_id:
        _add_member(context, request, former)
    group, session = identify(context, sender)
    session.pattern = request.pattern
    if session.sequence is not None:  # It sends heartbeats, so nobody waits for this copy.
        context.reply(caller, ownership.assignment(context, group, session))
    else:
        deadline = _wait_until(context, group, session)
        _hold_poll(context, group, session, HeldPoll(caller, 0, deadline, is_join=True))


def heartbeat(context: GroupContext, caller: object, request: GroupHeartbeat) -> None:
    group, session = identify(context, request.sender)
    for partition in list(group.revoking.get(session.member_key, ())):
        if (group.partitions[partition].revoked or 0) <= request.released:
            ownership.release(context, group, partition, abandoned=False)
    while session.revocations and session.revocations[0][0] <= request.released:
        session.revocations.popleft()
    if request.sequence < (session.sequence or 0):
        context.reply(caller, Unchanged())
        return
    if request.matches:
        _resubscribe(context, group, session, request.matches)
    session.sequence, session.stuck = request.sequence, request.stuck
    deadline = min(_wait_until(context, group, session), context.turn.now + request.wait_ms / 1000)
    _hold_poll(context, group, session, HeldPoll(caller, request.seen, deadline, is_join=False))


def leave(context: GroupContext, request: LeaveGroup) -> None:
    sender = request.sender
    group, member = _find_member(context, sender)
    if not (group and member and member.member_id == sender.member_id):
        _store_departure(context, sender, request.reason)  # Its join may still be on its way.
    elif member.away:
        return
    elif request.reason == "closed" and member.instance_id is not None:
        _mark_away(context, group, context.sessions[group.name, _key_of(sender)])
    else:
        remove(context, context.sessions[group.name, _key_of(sender)], request.reason)


def open_session(context: GroupContext, group: Group, key: str) -> None:
    expires_at = context.clock.now + group.native_members[key].session_timeout_ms / 1000
    context.sessions[group.name, key] = NativeSession(group.name, key, expires_at)
    context.unbalanced[group.name] = None


def overdue(context: GroupContext, session: NativeSession) -> Reason | None:
    if context.clock.now >= session.expires_at:
        return "expired"
    if session.revocations and context.clock.now >= session.revocations[0][1]:
        return "unyielding"
    return None


def remove(context: GroupContext, session: NativeSession, reason: Reason) -> None:
    """The departure is written first: from then on the member hears and commits nothing."""
    group = context.state.groups[session.group]
    member = group.native_members[session.member_key]
    if _is_fenced(context, group, member) and not member.away:
        _mark_away(context, group, session)
        return
    abandoned = reason not in ("closed", "unsure") and not member.away
    if abandoned:
        line = f"Removed {member.name!r} from group {group.name!r}: {_WHY[reason]}"
        context.turn.emit(LogLine(WARNING, line))
    _end_membership(context, group, session, reason)
    for partition in group.owned_by(session.member_key):
        if group.partitions[partition].next_owner == session.member_key:
            ownership.move_towards(context, group, partition, None)
        ownership.release(context, group, partition, abandoned=abandoned)
    context.write(NativeMemberKey(group.name, session.member_key), None)
    del context.sessions[group.name, session.member_key]
    context.unbalanced[group.name] = None
    if not group.native_members:
        context.write_metadata(group.name, context.log.draw_number(), empty=True)


def end_poll(context: GroupContext, session: NativeSession, result: Result | None = None) -> None:
    """Reply to a held poll, if there is one, without an assignment."""
    if poll := session.poll:
        if result is None:
            result = Busy("The group is being balanced.") if poll.is_join else Unchanged()
        context.reply(poll.caller, result)
        session.poll = None


def _mark_away(context: GroupContext, group: Group, session: NativeSession) -> None:
    """A static member has stopped. Its partitions wait one session timeout for a successor."""
    member = group.native_members[session.member_key]
    abandoned = _is_fenced(context, group, member)
    _end_membership(context, group, session, "closed")
    session.expires_at = context.clock.now + member.session_timeout_ms / 1000
    for partition in list(group.revoking.get(session.member_key, ())):
        ownership.release(context, group, partition, abandoned=abandoned)
    if abandoned:
        for partition in list(group.assigned.get(session.member_key, ())):
            stored = replace(group.partitions[partition], abandoned=True)
            context.write_partition(group, partition, stored)
    context.write(NativeMemberKey(group.name, session.member_key), replace(member, away=True))


def _is_fenced(context: GroupContext, group: Group, member: NativeMember) -> bool:
    identity = MemberIdentity(group.name, member.member_id, member.instance_id)
    return _departure(context, identity) == _REPLACED


def _resubscribe(
    context: GroupContext, group: Group, session: NativeSession, matches: PatternMatches
) -> None:
    session.pattern, old = matches.pattern, group.native_members[session.member_key]
    member = replace(old, topics=tuple(sorted(set(matches.topics))))
    if member != old:
        _check_subscription(context, group, session.member_key, member)
        context.write(NativeMemberKey(group.name, session.member_key), member)
        context.unbalanced[group.name] = None


def _check_subscription(
    context: GroupContext, group: Group, member_key: str, member: NativeMember
) -> None:
    limits.make_room(context, group.name, context.topics_named(member.topics))
    _check_may_join(context, group, member_key, member)


def _member_from(request: JoinGroup) -> NativeMember:
    return NativeMember(
        request.sender.member_id,
        request.name,
        tuple(sorted(set(request.topics))),
        request.session_timeout_ms,
        request.max_poll_interval_ms,
        request.sender.instance_id,
    )


def _add_member(context: GroupContext, request: JoinGroup, former: NativeMember | None) -> None:
    sender, key, member = request.sender, _key_of(request.sender), _member_from(request)
    topics = context.topics_named(member.topics)
    group = context.state.groups.get(sender.group)
    limits.refuse_dropped(context, sender.group)
    _check_may_join(context, group, key, member)
    limits.make_room(context, sender.group, topics)
    if group is None or not group.native_members:
        group = context.write_metadata(
            sender.group, context.log.draw_number(), empty=False, kind="native"
        )
    awaited = {name for each in group.native_members.values() for name in each.topics}
    patterns = {context.sessions[group.name, each].pattern for each in group.native_members}
    if request.pattern is None or request.pattern not in patterns:
        context.begin_topics(group, [topic for topic in topics if topic.name not in awaited])
    if former:
        line = f"{member.name!r} takes over instance {member.instance_id!r} of group {group.name!r}"
        context.turn.emit(LogLine(INFO, line))
        for partition in list(group.assigned.get(key, ())):
            stored = group.partitions[partition]
            stored = replace(stored, abandoned=stored.abandoned or not former.away)
            context.write_partition(group, partition, ownership.with_owner(context, stored, key))
        for partition in list(group.revoking.get(key, ())):
            ownership.release(context, group, partition, abandoned=True)
    context.write(NativeMemberKey(group.name, key), member)
    open_session(context, group, key)


def _check_may_join(
    context: GroupContext, group: Group | None, member_key: str, member: NativeMember
) -> None:
    if group and group.classic_members:
        raise GroupInUse(
            f"Group {group.name!r} has Kafka clients as its members, and mq's own client cannot "
            "share it with them. Stop them first, or use another group."
        )
    members = group.native_members if group else {}
    if member_key not in members:
        context.check_member_count(group)
    others = sum(len(each.topics) for key, each in members.items() if key != member_key)
    if others + len(member.topics) > groups.MAX_GROUP_SUBSCRIPTIONS:
        raise InvalidConfig(
            f"This member would pass the limit of {groups.MAX_GROUP_SUBSCRIPTIONS:,} "
            "subscriptions in a group. Run fewer consumers."
        )


def _hold_poll(context: GroupContext, group: Group, session: NativeSession, poll: HeldPoll) -> None:
    end_poll(context, session)
    session.poll = poll
    ownership.reply_to_poll(context, group, session)
    if poll.deadline <= context.turn.now:
        end_poll(context, session)


def _wait_until(context: GroupContext, group: Group, session: NativeSession) -> float:
    timeout_ms = group.native_members[session.member_key].session_timeout_ms
    return context.turn.now + min(timeout_ms / 3, groups.MAX_HEARTBEAT_WAIT_MS) / 1000


def _end_membership(
    context: GroupContext, group: Group, session: NativeSession, reason: Reason
) -> None:
    member = group.native_members[session.member_key]
    sender = MemberIdentity(group.name, member.member_id, member.instance_id)
    _store_departure(context, sender, reason)
    session.revocations.clear()
    session.stuck = ()
    end_poll(context, session, _rejection(context, sender))


def _store_departure(context: GroupContext, sender: MemberIdentity, reason: Reason) -> None:
    if not _departure(context, sender):
        context.write(DepartureKey(sender.group, sender.member_id), Departure(reason))
    if len(context.state.departures) > REMEMBERED_DEPARTURES:
        context.write(next(iter(context.state.departures)), None)


def _rejection(context: GroupContext, sender: MemberIdentity) -> Error:
    departure, (_, member) = _departure(context, sender), _find_member(context, sender)
    is_taken = member is not None and member.member_id != sender.member_id
    if departure == _REPLACED or is_taken:
        successor = repr(member.name) if member and is_taken else "Another process"
        return Fenced(
            f"{successor} has taken over instance {sender.instance_id!r} of group "
            f"{sender.group!r}. Give each running consumer an instance_id of its own."
        )
    why = _WHY[departure.reason] if departure else "the coordinator does not know it"
    return PartitionsLost(f"The consumer is no longer in group {sender.group!r}: {why}.")


def _departure(context: GroupContext, sender: MemberIdentity) -> Departure | None:
    """A member that is away counts as departed, even once its departure has been forgotten."""
    _, member = _find_member(context, sender)
    is_away = member is not None and member.away and member.member_id == sender.member_id
    key = DepartureKey(sender.group, sender.member_id)
    return context.state.departures.get(key, Departure("closed") if is_away else None)


def _find_member(
    context: GroupContext, sender: MemberIdentity
) -> tuple[Group | None, NativeMember | None]:
    group = context.state.groups.get(sender.group)
    return group, group.native_members.get(_key_of(sender)) if group else None


def _key_of(sender: MemberIdentity) -> str:
    return records.member_key_of(sender.member_id, sender.instance_id)
