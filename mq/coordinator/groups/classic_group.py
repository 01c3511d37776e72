"""Who is in a classic group: joins, syncs, heartbeats, leaves and expiry."""

from logging import INFO, WARNING

from msgspec.structs import replace

from mq.coordinator.effects import LogLine
from mq.coordinator.groups import consumer_protocol
from mq.coordinator.groups.classic import admission, rebalance
from mq.coordinator.groups.classic.attendance import ClassicSession, RebalanceState
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import (
    ClassicAssignmentKey,
    ClassicMember,
    ClassicMemberKey,
    Generation,
    GenerationKey,
    member_key_of,
)
from mq.coordinator.groups.state import Group
from mq.protocol.classic_groups import (
    CONSUMER_PROTOCOL,
    ClassicMemberIdentity,
    IdOffered,
    JoinClassic,
    LeaveClassic,
    SyncClassic,
    SyncResult,
    Waiting,
)
from mq.protocol.errors import Error, Failure, Fenced, PartitionsLost, StaleGeneration

GATHER_SECONDS = 0.3
"""How long a new group waits after each of its first members. One that comes later must wait for
the others' next heartbeats, which most clients send every 3 s."""

LONGEST_GATHER_SECONDS = 3.0


def identify(context: GroupContext, sender: ClassicMemberIdentity) -> tuple[Group, str]:
    """Count a request as a sign of life, or raise why its sender is not of this generation."""
    group, member_key = _find(context, sender)
    if sender.generation != group.current.number:
        raise StaleGeneration(
            f"Group {group.name!r} is in generation {group.current.number}, and the consumer in "
            f"{sender.generation}. Its partitions may have other owners."
        )
    rebalance.renew_session(context, group, member_key)
    return group, member_key


def join(context: GroupContext, caller: object, request: JoinClassic) -> None:
    sender = request.sender
    if sender.member_id is None:
        member_id = admission.draw_id(context, request)
    elif admission.take_offer(context, sender.group, sender.member_id):
        member_id = sender.member_id
    else:
        group, member_key = _find(context, sender)
        member_id = sender.member_id
        request = replace(
            request,
            sender=replace(sender, instance_id=group.classic_members[member_key].instance_id),
        )
    member = admission.member_from(request, member_id)
    member_key = member_key_of(member_id, member.instance_id)
    admission.check(context, request, member_key, member)
    if request.takes_offer and sender.member_id is None and sender.instance_id is None:
        admission.offer(context, sender.group, member)
        context.reply(caller, IdOffered(member_id))
    else:
        _add_member(context, caller, _create_generation(context, request), member_key, member)


def sync(context: GroupContext, caller: object, request: SyncClassic) -> None:
    group, member_key = identify(context, request.sender)
    if group.current.phase == "joining":
        raise rebalance.rebalancing(group)
    if group.current.phase == "syncing" and member_key == group.current.leader:
        rebalance.end_syncing(context, group, dict(request.assignments))
    context.meeting(group).awaited.discard(member_key)
    if group.current.phase == "stable":
        context.reply(caller, SyncResult(group.assignment_of(member_key)))
    else:
        rebalance.hold(context, group, member_key, caller)


def heartbeat(context: GroupContext, sender: ClassicMemberIdentity) -> None:
    group, _ = identify(context, sender)
    if group.current.phase == "joining":
        raise rebalance.rebalancing(group)


def leave(context: GroupContext, request: LeaveClassic) -> tuple[Failure | None, ...]:
    outcomes: list[Failure | None] = []
    for member_id, instance_id in request.members:
        sender = ClassicMemberIdentity(request.group, None, member_id, instance_id)
        try:
            if not (member_id and admission.take_offer(context, request.group, member_id)):
                _remove(context, *_find(context, sender, by_instance_alone=True))
            outcomes.append(None)
        except Error as error:
            outcomes.append(Failure.of(error))
    if request.group in context.attendance.rebalances:
        rebalance.end_joining_if_complete(context, context.state.groups[request.group])
    return tuple(outcomes)


def resume(context: GroupContext, group: Group) -> None:
    """Give the stored members a full session, and a phase that was under way its full time."""
    meeting = context.attendance.rebalances[group.name] = RebalanceState()
    for member_key, member in group.classic_members.items():
        meeting.sessions[member_key] = ClassicSession(_topics(group, member))
        rebalance.renew_session(context, group, member_key)
    if group.current.phase != "stable":
        rebalance.await_all_members(context, group)


def review(context: GroupContext, group: Group, *, may_write: bool) -> None:
    """Do what time has brought about."""
    meeting, now = context.meeting(group), context.clock.now
    gone: dict[str, str] = {}
    for member_key, session in meeting.sessions.items():
        if now >= session.expires_at:
            gone[member_key] = "no heartbeat came within its session timeout"
        elif session.wait and session.wait.deadline <= context.turn.now:
            rebalance.end_wait(
                context, session, Waiting(group.classic_members[member_key].member_id)
            )
    if not may_write:
        return
    was_joining, late = group.current.phase == "joining", now >= meeting.deadline
    for member_key in sorted(meeting.awaited) if late else ():
        # A static member may be restarting, and keeps its place for as long as its session lasts.
        if not (was_joining and group.classic_members[member_key].instance_id):
            gone.setdefault(
                member_key, "it took no part in a rebalance within its rebalance timeout"
            )
    for member_key, why in gone.items():
        line = f"Removed {group.classic_members[member_key].member_id!r} from group {group.name!r}: {why}"
        context.turn.emit(LogLine(WARNING, line))
        _remove(context, group, member_key)
    if not group.classic_members:
        return
    only_static_ones_owe = was_joining and late and meeting.awaited
    if not only_static_ones_owe:
        rebalance.end_joining_if_complete(context, group)
    elif len(meeting.awaited) < len(group.classic_members):
        rebalance.end_joining(context, group)
    else:  # Nobody is there to lead.
        rebalance.extend_deadline(context, group)


def _create_generation(context: GroupContext, request: JoinClassic) -> Group:
    """The group, made ready for its first member if it has none."""
    name = request.sender.group
    if name not in context.attendance.rebalances:
        group = context.write_metadata(name, context.draw_number(), empty=False, kind="kafka")
        number = group.generation.number if group.generation else 0
        context.write(GenerationKey(name), Generation(number, request.protocol_type, "joining"))
        context.attendance.rebalances[name] = RebalanceState(began_at=context.clock.now)
    return context.state.groups[name]


def _add_member(
    context: GroupContext, caller: object, group: Group, member_key: str, member: ClassicMember
) -> None:
    meeting, former, now = (
        context.meeting(group),
        group.classic_members.get(member_key),
        context.clock.now,
    )
    if former is None or _needs_rebalance(group, member_key, former, member):
        rebalance.begin(context, group)
    if former is None and group.current.leader is None:
        meeting.gathers_until = min(now + GATHER_SECONDS, meeting.began_at + LONGEST_GATHER_SECONDS)
    session = meeting.sessions.setdefault(member_key, ClassicSession())
    if former and former.member_id != member.member_id:
        line = f"{member.member_id!r} takes over instance {member.instance_id!r}"
        context.turn.emit(LogLine(INFO, f"{line} of group {group.name!r}"))
        rebalance.end_wait(context, session, _fenced(group, member))
    if member != former:
        context.write(ClassicMemberKey(group.name, member_key), member)
        session.topics = _topics(group, member)
    rebalance.renew_session(context, group, member_key)
    if group.current.phase == "joining":
        meeting.awaited.discard(member_key)
        rebalance.hold(context, group, member_key, caller)
        rebalance.end_joining_if_complete(context, group)
        return
    assert former, "a newcomer has begun a rebalance"
    reply = rebalance.joined(group, member_key)
    if group.current.phase == "stable" and member_key == group.current.leader:
        reply = replace(reply, predecessor_id=former.member_id)
    context.reply(caller, reply)


def _needs_rebalance(
    group: Group, member_key: str, former: ClassicMember, member: ClassicMember
) -> bool:
    """Whether a join for a seat that is taken calls for a new assignment."""
    generation = group.current
    if former.member_id == member.member_id:
        # A leader joins again when it sees the topics change. Any other has missed the reply.
        leads = generation.phase == "stable" and member_key == generation.leader
        return leads or former.protocols != member.protocols
    # The leader may be assigning to the former id. Payloads differ after any restart (KIP-345).
    return (
        generation.phase != "stable"
        or [each.name for each in former.protocols] != [each.name for each in member.protocols]
        or _topics(group, former) != _topics(group, member)
    )


def _remove(context: GroupContext, group: Group, member_key: str) -> None:
    meeting = context.meeting(group)
    rebalance.end_wait(context, meeting.sessions.pop(member_key), _unknown(group.name))
    rebalance.begin(context, group)
    meeting.awaited.discard(member_key)
    if member_key in group.assignments:
        context.write(ClassicAssignmentKey(group.name, member_key), None)
    context.write(ClassicMemberKey(group.name, member_key), None)
    if not group.classic_members:
        del context.attendance.rebalances[group.name]
        context.write_metadata(group.name, context.draw_number(), empty=True)


def _find(
    context: GroupContext, sender: ClassicMemberIdentity, *, by_instance_alone: bool = False
) -> tuple[Group, str]:
    """Old versions of a request name no instance, even for a static member."""
    group, member_id = context.state.groups.get(sender.group), sender.member_id or ""
    if group is None:
        raise _unknown(sender.group)
    named = sender.instance_id is not None
    member_key = (
        member_key_of(member_id, sender.instance_id)
        if named
        else group.key_by_member_id.get(member_id)
    )
    if member_key is None or member_key not in group.classic_members:
        raise _unknown(sender.group)
    if group.classic_members[member_key].member_id != member_id and (
        member_id or not by_instance_alone
    ):
        raise _fenced(group, group.classic_members[member_key])
    return group, member_key


def _topics(group: Group, member: ClassicMember) -> tuple[str, ...]:
    if group.current.protocol_type != CONSUMER_PROTOCOL:
        return ()
    return consumer_protocol.subscribed_topics(member.protocols[0].subscription)


def _unknown(name: str) -> PartitionsLost:
    return PartitionsLost(f"The consumer is not a member of group {name!r}.")


def _fenced(group: Group, successor: ClassicMember) -> Fenced:
    return Fenced(
        f"{successor.member_id!r} has taken over instance {successor.instance_id!r} of group "
        f"{group.name!r}. Give each running consumer a group.instance.id of its own."
    )
