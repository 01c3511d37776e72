"""Stores members' offsets, unless a later owner or a later commit has come first."""

from msgspec.structs import replace

from mq.coordinator.groups import limits, native_group, pending
from mq.coordinator.groups.context import GroupContext
from mq.coordinator.groups.records import GroupPartition
from mq.coordinator.groups.state import Group, metadata_bytes
from mq.protocol.groups import Commit, CommitOffsets, CommitResult
from mq.protocol.metadata import PartitionId


def is_granted(context: GroupContext, group: Group, seat: str, commit: Commit) -> bool:
    progress = group.partitions.get(commit.partition)
    exists = commit.partition.topic_id in context.view.topics
    return bool(progress and exists and (progress.owner, progress.grant) == (seat, commit.grant))


def commit(context: GroupContext, request: CommitOffsets) -> CommitResult:
    group, session = native_group.identify(context, request.sender)
    pending.refuse_change(context.pending, group.name, [c.partition for c in request.commits])
    accepted: dict[PartitionId, GroupPartition] = {}
    refused, growth_bytes = [], 0
    for each in {each.partition: each for each in request.commits}.values():
        if not is_granted(context, group, session.seat, each):
            refused.append(each.partition)
            continue
        old = group.partitions[each.partition]
        if old.sequence is None or old.sequence < request.sequence:
            abandoned = old.abandoned and not each.recovered
            new = replace(
                old, bookmark=each.bookmark, sequence=request.sequence, abandoned=abandoned
            )
            accepted[each.partition] = new
            growth_bytes += metadata_bytes(new) - metadata_bytes(old)
    limits.make_room_for_metadata(context, group, growth_bytes)
    for partition, progress in accepted.items():
        context.write_progress(group, partition, progress)
    deleted = tuple(each for each in refused if each.topic_id not in context.view.topics)
    return CommitResult(tuple(refused), deleted)
