"""Takes a committed offset back when its partition has lost the records before it.

New records get the lost ones' offsets, so a group that resumed where it stood would skip them.
"""

from mq.coordinator.groups.records import GroupPartition
from mq.protocol.groups import CommittedOffset
from mq.protocol.metadata import PartitionId
from mq.protocol.view import View


def surviving(
    view: View, partition_id: PartitionId, progress: GroupPartition
) -> CommittedOffset | None:
    bookmark, partition = progress.bookmark, view.partitions.get(partition_id)
    for revision, offset in partition.cuts if partition else ():
        if bookmark and progress.revision < revision and offset < bookmark.offset:
            return CommittedOffset(offset, metadata=bookmark.metadata)
    return bookmark
