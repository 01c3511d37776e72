"""Which of a producer's batches go to which shard, and when; and what the replies mean.

Batching adapts. With nothing in flight a record leaves at once. Otherwise records gather until
the shard has answered, or for `linger`. At saturation full batches go first, and the others fill.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from mq.client.net.metadata import Destination, PartitionLeader
from mq.client.net.requests import ReplyOrError
from mq.client.producer.accumulator import ProducerSettings, RecordAccumulator, RunBlocking
from mq.client.producer.partition_queue import PartitionQueue, ProducerBatch, QueueFactory
from mq.client.runtime.session import Session
from mq.protocol import produce
from mq.protocol.errors import Busy, Error, InvalidRequest, OutOfSequence
from mq.protocol.limits import MAX_REQUEST_ENTRIES
from mq.protocol.metadata import PartitionId
from mq.protocol.produce import ProduceResult
from mq.protocol.wire import Buffer, Kind

REQUEST_BYTES = 1 << 20
WINDOW_BYTES = 4 << 20
_WINDOW_REQUESTS = 16
_OWN_FRAME_BYTES = 64 << 10  # pyzmq copies anything smaller
_SATURATED_LINGER_SECONDS = 0.04
_BURST_SECONDS = 0.002
_MAX_PACE_SECONDS = 0.02
_SECONDS_PER_BATCH = 0.0005
"""Unless somebody waits for them, batches leave ahead of `linger` at this pace only. Tiny batches
cost so much that the next ones stay tiny: without the pace, keys over 64 partitions ran at 7,000
records a second."""

_REQUEST_TIMEOUT_SECONDS = 7.0  # A shard waits 5 s for its replicas before it answers.
_RECHECK_SECONDS = 0.1
_SOON_SECONDS = 0.005


@dataclass(eq=False, slots=True)
class _ProduceRequest:
    batches: list[ProducerBatch] = field(default_factory=list)
    targets: list[tuple[PartitionId, PartitionLeader | None]] = field(default_factory=list)
    plain_bytes: int = 0
    id: int = 0


class _ShardQueue:
    """What waits for one shard, and what is on its way there."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.sealed: OrderedDict[PartitionQueue, None] = OrderedDict()
        self.filling: OrderedDict[PartitionQueue, None] = OrderedDict()  # oldest batch first
        self.requests: set[_ProduceRequest] = set()
        self.bytes_in_flight = 0
        self.paced_until = -math.inf


class Sender:
    """Drains the partitions' queues into produce requests. Only the session's turns touch it.

    It makes the accumulator and joins the session, which calls `advance` in each turn and
    `_on_reply` once for each request. Whoever changes a queue calls `schedule`.
    """

    def __init__(
        self,
        session: Session,
        settings: ProducerSettings,
        run_blocking: RunBlocking,
        new_queue: QueueFactory = PartitionQueue,
    ) -> None:
        self.accumulator = RecordAccumulator(
            session, settings, run_blocking, self.schedule, new_queue
        )
        self._session = session
        self._settings = settings
        self._shards: dict[Destination, _ShardQueue] = {}
        self._busy: dict[_ShardQueue, None] = {}  # those with something waiting
        self._delayed: dict[PartitionQueue, None] = {}  # backing off, or without a leader
        self._delayed_until = math.inf
        self._version = session.metadata.version
        session.parts.append(self)

    def advance(self) -> float:
        session, budget = self._session, self.accumulator.budget
        budget.sender_is_due = False
        self.accumulator.register_opened()
        if self._version != session.metadata.version:
            self._version = session.metadata.version
            self._reroute()
        deadline = self.accumulator.expire()
        self.accumulator.follow_growth()
        if session.now >= self._delayed_until:
            delayed, self._delayed, self._delayed_until = self._delayed, {}, math.inf
            for queue in delayed:
                self.schedule(queue)
        for shard in list(self._busy):
            deadline = min(deadline, self._dispatch(shard))
            if not (shard.sealed or shard.filling):
                del self._busy[shard]
        deadline = min(deadline, self._delayed_until)
        budget.sender_is_due = deadline <= session.now + min(self._settings.linger, _SOON_SECONDS)
        return deadline

    def abort(self, error: Error) -> None:
        self.accumulator.abort(error)

    def schedule(self, queue: PartitionQueue) -> None:
        """List a queue with its shard, or as delayed. Listing one too often does no harm."""
        if not (queue.has_backlog or queue.open) or queue.must_join_transaction():
            return
        now = self._session.now
        if queue.leader is None or queue.retry_at > now:
            if queue.leader is None:
                self._session.metadata.request_update()
            self._delayed[queue] = None
            due = now + _RECHECK_SECONDS if queue.leader is None else queue.retry_at
            self._delayed_until = min(self._delayed_until, due)
            return
        shard = self._shards.get(queue.leader.shard)
        if shard is None:
            shard = self._shards[queue.leader.shard] = _ShardQueue(queue.leader.shard)
        if queue.has_backlog:
            shard.sealed[queue] = None
            shard.filling.pop(queue, None)
        else:
            shard.filling[queue] = None
        self._busy[shard] = None

    def _reroute(self) -> None:
        queues = self.accumulator.follow_metadata()
        for shard in list(self._shards.values()):
            for request in list(shard.requests):
                if _has_lost_leader(request):
                    self._session.requests.abandon(request.id)
            shard.sealed.clear()
            shard.filling.clear()
        self._shards = {at: shard for at, shard in self._shards.items() if shard.requests}
        self._busy.clear()
        self._delayed.clear()
        for queue in queues:
            self.schedule(queue)

    def _dispatch(self, shard: _ShardQueue) -> float:
        """Send what is due, and say when more will be."""
        session = self._session
        if not session.requests.ready(shard.destination.address):
            session.metadata.request_update()
            return session.now + _RECHECK_SECONDS
        while shard.bytes_in_flight < WINDOW_BYTES and len(shard.requests) < _WINDOW_REQUESTS:
            request = _ProduceRequest()
            # Overdue ones go first, or a stream of full batches would hold them back for ever.
            due = self._add_filling(shard, request)
            if not self._add_sealed(shard, request) or (shard.filling and due == math.inf):
                due = session.now
            if request.batches:
                self._send(shard, request)
            if due > session.now:
                return due
        return math.inf

    def _add_sealed(self, shard: _ShardQueue, request: _ProduceRequest) -> bool:
        """Take sealed batches, from each queue in turn. Says whether the request has room left."""
        while shard.sealed:
            queue = next(iter(shard.sealed))
            batch = queue.next_batch() if queue.retry_at <= self._session.now else None
            if batch is None:
                del shard.sealed[queue]  # A reply, or the end of its backoff, brings it back.
                if queue.open and not queue.has_backlog:
                    shard.filling[queue] = None
            elif _fits(request, batch.plain_bytes):
                _add(request, batch)
                shard.sealed.move_to_end(queue)
            else:
                return False
        return True

    def _add_filling(self, shard: _ShardQueue, request: _ProduceRequest) -> float:
        """Take the open batches that should wait no longer, and say when the next should not."""
        now, linger = self._session.now, self._settings.linger
        if shard.bytes_in_flight >= REQUEST_BYTES:
            linger = max(linger, _SATURATED_LINGER_SECONDS)
        due = math.inf
        if self.accumulator.drain_waiters and not shard.sealed:
            due = now
        elif not (shard.requests or shard.sealed):
            due = now if self.accumulator.result_waiters else shard.paced_until
        while shard.filling:
            queue = next(iter(shard.filling))
            batch = queue.open
            open_batch = batch.open_batch if batch else None
            if (
                batch
                and open_batch
                and queue.may_send
                and queue.retry_at <= now
                and not queue.has_backlog
            ):
                if now < min(due, batch.opened_at + linger):
                    return min(due, batch.opened_at + linger)
                if not _fits(request, open_batch.builder.size):
                    return now
                self.accumulator.seal(queue)
                if sealed := queue.next_batch():
                    _add(request, sealed)
                if linger <= self._settings.linger:
                    due = now  # A request is leaving anyway, so the younger ones go with it.
            del shard.filling[queue]
        return math.inf

    def _send(self, shard: _ShardQueue, request: _ProduceRequest) -> None:
        sizes = [(batch.queue.partition, len(batch.data)) for batch in request.batches]
        placed_for = [batch.queue.placed_for for batch in request.batches]
        table = produce.encode_table(self._settings.acks == "all", sizes, placed_for=placed_for)
        parts: list[Buffer] = [table]
        parts += [batch.data for batch in request.batches]
        frames: list[Buffer] = []
        for is_large, run in groupby(parts, lambda part: len(part) >= _OWN_FRAME_BYTES):
            neighbours = list(run)
            frames += neighbours if is_large else [b"".join(neighbours)]
        request.id = self._session.requests.send(
            shard.destination.address,
            Kind.PRODUCE,
            shard.destination.route,
            frames,
            partial(self._on_reply, shard, request),
            timeout=_REQUEST_TIMEOUT_SECONDS,
        )
        now, cost = self._session.now, len(request.batches) * _SECONDS_PER_BATCH
        paced_until = max(shard.paced_until, now - _BURST_SECONDS) + cost
        shard.paced_until = min(paced_until, now + _MAX_PACE_SECONDS)
        shard.requests.add(request)
        shard.bytes_in_flight += request.plain_bytes
        if self._settings.acks == 0:
            for batch in request.batches:
                self.accumulator.notify(batch, None)
            self._session.again()

    def _on_reply(self, shard: _ShardQueue, request: _ProduceRequest, reply: ReplyOrError) -> None:
        shard.requests.remove(request)
        shard.bytes_in_flight -= request.plain_bytes
        results = _results(reply, len(request.batches))
        for batch, result, target in zip(request.batches, results, request.targets, strict=True):
            queue = batch.queue
            error = result if isinstance(result, Error) else None
            if queue.on_reply(batch, error, self._session.now):
                self.accumulator.resolve(batch, result)
            if error is not None and target[1] != queue.leader:
                queue.retry_at = -math.inf
            elif error is not None and not isinstance(error, Busy | OutOfSequence):
                self._session.metadata.request_update()
            self.schedule(queue)


def _has_lost_leader(request: _ProduceRequest) -> bool:
    """Whether to stop waiting. If its topic was made again, only the reply can end the doubt."""
    return any(
        batch.queue.leader != leader
        and (batch.queue.partition == partition or not batch.queue.leader)
        for batch, (partition, leader) in zip(request.batches, request.targets, strict=True)
    )


def _fits(request: _ProduceRequest, size: int) -> bool:
    if not request.batches:
        return True
    return (
        request.plain_bytes + size <= REQUEST_BYTES and len(request.batches) < MAX_REQUEST_ENTRIES
    )


def _add(request: _ProduceRequest, batch: ProducerBatch) -> None:
    queue = batch.queue
    queue.on_sent(batch)
    request.batches.append(batch)
    request.targets.append((queue.partition, queue.leader))
    request.plain_bytes += batch.plain_bytes


def _results(reply: ReplyOrError, count: int) -> list[ProduceResult]:
    if isinstance(reply, Error):
        return [reply] * count
    try:
        results = produce.decode_reply(reply)
    except InvalidRequest:
        results = []
    if len(results) != count:
        return [InvalidRequest("A node's reply cannot be read.", maybe_written=True)] * count
    return results
