"""Stores members' offsets, unless a later owner or a later commit has come first."""

from msgspec.structs import replace

from mq.coordinator.groups import members
from mq.coordinator.groups.context import Context
from mq.coordinator.groups.records import Progress
from mq.coordinator.groups.state import metadata_bytes
from mq.protocol.errors import MessageTooLarge
from mq.protocol.groups import MAX_GROUP_METADATA_BYTES, CommitOffsets, Committed
from mq.protocol.metadata import PartitionId


def commit(context: Context, request: CommitOffsets) -> Committed:
    group, session = members.identify(context, request.sender)
    accepted: dict[PartitionId, Progress] = {}
    refused, growth_bytes = [], 0
    for each in {each.partition: each for each in request.commits}.values():
        old = group.partitions.get(each.partition)
        exists = each.partition.topic_id in context.view.topics
        if not (old and exists and old.owner == session.seat and old.grant == each.grant):
            refused.append(each.partition)
        elif old.sequence is None or old.sequence < request.sequence:
            abandoned = old.abandoned and not each.recovered
            new = replace(
                old, bookmark=each.bookmark, sequence=request.sequence, abandoned=abandoned
            )
            accepted[each.partition] = new
            growth_bytes += metadata_bytes(new) - metadata_bytes(old)
    if growth_bytes > 0 and group.metadata_bytes + growth_bytes > MAX_GROUP_METADATA_BYTES:
        raise MessageTooLarge(
            f"The metadata of group {group.name!r} would pass its limit of "
            f"{MAX_GROUP_METADATA_BYTES:,} bytes. Commit less of it."
        )
    for partition, progress in accepted.items():
        context.write_progress(group, partition, progress)
    return Committed(tuple(refused))
