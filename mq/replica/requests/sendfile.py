"""The Kafka listener's fetches. They use the sessions of `fetch.py`, which plan the same reads.

Only the delivery differs. Instead of copying batches, the response says where they lie and passes
the files' descriptors, so that the listener can `sendfile` them. `mq.protocol.sendfile` has the
messages.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from mq.log import Log, LogRead
from mq.protocol import sendfile
from mq.protocol.errors import Failure, OffsetOutOfRange
from mq.protocol.fetch import Fetch, Notice, Position, Refused
from mq.protocol.metadata import PartitionId
from mq.protocol.sendfile import BatchRange, LogOffsets, SendfileReply
from mq.replica.context import ReadSource, ShardMetrics
from mq.replica.effects import Caller
from mq.replica.fetch_response import READ_ERRORS, FetchPosition, FetchResponse, PartitionRead
from mq.replica.partition import HostedReplicas
from mq.replica.requests.fetch import FetchRequests

_MIN_SENDFILE_BYTES = 32 << 10
"""Less is copied, which takes fewer system calls."""

_ENTRY_BYTES = 80
"""The most that one entry of a `SendfileReply` takes, without the text of a failure. An entry of
`LogOffsets` takes so much less that it leaves room for the marker which a read may add."""


class FileSharer(Protocol):
    """The shell's socket to the listener, which carries descriptors."""

    @property
    def room(self) -> int:
        """How many more descriptors may go out."""

    def share(self, descriptors: list[int]) -> int | None:
        """Send them, from any thread. Return the file set's number, unless there is no room."""

    def keep(self, file_set: int, reads: list[LogRead]) -> None:
        """Close the reads once the listener has released the file set."""


class SendfileRequests:
    def __init__(
        self, metrics: ShardMetrics, replicas: HostedReplicas, fetches: FetchRequests
    ) -> None:
        self._metrics = metrics
        self._replicas = replicas
        self._fetches = fetches

    def receive(self, caller: Caller, body: memoryview, files: FileSharer) -> None:
        """Turn a request of the listener's into calls on its fetch session."""
        fetches = self._fetches
        match sendfile.decode_request(body):
            case sendfile.SendfileFetch(sequence, wait_ms, max_bytes, committed, added, removed):
                positions = [Position(p.partition, p.leader_epoch, p.offset, None) for p in added]
                request = Fetch(wait_ms, max_bytes, positions, committed, sequence=sequence)
                session = fetches.session_for(caller.client, request)
                if sequence == 0:
                    session.new_response = partial(SendfileResponse, files)
                    session.waits_past_end = False  # As in Kafka.
                for partition in removed:
                    if partition in session.positions:
                        fetches.remove(session, partition)
                for each in added:
                    if self._replicas.get(each.partition):
                        self._metrics.kafka_topics.add(each.partition.topic_id)
                limits = (each.max_bytes for each in added)
                fetches.add_fetch(
                    session, caller, request, [*map(FetchPosition, positions, limits)]
                )
            case sendfile.EndWait():
                fetches.end_wait(caller.client)
            case sendfile.CloseSession():
                fetches.end(caller.client)


class SendfileResponse(FetchResponse):
    """It also gives each partition's `LogOffsets`, which Kafka's responses carry."""

    def __init__(
        self, files: FileSharer, budget_bytes: int, on_finish: Callable[[list[PartitionRead]], None]
    ) -> None:
        super().__init__(budget_bytes, on_finish)
        self._files = files
        self._offsets: dict[PartitionId, LogOffsets] = {}
        self._failures: list[tuple[PartitionId, Failure]] = []
        self._file_set: int | None = None
        self._shared: list[LogRead] = []
        self.size = _ENTRY_BYTES

    def is_empty(self) -> bool:
        return not (self._reads or self._offsets or self._failures)

    def add_notice(self, position: FetchPosition, notice: Notice) -> None:
        if isinstance(notice, Refused):
            failure = notice.failure
        else:
            failure = Failure.of(OffsetOutOfRange(f"The log has no offset {position.offset}."))
        self._failures.append((position.partition, failure))
        self.size += _ENTRY_BYTES + len(failure.message.encode())

    def add_unread(self, sources: Iterable[ReadSource | None]) -> None:
        for source in filter(None, sources):
            self._add_offsets(source.log)

    def add_records(
        self, source: ReadSource, position: FetchPosition, below: int, committed: bool = False
    ) -> bool:
        self._add_offsets(source.log)
        source.log.sendfile_below = max(source.log.sendfile_below, below)
        return super().add_records(source, position, below, committed)

    def fill(self, buffer: memoryview, *, wait: bool) -> int:
        """Its last step sends the descriptors, so the caller must then send the reply."""
        length = self._fill(buffer, wait, self._files.room)
        if length is None:
            length = self._fill(buffer, wait, room=0)
        assert length is not None
        return length

    def _add_offsets(self, log: Log) -> None:
        if log.id not in self._offsets:
            offsets = LogOffsets(log.start_offset, log.stable_offset, log.high_watermark)
            self._offsets[log.id] = offsets
            self.size += _ENTRY_BYTES

    def _fill(self, buffer: memoryview, wait: bool, room: int) -> int | None:
        """`None` if other responses have meanwhile used up the room for descriptors."""
        found: list[BatchRange] = []
        failures = self._failures.copy()
        shared: list[LogRead] = []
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
                assert isinstance(read, LogRead)
                shared.append(read)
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
        for planned in self._reads:
            if planned.read not in self._shared:
                planned.read.close()
        if self._file_set is not None:
            for read in self._shared:  # The disk works while the listener sends.
                read.read_ahead()
            self._files.keep(self._file_set, self._shared)
