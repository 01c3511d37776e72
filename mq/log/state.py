"""What a log holds, in memory. Appends and recovery both change it only through `record`."""

from bisect import bisect_right, insort
from collections import deque
from operator import attrgetter
from pathlib import Path

from mq.log.append_times import AppendTimeIndex
from mq.log.formats import Checkpoint
from mq.log.leader_epochs import EpochStart
from mq.log.producer_state import ProducerTable
from mq.log.segment import Segment, empty_summary
from mq.records import BatchHeader

_BASE_OFFSET = attrgetter("base_offset")


class LogState:
    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self.folder = folder
        self.segments = [Segment(folder, summary) for summary in checkpoint.segments]
        self.active = self.segments[-1]
        self.size_bytes = sum(segment.size_bytes for segment in self.segments)
        self.epochs = checkpoint.epochs
        self.producers = ProducerTable(checkpoint.producers)
        self.ending = deque(checkpoint.ending)
        self.with_aborts = [s for s in self.segments if s.aborts_from is not None]
        self.was_repaired = False
        self.cleaning = checkpoint.cleaning
        self.saved_cleaned_offset = checkpoint.cleaning.offset
        self.deleted_below = self.saved_deleted_below = checkpoint.deleted_below
        self.saved_high_watermark = checkpoint.high_watermark
        self.saved_end_offset = self.active.next_offset

        self.expired_below = checkpoint.expired_below
        """The records below this have passed `retention.ms`, committed or not."""

        self.append_times = AppendTimeIndex(checkpoint.times)
        for segment in self.segments:
            self.date(segment)
        self.got_old_batches = False
        """Whether a leader's old batches have been copied since retention last looked."""

        self.changed = False
        """Whether there is anything for a new checkpoint to say."""

        self.unsaved = {self.active: None}
        """The segments that may differ from their summary or their small files, as a set."""

        self.unsaved_epochs: list[EpochStart] = []
        """Those that began after the last checkpoint. Each has a file until the next."""

        self.expired: list[Segment] = []
        """Out of the log; their files go once a checkpoint without them is durable."""

    @property
    def base_offset(self) -> int:
        return self.segments[0].base_offset

    @property
    def last_epoch(self) -> int | None:
        return self.epochs[-1].epoch if self.epochs else None

    def segment_number(self, offset: int) -> int:
        return bisect_right(self.segments, offset, key=_BASE_OFFSET) - 1

    def stable_offset(self, high_watermark: int) -> int:
        """Below this every transaction has ended, and its marker is committed."""
        ending, still_open = self.ending, self.producers.transactions
        while ending and ending[0].marker_offset < high_watermark:
            ending.popleft()
        if not (ending or still_open):
            return high_watermark
        first_open = next(iter(still_open.values()), high_watermark)
        first = min(high_watermark, first_open, *(ended.first_offset for ended in ending))
        return max(first, self.base_offset)

    def record(self, header: BatchHeader, offset: int, epoch: int, now_ms: int | None) -> None:
        """Take note of a batch that was written at the end of the active segment."""
        if not self.epochs or self.epochs[-1].epoch != epoch:
            self.epochs += (EpochStart(epoch, offset),)
            self.unsaved_epochs.append(self.epochs[-1])
        if ended := self.producers.record(header, offset, now_ms):
            self.ending.append(ended)
            if header.aborts:
                if self.active.aborts_from is None:
                    self.with_aborts.append(self.active)
                self.active.add_aborted(ended)
        self.active.add(header, offset + header.last_offset_delta + 1, now_ms)
        self.size_bytes += header.size
        self.changed = True

    def date(self, segment: Segment) -> None:
        """Bring the timeline up to the segment's end. Once a second does, so no batch pays."""
        if segment.size_bytes and segment.last_append_ms is not None:
            self.append_times.add(segment.next_offset, segment.last_append_ms)

    def expire_below(self, offset: int) -> None:
        if offset > self.expired_below:
            self.expired_below, self.changed = offset, True

    def roll(self) -> None:
        """Begin a new segment. Its file comes with its first batch."""
        assert self.active.size_bytes
        snapshot = self.producers.snapshot()
        summary = empty_summary(self.active.next_offset, has_snapshot=bool(snapshot))
        self.active = Segment(self.folder, summary)
        self.active.unsaved_snapshot = snapshot or None
        self.segments.append(self.active)
        self.unsaved[self.active] = None
        self.changed = True

    def expire(self, count: int) -> list[Segment]:
        """Take the oldest segments out of the log."""
        assert count < len(self.segments)
        expired, self.segments = self.segments[:count], self.segments[count:]
        self._drop(expired)
        return expired

    def replace(self, old: list[Segment], new: Segment) -> None:
        """Put a compacted or trimmed segment in the place of full ones."""
        first = self.segment_number(old[0].base_offset)
        assert self.segments[first : first + len(old)] == old
        assert new.next_offset == self.segments[first + len(old)].base_offset
        self.segments[first : first + len(old)] = [new]
        self.size_bytes += new.size_bytes
        self.unsaved[new] = None
        if new.aborts_from is not None:
            insort(self.with_aborts, new, key=_BASE_OFFSET)
        self._drop(old)

    def _drop(self, segments: list[Segment]) -> None:
        for segment in segments:
            self.size_bytes -= segment.size_bytes
            self.unsaved.pop(segment, None)
            if segment.aborts_from is not None:
                self.with_aborts.remove(segment)
        self.expired += segments
        self.changed = True
