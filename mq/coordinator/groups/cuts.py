"""Takes a committed offset back when its partition has lost the records before it.

New records get the lost ones' offsets, so a group that resumed where it stood would skip them.
"""

from mq.coordinator.groups.records import GroupPartition
from mq.protocol.groups import CommittedOffset
from mq.protocol.metadata import PartitionId
from mq.protocol.view import View


def surviving(
    view: View, partition_id: PartitionId, stored: GroupPartition
) -> CommittedOffset | None:
    committed, partition = stored.committed, view.partitions.get(partition_id)
    for revision, offset in partition.cuts if partition else ():
        if committed and stored.revision < revision and offset < committed.offset:
            return CommittedOffset(offset, metadata=committed.metadata)
    return committed
