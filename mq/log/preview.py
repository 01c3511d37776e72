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
        state: LogState,
        config: TopicConfig,
        now: Now,
        ref: Callable[[Segment], SegmentRef],
    ) -> None:
        state.date(state.active)
        self._times = state.append_times.snapshot()
        self._files = TimeFiles(disk, state.folder, self._times)
        self._cutoff_ms = (
            None if retention.span_ms(config) is None else now.cutoff_ms(config.retention_ms)
        )
        count, _ = retention.find_expired(state, config, state.active.next_offset, now)
        kept = state.segments[count:]
        self._offset = kept[0].base_offset if kept else state.active.next_offset
        self._over_bytes = 0
        if config.deletes and config.retention_bytes != UNLIMITED:
            self._over_bytes = sum(each.size_bytes for each in kept) - config.retention_bytes
        is_trimmed = self._over_bytes > retention.slack_bytes(config)
        self._ref = ref(kept[0]) if is_trimmed else None

    def run(self) -> int:
        """Raises `LogDamaged`, `StorageFailed` or `ReadStale`."""
        offset = self._offset
        if self._cutoff_ms is not None:
            append_times = AppendTimeIndex(self._times)
            append_times.window = self._files.window_at(self._cutoff_ms, append_times.first_block)
            offset = max(offset, append_times.stored_by(self._cutoff_ms)[0])
        if self._ref:
            offset = max(offset, self._ref.run(partial(self._find_cut, self._ref)))
        return offset

    def close(self) -> None:
        if self._ref:
            self._ref.close()

    def _find_cut(self, ref: SegmentRef) -> int:
        index = ref.load_index()
        start = index.up_to(self._over_bytes).before_offset(ref.next_offset)
        offset, position, _ = start
        for header, _ in ref.segment.walk_all(ref.open(), start, ref.size_bytes, index.gaps):
            if (position := position + header.size) > self._over_bytes:
                break
            offset = header.next_offset
        return offset
