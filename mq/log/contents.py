"""What a log holds, in memory. Appends and recovery both change it only through `record`."""

from bisect import bisect_right
from operator import attrgetter
from pathlib import Path

from mq.log.epochs import EpochStart
from mq.log.formats import Checkpoint
from mq.log.producers import Producers
from mq.log.segment import Segment, empty_summary
from mq.records import BatchHeader

_BASE_OFFSET = attrgetter("base_offset")


class Contents:
    def __init__(self, folder: Path, checkpoint: Checkpoint, *, has_gaps: bool) -> None:
        self.folder = folder
        self.segments = [Segment(folder, summary) for summary in checkpoint.segments]
        self.active = self.segments[-1]
        self.size_bytes = sum(segment.size_bytes for segment in self.segments)
        self.epochs = checkpoint.epochs
        self.producers = Producers(checkpoint.producers)
        self.has_gaps = has_gaps
        self.saved_high_watermark = checkpoint.high_watermark

        self.changed = False
        """Whether there is anything for a new checkpoint to say."""

        self.unsaved = {self.active: None}
        """The segments that may differ from their summary or their small files, as a set."""

        self.expired: list[Segment] = []
        """Out of the log; their files go once a checkpoint without them is durable."""

    @property
    def start_offset(self) -> int:
        return self.segments[0].base_offset

    @property
    def last_epoch(self) -> int | None:
        return self.epochs[-1].epoch if self.epochs else None

    def segment_number(self, offset: int) -> int:
        return bisect_right(self.segments, offset, key=_BASE_OFFSET) - 1

    def record(self, header: BatchHeader, offset: int, epoch: int, now_ms: int | None) -> None:
        """Take note of a batch that was written at the end of the active segment."""
        if not self.epochs or self.epochs[-1].epoch != epoch:
            self.epochs += (EpochStart(epoch, offset),)
        self.producers.record(header, offset, now_ms)
        self.active.add(header, offset + header.last_offset_delta + 1, now_ms)
        self.size_bytes += header.size
        self.changed = True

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
        for segment in expired:
            self.size_bytes -= segment.size_bytes
            self.unsaved.pop(segment, None)
        self.expired += expired
        self.changed = True
        return expired
