"""When a log's records were stored, to the second, by the clock of the broker that first had them.

The latest entries are in memory and in the checkpoint. Older ones are in blocks, each with a CRC,
in files that are only appended to. An entry is an upper bound, so one that is lost or damaged
only makes its records as young as those of the next.
"""

import logging
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from mq.log import layout
from mq.log.clock import Now
from mq.log.errors import WouldBlock, explain, is_out_of_files
from mq.log.io.disk import Disk, read_range, write_file
from mq.protocol.fetch import Age
from mq.records import headers

GRAIN_MS = 1000
OLD_MS = 3 * GRAIN_MS
"""A follower that gets batches this old is copying the log, and not just a moment behind."""

BLOCK_ENTRIES = 64
FILE_BLOCKS = 256

_ENTRY = struct.Struct("<qq")
_CRC_BYTES = 4
_BLOCK_BYTES = BLOCK_ENTRIES * _ENTRY.size + _CRC_BYTES
_OFFSET, _MS = attrgetter("offset"), attrgetter("ms")
_logger = logging.getLogger(__name__)


class AppendTime(NamedTuple):
    """Every record below `offset` was stored at or before `ms`. Neither ever falls."""

    offset: int
    ms: int


class SavedTimes(Struct, frozen=True):
    """As a checkpoint has them: a range of blocks, and the entries that follow."""

    first_block: int = 0
    end_block: int = 0
    recent: tuple[AppendTime, ...] = ()

    @property
    def files(self) -> range:
        return range(self.first_block // FILE_BLOCKS, -(-self.end_block // FILE_BLOCKS))


class TimesWindow(NamedTuple):
    """The entries around a time, and the number of the block that follows them."""

    entries: list[AppendTime]
    end_block: int


class TimeFiles:
    """Reads the blocks of some `SavedTimes`. For I/O threads. May raise `OutOfFiles`."""

    def __init__(self, disk: Disk, folder: Path, times: SavedTimes) -> None:
        self._disk = disk
        self._folder = folder
        self.times = times

    def first_block_above(self, offset: int) -> int:
        return self._search(_OFFSET, offset, self.times.first_block)

    def entries_above(self, offset: int) -> Iterator[AppendTime]:
        times = self.times
        blocks = range(self.first_block_above(offset), times.end_block)
        entries = chain(chain.from_iterable(map(self._read, blocks)), times.recent)
        return (entry for entry in entries if entry.offset > offset)

    def window_at(self, ms: int, first_block: int) -> TimesWindow:
        """It holds the last entry up to that time and the first after it, if the blocks do."""
        end = min(self._search(_MS, ms, first_block) + 1, self.times.end_block)
        entries: list[AppendTime] = []
        for number in range(max(end - 2, first_block), end):
            if not (block := self._read(number)):
                _logger.warning(
                    "%s is damaged or missing, so some records expire with later ones.",
                    layout.times_file(self._folder, number // FILE_BLOCKS),
                )
            entries += block
        return TimesWindow(entries, end)

    def cut_to(self, offset: int) -> SavedTimes:
        """What holds for a log that ends there."""
        times, number = self.times, self.first_block_above(offset)
        entries = self._read(number) if number < times.end_block else times.recent
        kept = [entry for entry in entries if entry.offset < offset]
        kept += [AppendTime(offset, entry.ms) for entry in entries[len(kept) : len(kept) + 1]]
        return SavedTimes(times.first_block, number, tuple(kept))

    def damaged_files(self) -> list[Path]:
        blocks = range(self.times.first_block, self.times.end_block)
        numbers = {number // FILE_BLOCKS for number in blocks if not self._read(number)}
        return [layout.times_file(self._folder, number) for number in sorted(numbers)]

    def _search(self, field: "attrgetter[int]", value: int, first_block: int) -> int:
        """The first block that reaches above the value. A damaged one counts as the next."""
        end = self.times.end_block

        def last_of(number: int) -> int:
            valid = filter(None, map(self._read, range(number, end)))
            return next((field(entries[-1]) for entries in valid), value + 1)

        return bisect_right(range(end), value, lo=first_block, key=last_of)

    def _read(self, number: int) -> list[AppendTime]:
        file_number, place = divmod(number, FILE_BLOCKS)
        path = layout.times_file(self._folder, file_number)
        try:
            with closing(self._disk.open(path)) as file:
                block = read_range(file, place * _BLOCK_BYTES, _BLOCK_BYTES)
        except OSError as error:
            if is_out_of_files(error):
                raise explain(error, self._folder) from None
            return []
        entries = block[:-_CRC_BYTES]
        if len(block) == _BLOCK_BYTES and block[-_CRC_BYTES:] == _crc(entries, number):
            return [*map(AppendTime._make, _ENTRY.iter_unpack(entries))]
        return []


class AppendTimeIndex:
    """A log's append times in memory. Only the loop may touch those of an open log."""

    def __init__(self, saved: SavedTimes) -> None:
        self._saved = saved
        self.first_block = saved.first_block
        self.recent = list(saved.recent)
        self.window = TimesWindow([], saved.first_block)

    def snapshot(self) -> SavedTimes:
        return SavedTimes(self.first_block, self._saved.end_block, tuple(self.recent))

    def add(self, offset: int, ms: int) -> None:
        recent = self.recent
        if recent:
            if offset <= recent[-1].offset:
                return
            ms = max(ms, recent[-1].ms)
            if len(recent) > 1 and ms - recent[-2].ms < GRAIN_MS:
                recent.pop()
        recent.append(AppendTime(offset, ms))

    def add_copied(self, offset: int, ms: int) -> None:
        """The leader's time also corrects what this replica could only date by its own clock."""
        recent = self.recent
        for number in reversed(range(len(recent))):
            if recent[number].ms <= ms:
                break
            recent[number] = AppendTime(recent[number].offset, ms)
        self.add(offset, ms)

    def stored_by(self, ms: int) -> tuple[int, int | None]:
        """The offset below which all were stored by then, and the time of the next entry.

        Without that time, `has_unread_blocks` says whether another `window` would show more.
        """
        entries = self.window.entries
        if not self.has_unread_blocks:
            entries = entries + self.recent
        count = next((n for n, entry in enumerate(entries) if entry.ms > ms), len(entries))
        next_ms = entries[count].ms if count < len(entries) else None
        return entries[count - 1].offset if count else 0, next_ms

    def read_stored_by(self, files: TimeFiles, ms: int) -> int:
        """As `stored_by`, having first read the window for that time. It blocks."""
        self.window = files.window_at(ms, self.first_block)
        return self.stored_by(ms)[0]

    @property
    def first_unread_block(self) -> int:
        return max(self.window.end_block, self.first_block)

    @property
    def has_unread_blocks(self) -> bool:
        return self.first_unread_block < self._saved.end_block

    def capture(self) -> "PendingTimes":
        """The last entry can still change, so it never goes into a block."""
        blocks = max(len(self.recent) - 1, 0) // BLOCK_ENTRIES
        full, rest = self.recent[: blocks * BLOCK_ENTRIES], self.recent[blocks * BLOCK_ENTRIES :]
        times = SavedTimes(self.first_block, self._saved.end_block + blocks, tuple(rest))
        return PendingTimes(self._saved, times, full)

    def note_saved(self, pending: "PendingTimes") -> None:
        del self.recent[: len(pending.entries)]
        self._saved = pending.times


class PendingTimes(NamedTuple):
    """What a checkpoint does to the `.times` files, on an I/O thread."""

    before: SavedTimes
    times: SavedTimes
    entries: list[AppendTime]
    """Those of the new blocks."""

    def write_blocks(self, disk: Disk, folder: Path) -> None:
        new = range(self.before.end_block, self.times.end_block)
        for file_number, group in groupby(new, lambda number: number // FILE_BLOCKS):
            numbers = list(group)
            data = b"".join(self._encode(number) for number in numbers)
            position = numbers[0] % FILE_BLOCKS * _BLOCK_BYTES
            write_file(disk, layout.times_file(folder, file_number), data, position)

    def unused_files(self, folder: Path) -> list[Path]:
        unused = range(self.before.files.start, self.times.files.start)
        return [layout.times_file(folder, number) for number in unused]

    def _encode(self, number: int) -> bytes:
        first = (number - self.before.end_block) * BLOCK_ENTRIES
        data = b"".join(_ENTRY.pack(*each) for each in self.entries[first : first + BLOCK_ENTRIES])
        return data + _crc(data, number)


class AgeLookup:
    """The ages of the batches that a follower fetches, so that its copies expire with the leader's.

    Ages travel instead of times, so the two nodes' clocks need not agree. The loop plans the
    look-up, and any thread may run it.
    """

    def __init__(self, files: TimeFiles, offset: int, last: AppendTime, now: Now) -> None:
        """`last` is the end of the segment that is read, and the time of its last batch."""
        times = files.times
        self._files = files
        self._offset = offset
        self._now = now
        self._last = last
        blocks = times.end_block - times.first_block
        self._needs_files = blocks > 0 and not (times.recent and times.recent[0].offset <= offset)
        self.most = len(times.recent) + 1 + (blocks * BLOCK_ENTRIES if self._needs_files else 0)
        """The ages that `run` can give. Nor does it give more than there are batches."""

    def check_in_memory(self) -> None:
        if self._needs_files:
            raise WouldBlock

    def run(self, batches: memoryview) -> list[Age]:
        entries: Iterator[AppendTime] = iter(self._files.times.recent)
        if self._needs_files:
            entries = self._files.entries_above(self._offset)
        ages, entry = [], AppendTime(self._offset, 0)
        for header in headers(batches):
            if entry.offset < header.next_offset:
                entry = next((e for e in entries if e.offset >= header.next_offset), self._last)
                ages.append(Age(entry.offset, self._now.age_ms(min(entry.ms, self._last.ms))))
        return ages


def _crc(entries: bytes | memoryview, block_number: int) -> bytes:
    return zlib.crc32(entries, block_number).to_bytes(_CRC_BYTES, "little")
