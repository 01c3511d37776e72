"""The records that a poll has returned and the user has not finished. Commits stay below them."""

from mq.client.consumer.open_fetches import OpenFetches
from mq.client.consumer.partition import PartitionState
from mq.client.consumer.pending_sends import PendingSends

NO_LIMIT = (1 << 63) - 1
"""For a cursor that may be read to its end."""


class UnfinishedRecords(OpenFetches):
    """A poll opens and finishes them in the session's turn. The user's thread calls `move_on`."""

    def __init__(self) -> None:
        super().__init__()
        self.has_orphans = False
        """Whether records that were returned and not committed have lost their partition."""

        self.sends = PendingSends(lambda: self.progress, self._current_floors)

    def hold(self, partition: PartitionState, offset: int) -> None:
        """This one record is unfinished again, and the partition's position is after it."""
        self._floors[partition] = self._last_offsets[partition] = offset

    def accept(self) -> None:
        """All that was returned is done, and the cursors stay open."""
        self._floors = {p: p.position for p in self._floors if p.offset is not None}
        self._list_floors = self._floors.copy()

    def forget(self, partition: PartitionState, committed: int | None) -> None:
        self.has_orphans |= self.has_returned(partition, committed)
        self._floors.pop(partition, None)
        self._last_offsets.pop(partition, None)
        self._opened = [fetched for fetched in self._opened if fetched.partition is not partition]

    def forget_returned(self) -> None:
        """After a rewind: what was returned so far no longer counts."""
        self._last_offsets, self.has_orphans = {}, False

    def has_returned(self, partition: PartitionState, since: int | None) -> bool:
        """Whether a record at or after the offset went to the user. Markers do not count."""
        self._note_last_offsets()
        return since is not None and self._last_offsets.get(partition, -1) >= since

    def first_unfinished(self, partition: PartitionState) -> int:
        """Every record of the partition before this offset is done."""
        position = partition.position  # First, since the user may take more meanwhile.
        floor, current = self._floors.get(partition), self._current
        if floor is None:
            return position
        if current is not None and current.partition is partition:
            floor = max(floor, current.cursor.last_offset or 0)
        return min(floor, position)

    def first_offsets(self) -> list[tuple[PartitionState, int]]:
        """Each partition with unfinished records, and the first of them."""
        firsts = [(p, self.first_unfinished(p)) for p in self._floors if p.offset is not None]
        return [(partition, first) for partition, first in firsts if first < partition.position]

    def _current_floors(self) -> dict[PartitionState, int]:
        """For any thread that sends. A list's sends share one copy, which nothing changes."""
        if (current := self._current) is None:
            return self._list_floors
        partition, cursor = current.partition, current.cursor
        return {
            each: max(floor, cursor.last_offset or 0) if each is partition else floor
            for each, floor in self._floors.copy().items()
        }
