"""Who may join a classic group: members that can work together, within the limits."""

import re
from uuid import UUID

from mq.coordinator.groups import limits
from mq.coordinator.groups.classic import rebalance
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import ClassicMember
from mq.coordinator.groups.state import Group, subscription_bytes
from mq.protocol import classic_groups, groups
from mq.protocol.classic_groups import JoinClassic
from mq.protocol.errors import MessageTooLarge, ProtocolMismatch

MAX_OFFERS = 10_000
"""Past it the oldest lapses. Its client is refused, and asks for another."""

_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9._-]")
_ID_PREFIX_LENGTH = 64


def draw_id(context: GroupContext, request: JoinClassic) -> str:
    """It begins as in Kafka, since assignors deal partitions in the order of the ids."""
    prefix = (request.sender.instance_id or request.client_id)[:_ID_PREFIX_LENGTH]
    return f"{_NOT_IN_AN_ID.sub('_', prefix)}-{UUID(int=context.random.getrandbits(128))}"


def offer(context: GroupContext, name: str, member: ClassicMember) -> None:
    offers = context.attendance.offers
    offers[name, member.member_id] = context.clock.now + member.session_timeout_ms / 1000
    if len(offers) > MAX_OFFERS:
        offers.popitem(last=False)


def take_offer(context: GroupContext, name: str, member_id: str) -> bool:
    """An offer serves once, so a member that is removed cannot come back under its id."""
    lapses_at = context.attendance.offers.pop((name, member_id), None)
    return lapses_at is not None and context.clock.now < lapses_at


def check(
    context: GroupContext, request: JoinClassic, member_key: str, member: ClassicMember
) -> None:
    """Raise unless the member may take this seat, which may be taken already."""
    name = request.sender.group
    group = context.state.groups.get(name)
    former = group.classic_members.get(member_key) if group else None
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
    rebalance.check_payload_room(context, growth_bytes)


def member_from(request: JoinClassic, member_id: str) -> ClassicMember:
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
