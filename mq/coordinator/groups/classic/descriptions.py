"""Shows a classic group's members and their partitions in the terms of a native one."""

from mq.coordinator.groups import consumer_protocol
from mq.coordinator.groups.classic import rebalance
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.state import Group
from mq.protocol.classic_groups import CONSUMER_PROTOCOL
from mq.protocol.groups import GenerationInfo, MemberInfo, Payloads
from mq.protocol.metadata import PartitionId


def generation(group: Group) -> GenerationInfo | None:
    if group.kind != "kafka" or group.generation is None:
        return None
    current = group.current
    phase = current.phase if group.classic_members else "stable"
    return GenerationInfo(current.number, phase, current.protocol_type, current.protocol)


def members(context: GroupContext, group: Group, *, with_payloads: bool) -> list[MemberInfo]:
    return [
        MemberInfo(
            member.member_id,
            member.instance_id,
            member.client_id,
            context.meeting(group).sessions[member_key].topics,
            away=False,
            host=member.host,
            payloads=Payloads(
                rebalance.subscription_of(group, member), group.assignment_of(member_key)
            )
            if with_payloads
            else None,
        )
        for member_key, member in group.classic_members.items()
    ]


def subscribed_topics(context: GroupContext, group: Group) -> set[str]:
    sessions = context.meeting(group).sessions.values() if group.classic_members else ()
    return {name for each in sessions for name in each.topics if name in context.view.topic_ids}


def owners(context: GroupContext, group: Group) -> dict[PartitionId, str]:
    """Member ids, by the last assignment. A partition that does not exist is left out."""
    if not group.classic_members or group.current.protocol_type != CONSUMER_PROTOCOL:
        return {}
    view = context.view
    return {
        partition: member.member_id
        for member_key, member in group.classic_members.items()
        for name, numbers in consumer_protocol.assigned_partitions(
            group.assignment_of(member_key)
        ).items()
        if name in view.topic_ids
        for number in numbers
        if (partition := PartitionId(view.topic_ids[name], number)) in view.partitions
    }
