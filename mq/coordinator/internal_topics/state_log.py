"""One term's use of an internal topic, in which groups or transactions keep their state.

    State             The coordinator                     Next
    WRITING_BARRIER   writes a record under its epoch     REPLAYING, once that is committed
    REPLAYING         reads the topic up to the barrier   LOADED, or WRITING_BARRIER if a new leader
                                                          does not show the barrier
    LOADED            appends records, in order           FAILED, if a successor fences a write
    FAILED            does nothing more

A fenced barrier, or a record that cannot be read, also leads to FAILED.

Shards accept a write only under the coordinator epoch that they know. So once the barrier is
committed no predecessor can add to the topic, and the replay sees every record that one wrote.

One batch is in flight at a time, and is repeated under the same sequence number until it is
acknowledged. What is appended meanwhile goes into the next. So a crash keeps a prefix of the
records.
"""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from logging import ERROR, INFO
from random import Random

from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.leader_requests import LeaderRequests
from mq.protocol import fetch, produce
from mq.protocol.errors import (
    CorruptRecord,
    Error,
    Fenced,
    NotCoordinator,
    OutOfSequence,
    Unavailable,
    UnsupportedVersion,
)
from mq.protocol.metadata import Partition, PartitionId
from mq.protocol.view import View
from mq.protocol.wire import Kind
from mq.records import (
    HEADER_BYTES,
    RECORD_FRAMING_BYTES,
    BatchBuilder,
    Record,
    RecordCursor,
    set_producer,
)

BARRIER_KEY = b'["barrier"]'
BATCH_BYTES = 256 << 10
SLICE_BYTES = 256 << 10
"""How much is replayed in one event: some 1,500 committed offsets."""

RETRY_SECONDS = (0.01, 0.1)
"""The first pause, which doubles, and the longest."""

BUSY_REPLIES = 3
GATHER_SECONDS = 0.005
"""A write that several replies waited for is followed by this pause, so that a busy topic syncs
at most 200 times a second. A lone client never waits."""

_SEQUENCES = 1 << 31
_NUMBER_BITS = 36

Replay = Callable[[bytes, bytes | None], None]
"""Takes a key and a value, and raises an `Error` if it cannot read them."""


class LoadState(Enum):
    WRITING_BARRIER = auto()
    REPLAYING = auto()
    LOADED = auto()
    FAILED = auto()


class StateLog:
    """After each event its owner calls `run_durable_actions`, and then `advance`."""

    def __init__(
        self,
        topic: str,
        turn: Turn,
        view: View,
        leaders: LeaderRequests,
        random: Random,
        wall_clock_ms: Callable[[], int],
        replay: Replay,
    ) -> None:
        """It does nothing until the topic exists."""
        self.topic = topic
        self.state = LoadState.WRITING_BARRIER
        self.failure: Error | None = None
        """Why the state is FAILED."""

        self.last_error: Error | None = None
        """Why the last attempt failed, if it did."""

        self.appended = 0
        self.durable = 0
        """Both count this term's records."""

        self.backlog_bytes = 0
        self._turn = turn
        self._view = view
        self._leaders = leaders
        self._random = random
        self._wall_clock_ms = wall_clock_ms
        self._replay = replay
        self._epoch = view.coordinator_epoch
        self._queue: deque[tuple[bytes, bytes | None]] = deque()
        self._batch: memoryview | None = None
        self._batch_records = 0
        self._producer_id = random.getrandbits(63)
        self._sequence = 0
        self._barrier_offset = 0
        self._replayed = 0
        self._in_flight = False
        self._not_before = -math.inf
        self._retry_seconds = RETRY_SECONDS[0]
        self._waiting_since: float | None = None
        self._when_durable: deque[tuple[int, Callable[[], None]]] = deque()
        self.last_number = self._epoch << _NUMBER_BITS
        """The latest result of `draw_number`. A higher number comes from a later coordinator."""

        self.append_barrier()

    @property
    def exists(self) -> bool:
        return self.topic in self._view.topic_ids

    @property
    def due(self) -> float:
        """When `advance` has something to do, if no reply comes first."""
        has_work = self.durable < self.appended or self.state is not LoadState.LOADED
        may_send = self.exists and not self._in_flight and self.state is not LoadState.FAILED
        return self._not_before if has_work and may_send else math.inf

    @property
    def stalled_seconds(self) -> float:
        """How long it has tried in vain to get one step further."""
        return 0.0 if self._waiting_since is None else self._turn.now - self._waiting_since

    def draw_number(self) -> int:
        """A number above all that this or an earlier coordinator has drawn for this topic."""
        self.last_number += 1
        return self.last_number

    def append(self, key: bytes, value: bytes | None) -> None:
        """Queue a record of less than a megabyte. `None` deletes the key."""
        self._queue.append((key, value))
        self.appended += 1
        self.backlog_bytes += _size(key, value)

    def append_barrier(self) -> None:
        """Once this is durable, nobody had taken over when it was appended."""
        self.append(BARRIER_KEY, b"%d" % self._epoch)

    def when_durable(self, action: Callable[[], None]) -> None:
        """Run `action` once all that has been appended so far is sure to outlive this term."""
        self._when_durable.append((self.appended, action))

    def run_durable_actions(self) -> None:
        while self._when_durable and self._when_durable[0][0] <= self.durable:
            self._when_durable.popleft()[1]()

    def note_released(self, replies: int) -> None:
        """Take note of how many replies were waiting for the last write."""
        if replies >= BUSY_REPLIES and self.backlog_bytes < BATCH_BYTES:
            self._not_before = max(self._not_before, self._turn.now + GATHER_SECONDS)

    def advance(self) -> None:
        """Send the next write or read, if one is due."""
        if self._turn.now < self.due:
            return
        partition = self._view.partitions[PartitionId(self._view.topic_ids[self.topic], 0)]
        self._in_flight = True
        if self._waiting_since is None:
            self._waiting_since = self._turn.now
        if self.state is LoadState.REPLAYING:
            self._read(partition)
        else:
            self._write(partition)

    def _write(self, partition: Partition) -> None:
        if self._batch is None:
            self._batch = self._take_batch()
        set_producer(self._batch, self._producer_id, 0, self._sequence)
        body = produce.encode_coordinator_request(self._epoch, [(partition.id, self._batch)])
        self._leaders.send(partition, Kind.COORDINATOR_PRODUCE, body, self._on_written)

    def _take_batch(self) -> memoryview:
        room = max(min(self.backlog_bytes, BATCH_BYTES), _size(*self._queue[0]))
        builder, timestamp = BatchBuilder(HEADER_BYTES + room), self._wall_clock_ms()
        while self._queue:
            key, value = self._queue[0]
            if not builder.append(value, key, (), timestamp):
                break
            self._queue.popleft()
            self.backlog_bytes -= _size(key, value)
        self._batch_records = builder.count
        return builder.finish()

    def _on_written(self, reply: bytes | Error) -> None:
        try:
            offset = _written_at(reply)
        except Fenced:
            self._turn.emit(LogLine(INFO, f"Another coordinator has taken over {self.topic}"))
            self._fail(NotCoordinator("Another coordinator has taken over."))
        except OutOfSequence as error:
            # The leader forgets an idle producer. This batch is not in its log, so begin anew.
            self._producer_id, self._sequence = self._random.getrandbits(63), 0
            self._try_again(error)
        except Error as error:
            self._try_again(error)
        else:
            if self.state is LoadState.WRITING_BARRIER:
                self.state, self._barrier_offset = LoadState.REPLAYING, offset
                self._replayed = min(self._replayed, offset)
            self._batch = None
            self.durable += self._batch_records
            self._sequence = (self._sequence + self._batch_records) % _SEQUENCES
            self._step_done()

    def _read(self, partition: Partition) -> None:
        position = fetch.Position(partition.id, partition.leader_epoch, self._replayed, None)
        body = fetch.encode_request(fetch.Fetch(0, SLICE_BYTES, [position]))
        self._leaders.send(partition, Kind.FETCH, body, self._on_read)

    def _on_read(self, reply: bytes | Error) -> None:
        try:
            records, next_offset = self._unpack(reply)
        except Error as error:
            self._try_again(error)
            return
        for record in records:
            try:
                if record.key != BARRIER_KEY:
                    self._replay(record.key or b"", record.value)
            except Error as error:
                self._fail(type(error)(f"Offset {record.offset} of {self.topic}: {error}"))
                self._turn.emit(LogLine(ERROR, str(self.failure)))
                return
        self._replayed = next_offset
        if next_offset > self._barrier_offset:
            self.state = LoadState.LOADED
        self._step_done()

    def _unpack(self, reply: bytes | Error) -> tuple[list[Record], int]:
        """A slice of the replay, and the offset that follows it."""
        if isinstance(reply, Error):
            raise reply
        match fetch.decode_reply(reply):
            case [(_, fetch.Records(batches, next_offset, _))]:
                return list(RecordCursor(batches, self.topic, 0, self._replayed)), next_offset
            case [(_, fetch.Expired(start_offset))]:
                return [], start_offset
            case [(_, fetch.Refused(failure))]:
                raise failure.error()
        # A new leader is not sure of the barrier yet, or has lost it in an unclean election.
        self.state = LoadState.WRITING_BARRIER
        self.append_barrier()
        raise Unavailable(f"The leader of {self.topic} does not show all its records yet.")

    def _fail(self, error: Error) -> None:
        self.state, self.failure = LoadState.FAILED, error

    def _step_done(self) -> None:
        self._in_flight = False
        self._waiting_since = self.last_error = None
        self._retry_seconds = RETRY_SECONDS[0]

    def _try_again(self, error: Error) -> None:
        self._in_flight = False
        self.last_error = error
        self._not_before = self._turn.now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, RETRY_SECONDS[1])


def version_prefixes(latest: int) -> tuple[bytes, ...]:
    """How a value of each readable version begins. A value is `[version, {...}]`."""
    return tuple(b"[%d," % version for version in range(1, latest + 1))


def unknown_version(value: bytes, latest: int) -> UnsupportedVersion:
    return UnsupportedVersion(
        f"The record begins {value[:12]!r}, and this release reads versions 1 to {latest}. "
        "Upgrade this node."
    )


def malformed(error: ValueError) -> CorruptRecord:
    return CorruptRecord(f"The record is malformed: {str(error)[:200]!r}")


def _size(key: bytes, value: bytes | None) -> int:
    return RECORD_FRAMING_BYTES + len(key) + len(value or b"")


def _written_at(reply: bytes | Error) -> int:
    if isinstance(reply, Error):
        raise reply
    match produce.decode_reply(reply):
        case [int(offset)]:
            return offset
        case [Error() as error]:
            raise error
    raise Unavailable("The leader's answer does not fit the request.")
