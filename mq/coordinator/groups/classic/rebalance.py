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
    _answer_those_waiting(context, group, lambda _: rebalancing(group))
    await_everyone(context, group)


def await_everyone(context: GroupContext, group: Group) -> None:
    context.meeting(group).owing = set(group.members)
    extend_deadline(context, group)


def extend_deadline(context: GroupContext, group: Group) -> None:
    timeout_ms = max((each.rebalance_timeout_ms for each in group.members.values()), default=0)
    context.meeting(group).owed_by = context.clock.now + timeout_ms / 1000


def renew_session(context: GroupContext, group: Group, seat: str) -> None:
    seconds = group.members[seat].session_timeout_ms / 1000
    context.meeting(group).attendees[seat].expires_at = context.clock.now + seconds


def end_joining_if_complete(context: GroupContext, group: Group) -> None:
    meeting = context.meeting(group)
    gathered = context.clock.now >= meeting.gathers_until
    if group.current.phase == "joining" and gathered and not meeting.owing:
        end_joining(context, group)


def end_joining(context: GroupContext, group: Group) -> None:
    """Begin a generation. A seat that still owes its join is in it, but cannot lead it."""
    meeting, old = context.meeting(group), group.current
    present = [seat for seat in group.members if seat not in meeting.owing]
    leader = old.leader if old.leader in present else present[0]
    new = replace(
        old, number=old.number + 1, phase="syncing", protocol=_elect_protocol(group), leader=leader
    )
    context.write(GenerationKey(group.name), new)
    _answer_those_waiting(context, group, lambda seat: joined(group, seat))
    await_everyone(context, group)


def end_syncing(context: GroupContext, group: Group, assignments: dict[str, bytes]) -> None:
    """A member that the leader has left out gets nothing."""
    shares = {seat: assignments.get(each.member_id, b"") for seat, each in group.members.items()}
    size = sum(map(len, shares.values()))
    if size > classic_groups.MAX_ASSIGNMENT_BYTES:
        raise MessageTooLarge(
            f"The assignments of group {group.name!r} have {size:,} bytes, above the limit of "
            f"{classic_groups.MAX_ASSIGNMENT_BYTES:,}. Divide the work among several groups."
        )
    check_payload_room(context, size - sum(len(each.data) for each in group.allotments.values()))
    for seat, data in shares.items():
        if data != group.assignment_of(seat):
            context.write(
                ClassicAssignmentKey(group.name, seat), ClassicAssignment(data) if data else None
            )
    context.write(GenerationKey(group.name), replace(group.current, phase="stable"))
    _answer_those_waiting(context, group, lambda seat: SyncResult(shares[seat]))


def joined(group: Group, seat: str) -> Joined:
    generation = group.current
    assert generation.protocol is not None
    assert generation.leader is not None
    peers = group.members.values() if seat == generation.leader else ()
    return Joined(
        group.members[seat].member_id,
        generation.number,
        generation.protocol,
        group.members[generation.leader].member_id,
        tuple(JoinedMember(m.member_id, m.instance_id, subscription_of(group, m)) for m in peers),
    )


def subscription_of(group: Group, member: ClassicMember) -> bytes:
    """For the generation's protocol, if the member offers that."""
    offered = (each for each in member.protocols if each.name == group.current.protocol)
    return next((each.subscription for each in offered), b"")


def hold(context: GroupContext, group: Group, seat: str, caller: object) -> None:
    """Keep a request until its phase ends. An earlier one came by a connection since given up."""
    attendee = context.meeting(group).attendees[seat]
    end_wait(context, attendee, rebalancing(group))
    wait_ms = min(group.members[seat].session_timeout_ms / 3, groups.MAX_HEARTBEAT_WAIT_MS)
    attendee.wait = HeldRequest(caller, context.turn.now + wait_ms / 1000)


def end_wait(context: GroupContext, attendee: ClassicSession, result: Result) -> None:
    if attendee.wait:
        context.reply(attendee.wait.caller, result)
        attendee.wait = None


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


def _answer_those_waiting(
    context: GroupContext, group: Group, answer: Callable[[str], Result]
) -> None:
    """A client times its next heartbeat from the answer, so its session starts there too."""
    for seat, attendee in context.meeting(group).attendees.items():
        if attendee.wait:
            renew_session(context, group, seat)
            end_wait(context, attendee, answer(seat))


def _elect_protocol(group: Group) -> str:
    """Each member votes for the first of its protocols that all of them offer."""
    count = len(group.members)
    votes = Counter(
        next(each.name for each in member.protocols if group.support[each.name] == count)
        for member in group.members.values()
    )
    return votes.most_common(1)[0][0]
