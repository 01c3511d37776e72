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
from mq.client.producer.accumulator import ProducerSettings, RecordAccumulator
from mq.client.producer.failures import WaitForResult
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
"""Unless somebody waits for them, batches leave ahead of `linger` at this pace only. The cost of
tiny batches keeps them tiny: without it, keys over 64 partitions ran at 7,000 records a second."""

_PATIENCE_SECONDS = 7.0  # A shard waits 5 s for its replicas before it answers.
_RECHECK_SECONDS = 0.1
_WATCHED_SECONDS = 0.005


@dataclass(eq=False, slots=True)
class _ProduceRequest:
    batches: list[ProducerBatch] = field(default_factory=list)
    targets: list[tuple[PartitionId, PartitionLeader | None]] = field(default_factory=list)
    plain_bytes: int = 0
    id: int = 0


class _ShardQueue:
    """What waits for one shard, and what is on its way there."""

    def __init__(self, shard: Destination) -> None:
        self.shard = shard
        self.sealed: OrderedDict[PartitionQueue, None] = OrderedDict()
        self.filling: OrderedDict[PartitionQueue, None] = OrderedDict()  # oldest batch first
        self.requests: set[_ProduceRequest] = set()
        self.bytes_in_flight = 0
        self.paced_until = -math.inf


class Sender:
    def __init__(
        self,
        session: Session,
        settings: ProducerSettings,
        wait: WaitForResult,
        new_lane: QueueFactory = PartitionQueue,
    ) -> None:
        self.accumulator = RecordAccumulator(session, settings, wait, self.queue, new_lane)
        self._session = session
        self._settings = settings
        self._outlets: dict[Destination, _ShardQueue] = {}
        self._busy: dict[_ShardQueue, None] = {}  # those with something waiting
        self._resting: dict[PartitionQueue, None] = {}  # backing off, or without a leader
        self._rested_at = math.inf
        self._version = session.metadata.version
        session.parts.append(self)

    def advance(self) -> float:
        session, budget = self._session, self.accumulator.budget
        budget.watched = False
        self.accumulator.register_opened()
        if self._version != session.metadata.version:
            self._version = session.metadata.version
            self._reroute()
        deadline = self.accumulator.expire()
        self.accumulator.follow_growth()
        if session.now >= self._rested_at:
            resting, self._resting, self._rested_at = self._resting, {}, math.inf
            for lane in resting:
                self.queue(lane)
        for outlet in list(self._busy):
            deadline = min(deadline, self._dispatch(outlet))
            if not (outlet.sealed or outlet.filling):
                del self._busy[outlet]
        deadline = min(deadline, self._rested_at)
        budget.watched = deadline <= session.now + min(self._settings.linger, _WATCHED_SECONDS)
        return deadline

    def abort(self, error: Error) -> None:
        self.accumulator.abort(error)

    def queue(self, lane: PartitionQueue) -> None:
        """Put a lane in line after any change. The lines may hold lanes with nothing to send."""
        if not (lane.has_backlog or lane.open) or lane.awaits_enrolment():
            return
        now = self._session.now
        if lane.leader is None or lane.retry_at > now:
            if lane.leader is None:
                self._session.metadata.request_update()
            self._resting[lane] = None
            due = now + _RECHECK_SECONDS if lane.leader is None else lane.retry_at
            self._rested_at = min(self._rested_at, due)
            return
        outlet = self._outlets.get(lane.leader.shard)
        if outlet is None:
            outlet = self._outlets[lane.leader.shard] = _ShardQueue(lane.leader.shard)
        if lane.has_backlog:
            outlet.sealed[lane] = None
            outlet.filling.pop(lane, None)
        else:
            outlet.filling[lane] = None
        self._busy[outlet] = None

    def _reroute(self) -> None:
        lanes = self.accumulator.follow_directory()
        for outlet in list(self._outlets.values()):
            for request in list(outlet.requests):
                if _has_lost_leader(request):
                    self._session.requests.abandon(request.id)
            outlet.sealed.clear()
            outlet.filling.clear()
        self._outlets = {shard: o for shard, o in self._outlets.items() if o.requests}
        self._busy.clear()
        self._resting.clear()
        for lane in lanes:
            self.queue(lane)

    def _dispatch(self, outlet: _ShardQueue) -> float:
        """Send what is due, and say when more will be."""
        session = self._session
        if not session.requests.ready(outlet.shard.address):
            session.metadata.request_update()
            return session.now + _RECHECK_SECONDS
        while outlet.bytes_in_flight < WINDOW_BYTES and len(outlet.requests) < _WINDOW_REQUESTS:
            request = _ProduceRequest()
            # Overdue ones go first, or a stream of full batches would hold them back for ever.
            due = self._add_filling(outlet, request)
            if not self._add_sealed(outlet, request) or (outlet.filling and due == math.inf):
                due = session.now
            if request.batches:
                self._send(outlet, request)
            if due > session.now:
                return due
        return math.inf

    def _add_sealed(self, outlet: _ShardQueue, request: _ProduceRequest) -> bool:
        """Take sealed batches, from each lane in turn. Says whether the request has room left."""
        while outlet.sealed:
            lane = next(iter(outlet.sealed))
            batch = lane.next_batch() if lane.retry_at <= self._session.now else None
            if batch is None:
                del outlet.sealed[lane]  # A reply, or the end of its rest, brings it back.
                if lane.open and not lane.has_backlog:
                    outlet.filling[lane] = None
            elif _fits(request, batch.plain_bytes):
                _add(request, batch)
                outlet.sealed.move_to_end(lane)
            else:
                return False
        return True

    def _add_filling(self, outlet: _ShardQueue, request: _ProduceRequest) -> float:
        """Take the open batches that should wait no longer, and say when the next should not."""
        now, linger = self._session.now, self._settings.linger
        if outlet.bytes_in_flight >= REQUEST_BYTES:
            linger = max(linger, _SATURATED_LINGER_SECONDS)
        due = math.inf
        if self.accumulator.hurried and not outlet.sealed:
            due = now
        elif not (outlet.requests or outlet.sealed):
            due = now if self.accumulator.awaited else outlet.paced_until
        while outlet.filling:
            lane = next(iter(outlet.filling))
            batch = lane.open
            slot = batch.slot if batch else None
            if batch and slot and lane.may_send and lane.retry_at <= now and not lane.has_backlog:
                if now < min(due, batch.opened_at + linger):
                    return min(due, batch.opened_at + linger)
                if not _fits(request, slot.builder.size):
                    return now
                self.accumulator.seal(lane)
                if sealed := lane.next_batch():
                    _add(request, sealed)
                if linger <= self._settings.linger:
                    due = now  # A request is leaving anyway, so the younger ones go with it.
            del outlet.filling[lane]
        return math.inf

    def _send(self, outlet: _ShardQueue, request: _ProduceRequest) -> None:
        sizes = [(batch.lane.partition, len(batch.data)) for batch in request.batches]
        placed_for = [batch.lane.placed_for for batch in request.batches]
        table = produce.encode_table(self._settings.acks == "all", sizes, placed_for=placed_for)
        parts: list[Buffer] = [table]
        parts += [batch.data for batch in request.batches]
        frames: list[Buffer] = []
        for is_large, run in groupby(parts, lambda part: len(part) >= _OWN_FRAME_BYTES):
            neighbours = list(run)
            frames += neighbours if is_large else [b"".join(neighbours)]
        request.id = self._session.requests.send(
            outlet.shard.address,
            Kind.PRODUCE,
            outlet.shard.route,
            frames,
            partial(self._hear, outlet, request),
            timeout=_PATIENCE_SECONDS,
        )
        now, cost = self._session.now, len(request.batches) * _SECONDS_PER_BATCH
        paced_until = max(outlet.paced_until, now - _BURST_SECONDS) + cost
        outlet.paced_until = min(paced_until, now + _MAX_PACE_SECONDS)
        outlet.requests.add(request)
        outlet.bytes_in_flight += request.plain_bytes
        if self._settings.acks == 0:
            for batch in request.batches:
                self.accumulator.announce(batch, None)
            self._session.again()

    def _hear(self, outlet: _ShardQueue, request: _ProduceRequest, answer: ReplyOrError) -> None:
        outlet.requests.remove(request)
        outlet.bytes_in_flight -= request.plain_bytes
        results = _results(answer, len(request.batches))
        for batch, result, target in zip(request.batches, results, request.targets, strict=True):
            lane = batch.lane
            error = result if isinstance(result, Error) else None
            if lane.answered(batch, error, self._session.now):
                self.accumulator.resolve(batch, result)
            if error is not None and target[1] != lane.leader:
                lane.retry_at = -math.inf
            elif error is not None and not isinstance(error, Busy | OutOfSequence):
                self._session.metadata.request_update()
            self.queue(lane)


def _has_lost_leader(request: _ProduceRequest) -> bool:
    """A request for a topic that was made again is left to its reply, which ends the doubt."""
    return any(
        batch.lane.leader != leader and (batch.lane.partition == partition or not batch.lane.leader)
        for batch, (partition, leader) in zip(request.batches, request.targets, strict=True)
    )


def _fits(request: _ProduceRequest, size: int) -> bool:
    if not request.batches:
        return True
    return (
        request.plain_bytes + size <= REQUEST_BYTES and len(request.batches) < MAX_REQUEST_ENTRIES
    )


def _add(request: _ProduceRequest, batch: ProducerBatch) -> None:
    lane = batch.lane
    lane.sent(batch)
    request.batches.append(batch)
    request.targets.append((lane.partition, lane.leader))
    request.plain_bytes += batch.plain_bytes


def _results(answer: ReplyOrError, count: int) -> list[ProduceResult]:
    if isinstance(answer, Error):
        return [answer] * count
    try:
        results = produce.decode_reply(answer)
    except InvalidRequest:
        results = []
    if len(results) != count:
        return [InvalidRequest("A node's reply cannot be read.", maybe_written=True)] * count
    return results
