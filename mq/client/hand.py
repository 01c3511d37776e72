"""What a consumer has handed out and its caller has not finished.

Nothing here runs for each record. The caller reads lent cursors by itself, and how far it has come
is read from them when somebody wants to know.
"""

from collections.abc import Iterable

from mq.client.stream import Stream
from mq.records import RecordCursor

OPEN = (1 << 63) - 1
"""A gate that holds nothing back."""


class Hand:
    def __init__(self) -> None:
        self.iterated: RecordCursor | None = None
        """The cursor whose records go out one by one. Each is done when the next is taken."""

        self.has_real_clock = False
        """Whether the session's time is `time.monotonic()`, which a cursor can read by itself."""

        self.has_orphans = False
        """Whether records that were handed out and not committed have lost their partition."""

        self._iterated_stream: Stream | None = None
        self._cursors: list[tuple[Stream, RecordCursor]] = []
        self._last_offsets: dict[Stream, int] = {}
        self._floors: dict[Stream, int] = {}
        self._loans = 0

    def lend(self, gates: Iterable[tuple[Stream, RecordCursor, int]], singly: bool) -> None:
        """Open each cursor up to its gate."""
        self._loans += 1
        for stream, cursor, gate in gates:
            if stream not in self._floors:
                self._floors[stream] = stream.position
            self._cursors.append((stream, cursor))
            cursor.gate = gate
            if singly:
                self.iterated, self._iterated_stream = cursor, stream

    def hold(self, stream: Stream, offset: int) -> None:
        """The caller has this one record in hand again, and the stream stands after it."""
        self._floors[stream] = self._last_offsets[stream] = offset

    def end_at(self, deadline: float) -> None:
        """After a pause of the process, the caller may run before anybody can call `shut`."""
        if self.iterated is not None and self.has_real_clock:
            self.iterated.open_until = deadline

    def shut(self) -> None:
        """Hand out no more until the next loan. Safe from any thread or signal handler."""
        for _, cursor in self._cursors:
            cursor.gate = 0

    def finish(self) -> None:
        """All that was handed out is done, and the loan is over."""
        self.shut()
        self._note_last_offsets()
        self._cursors, self._floors = [], {}
        self.iterated = self._iterated_stream = None

    def accept(self) -> None:
        """All that was handed out is done, and the loan goes on."""
        self._floors = {s: s.position for s in self._floors if s.offset is not None}

    def forget(self, stream: Stream, committed: int | None) -> None:
        self.has_orphans |= self.has_handed_out(stream, committed)
        self._floors.pop(stream, None)
        self._last_offsets.pop(stream, None)
        self._cursors = [lent for lent in self._cursors if lent[0] is not stream]

    def disown(self) -> None:
        """After a rewind: what was handed out so far no longer counts."""
        self._last_offsets, self.has_orphans = {}, False

    def has_handed_out(self, stream: Stream, since: int | None) -> bool:
        """Whether a record at or after the offset went to the caller. Markers do not count."""
        self._note_last_offsets()
        return since is not None and self._last_offsets.get(stream, -1) >= since

    def first_undone(self, stream: Stream) -> int:
        """Every record of the stream before this offset is done."""
        floor = self._floors.get(stream)
        if floor is None:
            return stream.position
        if self.iterated is not None and stream is self._iterated_stream:
            floor = max(floor, self.iterated.last_offset or 0)
        return min(floor, stream.position)

    def undone(self) -> list[tuple[Stream, int]]:
        """Each stream with records in hand, and the first of them."""
        firsts = [(s, self.first_undone(s)) for s in self._floors if s.offset is not None]
        return [(stream, first) for stream, first in firsts if first < stream.position]

    @property
    def progress(self) -> tuple[int, int | None]:
        """Changes whenever the caller gets further records."""
        return self._loans, self.iterated and self.iterated.last_offset

    def _note_last_offsets(self) -> None:
        for stream, cursor in self._cursors:
            if cursor.last_offset is not None:
                self._last_offsets[stream] = cursor.last_offset
