"""The response to a consumer's fetch, a replica fetch or a patch request."""

from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec import Struct

from mq.log import AgeLookup, Log, LogDamaged, LogRead, OutOfFiles, ReadStale
from mq.protocol import fetch
from mq.protocol.errors import Error, Failure, NotLeader, StorageFailed
from mq.protocol.fetch import AGE_BYTES, SECTION_BYTES, LeaderOffsets, Notice, Position, Refused
from mq.protocol.stats import Traffic
from mq.records import HEADER_BYTES, headers

_OVERSHOOT_BYTES = 1 << 20
"""Batches are whole, so a reply may pass its budget by this much, or by its first batch."""

_FAILURE_CHARACTERS = 400
_FAILURE_BYTES = 6 * _FAILURE_CHARACTERS + 100

READ_ERRORS = (ReadStale, OutOfFiles, LogDamaged, StorageFailed)


class ReadSource(Protocol):
    """The replica from which records are read: a leader, or any that serves a patch."""

    log: Log
    traffic: Traffic

    def may_recover_from(self, error: Error) -> bool:
        """Whether a reader should ask again. Safe on any thread."""

    def read_failed(self, error: Error) -> None: ...


def error_for_reader(source: ReadSource, cause: Error) -> Error:
    if source.may_recover_from(cause):
        return NotLeader(f"The leader turns to another replica: {cause}")
    return cause


class PartitionRead(Struct):
    """The records of one partition in a response."""

    source: ReadSource
    position: Position
    read: LogRead
    offsets: LeaderOffsets
    next_offset: int | None = None
    """`None` if they were not read after all."""

    size_bytes: int = 0
    fault: Error | None = None
    ages: AgeLookup | None = None

    def succeed(self, next_offset: int, size_bytes: int) -> None:
        self.next_offset, self.size_bytes, self.fault = next_offset, size_bytes, None

    def fail(self, cause: ReadStale | Error) -> Failure:
        """Take note of one of `READ_ERRORS`, and return what the reader is told."""
        self.next_offset, self.size_bytes, self.fault = None, 0, None
        error: Error
        if isinstance(cause, ReadStale):
            error = NotLeader("The log changed during the read.")
        elif isinstance(cause, OutOfFiles):
            error = cause
        else:
            self.fault = cause
            error = error_for_reader(self.source, cause)
        return Failure(error.code, str(error)[:_FAILURE_CHARACTERS])


OnFinish = Callable[[list[PartitionRead]], None]


class FetchResponse:
    """The core plans it on the loop with the `add_` methods, which read nothing.

    The shell then calls `fill` with the buffer that carries the reply: on the loop, and again on an
    I/O thread if that would block. It sends the reply, and calls `finish` on the loop.
    """

    def __init__(
        self, budget_bytes: int, on_finish: OnFinish | None = None, opening: bytes = b""
    ) -> None:
        self._budget_bytes = budget_bytes
        self._sections = [opening]
        self._reads: list[PartitionRead] = []
        self._on_finish = on_finish
        self.size = len(opening)
        """The room that `fill` needs."""

    @property
    def empty(self) -> bool:
        return len(self._sections) == 1 and not self._reads

    def add_notice(self, position: Position, notice: Notice) -> None:
        self._add_section(fetch.encode_notice(position, notice))

    def add_watermark(self, position: Position, log: Log) -> None:
        self._add_section(
            fetch.encode_records_opening(position, 0, position.offset, _leader_offsets(log))
        )

    def add_batches(self, position: Position, batches: bytes) -> None:
        opening = len(batches), headers(batches)[-1].next_offset, (0, 0, 0)
        self._add_section(fetch.encode_records_opening(position, *opening) + batches)

    def add_records(
        self,
        source: ReadSource,
        position: Position,
        below: int,
        committed: bool = False,
        limit_bytes: int | None = None,
    ) -> bool:
        """Plan to read from the position on. False if the response has no room for that."""
        log = source.log
        if self._reads and (self._budget_bytes <= 0 or not log.may_read_more):
            return False
        max_bytes = min(self._budget_bytes, limit_bytes or self._budget_bytes)
        read = log.plan_read(position.offset, below, max(max_bytes, 1), committed=committed)
        if read is None:
            return True
        if self._reads and read.size > self._budget_bytes + _OVERSHOOT_BYTES:
            read.close()
            return False
        self._reads.append(PartitionRead(source, position, read, _leader_offsets(log)))
        room = SECTION_BYTES + max(read.size, _FAILURE_BYTES)
        self._budget_bytes -= room
        self.size += room
        return True

    def add_unread(self, sources: Iterable[ReadSource | None]) -> None:
        """These partitions have changed, but found no room. A native response leaves them out."""

    def add_ages(self, position: Position, now_ms: int) -> None:
        """For a follower: say how old the records are that were just added, if any were."""
        if not self._reads or (planned := self._reads[-1]).position is not position:
            return
        if ages := planned.source.log.plan_ages(position.offset, now_ms):
            planned.ages = ages
            room = SECTION_BYTES + AGE_BYTES * min(ages.most, planned.read.size // HEADER_BYTES)
            self._budget_bytes -= room
            self.size += room

    def fill(self, buffer: memoryview, *, wait: bool) -> int:
        """Write the reply and return its length. Safe on any thread.

        Without `wait` this raises `WouldBlock` rather than go to the disk, and can be called again.
        """
        sections = b"".join(self._sections)
        length = len(sections)
        buffer[:length] = sections
        for planned in self._reads:
            length += _fill_section(planned, buffer, length, wait)
        return length

    def finish(self) -> None:
        """Let go of the files, once the reply has been sent or dropped."""
        self._close_reads()
        for planned in self._reads:
            if planned.fault:
                planned.source.read_failed(planned.fault)
        if self._on_finish:
            self._on_finish(self._reads)

    def _close_reads(self) -> None:
        for planned in self._reads:
            planned.read.close()

    def _add_section(self, section: bytes) -> None:
        self._sections.append(section)
        self.size += len(section)


def _leader_offsets(log: Log) -> LeaderOffsets:
    return log.high_watermark, log.cleaned_by_all, log.deleted_below


def _fill_section(planned: PartitionRead, buffer: memoryview, start: int, wait: bool) -> int:
    position, read, records_at = planned.position, planned.read, start + SECTION_BYTES
    if planned.ages and not wait:
        planned.ages.check_in_memory()
    try:
        length, next_offset = read.into(buffer[records_at : records_at + read.size], wait)
        end = records_at + length
        ages = planned.ages.run(buffer[records_at:end]) if planned.ages else None
    except READ_ERRORS as error:
        section = fetch.encode_notice(position, Refused(planned.fail(error)))
        buffer[start : start + len(section)] = section
        return len(section)
    buffer[start:records_at] = fetch.encode_records_opening(
        position, length, next_offset, planned.offsets
    )
    planned.succeed(next_offset, length)
    if ages is None:
        return SECTION_BYTES + length
    section = fetch.encode_ages(position, ages)
    buffer[end : end + len(section)] = section
    return SECTION_BYTES + length + len(section)
