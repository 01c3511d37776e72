"""Offsets that a transaction has staged or committed, and that may still be written.

Until then nobody else may move them, and no new owner may learn where to begin (KIP-447).
"""

from typing import NamedTuple

from msgspec import Struct

from mq.coordinator.groups.state import Group
from mq.protocol.errors import Busy
from mq.protocol.groups import Commit
from mq.protocol.metadata import PartitionId


class PendingOffsets(Struct, frozen=True):
    """One group's, as `__transactions` stores them."""

    group: str
    commits: tuple[Commit, ...] = ()
    """Those of Kafka's clients have ownership number 0, which no owner holds."""

    revision: int = 0
    """The cluster's revision when the producer sent them."""


class HeldOffset(NamedTuple):
    transactional_id: str
    ownership_number: int
    offsets: PendingOffsets


class PendingOffsetIndex:
    def __init__(self, *, is_known: bool) -> None:
        self.is_known = is_known
        """False until `__transactions` is replayed. Any offset may be pending until then."""

        self.by_group: dict[str, dict[PartitionId, HeldOffset]] = {}
        self.waiting: dict[tuple[str, str], None] = {}
        """The groups and member keys whose assignments are withheld."""

    def must_wait(self, group: Group, member_key: str) -> bool:
        """Whether the member has a new partition whose committed offset may be out of date."""
        return not self.is_known or any(
            (stored := group.partitions.get(partition))
            and stored.owner == member_key
            and stored.ownership_number != hold.ownership_number
            for partition, hold in self.by_group.get(group.name, {}).items()
        )

    def refuse_change(
        self, group: str, partitions: list[PartitionId] | None, by: str | None = None
    ) -> None:
        """Raise if a transaction other than `by` holds any of these offsets. `None` means all."""
        holds = self.by_group.get(group, {})
        found = holds.values() if partitions is None else map(holds.get, partitions)
        if not self.is_known or any(hold and hold.transactional_id != by for hold in found):
            raise Busy(
                f"The offsets of group {group!r} wait for the outcome of a transaction. "
                "See `mq txn list`."
            )
