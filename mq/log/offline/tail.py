"""Tells a torn tail from damage, among the batches that follow the known recovery point.

Some of them may have been acknowledged, so a bad one is cut only if a power cut can explain it. A
power cut leaves a file short, or sectors of it unwritten in any order, which read as zeros. It may
also take the file that records a new leader epoch, or the entry for a gap. It flips no bits.
"""

import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from fastcrc.crc32 import iscsi as crc32c
from msgspec import structs

from mq.log import formats, layout
from mq.log.errors import LogDamaged
from mq.log.formats import RecoveryPoint
from mq.log.io.disk import Disk, read_around_errors
from mq.log.leader_epochs import LeaderEpochCache, epoch_at
from mq.log.offline.scanner import CorruptRange, ScanRange, SegmentScanner, ValidBatch
from mq.log.segment import Segment
from mq.protocol.errors import CorruptRecord
from mq.protocol.limits import MAX_BATCH_BYTES
from mq.protocol.metadata import ReplicaLabel
from mq.records import HEADER_BYTES, BatchHeader, read_header, scan

_SECTOR_BYTES = 512
_UNCHECKED = struct.Struct(">qiib")
"""What precedes a batch's CRC: its offset, the length of what follows that, epoch and magic."""

_UNCOUNTED_BYTES = 12
_COUNTS = struct.Struct(">23xi30xi")
"""The last offset delta, and the number of records."""

_CRC = struct.Struct(">17xI")
_CRC_TABLE = [crc32c(bytes([byte])) ^ crc32c(b"\0") for byte in range(256)]
_UNDO_BYTE = {entry >> 24: (entry & 0xFFFFFF) << 8 ^ byte for byte, entry in enumerate(_CRC_TABLE)}
"""By the top byte of a CRC's register: what takes it one byte back."""


class TailDamage(NamedTuple):
    error: LogDamaged
    """Of the first damaged batch."""

    kept: RecoveryPoint
    """All below this may have been acknowledged. What follows is a torn tail."""


class _TailPiece(NamedTuple):
    path: Path
    base_offset: int
    piece: ValidBatch | CorruptRange


class TailCheck:
    def __init__(
        self,
        disk: Disk,
        last_saved: Segment,
        start: RecoveryPoint,
        epochs: LeaderEpochCache,
        label: ReplicaLabel | None,
        *,
        may_jump_anywhere: bool,
    ) -> None:
        self._disk = disk
        self._folder = folder = last_saved.folder
        self._last_saved = last_saved
        self._start = start
        self._epochs = epochs
        self._may_jump_anywhere = may_jump_anywhere
        self._may_follow = bool(label and len(label.replicas) > 1)
        """Only a follower appends a batch after a gap."""

        self._is_unacknowledged = bool(
            label
            and formats.must_sync_recovery_point(label)
            and formats.read_recovery_point(disk, folder)
        )
        """Whether it is certain that nothing after the start was acknowledged."""

    def damage(self) -> TailDamage | None:
        error, kept = None, self._start
        pieces = self._pieces()
        for path, base_offset, piece in pieces:
            if isinstance(piece, CorruptRange):
                corrupt = piece
                after = next((each for each in pieces if isinstance(each.piece, ValidBatch)), None)
                data = self._read(path, corrupt)
                valid = after.piece if after and isinstance(after.piece, ValidBatch) else None
                if self._is_torn(corrupt, data, valid):
                    break
                problem = f"the batch at byte {corrupt.position} is damaged: {corrupt.problem}"
                error = error or LogDamaged.at(path, problem, corrupt.offsets.start)
                if not (after and valid):
                    end_offset = corrupt.offsets.start + _offsets_claimed(data)
                    kept = RecoveryPoint(end_offset, base_offset, corrupt.end)
                    break
                base_offset, piece = after.base_offset, valid
            size_bytes = piece.position + piece.header.size
            kept = RecoveryPoint(piece.header.next_offset, base_offset, size_bytes)
        return TailDamage(error, kept) if error else None

    def _pieces(self) -> Iterator[_TailPiece]:
        """From one file to the next. After damage, that is whichever begins later."""
        offset, base_offset, position = structs.astuple(self._start)
        bases = sorted(
            int(stem)
            for name in self._disk.names(self._folder)
            if (stem := layout.parse_segment_file(name))
            and stem.isdecimal()
            and name.endswith(layout.BATCHES)
        )
        while self._disk.exists(path := (segment := self._segment(base_offset)).path):
            ends_in_damage = False
            gaps = None if self._may_jump_anywhere else segment.read_later_gaps(self._disk)
            with closing(self._disk.open(path)) as file:
                size = file.size()
                expected = ScanRange(position, size, offset, None, self._epochs, gaps)
                for piece in SegmentScanner(file, expected):
                    if isinstance(piece, ValidBatch):
                        offset = piece.header.next_offset
                    elif piece.end == size:
                        if offset > base_offset and offset in bases:
                            break  # These bytes took no offset.
                        ends_in_damage = True
                    yield _TailPiece(path, base_offset, piece)
            later = next((base for base in bases if base >= max(offset, base_offset + 1)), None)
            if later is None or not (later == offset or ends_in_damage):
                return
            offset, base_offset, position = later, later, 0

    def _segment(self, base_offset: int) -> Segment:
        if base_offset == self._last_saved.base_offset:
            return self._last_saved
        return Segment.empty(self._folder, base_offset)

    def _read(self, path: Path, corrupt: CorruptRange) -> memoryview:
        """The range's first batch, and the rest of the sector in which that ends."""
        with closing(self._disk.open(path)) as file:
            length = min(corrupt.size_bytes, MAX_BATCH_BYTES) + _SECTOR_BYTES
            return read_around_errors(file, corrupt.position, length)

    def _is_torn(self, corrupt: CorruptRange, data: memoryview, after: ValidBatch | None) -> bool:
        if (self._is_unacknowledged and after is None) or _begins_blank(corrupt, data):
            return True
        stored, header = data[: corrupt.size_bytes], None
        with suppress(CorruptRecord):
            header = read_header(stored)
        if header and scan(stored[: header.size]).length:
            return self._lacks_its_entry(corrupt, header, after)
        if _is_whole(stored) or (header and _is_one_bit_off(stored, header.size)):
            return False
        if _has_blank_sector(corrupt, data, header.size if header else HEADER_BYTES):
            return True
        # A value may hold a batch, so one that the file's end cuts off proves nothing.
        if len(stored) < (header.size if header else HEADER_BYTES):
            return True
        fills_the_range = _UNCHECKED.unpack_from(stored)[1] == len(stored) - _UNCOUNTED_BYTES
        return not (header or after or fills_the_range)

    def _lacks_its_entry(
        self, corrupt: CorruptRange, header: BatchHeader, after: ValidBatch | None
    ) -> bool:
        """Whether a batch that passes its CRC may only have lost its epoch file or gap entry."""
        offset = corrupt.offsets.start
        if header.base_offset < offset or (after and after.header.base_offset < header.next_offset):
            return False
        if header.base_offset > offset and not self._may_jump_anywhere:
            return self._may_follow or after is not None
        if any(start.offset == header.base_offset for start in self._epochs):
            return False
        known = epoch_at(self._epochs, header.base_offset, 0).epoch
        is_new = known is None or header.leader_epoch > known
        return is_new and not (after and after.header.leader_epoch < header.leader_epoch)


def _is_whole(stored: memoryview) -> bool:
    """Whether the bytes are one batch, damaged only where its CRC does not reach."""
    if len(stored) < HEADER_BYTES:
        return False
    batch = bytearray(stored)
    _UNCHECKED.pack_into(batch, 0, 0, len(batch) - _UNCOUNTED_BYTES, 0, 2)
    return scan(batch).length == len(batch)


def _is_one_bit_off(stored: memoryview, size_bytes: int) -> bool:
    """Whether one flipped bit explains the CRC. Then zeros in the batch are its records' own."""
    if len(stored) < size_bytes:
        return False
    difference = crc32c(bytes(stored[_CRC.size : size_bytes])) ^ _CRC.unpack_from(stored)[0]
    if difference.bit_count() == 1:
        return True
    for _ in range(size_bytes - _CRC.size):
        difference = (difference & 0xFFFFFF) << 8 ^ _UNDO_BYTE[difference >> 24]
        if difference < 256 and difference.bit_count() == 1:
            return True
    return False


def _begins_blank(corrupt: CorruptRange, data: memoryview) -> bool:
    """Of its first sector a batch may have so little that zeros are what belongs there."""
    length = min(_SECTOR_BYTES - corrupt.position % _SECTOR_BYTES, HEADER_BYTES)
    return any((corrupt.offsets.start or 1).to_bytes(8, "big")[:length]) and not any(data[:length])


def _has_blank_sector(corrupt: CorruptRange, data: memoryview, size_bytes: int) -> bool:
    first = _SECTOR_BYTES - corrupt.position % _SECTOR_BYTES
    starts = range(first, min(size_bytes, corrupt.size_bytes, len(data)), _SECTOR_BYTES)
    return any(not any(data[start : start + _SECTOR_BYTES]) for start in starts)


def _offsets_claimed(data: memoryview) -> int:
    """Either field may be the damaged one, and no offset may be given out twice."""
    last_offset_delta, count = _COUNTS.unpack_from(data)
    return int(max(1, last_offset_delta + 1, count))
