"""One term's use of an internal topic: write a barrier, replay through it, then append in order.

Shards take a write only under the coordinator epoch that they know. So once the barrier is
committed, no predecessor can add to the topic, and the replay has seen all there will ever be.

One batch is in flight at a time, and is repeated under the same sequence number until it is
acknowledged. What is appended meanwhile makes the next. A crash thus keeps a prefix of the records.
"""

import math
from collections import deque
from collections.abc import Callable
from logging import ERROR, INFO
from random import Random

from mq.coordinator.effects import LogLine, Turn
from mq.coordinator.leader_requests import LeaderRequests
from mq.protocol import fetch, produce
from mq.protocol.errors import Error, Fenced, NotCoordinator, OutOfSequence, Unavailable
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
"""Replayed in one event: some 1,500 offsets."""

RETRY_SECONDS = (0.01, 0.1)
"""The first pause, which doubles, and the longest."""

BUSY_REPLIES = 3
GATHER_SECONDS = 0.005
"""A write that several replies waited for is followed by this pause, so that a busy journal syncs
at most 200 times a second. A lone client never waits."""

_SEQUENCES = 1 << 31

Replay = Callable[[bytes, bytes | None], None]
"""Takes a key and a value, and raises an `Error` if it cannot read them."""


class StateLog:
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
        self.loaded = False
        self.failure: Error | None = None
        """Why it has stopped for good."""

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
        self._barrier_offset: int | None = None
        self._replayed = 0
        self._in_flight = False
        self._not_before = -math.inf
        self._retry_seconds = RETRY_SECONDS[0]
        self._waiting_since: float | None = None
        self.append_barrier()

    @property
    def exists(self) -> bool:
        return self.topic in self._view.topic_ids

    @property
    def due(self) -> float:
        """When `advance` has something to do, if no answer comes first."""
        has_work = self.durable < self.appended or not self.loaded
        may_send = self.exists and not self._in_flight and self.failure is None
        return self._not_before if has_work and may_send else math.inf

    @property
    def stalled_seconds(self) -> float:
        """How long it has tried in vain to get one step further."""
        return 0.0 if self._waiting_since is None else self._turn.now - self._waiting_since

    def append(self, key: bytes, value: bytes | None) -> None:
        """Queue a record of less than a megabyte. `None` deletes the key."""
        self._queue.append((key, value))
        self.appended += 1
        self.backlog_bytes += _size(key, value)

    def append_barrier(self) -> None:
        """Once this is durable, nobody had taken over when it was appended."""
        self.append(BARRIER_KEY, b"%d" % self._epoch)

    def served(self, replies: int) -> None:
        """How many replies the last write has set free."""
        if replies >= BUSY_REPLIES and self.backlog_bytes < BATCH_BYTES:
            self._not_before = max(self._not_before, self._turn.now + GATHER_SECONDS)

    def advance(self) -> None:
        if self._turn.now < self.due:
            return
        partition = self._view.partitions[PartitionId(self._view.topic_ids[self.topic], 0)]
        self._in_flight = True
        if self._waiting_since is None:
            self._waiting_since = self._turn.now
        if self.loaded or self._barrier_offset is None:
            self._write(partition)
        else:
            self._read(partition)

    def _write(self, partition: Partition) -> None:
        if self._batch is None:
            self._batch = self._take_batch()
        set_producer(self._batch, self._producer_id, 0, self._sequence)
        body = produce.encode_coordinator_request(self._epoch, [(partition.id, self._batch)])
        self._leaders.send(partition, Kind.JOURNAL, body, self._on_written)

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
            self.failure = NotCoordinator("Another coordinator has taken over.")
        except OutOfSequence as error:
            # The leader forgets an idle producer. This batch is not in its log, so begin anew.
            self._producer_id, self._sequence = self._random.getrandbits(63), 0
            self._try_again(error)
        except Error as error:
            self._try_again(error)
        else:
            if self._barrier_offset is None:
                self._barrier_offset = offset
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
                self.failure = type(error)(f"Offset {record.offset} of {self.topic}: {error}")
                self._turn.emit(LogLine(ERROR, str(self.failure)))
                return
        assert self._barrier_offset is not None
        self._replayed = next_offset
        self.loaded = next_offset > self._barrier_offset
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
        self._barrier_offset = None
        self.append_barrier()
        raise Unavailable(f"The leader of {self.topic} does not show all its records yet.")

    def _step_done(self) -> None:
        self._in_flight = False
        self._waiting_since = self.last_error = None
        self._retry_seconds = RETRY_SECONDS[0]

    def _try_again(self, error: Error) -> None:
        self._in_flight = False
        self.last_error = error
        self._not_before = self._turn.now + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, RETRY_SECONDS[1])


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
