"""Commits, reads and deletes offsets for Kafka's clients, in the records that native groups use."""

from msgspec.structs import replace

from mq.coordinator.groups import classic_group, cuts, limits, pending
from mq.coordinator.groups.classic import descriptions, rebalance
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import GroupPartition, TopicKey
from mq.coordinator.groups.state import Group, offset_metadata_bytes
from mq.protocol.classic_groups import (
    ClassicMemberIdentity,
    CommitClassic,
    DeleteOffsets,
    FetchedOffsets,
    FetchOffsets,
    Offsets,
)
from mq.protocol.errors import Busy, GroupInUse, PartitionsLost, UnknownGroup
from mq.protocol.groups import CommitResult
from mq.protocol.metadata import Topic


def commit(context: GroupContext, request: CommitClassic) -> CommitResult:
    name, offsets = request.sender.group, request.offsets
    check_committer(context, request.sender, transactional=False)
    pending.refuse_change(context.pending, name, [partition for partition, _ in offsets])
    check_offsets(context, name, offsets)
    store(context, name, offsets)
    return CommitResult(tuple(each for each, _ in offsets if each not in context.view.partitions))


def check_committer(
    context: GroupContext, sender: ClassicMemberIdentity, *, transactional: bool
) -> None:
    """A producer from before KIP-447 cannot name its consumer, so it passes as in Kafka.

    An instance id alone claims no membership: a consumer may have one and never join.
    """
    group = context.state.groups.get(sender.group)
    has_joined = sender.generation is not None or sender.member_id is not None
    if has_joined or (sender.instance_id and group and group.classic_members):
        group, _ = classic_group.identify(context, sender)
        if group.current.phase == "syncing" and not transactional:
            raise rebalance.rebalancing(group)
    elif group and (group.native_members or (group.classic_members and not transactional)):
        raise PartitionsLost(
            f"Group {group.name!r} has members, and only they may commit. Stop them first."
        )


def check_offsets(context: GroupContext, name: str, offsets: Offsets) -> None:
    """Make room for them, or raise if storing them would pass a limit."""
    group = context.state.groups.get(name) or Group(name)
    limits.make_room(context, name, _topics(context, offsets))
    growth_bytes = sum(
        offset_metadata_bytes(GroupPartition(committed))
        - offset_metadata_bytes(group.partitions.get(partition))
        for partition, committed in dict(offsets).items()
    )
    limits.make_room_for_metadata(context, group, growth_bytes)


def store(context: GroupContext, name: str, offsets: Offsets, revision: int = 0) -> None:
    """For a group without members it counts as a seek."""
    topics, group = _topics(context, offsets), context.state.groups.get(name)
    if not topics:
        return
    if group is None or not group.member_count:
        kind = group.kind if group else "kafka"
        group = context.write_metadata(name, context.draw_number(), empty=True, kind=kind)
    context.begin_topics(group, topics)
    for partition, committed in offsets:
        if partition in context.view.partitions:
            old = group.partitions.get(partition, GroupPartition())
            new = replace(old, committed=committed, abandoned=False)
            context.write_partition(group, partition, new, revision)


def fetch(context: GroupContext, request: FetchOffsets) -> FetchedOffsets:
    if not context.pending.is_known:
        raise Busy("The coordinator is still learning which transactions are open.")
    limits.refuse_dropped(context, request.group)
    group = context.state.groups.get(request.group) or Group(request.group)
    held = context.pending.by_group.get(request.group, {})
    if request.partitions is None:
        wanted, unstable = sorted(group.partitions), sorted(held)
    else:
        wanted = list(dict.fromkeys(request.partitions))
        unstable = [each for each in wanted if each in held]
    found = ((each, group.partitions.get(each)) for each in wanted)
    kept = ((each, cuts.surviving(context.view, each, at)) for each, at in found if at)
    offsets = tuple((each, committed) for each, committed in kept if committed)
    return FetchedOffsets(offsets, tuple(unstable))


def delete(context: GroupContext, request: DeleteOffsets) -> CommitResult:
    if (group := context.state.groups.get(request.group)) is None:
        raise UnknownGroup(f"There is no group {request.group!r}.")
    read, named = _topics_being_read(context, group), dict.fromkeys(request.partitions)
    doomed = [each for each in named if each.topic_id not in read]
    pending.refuse_change(context.pending, group.name, doomed)
    for partition in doomed:
        if partition in group.partitions:
            context.write_partition(group, partition, None)
    touched = {each.topic_id for each in doomed} & group.topics.keys()
    for topic_id in sorted(touched - {each.topic_id for each in group.partitions}):
        context.write(TopicKey(group.name, topic_id), None)
    return CommitResult(tuple(each for each in named if each.topic_id in read))


def _topics_being_read(context: GroupContext, group: Group) -> set[int]:
    """A member may still hold partitions of a topic that it no longer subscribes to."""
    if group.classic_members and not all(
        a.topics for a in context.meeting(group).sessions.values()
    ):
        raise GroupInUse(f"Group {group.name!r} has members that may read any topic. Stop them.")
    names = descriptions.subscribed_topics(context, group)
    names.update(name for member in group.native_members.values() for name in member.topics)
    owned = [each for member_key in group.native_members for each in group.owned_by(member_key)]
    owned += descriptions.owners(context, group)
    return {topic.id for topic in context.topics_named(names)} | {each.topic_id for each in owned}


def _topics(context: GroupContext, offsets: Offsets) -> list[Topic]:
    view = context.view
    ids = dict.fromkeys(each.topic_id for each, _ in offsets if each in view.partitions)
    return [view.topics[topic_id] for topic_id in ids]
