"""Hands the age of batches from a leader's log to a follower's, so that a copy is no younger.

Ages travel instead of times, so the two nodes' clocks need not agree.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from mq.log.append_times import BLOCK_ENTRIES, GRAIN_MS, AppendTime, TimeFiles
from mq.log.clock import Now
from mq.log.errors import WouldBlock
from mq.log.io.disk import Disk
from mq.log.state import LogState
from mq.protocol.fetch import Age
from mq.records import headers

_OLD_MS = 3 * GRAIN_MS


class AgeLookup:
    """For a read from an offset. Planned on the loop, and run on any thread."""

    def __init__(self, disk: Disk, state: LogState, offset: int, now: Now) -> None:
        times = self._times = state.append_times.snapshot()
        segment = state.segments[state.segment_number(offset)]
        self._files = TimeFiles(disk, state.folder, times)
        self._offset = offset
        self._now = now
        self._last = AppendTime(segment.next_offset, segment.last_append_ms or now.ms)
        blocks = times.end_block - times.first_block
        self._needs_files = blocks > 0 and not (times.recent and times.recent[0].offset <= offset)
        self.most = len(times.recent) + 1 + (blocks * BLOCK_ENTRIES if self._needs_files else 0)
        """The ages that `run` can give. Nor does it give more than there are batches."""

    def check_in_memory(self) -> None:
        if self._needs_files:
            raise WouldBlock

    def run(self, batches: memoryview) -> list[Age]:
        entries: Iterator[AppendTime] = iter(self._times.recent)
        if self._needs_files:
            entries = self._files.entries_above(self._offset)
        ages, entry = [], AppendTime(self._offset, 0)
        for header in headers(batches):
            if entry.offset < header.next_offset:
                entry = next((e for e in entries if e.offset >= header.next_offset), self._last)
                ages.append(Age(entry.offset, self._now.age_ms(min(entry.ms, self._last.ms))))
        return ages


def is_new(state: LogState, offset: int, now_ms: int) -> bool:
    """Whether the batch there is so young that a follower may as well use its own clock."""
    recent = state.append_times.recent
    if not recent or offset >= recent[-1].offset:
        return now_ms - (state.active.last_append_ms or 0) < GRAIN_MS
    return len(recent) > 1 and offset >= recent[-2].offset and now_ms - recent[-1].ms < GRAIN_MS


def date_copied(state: LogState, start: int, ages: Sequence[Age], now: Now) -> bool:
    """Give the batches from `start` on, which have just been appended, their leader's ages.

    Return whether they are old, as in a copy, and not just a moment behind.
    """
    end = state.active.next_offset
    offsets = [age.offset for age in ages]
    if end == start or offsets[-1] < end:
        return False
    for offset, age_ms in ages[: bisect_left(offsets, end) + 1]:
        state.append_times.add_copied(min(offset, end), now.reading_ms(age_ms))
    for segment in state.segments[state.segment_number(start) :]:
        last_ms = now.reading_ms(ages[bisect_left(offsets, segment.next_offset)].ms)
        if segment.base_offset >= start:
            first = ages[bisect_right(offsets, segment.base_offset)]
            segment.first_append_ms = now.reading_ms(first.ms)
        segment.first_append_ms = min(segment.first_append_ms or last_ms, last_ms)
        segment.last_append_ms = last_ms
    state.got_old_batches = ages[0].ms >= _OLD_MS
    return state.got_old_batches
