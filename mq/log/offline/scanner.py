"""A walk through a segment file that goes on after damage, from the next sound batch."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from mq.log.gaps import Gaps
from mq.log.io.disk import File, read_around_errors
from mq.log.leader_epochs import LeaderEpochCache, epoch_at
from mq.log.segment import follows
from mq.protocol.errors import CorruptRecord
from mq.records import HEADER_BYTES, BatchHeader, read_header, scan

WINDOW_BYTES = 1 << 20

_AT_MAGIC = 16
_LIKELY_MAGIC = re.compile(rb"\x02(?<=\x00.{7}[\x00\x01].{7}\x02)", re.DOTALL)
"""A header's magic byte, after an offset and a length whose first bytes are possible."""


class ValidBatch(NamedTuple):
    position: int
    header: BatchHeader
    batch: memoryview


class CorruptRange(NamedTuple):
    """Bytes that hold no sound batch, and the offsets that are missing because of it."""

    position: int
    size_bytes: int
    offsets: range
    problem: str

    @property
    def end(self) -> int:
        return self.position + self.size_bytes


class ScanRange(NamedTuple):
    """What a part of a file should hold, as far as anything says."""

    position: int
    end: int
    offset: int
    next_offset: int | None
    epochs: LeaderEpochCache | None
    gaps: Gaps | None
    """`None` if they are not listed, so that offsets may jump anywhere."""


class SegmentScanner:
    """Iterates over pieces that cover the range. It holds one window, or one batch, at a time."""

    def __init__(self, file: File, expected: ScanRange) -> None:
        self._file = file
        self._expected = expected
        self._window = memoryview(b"")
        self._window_start = 0
        self._offset = expected.offset
        self._epoch = 0
        self._doubtful: int | None = None
        """The position of a batch whose offsets overlap those of the one before."""

    def __iter__(self) -> Iterator[ValidBatch | CorruptRange]:
        position, end, _, next_offset, _, gaps = self._expected
        while position < end:
            found = self._judge(position, gaps)
            if isinstance(found, str):
                problem, resumed = found, self._resume(position)
                if resumed is None:
                    yield CorruptRange(
                        position, end - position, self._lost(next_offset or 0), problem
                    )
                    return
                lost = self._lost(resumed.header.base_offset)
                yield CorruptRange(position, resumed.position - position, lost, problem)
                found = resumed
            yield found
            position = found.position + found.header.size
            self._offset, self._epoch = found.header.next_offset, found.header.leader_epoch
        if next_offset is not None and self._offset < next_offset:
            yield CorruptRange(
                end, 0, range(self._offset, next_offset), "no file holds these offsets"
            )

    def _lost(self, next_offset: int) -> range:
        """The offsets from here to there, without a listed gap at either end."""
        gaps = self._expected.gaps or Gaps()
        start = gaps.after(self._offset)
        return range(start, max(start, gaps.before(next_offset)))

    def _judge(self, position: int, gaps: Gaps | None) -> ValidBatch | str:
        """The batch here, or what is wrong. No CRC covers its offset or its epoch."""
        header = self._header_at(position)
        if isinstance(header, str):
            return header
        if not self._is_in_order(header, position, gaps):
            return f"a batch claims the offset {header.base_offset}, which is out of order"
        if not self._is_of_its_epoch(header):
            return f"a batch claims leader epoch {header.leader_epoch}, which nothing vouches for"
        batch = self._read(position, header.size)
        if len(batch) < header.size:
            return f"a batch of {header.size} bytes ends after {len(batch)}"
        if scan(batch).length < header.size:
            return "a batch fails its CRC"
        is_unlisted_jump = gaps is None and header.base_offset > self._offset
        if is_unlisted_jump and self._is_contradicted(header, position):
            self._doubtful = position + header.size
            return "two batches claim the same offsets"
        # Only the whole of a marker tells whether it aborts.
        return ValidBatch(position, read_header(batch) if header.control else header, batch)

    def _header_at(self, position: int) -> BatchHeader | str:
        if not (data := self._read(position, HEADER_BYTES)):
            return "the file ends too soon"
        try:
            return read_header(data)
        except CorruptRecord as error:
            return str(error)

    def _is_in_order(self, header: BatchHeader, position: int, gaps: Gaps | None) -> bool:
        bound = self._expected.next_offset
        if not follows(header, self._offset, gaps) or position == self._doubtful:
            return False
        if bound is None:
            return True
        is_last_after_jump = (
            header.base_offset > self._offset and position + header.size == self._expected.end
        )
        return header.next_offset == bound if is_last_after_jump else header.next_offset <= bound

    def _is_of_its_epoch(self, header: BatchHeader) -> bool:
        if (epochs := self._expected.epochs) is None:
            return header.leader_epoch >= self._epoch
        return header.leader_epoch == epoch_at(epochs, header.base_offset, 0).epoch

    def _is_contradicted(self, header: BatchHeader, position: int) -> bool:
        """Whether the next batch begins inside this one, and damage may have raised this offset.

        It may as well have lowered that one, so neither is kept.
        """
        after = self._header_at(position + header.size)
        earliest = self._offset + header.last_offset_delta + 1
        if isinstance(after, str) or not earliest <= after.base_offset < header.next_offset:
            return False
        return scan(self._read(position + header.size, after.size)).length == after.size

    def _resume(self, position: int) -> ValidBatch | None:
        """A record's value may hold a batch, so a header that adds up is believed first."""
        if not isinstance(header := self._header_at(position), str):
            gaps, after = self._expected.gaps or Gaps(), position + header.size
            offset = gaps.after(self._offset) + header.last_offset_delta + 1
            if after == self._expected.end and offset == self._expected.next_offset:
                return None
            found = self._judge(after, None)
            if isinstance(found, ValidBatch) and found.header.base_offset == gaps.after(offset):
                return found
        start = position + 1
        while len(window := self._read(start, WINDOW_BYTES)) >= HEADER_BYTES:
            for match in _LIKELY_MAGIC.finditer(window):
                found = self._judge(start + match.start() - _AT_MAGIC, None)
                if isinstance(found, ValidBatch):
                    return found
            start += len(window) - _AT_MAGIC
        return None

    def _read(self, position: int, length: int) -> memoryview:
        length = max(0, min(length, self._expected.end - position))
        start = position - self._window_start
        if start < 0 or start + length > len(self._window):
            self._window = read_around_errors(self._file, position, max(length, WINDOW_BYTES))
            self._window_start, start = position, 0
        return self._window[start : start + length]
