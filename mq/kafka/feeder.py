"""One connection's batches on their way to one shard.

A single request is out at a time, and takes along all that gathered meanwhile. So many small
Kafka requests cost the shard one, and a batch that the shard turns away for now goes again before
any later one, even if it has no sequence to protect it.

A partition forgets an idle producer, and a topic that is made again never knew it. Kafka then takes
any sequence, and so lets a producer's second batch overtake its first. Here the batch is refused
once. Clients retry their oldest batch first, so when it comes again it may resume the sequence.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mq.kafka.broker import Broker
from mq.kafka.connection import Connection
from mq.kafka.produce_codes import produce_code_of
from mq.kafka.tasks import gather, spawn
from mq.kafka.transactions import reenrol
from mq.protocol import produce
from mq.protocol.errors import (
    Error,
    NotEnrolled,
    NotLeader,
    OutOfSequence,
    Unavailable,
    UnknownProducer,
)
from mq.protocol.limits import MAX_REQUEST_ENTRIES
from mq.protocol.metadata import PartitionId
from mq.protocol.produce import NO_START, ProduceResult
from mq.protocol.wire import Buffer, Kind
from mq.records import BatchHeader

PATIENCE_SECONDS = 30.0
"""How long a batch is offered to a shard that has no room for it, or is not yet ready to lead."""

_PAUSE_SECONDS = 0.02
_REQUEST_BYTES = 2 << 20
"""Fits in one record of a ring, which the shard reads in place. A larger batch goes alone."""

_SEQUENCES = 1 << 31


@dataclass(eq=False, slots=True)
class Entry:
    partition: PartitionId
    batch: memoryview
    header: BatchHeader
    wait_for_isr: bool
    transactional_id: str | None
    came_at: float
    settle: Callable[["Entry", ProduceResult, int], None]
    """Called once, with the result and the log's start offset."""

    number: int
    """Its place in its request."""


class Feeder:
    def __init__(self, broker: Broker, connection: Connection, shard: int) -> None:
        self._broker = broker
        self._connection = connection
        self._shard = shard
        self._queue: deque[Entry] = deque()
        self._is_idle = True
        self._strangers: dict[PartitionId, BatchHeader] = {}
        """The earliest batch that each partition has refused for not knowing its producer."""

    def add(self, entry: Entry) -> None:
        self._queue.append(entry)
        if self._is_idle:
            self._is_idle = False
            self._broker.loop.soon(self._send)

    def _send(self) -> None:
        queue = self._queue
        if not queue:
            self._is_idle = True
            return
        entries = [first := queue.popleft()]
        resumes, room = self._resumes(first), _REQUEST_BYTES - len(first.batch)
        while queue and not resumes and len(entries) < MAX_REQUEST_ENTRIES:
            entry = queue[0]
            room -= len(entry.batch)
            if room < 0 or entry.wait_for_isr != first.wait_for_isr or self._resumes(entry):
                break
            entries.append(queue.popleft())
        sizes = [(entry.partition, len(entry.batch)) for entry in entries]
        table = produce.encode_table(first.wait_for_isr, sizes, resumes=resumes, tell_starts=True)
        parts: list[Buffer] = [table, *[entry.batch for entry in entries]]
        self._broker.shards.send(
            self._connection, self._shard, Kind.PRODUCE, parts, partial(self._receive, entries)
        )

    def _receive(self, entries: list[Entry], reply: memoryview | Error) -> None:
        if isinstance(reply, Error):
            results: list[tuple[ProduceResult, int]] = [(reply, NO_START)] * len(entries)
        else:
            results = produce.decode_reply_with_starts(reply, len(entries))
        if self._strangers or any(isinstance(result, Error) for result, _ in results):
            self._recover(entries, results)
            return
        self._send()
        for entry, (offset, start) in zip(entries, results, strict=True):
            entry.settle(entry, offset, start)

    def _recover(self, entries: list[Entry], results: list[tuple[ProduceResult, int]]) -> None:
        """A partition's later batches share the fate of one that is to be sent again."""
        again: list[Entry] = []
        waiting: dict[PartitionId, tuple[Entry, Error]] = {}
        returned: dict[PartitionId, Error] = {}
        for entry, (result, start) in zip(entries, results, strict=True):
            partition = entry.partition
            if isinstance(result, int):
                self._strangers.pop(partition, None)
            elif partition in waiting and not result.maybe_written:
                again.append(entry)
                continue
            elif partition in returned:
                result = returned[partition] if isinstance(result, OutOfSequence) else result
            elif self._may_wait(entry, result):
                waiting[partition] = entry, result
                again.append(entry)
                continue
            else:
                self._note_refusal(entry, result)
                if produce_code_of(result).retriable:
                    returned[partition] = result
            entry.settle(entry, result, start)
        self._queue.extendleft(reversed(again))
        self._fail_queued(returned)
        if unenrolled := [e for e, error in waiting.values() if isinstance(error, NotEnrolled)]:
            spawn(self._enrol(unenrolled))
        elif len(again) == len(entries):
            self._broker.timers.after(_PAUSE_SECONDS, self._send)
        else:
            self._send()

    def _may_wait(self, entry: Entry, error: Error) -> bool:
        if error.maybe_written or time.monotonic() - entry.came_at > PATIENCE_SECONDS:
            return False
        if isinstance(error, NotLeader):  # The shard may still be opening the log.
            try:
                return self._broker.shard_leading(entry.partition) == self._shard
            except Error:
                return False
        return isinstance(error, Unavailable | NotEnrolled)

    async def _enrol(self, entries: list[Entry]) -> None:
        """A new leader knows no enrolments, and Kafka's clients never repeat theirs."""
        results = await gather([self._enrol_one(entry) for entry in entries])
        outcomes = zip(entries, results, strict=True)
        self._fail_queued({e.partition: error for e, error in outcomes if isinstance(error, Error)})
        self._broker.timers.after(_PAUSE_SECONDS, self._send)

    async def _enrol_one(self, entry: Entry) -> None:
        producer = entry.transactional_id, entry.header.producer_id, entry.header.producer_epoch
        await reenrol(self._broker, self._connection, *producer, entry.partition)

    def _fail_queued(self, errors: dict[PartitionId, Error]) -> None:
        if errors:
            queued, self._queue = self._queue, deque()
            self._queue.extend(entry for entry in queued if entry.partition not in errors)
            for entry in queued:
                if entry.partition in errors:
                    entry.settle(entry, errors[entry.partition], NO_START)

    def _resumes(self, entry: Entry) -> bool:
        noted = self._strangers.get(entry.partition) if self._strangers else None
        return noted is not None and _distance(noted, entry.header) == 0

    def _note_refusal(self, entry: Entry, error: Error) -> None:
        noted = self._strangers.get(entry.partition)
        distance = _distance(noted, entry.header) if noted else None
        if distance is not None and distance < _SEQUENCES // 2:
            return  # It is the noted batch, or a later one.
        if isinstance(error, UnknownProducer):
            self._strangers[entry.partition] = entry.header
        else:
            self._strangers.pop(entry.partition, None)


def _distance(first: BatchHeader, second: BatchHeader) -> int | None:
    """How far the second sequence is ahead, if they are of one producer and epoch."""
    if (first.producer_id, first.producer_epoch) != (second.producer_id, second.producer_epoch):
        return None
    return (second.base_sequence - first.base_sequence) % _SEQUENCES
