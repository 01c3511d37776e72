"""Reads back what retention kept, and checks its count, order and content."""

import mmap
from collections.abc import Sequence

from msgspec import Struct

from mq import Record
from mq.bench.messages import STAMP, bodies_of, keys_of, pool_length
from mq.bench.settings import STAMP_BYTES, Settings

_MOST_PROBLEMS = 10


class Check(Struct, frozen=True):
    sent: int
    """The messages whose sends succeeded, those of the warm-up included."""

    stored: int
    """By the partitions' end offsets."""

    read_back: int
    """The rest were deleted by retention."""

    problems: tuple[str, ...]
    """The first few. The check passed if there are none."""


class Checker:
    """Takes the records of each partition in order, from its first kept offset to its end."""

    def __init__(self, settings: Settings, sent: Sequence[int], kept: Sequence[range]) -> None:
        """`sent` has a count for each producer, and `kept` the offsets of each partition."""
        self._settings = settings
        self._sent = sent
        self._kept = kept
        self._keys: Sequence[bytes | None] = keys_of(settings) or [None]
        self._bodies = [bodies_of(settings, producer) for producer in range(len(sent))]
        # Anonymous maps take memory only where they are touched: for the messages that were kept.
        self._seen = [mmap.mmap(-1, count) for count in sent]
        self._latest = [[-1] * len(sent) for _ in kept]
        self._next_offsets = [offsets.start for offsets in kept]
        self._problems: list[str] = []
        self.read = 0

    def add(self, records: list[Record]) -> None:
        self.read += len(records)
        size, length = self._settings.size_bytes, pool_length(self._settings)
        keys, next_offsets, unpack = self._keys, self._next_offsets, STAMP.unpack_from
        for record in records:
            partition, offset, value = record.partition, record.offset, record.value
            if offset != next_offsets[partition]:
                self._fault(record, f"came in place of offset {next_offsets[partition]}")
            next_offsets[partition] = offset + 1
            if value is None or len(value) != size:
                self._fault(record, "is not of the size that was sent")
                continue
            producer, index, lap = unpack(value)
            number = lap * length + index
            if producer >= len(self._sent) or index >= length or number >= self._sent[producer]:
                self._fault(record, "was never sent")
                continue
            seen, latest = self._seen[producer], self._latest[partition]
            if seen[number]:
                self._fault(record, f"repeats message {number} of producer {producer}")
            elif number < latest[producer]:
                self._fault(record, f"is message {number}, after message {latest[producer]}")
            elif not value.startswith(self._bodies[producer][index], STAMP_BYTES):
                self._fault(record, "has another value than was sent")
            elif record.key != keys[number % len(keys)]:
                self._fault(record, "has another key than was sent")
            seen[number] = 1
            latest[producer] = number

    def finish(self) -> Check:
        sent, stored = sum(self._sent), sum(offsets.stop for offsets in self._kept)
        counts = []
        # With acks=0 nothing is acknowledged, so a missing message breaks no promise.
        if stored > sent or (stored < sent and self._settings.acks != 0):
            counts.append(f"{sent:,} messages were acknowledged, but the log has {stored:,}")
        if self.read != (kept := sum(map(len, self._kept))):
            counts.append(f"the log keeps {kept:,} messages, but {self.read:,} were read back")
        return Check(sent, stored, self.read, (*counts, *self._problems))

    def _fault(self, record: Record, problem: str) -> None:
        if len(self._problems) < _MOST_PROBLEMS:
            self._problems.append(f"partition {record.partition} offset {record.offset} {problem}")
