"""One partition as a consumer reads it: where it starts and stops, and how it moves back."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Literal, NamedTuple

from mq.client.consumer.buffer import BufferedPartition, CompletedFetch
from mq.client.net.metadata import PartitionLeader
from mq.client.net.requests import Backoff
from mq.protocol.control import Boundary, Offsets, TopicInfo
from mq.protocol.errors import CorruptRecord, Error
from mq.protocol.fetch import Position, Records
from mq.protocol.metadata import PartitionId
from mq.records import headers

TopicPartition = tuple[str, int]


class AtTime(NamedTuple):
    """The first record with a timestamp at or after this one."""

    timestamp_ms: int


Start = Literal["earliest", "latest"] | int | AtTime


class PartitionState(BufferedPartition):
    def __init__(self, topic: TopicInfo, number: int, start: Start) -> None:
        super().__init__(topic.name, PartitionId(topic.id, number))
        self._since_ms: int | None = None
        """Where a time window begins. A seek to an offset stays within it."""

        self.topic = topic
        self.leader: PartitionLeader | None = None
        self.stop_time_located = False
        self.locating = False
        """A request for its offsets is in flight."""

        self.backoff = Backoff()
        self.retry_at = -math.inf
        self.unserved_since: float | None = None
        self.last_error: Error | None = None
        self.on_late_start: Callable[[int], object] | None = None
        """Called with the former start, if retention moves it before any record has come."""

        self.boundaries: tuple[Boundary, ...] = ()
        self.boundaries_from: PartitionLeader | None = None
        self.seek(start)

    def seek(self, start: Start) -> None:
        self.start = start
        if not isinstance(start, int):
            self._since_ms = start.timestamp_ms if isinstance(start, AtTime) else None
        self.offset = start if isinstance(start, int) else None
        self.last_epoch = self.failure = None
        self.is_held = self.is_starting = False
        self.backlog = range(0)
        """The offsets that "earliest" found. Until the first record arrives, any of them may
        expire without counting as lost: the consumer might as well have started later."""

    @property
    def is_located(self) -> bool:
        return self.offset is not None and self.first_end is not None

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

    def apply_times(
        self, fetched: CompletedFetch, until: AtTime | None, window: AtTime | None
    ) -> None:
        """For a new fetch. `window` ends a time window. Without one, `until` ends the reading."""
        if window:
            fetched.cursor.keep_window(self._since_ms, window.timestamp_ms)
        elif until and any(h.max_timestamp >= until.timestamp_ms for h in headers(fetched.batches)):
            records = fetched.cursor.copy()
            if late := next((r for r in records if r.timestamp >= until.timestamp_ms), None):
                self.stop_at(late.offset)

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
