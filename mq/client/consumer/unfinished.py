"""What a consumer has handed out and its caller has not finished.

Nothing here runs for each record. The caller reads lent cursors by itself, and how far it has come
is read from them when somebody wants to know.
"""

from collections import deque
from collections.abc import Iterable

from mq.client.consumer.partition import PartitionState
from mq.client.consumer.pending_sends import PendingSends
from mq.records import RecordCursor

OPEN = (1 << 63) - 1
"""A gate that holds nothing back."""


class UnfinishedRecords:
    def __init__(self) -> None:
        self.iterated: RecordCursor | None = None
        """The cursor whose records go out one by one. Each is done when the next is taken."""

        self.has_real_clock = False
        """Whether the session's time is `time.monotonic()`, which a cursor can read by itself."""

        self.has_orphans = False
        """Whether records that were handed out and not committed have lost their partition."""

        self.forwards = PendingSends(lambda: self.progress, self._first_in_hand)
        self._current: tuple[PartitionState, RecordCursor] | None = None
        self._following: deque[tuple[PartitionState, RecordCursor]] = deque()
        self._cursors: list[tuple[PartitionState, RecordCursor]] = []
        self._last_offsets: dict[PartitionState, int] = {}
        self._floors: dict[PartitionState, int] = {}
        self._list_floors: dict[PartitionState, int] = {}
        self._loans = 0

    def lend(self, gates: Iterable[tuple[PartitionState, RecordCursor, int]], singly: bool) -> None:
        """Open each cursor up to its gate."""
        self._loans += 1
        for stream, cursor, gate in gates:
            if not singly and stream not in self._floors:
                self._floors[stream] = stream.position
            self._cursors.append((stream, cursor))
            cursor.gate = gate
        if singly:
            self._following = deque(self._cursors)
            self._iterate_next()
        else:
            self._list_floors = self._floors.copy()
            self.forwards.begin()

    def move_on(self) -> RecordCursor | None:
        """The next cursor of the loan, if the caller has come to it and may read it.

        The caller does this by itself, while the session may be running on another thread.
        """
        last, following = self.iterated, self._following
        if not (last and last.gate and following and following[0][1].gate and last.exhausted):
            return None
        self._loans += 1
        return self._iterate_next()

    def hold(self, stream: PartitionState, offset: int) -> None:
        """The caller has this one record in hand again, and the stream stands after it."""
        self._floors[stream] = self._last_offsets[stream] = offset

    def end_at(self, deadline: float) -> None:
        """After a pause of the process, the caller may run before anybody can call `shut`."""
        if self.has_real_clock:
            for _, cursor in self._cursors:
                cursor.open_until = deadline

    def shut(self) -> None:
        """Hand out no more until the next loan. Safe from any thread or signal handler."""
        for _, cursor in self._cursors:
            cursor.gate = 0

    def finish(self) -> None:
        """All that was handed out is done, and the loan is over."""
        self.shut()
        self.forwards.end()
        self._note_last_offsets()
        self._cursors, self._floors = [], {}
        self._following.clear()
        self.iterated = self._current = None

    def accept(self) -> None:
        """All that was handed out is done, and the loan goes on."""
        self._floors = {s: s.position for s in self._floors if s.offset is not None}
        self._list_floors = self._floors.copy()

    def forget(self, stream: PartitionState, committed: int | None) -> None:
        self.has_orphans |= self.has_handed_out(stream, committed)
        self._floors.pop(stream, None)
        self._last_offsets.pop(stream, None)
        self._cursors = [lent for lent in self._cursors if lent[0] is not stream]

    def disown(self) -> None:
        """After a rewind: what was handed out so far no longer counts."""
        self._last_offsets, self.has_orphans = {}, False

    def has_handed_out(self, stream: PartitionState, since: int | None) -> bool:
        """Whether a record at or after the offset went to the caller. Markers do not count."""
        self._note_last_offsets()
        return since is not None and self._last_offsets.get(stream, -1) >= since

    def first_undone(self, stream: PartitionState) -> int:
        """Every record of the stream before this offset is done."""
        position = stream.position  # First, since the caller may take more meanwhile.
        floor, current = self._floors.get(stream), self._current
        if floor is None:
            return position
        if current is not None and current[0] is stream:
            floor = max(floor, current[1].last_offset or 0)
        return min(floor, position)

    def undone(self) -> list[tuple[PartitionState, int]]:
        """Each stream with records in hand, and the first of them."""
        firsts = [(s, self.first_undone(s)) for s in self._floors if s.offset is not None]
        return [(stream, first) for stream, first in firsts if first < stream.position]

    @property
    def progress(self) -> tuple[int, int | None]:
        """Changes whenever the caller gets further records."""
        return self._loans, self.iterated and self.iterated.last_offset

    def _iterate_next(self) -> RecordCursor:
        stream, cursor = current = self._following.popleft()
        self._floors = {stream: cursor.position}
        self._current, self.iterated = current, cursor
        self.forwards.begin()
        return cursor

    def _first_in_hand(self) -> dict[PartitionState, int]:
        """For any thread that sends. A list's sends share one copy, which nothing changes."""
        if (current := self._current) is None:
            return self._list_floors
        stream, cursor = current
        return {
            each: max(floor, cursor.last_offset or 0) if each is stream else floor
            for each, floor in self._floors.copy().items()
        }

    def _note_last_offsets(self) -> None:
        for stream, cursor in self._cursors:
            if cursor.last_offset is not None:
                self._last_offsets[stream] = cursor.last_offset
