"""The records that a poll has returned and the user has not finished. Commits stay below them.

Nothing here runs for each record. The user's thread reads the cursors by itself, and the session
reads from them how far it has come. The session stops it by lowering a cursor's `gate`, the offset
from which the cursor returns nothing.
"""

from collections import deque

from mq.client.consumer.partition import CompletedFetch, PartitionState
from mq.client.consumer.pending_sends import PendingSends
from mq.records import RecordCursor

NO_LIMIT = (1 << 63) - 1
"""For a cursor that may be read to its end."""


class UnfinishedRecords:
    """The session's turn calls `open` and `finish`. The user's thread calls `move_on`."""

    def __init__(self) -> None:
        self.iterated: RecordCursor | None = None
        """The cursor whose records go out one by one. Each is done when the next is taken."""

        self.has_real_clock = False
        """Whether the session's time is `time.monotonic()`, which a cursor can read by itself."""

        self.has_orphans = False
        """Whether records that were returned and not committed have lost their partition."""

        self.sends = PendingSends(lambda: self.progress, self._current_floors)
        self._current: tuple[PartitionState, RecordCursor] | None = None
        self._following: deque[tuple[PartitionState, RecordCursor]] = deque()
        self._cursors: list[tuple[PartitionState, RecordCursor]] = []
        self._last_offsets: dict[PartitionState, int] = {}
        self._floors: dict[PartitionState, int] = {}
        """In each partition, the first offset of the current list or cursor."""

        self._list_floors: dict[PartitionState, int] = {}
        self._polls = 0

    def open(self, fetches: list[CompletedFetch], limits: list[int], singly: bool) -> None:
        """Let the user read each fetch up to its limit: one by one if `singly`, else as a list."""
        self._polls += 1
        for fetched, limit in zip(fetches, limits, strict=True):
            partition, cursor = fetched.partition, fetched.cursor
            if not singly and partition not in self._floors:
                self._floors[partition] = partition.position
            self._cursors.append((partition, cursor))
            cursor.gate = limit
        if singly:
            self._following = deque(self._cursors)
            self._iterate_next()
        else:
            self._list_floors = self._floors.copy()
            self.sends.begin()

    def move_on(self) -> RecordCursor | None:
        """The poll's next cursor, if the user has come to it and may read it.

        The user's thread calls this while the session may be running on another.
        """
        last, following = self.iterated, self._following
        if not (last and last.gate and following and following[0][1].gate and last.exhausted):
            return None
        self._polls += 1
        return self._iterate_next()

    def hold(self, partition: PartitionState, offset: int) -> None:
        """This one record is unfinished again, and the partition's position is after it."""
        self._floors[partition] = self._last_offsets[partition] = offset

    def end_at(self, deadline: float) -> None:
        """Have the cursors stop by then. After a pause the user may run before `suspend` does."""
        if self.has_real_clock:
            for _, cursor in self._cursors:
                cursor.open_until = deadline

    def suspend(self) -> None:
        """Return no record until the next poll. Safe from any thread or signal handler."""
        for _, cursor in self._cursors:
            cursor.gate = 0

    def finish(self) -> None:
        """All that was returned is done, and the cursors return no more."""
        self.suspend()
        self.sends.end()
        self._note_last_offsets()
        self._cursors, self._floors = [], {}
        self._following.clear()
        self.iterated = self._current = None

    def accept(self) -> None:
        """All that was returned is done, and the cursors stay open."""
        self._floors = {p: p.position for p in self._floors if p.offset is not None}
        self._list_floors = self._floors.copy()

    def forget(self, partition: PartitionState, committed: int | None) -> None:
        self.has_orphans |= self.has_returned(partition, committed)
        self._floors.pop(partition, None)
        self._last_offsets.pop(partition, None)
        self._cursors = [opened for opened in self._cursors if opened[0] is not partition]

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
        if current is not None and current[0] is partition:
            floor = max(floor, current[1].last_offset or 0)
        return min(floor, position)

    def first_offsets(self) -> list[tuple[PartitionState, int]]:
        """Each partition with unfinished records, and the first of them."""
        firsts = [(p, self.first_unfinished(p)) for p in self._floors if p.offset is not None]
        return [(partition, first) for partition, first in firsts if first < partition.position]

    @property
    def progress(self) -> tuple[int, int | None]:
        """Changes whenever the user gets further records."""
        return self._polls, self.iterated and self.iterated.last_offset

    def _iterate_next(self) -> RecordCursor:
        partition, cursor = current = self._following.popleft()
        self._floors = {partition: cursor.position}
        self._current, self.iterated = current, cursor
        self.sends.begin()
        return cursor

    def _current_floors(self) -> dict[PartitionState, int]:
        """For any thread that sends. A list's sends share one copy, which nothing changes."""
        if (current := self._current) is None:
            return self._list_floors
        partition, cursor = current
        return {
            each: max(floor, cursor.last_offset or 0) if each is partition else floor
            for each, floor in self._floors.copy().items()
        }

    def _note_last_offsets(self) -> None:
        for partition, cursor in self._cursors:
            if cursor.last_offset is not None:
                self._last_offsets[partition] = cursor.last_offset
