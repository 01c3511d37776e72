"""Kafka's classic groups: the coordinator runs the rebalances, and one member assigns the work.

    joining ──all have joined──► syncing ──the leader has assigned──► stable
       ▲                            │                                    │
       └────────────────────────────┴── a member comes, goes or changes ─┘

Kafka calls these phases PreparingRebalance, CompletingRebalance and Stable. A group's first member
starts it in `joining`, and every later change goes through `_enter_phase`.

The phase is written before the members change, and after their assignments. So whatever prefix of
the records a crash keeps, the next coordinator goes on in the stored phase, and a stable group has
all its assignments.
"""

import re
from collections import Counter
from collections.abc import Callable
from logging import INFO, WARNING
from uuid import UUID

from msgspec.structs import replace

from mq.coordinator.effects import LogLine, Result
from mq.coordinator.groups import consumer_protocol, limits
from mq.coordinator.groups.context import ClassicSession, GroupContext, HeldRequest, RebalanceState
from mq.coordinator.groups.records import (
    ClassicAssignment,
    ClassicAssignmentKey,
    ClassicMember,
    ClassicMemberKey,
    Generation,
    GenerationKey,
    member_key_of,
)
from mq.coordinator.groups.state import Group, subscription_bytes
from mq.protocol import classic_groups, groups
from mq.protocol.classic_groups import (
    CONSUMER_PROTOCOL,
    ClassicMemberIdentity,
    IdOffered,
    JoinClassic,
    Joined,
    JoinedMember,
    LeaveClassic,
    SyncClassic,
    SyncResult,
    Waiting,
)
from mq.protocol.errors import (
    Error,
    Failure,
    Fenced,
    MessageTooLarge,
    PartitionsLost,
    ProtocolMismatch,
    Rebalancing,
    StaleGeneration,
)
from mq.protocol.groups import GenerationInfo, MemberInfo, Payloads, Phase
from mq.protocol.metadata import PartitionId

NEXT_PHASES: dict[Phase, tuple[Phase, ...]] = {
    "joining": ("syncing",),
    "syncing": ("stable", "joining"),
    "stable": ("joining",),
}

GATHER_SECONDS = 0.3
"""How long a new group waits after each of its first members. One that comes later must wait for
the others' next heartbeats, which most clients send every 3 s."""

LONGEST_GATHER_SECONDS = 3.0

MAX_OFFERS = 10_000
"""Member ids offered and not yet used (KIP-394). Past this the oldest lapses, and its client has
to ask for another."""

_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9._-]")
_ID_PREFIX_LENGTH = 64


# Requests, and the passing of time.


def identify(context: GroupContext, sender: ClassicMemberIdentity) -> tuple[Group, str]:
    """Count a request as a sign of life, or raise why its sender is not of this generation."""
    group, key = _find(context, sender)
    if sender.generation != group.current.number:
        raise StaleGeneration(
            f"Group {group.name!r} is in generation {group.current.number}, and the consumer in "
            f"{sender.generation}. Its partitions may have other owners."
        )
    _renew_session(context, group, key)
    return group, key


def join(context: GroupContext, caller: object, request: JoinClassic) -> None:
    sender = request.sender
    if sender.member_id is None:
        member_id = _draw_member_id(context, request)
    elif _take_offered_id(context, sender.group, sender.member_id):
        member_id = sender.member_id
    else:
        group, key = _find(context, sender)
        member_id = sender.member_id
        instance_id = group.classic_members[key].instance_id
        request = replace(request, sender=replace(sender, instance_id=instance_id))
    member = _member_from(request, member_id)
    key = member_key_of(member_id, member.instance_id)
    _check_may_join(context, request, key, member)
    if request.takes_offer and sender.member_id is None and sender.instance_id is None:
        _offer_id(context, sender.group, member)
        context.reply(caller, IdOffered(member_id))
    else:
        _add_member(context, caller, _ensure_generation(context, request), key, member)


def sync(context: GroupContext, caller: object, request: SyncClassic) -> None:
    group, key = identify(context, request.sender)
    if group.current.phase == "joining":
        raise rebalancing(group)
    if group.current.phase == "syncing" and key == group.current.leader:
        _end_syncing(context, group, dict(request.assignments))
    context.rebalances[group.name].awaited.discard(key)
    if group.current.phase == "stable":
        context.reply(caller, SyncResult(group.assignment_of(key)))
    else:
        _hold(context, group, key, caller)


def heartbeat(context: GroupContext, sender: ClassicMemberIdentity) -> None:
    group, _ = identify(context, sender)
    if group.current.phase == "joining":
        raise rebalancing(group)


def leave(context: GroupContext, request: LeaveClassic) -> tuple[Failure | None, ...]:
    outcomes: list[Failure | None] = []
    for member_id, instance_id in request.members:
        sender = ClassicMemberIdentity(request.group, None, member_id, instance_id)
        try:
            if not (member_id and _take_offered_id(context, request.group, member_id)):
                _remove(context, *_find(context, sender, by_instance_alone=True))
            outcomes.append(None)
        except Error as error:
            outcomes.append(Failure.of(error))
    if request.group in context.rebalances:
        _end_joining_if_complete(context, context.state.groups[request.group])
    return tuple(outcomes)


def resume(context: GroupContext, group: Group) -> None:
    """Give the stored members a full session, and a phase that was under way its full time."""
    rebalance = context.rebalances[group.name] = RebalanceState()
    for key, member in group.classic_members.items():
        rebalance.sessions[key] = ClassicSession(_topics(group, member))
        _renew_session(context, group, key)
    if group.current.phase != "stable":
        _await_all_members(context, group)


def review(context: GroupContext, group: Group, *, may_write: bool) -> None:
    """Remove members whose time is up, and end the waits and the phase whose time has come."""
    rebalance, now = context.rebalances[group.name], context.clock.now
    gone: dict[str, str] = {}
    for key, session in rebalance.sessions.items():
        if now >= session.expires_at:
            gone[key] = "no heartbeat came within its session timeout"
        elif session.held and session.held.deadline <= context.turn.now:
            end_wait(context, session, Waiting(group.classic_members[key].member_id))
    if not may_write:
        return
    was_joining, late = group.current.phase == "joining", now >= rebalance.deadline
    for key in sorted(rebalance.awaited) if late else ():
        # A static member may be restarting, and keeps its place for as long as its session lasts.
        if not (was_joining and group.classic_members[key].instance_id):
            gone.setdefault(key, "it took no part in a rebalance within its rebalance timeout")
    for key, why in gone.items():
        line = f"Removed {group.classic_members[key].member_id!r} from group {group.name!r}: {why}"
        context.turn.emit(LogLine(WARNING, line))
        _remove(context, group, key)
    if not group.classic_members:
        return
    awaits_only_static = was_joining and late and rebalance.awaited
    if not awaits_only_static:
        _end_joining_if_complete(context, group)
    elif len(rebalance.awaited) < len(group.classic_members):
        _end_joining(context, group)
    else:  # Nobody is there to lead.
        _extend_deadline(context, group)


def _ensure_generation(context: GroupContext, request: JoinClassic) -> Group:
    """Returns the group, after making it ready for its first member if it has none."""
    name = request.sender.group
    if name not in context.rebalances:
        group = context.write_metadata(name, context.log.draw_number(), empty=False, kind="kafka")
        number = group.generation.number if group.generation else 0
        context.write(GenerationKey(name), Generation(number, request.protocol_type, "joining"))
        context.rebalances[name] = RebalanceState(began_at=context.clock.now)
    return context.state.groups[name]


def _add_member(
    context: GroupContext, caller: object, group: Group, key: str, member: ClassicMember
) -> None:
    rebalance, former = context.rebalances[group.name], group.classic_members.get(key)
    if former is None or _needs_rebalance(group, key, former, member):
        _begin_rebalance(context, group)
    if former is None and group.current.leader is None:
        latest = rebalance.began_at + LONGEST_GATHER_SECONDS
        rebalance.gathers_until = min(context.clock.now + GATHER_SECONDS, latest)
    session = rebalance.sessions.setdefault(key, ClassicSession())
    if former and former.member_id != member.member_id:
        line = f"{member.member_id!r} takes over instance {member.instance_id!r}"
        context.turn.emit(LogLine(INFO, f"{line} of group {group.name!r}"))
        end_wait(context, session, _fenced(group, member))
    if member != former:
        context.write(ClassicMemberKey(group.name, key), member)
        session.topics = _topics(group, member)
    _renew_session(context, group, key)
    if group.current.phase == "joining":
        rebalance.awaited.discard(key)
        _hold(context, group, key, caller)
        _end_joining_if_complete(context, group)
        return
    assert former, "a newcomer has begun a rebalance"
    reply = _join_reply(group, key)
    if group.current.phase == "stable" and key == group.current.leader:
        reply = replace(reply, predecessor_id=former.member_id)
    context.reply(caller, reply)


def _needs_rebalance(group: Group, key: str, former: ClassicMember, member: ClassicMember) -> bool:
    """Whether a join under a key that is in the group already calls for a new assignment."""
    generation = group.current
    if former.member_id == member.member_id:
        # A leader joins again when it sees the topics change. Any other has missed the reply.
        leads = generation.phase == "stable" and key == generation.leader
        return leads or former.protocols != member.protocols
    # The leader may be assigning to the former id. Payloads differ after any restart (KIP-345).
    return (
        generation.phase != "stable"
        or [each.name for each in former.protocols] != [each.name for each in member.protocols]
        or _topics(group, former) != _topics(group, member)
    )


def _remove(context: GroupContext, group: Group, key: str) -> None:
    rebalance = context.rebalances[group.name]
    end_wait(context, rebalance.sessions.pop(key), _unknown(group.name))
    _begin_rebalance(context, group)
    rebalance.awaited.discard(key)
    if key in group.assignments:
        context.write(ClassicAssignmentKey(group.name, key), None)
    context.write(ClassicMemberKey(group.name, key), None)
    if not group.classic_members:
        del context.rebalances[group.name]
        context.write_metadata(group.name, context.log.draw_number(), empty=True)


def _find(
    context: GroupContext, sender: ClassicMemberIdentity, *, by_instance_alone: bool = False
) -> tuple[Group, str]:
    """Old versions of a request name no instance, even for a static member."""
    group, member_id = context.state.groups.get(sender.group), sender.member_id or ""
    if group is None:
        raise _unknown(sender.group)
    named = sender.instance_id is not None
    key = (
        member_key_of(member_id, sender.instance_id)
        if named
        else group.key_by_member_id.get(member_id)
    )
    if key is None or key not in group.classic_members:
        raise _unknown(sender.group)
    if group.classic_members[key].member_id != member_id and (member_id or not by_instance_alone):
        raise _fenced(group, group.classic_members[key])
    return group, key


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


# Who may join.


def _draw_member_id(context: GroupContext, request: JoinClassic) -> str:
    """It begins as in Kafka, since assignors deal partitions in the order of the ids."""
    prefix = (request.sender.instance_id or request.client_id)[:_ID_PREFIX_LENGTH]
    return f"{_NOT_IN_AN_ID.sub('_', prefix)}-{UUID(int=context.random.getrandbits(128))}"


def _offer_id(context: GroupContext, name: str, member: ClassicMember) -> None:
    offers = context.offered_ids
    offers[name, member.member_id] = context.clock.now + member.session_timeout_ms / 1000
    if len(offers) > MAX_OFFERS:
        offers.popitem(last=False)


def _take_offered_id(context: GroupContext, name: str, member_id: str) -> bool:
    """An offer serves once, so a member that is removed cannot come back under its id."""
    lapses_at = context.offered_ids.pop((name, member_id), None)
    return lapses_at is not None and context.clock.now < lapses_at


def _check_may_join(
    context: GroupContext, request: JoinClassic, key: str, member: ClassicMember
) -> None:
    """Raise unless the member may have this key, which it or a predecessor may have already."""
    name = request.sender.group
    group = context.state.groups.get(name)
    former = group.classic_members.get(key) if group else None
    if group:
        _check_protocols(group, request, former)
    limits.refuse_dropped(context, name)
    limits.make_room(context, name, ())
    if former is None:
        context.check_member_count(group)
    growth_bytes = subscription_bytes(member) - subscription_bytes(former)
    size = growth_bytes + (group.subscription_bytes if group else 0)
    if size > classic_groups.MAX_GROUP_SUBSCRIPTION_BYTES:
        raise MessageTooLarge(
            f"The subscriptions of group {name!r} would pass their limit of "
            f"{classic_groups.MAX_GROUP_SUBSCRIPTION_BYTES:,} bytes. Run fewer consumers in it."
        )
    _check_payload_room(context, growth_bytes)


def _member_from(request: JoinClassic, member_id: str) -> ClassicMember:
    """Kafka's clients say "never" with a timeout of 24 days, so a long one is cut, not refused."""
    shortest_ms, longest_ms = groups.MAX_POLL_INTERVAL_MS
    return ClassicMember(
        member_id,
        request.client_id,
        request.host,
        request.protocols,
        request.session_timeout_ms,
        min(max(request.rebalance_timeout_ms, shortest_ms), longest_ms),
        request.sender.instance_id,
    )


def _check_protocols(group: Group, request: JoinClassic, former: ClassicMember | None) -> None:
    if group.native_members:
        raise ProtocolMismatch(
            f"Group {group.name!r} has members that use mq's own client, and Kafka clients cannot "
            "share it with them. Stop them first, or use another group."
        )
    if not group.classic_members:
        return
    if request.protocol_type != group.current.protocol_type:
        raise ProtocolMismatch(
            f"The members of group {group.name!r} are of type {group.current.protocol_type!r}, "
            f"not {request.protocol_type!r}. Use another group."
        )
    own = {each.name for each in former.protocols} if former else set()
    others = len(group.classic_members) - (former is not None)
    if all(group.support[each.name] - (each.name in own) < others for each in request.protocols):
        raise ProtocolMismatch(
            f"The members of group {group.name!r} share none of the assignors "
            f"{[each.name for each in request.protocols]}. List one of theirs as well."
        )


# The phases of a rebalance.


def _enter_phase(context: GroupContext, group: Group, new: Generation) -> None:
    assert new.phase in NEXT_PHASES[group.current.phase], f"{group.current} cannot become {new}"
    context.write(GenerationKey(group.name), new)


def _begin_rebalance(context: GroupContext, group: Group) -> None:
    """Have every member join again, unless that is under way."""
    if group.current.phase == "joining":
        return
    _enter_phase(context, group, replace(group.current, phase="joining"))
    _reply_to_all(context, group, lambda _: rebalancing(group))
    _await_all_members(context, group)


def _await_all_members(context: GroupContext, group: Group) -> None:
    context.rebalances[group.name].awaited = set(group.classic_members)
    _extend_deadline(context, group)


def _extend_deadline(context: GroupContext, group: Group) -> None:
    members = group.classic_members.values()
    timeout_ms = max((each.rebalance_timeout_ms for each in members), default=0)
    context.rebalances[group.name].deadline = context.clock.now + timeout_ms / 1000


def _renew_session(context: GroupContext, group: Group, key: str) -> None:
    seconds = group.classic_members[key].session_timeout_ms / 1000
    context.rebalances[group.name].sessions[key].expires_at = context.clock.now + seconds


def _end_joining_if_complete(context: GroupContext, group: Group) -> None:
    rebalance = context.rebalances[group.name]
    gathered = context.clock.now >= rebalance.gathers_until
    if group.current.phase == "joining" and gathered and not rebalance.awaited:
        _end_joining(context, group)


def _end_joining(context: GroupContext, group: Group) -> None:
    """Begin a generation. A member that has not joined again is in it, but cannot lead it."""
    rebalance, old = context.rebalances[group.name], group.current
    present = [key for key in group.classic_members if key not in rebalance.awaited]
    leader = old.leader if old.leader in present else present[0]
    new = replace(
        old, number=old.number + 1, phase="syncing", protocol=_elect_protocol(group), leader=leader
    )
    _enter_phase(context, group, new)
    _reply_to_all(context, group, lambda key: _join_reply(group, key))
    _await_all_members(context, group)


def _end_syncing(context: GroupContext, group: Group, assignments: dict[str, bytes]) -> None:
    """A member that the leader has left out gets nothing."""
    members = group.classic_members
    shares = {key: assignments.get(each.member_id, b"") for key, each in members.items()}
    size = sum(map(len, shares.values()))
    if size > classic_groups.MAX_ASSIGNMENT_BYTES:
        raise MessageTooLarge(
            f"The assignments of group {group.name!r} have {size:,} bytes, above the limit of "
            f"{classic_groups.MAX_ASSIGNMENT_BYTES:,}. Divide the work among several groups."
        )
    _check_payload_room(context, size - sum(len(each.data) for each in group.assignments.values()))
    for key, data in shares.items():
        if data != group.assignment_of(key):
            value = ClassicAssignment(data) if data else None
            context.write(ClassicAssignmentKey(group.name, key), value)
    _enter_phase(context, group, replace(group.current, phase="stable"))
    _reply_to_all(context, group, lambda key: SyncResult(shares[key]))


def _join_reply(group: Group, key: str) -> Joined:
    generation = group.current
    assert generation.protocol is not None
    assert generation.leader is not None
    peers = group.classic_members.values() if key == generation.leader else ()
    return Joined(
        group.classic_members[key].member_id,
        generation.number,
        generation.protocol,
        group.classic_members[generation.leader].member_id,
        tuple(JoinedMember(m.member_id, m.instance_id, _subscription_of(group, m)) for m in peers),
    )


def _subscription_of(group: Group, member: ClassicMember) -> bytes:
    """For the generation's protocol, if the member offers that."""
    offered = (each for each in member.protocols if each.name == group.current.protocol)
    return next((each.subscription for each in offered), b"")


def _hold(context: GroupContext, group: Group, key: str, caller: object) -> None:
    """Keep a request until its phase ends. An earlier one came by a connection since given up."""
    session = context.rebalances[group.name].sessions[key]
    end_wait(context, session, rebalancing(group))
    wait_ms = min(group.classic_members[key].session_timeout_ms / 3, groups.MAX_HEARTBEAT_WAIT_MS)
    session.held = HeldRequest(caller, context.turn.now + wait_ms / 1000)


def end_wait(context: GroupContext, session: ClassicSession, result: Result) -> None:
    if session.held:
        context.reply(session.held.caller, result)
        session.held = None


def rebalancing(group: Group) -> Rebalancing:
    return Rebalancing(f"Group {group.name!r} is rebalancing. Join it again.")


def _check_payload_room(context: GroupContext, growth_bytes: int) -> None:
    total = context.state.payload_bytes + growth_bytes
    if growth_bytes > 0 and total > classic_groups.MAX_PAYLOAD_BYTES:
        raise MessageTooLarge(
            "The subscriptions and assignments of all groups would pass their limit of "
            f"{classic_groups.MAX_PAYLOAD_BYTES:,} bytes. Run fewer consumers."
        )


def _reply_to_all(context: GroupContext, group: Group, reply_for: Callable[[str], Result]) -> None:
    """A client times its next heartbeat from the reply, so its session starts there too."""
    for key, session in context.rebalances[group.name].sessions.items():
        if session.held:
            _renew_session(context, group, key)
            end_wait(context, session, reply_for(key))


def _elect_protocol(group: Group) -> str:
    """Each member votes for the first of its protocols that all of them offer."""
    count = len(group.classic_members)
    votes = Counter(
        next(each.name for each in member.protocols if group.support[each.name] == count)
        for member in group.classic_members.values()
    )
    return votes.most_common(1)[0][0]


# What operators see, in the terms of a native group.


def describe_generation(group: Group) -> GenerationInfo | None:
    if group.kind != "kafka" or group.generation is None:
        return None
    current = group.current
    phase = current.phase if group.classic_members else "stable"
    return GenerationInfo(current.number, phase, current.protocol_type, current.protocol)


def describe_members(
    context: GroupContext, group: Group, *, with_payloads: bool
) -> list[MemberInfo]:
    return [
        MemberInfo(
            member.member_id,
            member.instance_id,
            member.client_id,
            context.rebalances[group.name].sessions[key].topics,
            away=False,
            host=member.host,
            payloads=Payloads(_subscription_of(group, member), group.assignment_of(key))
            if with_payloads
            else None,
        )
        for key, member in group.classic_members.items()
    ]


def subscribed_topics(context: GroupContext, group: Group) -> set[str]:
    sessions = context.rebalances[group.name].sessions.values() if group.classic_members else ()
    return {name for each in sessions for name in each.topics if name in context.view.topic_ids}


def owners(context: GroupContext, group: Group) -> dict[PartitionId, str]:
    """Member ids, by the last assignment. A partition that does not exist is left out."""
    if not group.classic_members or group.current.protocol_type != CONSUMER_PROTOCOL:
        return {}
    view = context.view
    return {
        partition: member.member_id
        for key, member in group.classic_members.items()
        for name, numbers in consumer_protocol.assigned_partitions(group.assignment_of(key)).items()
        if name in view.topic_ids
        for number in numbers
        if (partition := PartitionId(view.topic_ids[name], number)) in view.partitions
    }
