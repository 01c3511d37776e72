"""What a consumer has handed out and its caller has not finished.

Nothing here runs for each record. The caller reads lent cursors by itself, and how far it has come
is read from them when somebody wants to know.
"""

from collections import deque
from collections.abc import Iterable

from mq.client.consumer.partition import PartitionState
from mq.client.consumer.pending_sends import PendingSends
from mq.records import RecordCursor

NO_LIMIT = (1 << 63) - 1
"""A gate that holds nothing back."""


class UnfinishedRecords:
    def __init__(self) -> None:
        self.iterated: RecordCursor | None = None
        """The cursor whose records go out one by one. Each is done when the next is taken."""

        self.has_real_clock = False
        """Whether the session's time is `time.monotonic()`, which a cursor can read by itself."""

        self.has_orphans = False
        """Whether records that were handed out and not committed have lost their partition."""

        self.sends = PendingSends(lambda: self.progress, self._current_floors)
        self._current: tuple[PartitionState, RecordCursor] | None = None
        self._following: deque[tuple[PartitionState, RecordCursor]] = deque()
        self._cursors: list[tuple[PartitionState, RecordCursor]] = []
        self._last_offsets: dict[PartitionState, int] = {}
        self._floors: dict[PartitionState, int] = {}
        self._list_floors: dict[PartitionState, int] = {}
        self._polls = 0

    def open(
        self, limits: Iterable[tuple[PartitionState, RecordCursor, int]], singly: bool
    ) -> None:
        """Open each cursor up to its gate."""
        self._polls += 1
        for partition, cursor, limit in limits:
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
        """The next cursor of the loan, if the caller has come to it and may read it.

        The caller does this by itself, while the session may be running on another thread.
        """
        last, following = self.iterated, self._following
        if not (last and last.gate and following and following[0][1].gate and last.exhausted):
            return None
        self._polls += 1
        return self._iterate_next()

    def hold(self, partition: PartitionState, offset: int) -> None:
        """The caller has this one record in hand again, and the stream stands after it."""
        self._floors[partition] = self._last_offsets[partition] = offset

    def end_at(self, deadline: float) -> None:
        """After a pause of the process, the caller may run before anybody can call `shut`."""
        if self.has_real_clock:
            for _, cursor in self._cursors:
                cursor.open_until = deadline

    def suspend(self) -> None:
        """Hand out no more until the next loan. Safe from any thread or signal handler."""
        for _, cursor in self._cursors:
            cursor.gate = 0

    def finish(self) -> None:
        """All that was handed out is done, and the loan is over."""
        self.suspend()
        self.sends.end()
        self._note_last_offsets()
        self._cursors, self._floors = [], {}
        self._following.clear()
        self.iterated = self._current = None

    def accept(self) -> None:
        """All that was handed out is done, and the loan goes on."""
        self._floors = {p: p.position for p in self._floors if p.offset is not None}
        self._list_floors = self._floors.copy()

    def forget(self, partition: PartitionState, committed: int | None) -> None:
        self.has_orphans |= self.has_returned(partition, committed)
        self._floors.pop(partition, None)
        self._last_offsets.pop(partition, None)
        self._cursors = [opened for opened in self._cursors if opened[0] is not partition]

    def forget_returned(self) -> None:
        """After a rewind: what was handed out so far no longer counts."""
        self._last_offsets, self.has_orphans = {}, False

    def has_returned(self, partition: PartitionState, since: int | None) -> bool:
        """Whether a record at or after the offset went to the caller. Markers do not count."""
        self._note_last_offsets()
        return since is not None and self._last_offsets.get(partition, -1) >= since

    def first_unfinished(self, partition: PartitionState) -> int:
        """Every record of the stream before this offset is done."""
        position = partition.position  # First, since the caller may take more meanwhile.
        floor, current = self._floors.get(partition), self._current
        if floor is None:
            return position
        if current is not None and current[0] is partition:
            floor = max(floor, current[1].last_offset or 0)
        return min(floor, position)

    def first_offsets(self) -> list[tuple[PartitionState, int]]:
        """Each stream with records in hand, and the first of them."""
        firsts = [(p, self.first_unfinished(p)) for p in self._floors if p.offset is not None]
        return [(partition, first) for partition, first in firsts if first < partition.position]

    @property
    def progress(self) -> tuple[int, int | None]:
        """Changes whenever the caller gets further records."""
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
