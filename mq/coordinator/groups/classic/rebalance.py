"""The phases of a classic group, and what members hear when one ends.

    joining ──all have joined──► syncing ──the leader has assigned──► stable
       ▲                            │                                    │
       └────────────────────────────┴── a member comes, goes or changes ─┘

The phase is written before the members change, and after their assignments. So whatever prefix a
crash keeps, the next coordinator goes on in the stored phase, and a stable group is whole.
"""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from mq.coordinator.effects import Result
from mq.coordinator.groups.classic.attendance import ClassicSession, HeldRequest
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import (
    ClassicAssignment,
    ClassicAssignmentKey,
    ClassicMember,
    GenerationKey,
)
from mq.coordinator.groups.state import Group
from mq.protocol import classic_groups, groups
from mq.protocol.classic_groups import Joined, JoinedMember, SyncResult
from mq.protocol.errors import MessageTooLarge, Rebalancing


def begin(context: GroupContext, group: Group) -> None:
    """Have every member join again, unless that is under way."""
    if group.current.phase == "joining":
        return
    context.write(GenerationKey(group.name), replace(group.current, phase="joining"))
    _reply_to_held(context, group, lambda _: rebalancing(group))
    await_all_members(context, group)


def await_all_members(context: GroupContext, group: Group) -> None:
    context.meeting(group).awaited = set(group.classic_members)
    extend_deadline(context, group)


def extend_deadline(context: GroupContext, group: Group) -> None:
    timeout_ms = max(
        (each.rebalance_timeout_ms for each in group.classic_members.values()), default=0
    )
    context.meeting(group).deadline = context.clock.now + timeout_ms / 1000


def renew_session(context: GroupContext, group: Group, member_key: str) -> None:
    seconds = group.classic_members[member_key].session_timeout_ms / 1000
    context.meeting(group).sessions[member_key].expires_at = context.clock.now + seconds


def end_joining_if_complete(context: GroupContext, group: Group) -> None:
    meeting = context.meeting(group)
    gathered = context.clock.now >= meeting.gathers_until
    if group.current.phase == "joining" and gathered and not meeting.awaited:
        end_joining(context, group)


def end_joining(context: GroupContext, group: Group) -> None:
    """Begin a generation. A seat that still owes its join is in it, but cannot lead it."""
    meeting, old = context.meeting(group), group.current
    present = [
        member_key for member_key in group.classic_members if member_key not in meeting.awaited
    ]
    leader = old.leader if old.leader in present else present[0]
    new = replace(
        old, number=old.number + 1, phase="syncing", protocol=_elect_protocol(group), leader=leader
    )
    context.write(GenerationKey(group.name), new)
    _reply_to_held(context, group, lambda member_key: joined(group, member_key))
    await_all_members(context, group)


def end_syncing(context: GroupContext, group: Group, assignments: dict[str, bytes]) -> None:
    """A member that the leader has left out gets nothing."""
    shares = {
        member_key: assignments.get(each.member_id, b"")
        for member_key, each in group.classic_members.items()
    }
    size = sum(map(len, shares.values()))
    if size > classic_groups.MAX_ASSIGNMENT_BYTES:
        raise MessageTooLarge(
            f"The assignments of group {group.name!r} have {size:,} bytes, above the limit of "
            f"{classic_groups.MAX_ASSIGNMENT_BYTES:,}. Divide the work among several groups."
        )
    check_payload_room(context, size - sum(len(each.data) for each in group.assignments.values()))
    for member_key, data in shares.items():
        if data != group.assignment_of(member_key):
            context.write(
                ClassicAssignmentKey(group.name, member_key),
                ClassicAssignment(data) if data else None,
            )
    context.write(GenerationKey(group.name), replace(group.current, phase="stable"))
    _reply_to_held(context, group, lambda member_key: SyncResult(shares[member_key]))


def joined(group: Group, member_key: str) -> Joined:
    generation = group.current
    assert generation.protocol is not None
    assert generation.leader is not None
    peers = group.classic_members.values() if member_key == generation.leader else ()
    return Joined(
        group.classic_members[member_key].member_id,
        generation.number,
        generation.protocol,
        group.classic_members[generation.leader].member_id,
        tuple(JoinedMember(m.member_id, m.instance_id, subscription_of(group, m)) for m in peers),
    )


def subscription_of(group: Group, member: ClassicMember) -> bytes:
    """For the generation's protocol, if the member offers that."""
    offered = (each for each in member.protocols if each.name == group.current.protocol)
    return next((each.subscription for each in offered), b"")


def hold(context: GroupContext, group: Group, member_key: str, caller: object) -> None:
    """Keep a request until its phase ends. An earlier one came by a connection since given up."""
    session = context.meeting(group).sessions[member_key]
    end_wait(context, session, rebalancing(group))
    wait_ms = min(
        group.classic_members[member_key].session_timeout_ms / 3, groups.MAX_HEARTBEAT_WAIT_MS
    )
    session.wait = HeldRequest(caller, context.turn.now + wait_ms / 1000)


def end_wait(context: GroupContext, session: ClassicSession, result: Result) -> None:
    if session.wait:
        context.reply(session.wait.caller, result)
        session.wait = None


def rebalancing(group: Group) -> Rebalancing:
    return Rebalancing(f"Group {group.name!r} is rebalancing. Join it again.")


def check_payload_room(context: GroupContext, growth_bytes: int) -> None:
    if (
        growth_bytes > 0
        and context.state.payload_bytes + growth_bytes > classic_groups.MAX_PAYLOAD_BYTES
    ):
        raise MessageTooLarge(
            "The subscriptions and assignments of all groups would pass their limit of "
            f"{classic_groups.MAX_PAYLOAD_BYTES:,} bytes. Run fewer consumers."
        )


def _reply_to_held(context: GroupContext, group: Group, answer: Callable[[str], Result]) -> None:
    """A client times its next heartbeat from the answer, so its session starts there too."""
    for member_key, session in context.meeting(group).sessions.items():
        if session.wait:
            renew_session(context, group, member_key)
            end_wait(context, session, answer(member_key))


def _elect_protocol(group: Group) -> str:
    """Each member votes for the first of its protocols that all of them offer."""
    count = len(group.classic_members)
    votes = Counter(
        next(each.name for each in member.protocols if group.support[each.name] == count)
        for member in group.classic_members.values()
    )
    return votes.most_common(1)[0][0]
