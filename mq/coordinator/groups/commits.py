"""Stores members' offsets, unless a later owner or a later commit has come first."""

from msgspec.structs import replace

from mq.coordinator.groups import limits, native_group, pending
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import GroupPartition
from mq.coordinator.groups.state import Group, offset_metadata_bytes
from mq.protocol.groups import Commit, CommitOffsets, CommitResult
from mq.protocol.metadata import PartitionId


def is_owner(context: GroupContext, group: Group, member_key: str, commit: Commit) -> bool:
    stored = group.partitions.get(commit.partition)
    exists = commit.partition.topic_id in context.view.topics
    return bool(
        stored and exists and (stored.owner, stored.ownership_number) == (member_key, commit.grant)
    )


def commit(context: GroupContext, request: CommitOffsets) -> CommitResult:
    group, session = native_group.identify(context, request.sender)
    pending.refuse_change(context.pending, group.name, [c.partition for c in request.commits])
    accepted: dict[PartitionId, GroupPartition] = {}
    refused, growth_bytes = [], 0
    for each in {each.partition: each for each in request.commits}.values():
        if not is_owner(context, group, session.member_key, each):
            refused.append(each.partition)
            continue
        old = group.partitions[each.partition]
        if old.sequence is None or old.sequence < request.sequence:
            abandoned = old.abandoned and not each.recovered
            new = replace(
                old, committed=each.bookmark, sequence=request.sequence, abandoned=abandoned
            )
            accepted[each.partition] = new
            growth_bytes += offset_metadata_bytes(new) - offset_metadata_bytes(old)
    limits.make_room_for_metadata(context, group, growth_bytes)
    for partition, stored in accepted.items():
        context.write_partition(group, partition, stored)
    deleted = tuple(each for each in refused if each.topic_id not in context.view.topics)
    return CommitResult(tuple(refused), deleted)
