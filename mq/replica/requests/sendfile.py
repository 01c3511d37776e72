"""An answer for the Kafka listener, which says where batches lie so that it can `sendfile` them."""

from collections.abc import Callable
from typing import Protocol

from mq.log import Log, LogRead
from mq.protocol import sendfile
from mq.protocol.errors import Failure, OffsetOutOfRange
from mq.protocol.fetch import Notice, Position, Refused
from mq.protocol.metadata import PartitionId
from mq.protocol.sendfile import BatchRange, LogOffsets, SendfileReply
from mq.replica.fetch_response import READ_ERRORS, FetchResponse, PartitionRead, ReadSource

_MIN_SENDFILE_BYTES = 32 << 10
"""Less is copied, which takes fewer system calls."""

_ENTRY_BYTES = 80
"""The most that one entry of a `SendfileReply` takes, without the text of a failure. That of a
partition's marks takes so much less that it leaves room for the marker which a read may add."""


class FileSharer(Protocol):
    @property
    def room(self) -> int:
        """How many more descriptors may go out."""

    def share(self, descriptors: list[int]) -> int | None:
        """Send them, from any thread. Return the loan's number, unless there is no room."""

    def keep(self, file_set: int, reads: list[LogRead]) -> None:
        """Close the reads once the loan is returned."""


class SendfileResponse(FetchResponse):
    def __init__(
        self,
        budget_bytes: int,
        files: FileSharer,
        on_finish: Callable[[list[PartitionRead]], None],
    ) -> None:
        super().__init__(budget_bytes, on_finish=on_finish)
        self._files = files
        self._offsets: dict[PartitionId, LogOffsets] = {}
        self._failures: list[tuple[PartitionId, Failure]] = []
        self._file_set: int | None = None
        self._shared: list[PartitionRead] = []
        self.size = _ENTRY_BYTES

    @property
    def empty(self) -> bool:
        return not (self._reads or self._offsets or self._failures)

    def add_notice(self, position: Position, notice: Notice) -> None:
        if isinstance(notice, Refused):
            failure = notice.failure
        else:
            failure = Failure.of(OffsetOutOfRange(f"The log has no offset {position.offset}."))
        self._failures.append((position.partition, failure))
        self.size += _ENTRY_BYTES + len(failure.message.encode())

    def add_marks(self, log: Log) -> None:
        if log.id not in self._offsets:
            self._offsets[log.id] = LogOffsets(
                log.start_offset, log.stable_offset, log.high_watermark
            )
            self.size += _ENTRY_BYTES

    def add_records(
        self,
        source: ReadSource,
        position: Position,
        below: int,
        committed: bool = False,
        limit_bytes: int | None = None,
    ) -> bool:
        self.add_marks(source.log)
        source.log.sendfile_below = max(source.log.sendfile_below, below)
        return super().add_records(source, position, below, committed, limit_bytes)

    def fill(self, buffer: memoryview, *, wait: bool) -> int:
        """As for any answer. Its last step sends the descriptors, so the reply must follow."""
        length = self._fill(buffer, wait, self._files.room)
        if length is None:
            length = self._fill(buffer, wait, room=0)
        assert length is not None
        return length

    def _fill(self, buffer: memoryview, wait: bool, room: int) -> int | None:
        """`None` if other answers have taken the lender's room meanwhile."""
        found: list[BatchRange] = []
        failures = self._failures.copy()
        shared: list[PartitionRead] = []
        descriptors: list[int] = []
        length = 0
        for planned in self._reads:
            read, partition = planned.read, planned.position.partition
            may_share = len(shared) < room and read.size >= _MIN_SENDFILE_BYTES
            try:
                where = read.locate(buffer[length:], wait, may_share)
            except READ_ERRORS as error:
                failures.append((partition, planned.fail(error)))
                continue
            planned.succeed(where.next_offset, where.length)
            if where.descriptor is None:
                found.append(BatchRange(partition, where.next_offset, None, length, where.length))
                length += where.length
            else:
                span = where.position, where.length
                found.append(BatchRange(partition, where.next_offset, len(shared), *span))
                shared.append(planned)
                descriptors.append(where.descriptor)
        if shared:
            self._file_set = self._files.share(descriptors)
            if self._file_set is None:
                return None
        self._shared = shared
        offsets = list(self._offsets.items())
        trailer = sendfile.encode_trailer(SendfileReply(self._file_set, found, offsets, failures))
        buffer[length : length + len(trailer)] = trailer
        return length + len(trailer)

    def _close_reads(self) -> None:
        shared = [planned.read for planned in self._shared]
        for planned in self._reads:
            if planned.read not in shared:
                planned.read.close()
        if self._file_set is not None:
            self._files.keep(self._file_set, shared)
