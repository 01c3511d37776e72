"""What administrators do with groups: list, describe, delete, seek and skip."""

from msgspec.structs import replace

from mq.auth.authorizer import Sees
from mq.coordinator.effects import Result
from mq.coordinator.groups import classic_group, limits
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.ownership import UNTOUCHED
from mq.coordinator.groups.records import GroupMetadata, GroupPartition, Ownership
from mq.coordinator.groups.state import Group, offset_metadata_bytes, surviving_offset
from mq.protocol.control import Done
from mq.protocol.errors import GroupInUse, InvalidConfig, UnknownGroup, UnknownTopic
from mq.protocol.groups import (
    CommittedOffset,
    DeleteGroup,
    DescribeGroup,
    GroupAdminRequest,
    GroupInfo,
    GroupSummary,
    ListGroups,
    MemberInfo,
    ProgressInfo,
    SeekGroup,
    SkipLost,
    SkipRecord,
)
from mq.protocol.metadata import PartitionId, Topic
from mq.protocol.settings import did_you_mean

_MEMBERS_NAMED = 5
_GROUPS_SUGGESTED_FROM = 200
"""With more groups than this, looking for a near name would hold up the coordinator."""


def decide(context: GroupContext, request: GroupAdminRequest, sees: Sees) -> Result:
    groups = context.state.groups
    match request:
        case ListGroups():
            names = sorted(name for name in groups if sees("group", name))
            return tuple(_summarize(context, groups[name]) for name in names)
        case DescribeGroup():
            found = _find(context, request.group, sees)
            return _describe(context, found, with_payloads=request.with_payloads)
        case DeleteGroup():
            if group := groups.get(request.group):
                _check_unused(group, request.token)
                context.pending.refuse_change(group.name, None)
                limits.erase(context, group)
        case SeekGroup():
            _seek(context, request, sees)
        case SkipRecord():
            _skip(context, _find(context, request.group, sees), request)
        case SkipLost():
            _skip_lost(context, _find(context, request.group, sees), request)
    return Done()


def _summarize(context: GroupContext, group: Group) -> GroupSummary:
    topics = context.view.topics
    names = {topics[topic_id].name for topic_id in group.topics if topic_id in topics}
    names |= classic_group.subscribed_topics(context, group)
    summary = GroupSummary(group.name, group.kind, group.member_count, tuple(sorted(names)))
    if generation := classic_group.describe_generation(group):
        return replace(summary, protocol_type=generation.protocol_type, phase=generation.phase)
    return summary


def _describe(context: GroupContext, group: Group, *, with_payloads: bool) -> GroupInfo:
    members = classic_group.describe_members(context, group, with_payloads=with_payloads) + [
        MemberInfo(member.member_id, member.instance_id, member.name, member.topics, member.away)
        for member in group.native_members.values()
    ]
    owners = classic_group.owners(context, group) | {
        partition: member.member_id
        for key, member in group.native_members.items()
        for partition in group.owned_by(key)
    }
    rebalancing = bool(group.classic_members) and group.current.phase != "stable"
    stuck = _stuck_offsets(context, group)
    partitions, names = [], {}
    for partition in sorted(group.partitions.keys() | owners.keys()):
        topic, owner = context.view.topics.get(partition.topic_id), owners.get(partition)
        stored = group.partitions.get(partition, UNTOUCHED)
        if topic and (owner or stored.committed):
            names[topic.id] = topic.name
            info = ProgressInfo(
                partition,
                surviving_offset(context.view, partition, stored),
                owner,
                moving=stored.state is Ownership.REVOKING or (rebalancing and owner is not None),
                stuck_at=stuck.get(partition),
                abandoned=stored.abandoned,
            )
            partitions.append(info)
    token, generation = _metadata_of(group).token, classic_group.describe_generation(group)
    return GroupInfo(
        group.name, group.kind, token, tuple(members), tuple(partitions), names, generation
    )


def _seek(context: GroupContext, request: SeekGroup, sees: Sees) -> None:
    name, group = request.group, context.state.groups.get(request.group)
    unfinished = request.next_token ^ 1  # Marks a group that this request is still making.
    token = _metadata_of(group).token if group else None
    if token == request.next_token:
        return
    if token not in (request.token, unfinished) or (group and group.member_count):
        _check_unused(_find(context, name, sees), request.token)
    context.pending.refuse_change(name, None)
    topics = {each.topic_id: _topic_of(context, each) for each, _ in request.offsets}
    limits.make_room(context, name, topics.values())
    group = group or context.write_metadata(name, unfinished, empty=True)
    context.begin_topics(group, topics.values())
    for partition, offset in request.offsets:
        context.write_partition(group, partition, GroupPartition(CommittedOffset(offset)))
    context.write_metadata(name, request.next_token, empty=True)


def _skip(context: GroupContext, group: Group, request: SkipRecord) -> None:
    partition, offset = request.partition, request.offset
    _check_skippable(context, group, [partition])
    stored = group.partitions.get(partition, GroupPartition())
    at_offset = stored.committed.offset if stored.committed else None
    stuck_at = _stuck_offsets(context, group).get(partition)
    if offset in (at_offset, stuck_at):
        moved = _moved(context, stored, CommittedOffset(offset + 1))
        context.write_partition(group, partition, replace(moved, skipped=offset))
    elif offset != stored.skipped:
        where = "has committed nothing" if at_offset is None else f"is at offset {at_offset}"
        stuck = "" if stuck_at is None else f", and is stuck at {stuck_at}"
        raise InvalidConfig(
            f"Group {group.name!r} {where} in {context.view.name_of(partition)}{stuck}, so it "
            f"cannot skip {offset}. Name the record it is at, or stop it and use `mq group seek`."
        )


def _skip_lost(context: GroupContext, group: Group, request: SkipLost) -> None:
    _check_skippable(context, group, [partition for partition, _ in request.offsets])
    growth_bytes = sum(
        offset_metadata_bytes(GroupPartition(committed)) for _, committed in request.offsets
    )
    limits.make_room_for_metadata(context, group, growth_bytes)
    for partition, committed in request.offsets:
        stored = group.partitions.get(partition, UNTOUCHED)
        if stored.committed and stored.committed.offset < committed.offset:
            context.write_partition(group, partition, _moved(context, stored, committed))


def _check_skippable(context: GroupContext, group: Group, partitions: list[PartitionId]) -> None:
    for partition in partitions:
        _topic_of(context, partition)
    if group.classic_members:
        raise GroupInUse(
            f"The members of group {group.name!r} are Kafka clients, which cannot be told to skip "
            "a record. Stop them, skip it, and start them again."
        )
    context.pending.refuse_change(group.name, partitions)


def _moved(
    context: GroupContext, stored: GroupPartition, committed: CommittedOffset
) -> GroupPartition:
    """A new ownership number tells the owner, if there is one, to go on from there."""
    number = context.log.draw_number() if stored.owner else 0
    return replace(
        stored, committed=committed, ownership_number=number, sequence=None, abandoned=False
    )


def _stuck_offsets(context: GroupContext, group: Group) -> dict[PartitionId, int]:
    """What owners have reported, less what a commit or a change of owner has overtaken."""
    return {
        stuck.partition: stuck.offset
        for key in group.native_members
        for stuck in context.sessions[group.name, key].stuck
        if (stored := group.partitions.get(stuck.partition))
        and (stored.owner, stored.ownership_number) == (key, stuck.ownership_number)
        and (stored.committed is None or stored.committed.offset <= stuck.offset)
    }


def _check_unused(group: Group, token: int | None) -> None:
    name = group.name
    if group.member_count:
        classic, native = group.classic_members.values(), group.native_members.values()
        names = [f"{each.client_id!r} at {each.host!r}" for each in classic] + [
            f"{each.name!r}" + " (closed, but static until its session ends)" * each.away
            for each in native
        ]
        who = ", ".join(names[:_MEMBERS_NAMED])
        more = f" and {len(names) - _MEMBERS_NAMED:,} more" if len(names) > _MEMBERS_NAMED else ""
        is_running = classic or not all(each.away for each in native)
        advice = "Stop them first" if is_running else "Try again after their session timeout"
        raise GroupInUse(f"Group {name!r} has members: {who}{more}. {advice}.")
    if _metadata_of(group).token != token:
        raise GroupInUse(f"Group {name!r} has been used since it was described. Try again.")


def _find(context: GroupContext, name: str, sees: Sees) -> Group:
    groups = context.state.groups
    if name not in groups:
        seen = (other for other in groups if sees("group", other))
        near = did_you_mean(name, seen) if len(groups) <= _GROUPS_SUGGESTED_FROM else None
        hint = near or "`mq group list` shows those that exist."
        raise UnknownGroup(f"There is no group {name!r}. {hint}")
    return groups[name]


def _metadata_of(group: Group) -> GroupMetadata:
    assert group.metadata, "every group has one from the end of the replay on"
    return group.metadata


def _topic_of(context: GroupContext, partition: PartitionId) -> Topic:
    if partition not in context.view.partitions:
        raise UnknownTopic(
            f"There is no partition {context.view.name_of(partition)}. "
            "`mq topic describe` shows a topic's partitions."
        )
    return context.view.topics[partition.topic_id]
