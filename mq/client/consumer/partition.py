"""One partition as a consumer reads it: its position, and what has been fetched ahead."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from mq.client.net.metadata import PartitionLeader
from mq.client.net.requests import Backoff
from mq.protocol.control import Boundary, Offsets, TopicInfo
from mq.protocol.errors import CorruptRecord, Error
from mq.protocol.fetch import Position, Records
from mq.protocol.metadata import PartitionId
from mq.records import RecordCursor, headers

TopicPartition = tuple[str, int]


class AtTime(NamedTuple):
    """The first record with a timestamp at or after this one."""

    timestamp_ms: int


Start = Literal["earliest", "latest"] | int | AtTime


class FetchState(Enum):
    """What the fetcher does for a partition. Of these, the first that applies is its state.

    State     Entered when                              Left when
    FAILED    a fetch meets a lasting error or a loss   a poll has raised it, or at a seek
    LOCATING  it is assigned, or sought by name or time its leader has given the offsets
    PAUSED    the user calls `pause`                    the user calls `resume`
    HELD      its next batch must wait for key order    its barrier changes, or at a seek
    FINISHED  it is fetched up to `until`               a seek takes it back
    FETCHING  none of the above applies

    The conditions overlap: a paused partition can be located, and stays paused after a seek. So
    `PartitionState.fetch_state` derives the state, and nothing stores it.
    """

    FAILED = auto()
    LOCATING = auto()
    PAUSED = auto()
    HELD = auto()
    FINISHED = auto()
    FETCHING = auto()


@dataclass(eq=False, slots=True)
class CompletedFetch:
    """The records of one partition in one reply."""

    partition: "PartitionState"
    cursor: RecordCursor
    batches: memoryview
    first_offset: int
    next_offset: int
    epoch_before: int | None


class PartitionState:
    def __init__(self, topic: TopicInfo, number: int, start: Start) -> None:
        self._since_ms: int | None = None
        """Where a time window begins. A seek to an offset stays within it."""

        self.topic = topic
        self.number = number
        self.id = PartitionId(topic.id, number)
        self.leader: PartitionLeader | None = None
        self.buffered: deque[CompletedFetch] = deque()
        self.paused = False
        self.first_end: int | None = None
        """The partition's end when it was assigned."""

        self.stop: int | None = None
        """The offset at which reading ends."""

        self.stop_time_located = False
        self.locating = False
        """A request for its offsets is in flight."""

        self.turn = 0
        """Says how recently it got records, compared with the other partitions."""

        self.backoff = Backoff()
        self.retry_at = -math.inf
        self.unserved_since: float | None = None
        self.last_error: Error | None = None
        self.on_late_start: Callable[[int], object] | None = None
        """Called with the former start, if retention moves it before any record has come."""

        self.boundaries: tuple[Boundary, ...] = ()
        self.boundaries_from: PartitionLeader | None = None
        self.barrier: int | None = None
        """Batches of this leader epoch and later ones wait: see `key_order.py`."""

        self.seek(start)

    def seek(self, start: Start) -> None:
        self.start = start
        if not isinstance(start, int):
            self._since_ms = start.timestamp_ms if isinstance(start, AtTime) else None
        self.offset = start if isinstance(start, int) else None
        """The next one to fetch, once `start` has been located."""

        self.last_epoch: int | None = None
        self.is_held = False
        """The next batch to fetch lies behind the barrier."""

        self.failure: Error | None = None
        """To be raised after the buffered records. Nothing is fetched until then."""

        self.backlog = range(0)
        """The offsets that "earliest" found. Until the first record arrives, any of them may
        expire without counting as lost: the consumer might as well have started later."""

        self.is_starting = False
        """The start was looked up a moment ago, so the same holds for all that expires."""

    @property
    def fetch_state(self) -> FetchState:
        if self.failure is not None:
            return FetchState.FAILED
        if self.offset is None or self.first_end is None:
            return FetchState.LOCATING
        if self.paused:
            return FetchState.PAUSED
        if self.is_held:
            return FetchState.HELD
        if self.stop is not None and self.offset >= self.stop:
            return FetchState.FINISHED
        return FetchState.FETCHING

    @property
    def is_located(self) -> bool:
        return self.offset is not None and self.first_end is not None

    @property
    def position(self) -> int:
        """The offset of the next record to be returned."""
        if fetched := self._front():
            return fetched.cursor.position
        assert self.offset is not None
        return self.offset

    def epoch_before(self, offset: int) -> int | None:
        """The leader epoch of the batch before an offset, if that is still known."""
        if offset == self.offset:
            return self.last_epoch
        around = (each for each in self.buffered if each.first_offset <= offset <= each.next_offset)
        if (fetched := next(around, None)) is None:
            return None
        try:
            earlier = [found for found in headers(fetched.batches) if found.base_offset < offset]
        except CorruptRecord:
            return None
        return earlier[-1].leader_epoch if earlier else fetched.epoch_before

    @property
    def boundary_epoch(self) -> int:
        """The leader epoch of the last growth whose boundary is known."""
        return self.boundaries[-1].leader_epoch if self.boundaries else 0

    @property
    def knows_boundaries(self) -> bool:
        return not self.topic.growths or self.boundary_epoch >= self.topic.growths[-1].leader_epoch

    def passed_at(self, offset: int) -> int:
        """The leader epoch of the last growth whose boundary is known to lie up to the offset."""
        count = bisect_right(self.boundaries, offset, key=lambda boundary: boundary.offset)
        return self.boundaries[count - 1].leader_epoch if count else 0

    def has_reached(self, offset: int | None) -> bool:
        return offset is not None and self.is_located and self.position >= offset

    def fetch_position(self) -> Position:
        assert self.leader is not None
        assert self.offset is not None
        return Position(self.id, self.leader.epoch, self.offset, self.last_epoch)

    def locate(self, offsets: Offsets, *, committed: bool) -> None:
        end = offsets.stable if committed else offsets.end
        if self.first_end is None:
            self.first_end = end
        if self.offset is None:
            named = {"earliest": offsets.start, "latest": end}
            self.offset = named[self.start] if isinstance(self.start, str) else offsets.at_time
            self.is_starting = self.start != "latest" and not self.paused
            if self.start == "earliest" and not self.paused:
                self.backlog = range(offsets.start, offsets.end)

    def fix_start(self) -> None:
        """From now on, whatever expires unread is lost."""
        self.backlog, self.is_starting = range(0), False

    def count_expired(self, log_start: int) -> int:
        """How many offsets below the log's start count as lost. It skips those that do not."""
        assert self.offset is not None
        former = self.offset
        if self.is_starting or (self.backlog and self.backlog.start == former):
            self.offset = log_start if self.is_starting else min(log_start, self.backlog.stop)
            self.backlog = range(self.offset, self.backlog.stop)
            if self.on_late_start and not self.turn:
                self.on_late_start(former)
        return (log_start if self.stop is None else min(log_start, self.stop)) - self.offset

    def stop_at(self, offset: int) -> None:
        self.stop = offset if self.stop is None else min(self.stop, offset)
        for fetched in self.buffered:
            fetched.cursor.stop_at(self.stop)

    def add(self, records: Records, until: AtTime | None, window: AtTime | None) -> CompletedFetch:
        """Buffer them. `window` ends a time window. Without one, `until` ends the reading."""
        assert self.offset is not None
        cursor = self._cursor(records)
        if window:
            cursor.keep_window(self._since_ms, window.timestamp_ms)
            until = None
        fetched = CompletedFetch(
            self, cursor, records.batches, self.offset, records.next_offset, self.last_epoch
        )
        self.buffered.append(fetched)
        self.is_starting = False
        try:
            found = headers(records.batches)
            self.last_epoch = found[-1].leader_epoch if found else self.last_epoch
            if until and any(header.max_timestamp >= until.timestamp_ms for header in found):
                late = (r for r in self._cursor(records) if r.timestamp >= until.timestamp_ms)
                if first := next(late, None):
                    self.stop_at(first.offset)
        except CorruptRecord:
            self.last_epoch = None  # The cursor reports the damage when it gets there.
        if self.stop is not None:
            cursor.stop_at(self.stop)
        self.offset = records.next_offset
        if self.stop is not None and self.offset > self.stop:
            self.offset, self.last_epoch = self.stop, None
        return fetched

    def before_barrier(self, records: Records) -> Records | None:
        """What may be added of them, if anything. Where that is not all, the partition is held."""
        if self.barrier is None:
            return records
        try:
            found = headers(records.batches)
        except CorruptRecord:
            return records  # The cursor reports the damage when it gets there.
        count = bisect_left(found, self.barrier, key=lambda header: header.leader_epoch)
        if count == len(found):
            return records
        self.is_held, boundary = True, found[count].base_offset
        if count:
            size = sum(header.size for header in found[:count])
            end = found[count - 1].next_offset
            self.is_held = end == boundary  # Else the next fetch crosses the gap, as below.
            return Records(records.batches[:size], end, records.high_watermark)
        assert self.offset is not None
        if self.offset < boundary:
            self.offset = boundary if self.stop is None else min(boundary, self.stop)
            self.last_epoch = None
        return None

    def unfetch(self) -> None:
        """Forget what was fetched ahead, so that it will be fetched again."""
        for fetched in self.buffered:
            fetched.cursor.gate = 0
        if self.buffered:
            position = self.position
            self.offset, self.last_epoch = position, self.epoch_before(position)
        for fetched in self.buffered:
            fetched.cursor.close()
        self.buffered.clear()
        self.failure, self.is_held = None, False

    def _front(self) -> CompletedFetch | None:
        """The fetch being read. Those before it have been read, and are yet to be retired."""
        for fetched in self.buffered:
            cursor = fetched.cursor
            is_stopped = self.stop is not None and cursor.position >= self.stop
            if is_stopped or not cursor.exhausted or fetched is self.buffered[-1]:
                return fetched
        return None

    def _cursor(self, records: Records) -> RecordCursor:
        assert self.offset is not None
        return RecordCursor(records.batches, self.topic.name, self.number, self.offset)
