"""Where a log would start under other settings: planned and closed on the loop, run off it."""

from collections.abc import Callable
from functools import partial

from mq.log import retention
from mq.log.append_times import AppendTimeIndex, TimeFiles
from mq.log.clock import Now
from mq.log.io.disk import Disk
from mq.log.lease import SegmentRef
from mq.log.segment import Segment
from mq.log.state import LogState
from mq.protocol.settings import UNLIMITED, TopicConfig


class RetentionPreview:
    def __init__(
        self,
        disk: Disk,
        contents: LogState,
        config: TopicConfig,
        now: Now,
        lease: Callable[[Segment], SegmentRef],
    ) -> None:
        contents.date(contents.active)
        self._times = contents.timeline.snapshot()
        self._files = TimeFiles(disk, contents.folder, self._times)
        self._cutoff_ms = (
            None if retention.span_ms(config) is None else now.cutoff_ms(config.retention_ms)
        )
        count, _ = retention.find_expired(contents, config, contents.active.next_offset, now)
        kept = contents.segments[count:]
        self._offset = kept[0].base_offset if kept else contents.active.next_offset
        self._over_bytes = 0
        if config.deletes and config.retention_bytes != UNLIMITED:
            self._over_bytes = sum(each.size_bytes for each in kept) - config.retention_bytes
        is_trimmed = self._over_bytes > retention.slack_bytes(config)
        self._lease = lease(kept[0]) if is_trimmed else None

    def run(self) -> int:
        """Raises `LogDamaged`, `StorageFailed` or `ReadStale`."""
        offset = self._offset
        if self._cutoff_ms is not None:
            timeline = AppendTimeIndex(self._times)
            timeline.window = self._files.window_at(self._cutoff_ms, timeline.first_block)
            offset = max(offset, timeline.stored_by(self._cutoff_ms)[0])
        if self._lease:
            offset = max(offset, self._lease.run(partial(self._find_cut, self._lease)))
        return offset

    def close(self) -> None:
        if self._lease:
            self._lease.close()

    def _find_cut(self, lease: SegmentRef) -> int:
        index = lease.load_index()
        start = index.up_to(self._over_bytes).before_offset(lease.next_offset)
        offset, position, _ = start
        for header, _ in lease.segment.walk_all(lease.open(), start, lease.size_bytes, index.gaps):
            if (position := position + header.size) > self._over_bytes:
                break
            offset = header.next_offset
        return offset
