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
    revision: int = 0
    """Of the metadata when they were brought."""
    """Those of Kafka's clients have grant 0, which no owner holds."""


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
        """The groups and seats whose assignments are withheld."""


def must_wait(pending: PendingOffsetIndex, group: Group, member_key: str) -> bool:
    """Whether the seat has a new grant whose committed offset may be out of date."""
    return not pending.is_known or any(
        (stored := group.partitions.get(partition))
        and stored.owner == member_key
        and stored.ownership_number != hold.ownership_number
        for partition, hold in pending.by_group.get(group.name, {}).items()
    )


def refuse_change(
    pending: PendingOffsetIndex,
    group: str,
    partitions: list[PartitionId] | None,
    by: str | None = None,
) -> None:
    """Raise unless these offsets, or else all, may be set now, perhaps `by` a transactional id."""
    holds = pending.by_group.get(group, {})
    found = holds.values() if partitions is None else map(holds.get, partitions)
    if not pending.is_known or any(hold and hold.transactional_id != by for hold in found):
        raise Busy(
            f"The offsets of group {group!r} wait for the outcome of a transaction. "
            "See `mq txn list`."
        )
