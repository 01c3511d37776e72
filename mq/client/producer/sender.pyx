"""Which of a producer's batches go to which shard, and when; and what the replies mean.

Batching adapts. With nothing in flight a record leaves at once. Otherwise records gather until
the shard has answered, or for `linger`, or for longer while its round trips are long: fewer and
fuller requests are what lets a busy cluster catch up. At saturation full batches go first, and
the others fill.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from mq.client.producer.buffer cimport BatchBuffer
from mq.client.producer.linked_list cimport LinkedList
from mq.client.producer.partition_queue cimport PartitionQueue, ProducerBatch
from mq.client.runtime.session cimport Session
from mq.protocol.produce_layout cimport (
    WAIT_FOR_ISR, RequestOpening, ResultOpening, TableEntry, take_result
)
from mq.records.memory cimport BufferView, PooledBuffer, take_buffer, view_readable

from mq.client.producer.accumulator import RecordAccumulator
from mq.protocol import limits
from mq.protocol.errors import Busy, Error, InvalidRequest, OutOfSequence
from mq.protocol.wire import Kind, decode_error

cdef enum:
    MAX_REQUEST_BYTES = 1 << 20
    # It covers a sync of 8 ms at 1 GB/s, and three such producers fit what may wait for a shard.
    MAX_WINDOW_BYTES = 8 << 20
    MAX_WINDOW_REQUESTS = 16
    OWN_FRAME_BYTES = 32 << 10  # A channel copies anything smaller.

REQUEST_BYTES, WINDOW_BYTES = MAX_REQUEST_BYTES, MAX_WINDOW_BYTES

# While requests are in flight, records gather for at least so many round trips.
cdef double GATHER_ROUND_TRIPS = 0.5, SATURATED_GATHER_ROUND_TRIPS = 4
cdef double MAX_GATHER_SECONDS = 0.04

# Unless somebody waits for them, batches leave ahead of `linger` at this pace only. Tiny batches
# cost the cluster so much that the next ones stay tiny.
cdef double SECONDS_PER_BATCH = 0.0005, BURST_SECONDS = 0.002, MAX_PACE_SECONDS = 0.02

cdef double REQUEST_TIMEOUT_SECONDS = 7.0  # A shard waits 5 s for its replicas before it answers.
cdef double RECHECK_SECONDS = 0.1
cdef double SOON_SECONDS = 0.005

cdef Py_ssize_t MAX_REQUEST_ENTRIES = limits.MAX_REQUEST_ENTRIES
cdef object PRODUCE = Kind.PRODUCE


@cython.final
cdef class _ShardQueue:
    """What waits for one shard, and what is on its way there."""

    cdef object address, route
    cdef LinkedList sealed  # the queues that have a backlog
    cdef LinkedList filling  # those that have only an open batch, the oldest batch first
    cdef bint is_listed  # among the sender's busy ones
    cdef list requests
    cdef Py_ssize_t bytes_in_flight
    cdef double paced_until
    cdef double round_trip_seconds  # a moving average

    def __init__(self, destination):
        self.address, self.route = destination.address, destination.route
        self.sealed, self.filling, self.requests = LinkedList(), LinkedList(), []
        self.paced_until = -INFINITY

    cdef inline bint has_waiting(self) noexcept:
        return self.sealed.first is not None or self.filling.first is not None

    cdef inline bint is_saturated(self) noexcept:
        return self.bytes_in_flight >= MAX_REQUEST_BYTES

    cdef inline bint has_window(self) noexcept:
        return self.bytes_in_flight < MAX_WINDOW_BYTES and len(self.requests) < MAX_WINDOW_REQUESTS

    cdef double gather_seconds(self, double linger) noexcept:
        """How long an open batch waits for more records, at most."""
        cdef double round_trips = 0
        if self.is_saturated():
            round_trips = SATURATED_GATHER_ROUND_TRIPS
        elif self.requests and linger > 0:
            round_trips = GATHER_ROUND_TRIPS
        return max(linger, min(round_trips * self.round_trip_seconds, MAX_GATHER_SECONDS))

    cdef void note_round_trip(self, double seconds) noexcept:
        # Beyond this it changes nothing, but one stall would be remembered for long.
        seconds = min(seconds, MAX_GATHER_SECONDS / GATHER_ROUND_TRIPS)
        self.round_trip_seconds += (seconds - self.round_trip_seconds) / 4


@cython.final
cdef class _ProduceRequest:
    """It is its own `on_reply`."""

    cdef Sender sender
    cdef _ShardQueue shard
    cdef list batches
    cdef Py_ssize_t plain_bytes, record_count
    cdef double sent_at
    cdef object id

    def __call__(self, reply):
        self.sender.on_reply(self, reply)

    cdef inline bint fits(self, Py_ssize_t size) noexcept:
        return not self.batches or (
            self.plain_bytes + size <= MAX_REQUEST_BYTES and len(self.batches) < MAX_REQUEST_ENTRIES
        )

    cdef int add(self, ProducerBatch batch) except -1:
        batch.queue.on_sent(batch)
        self.batches.append(batch)
        self.plain_bytes += batch.plain_bytes
        self.record_count += batch.count
        return 0

    cdef bint has_lost_leader(self) except -1:
        """Whether to stop waiting. If its topic was made again, only the reply ends the doubt."""
        cdef ProducerBatch batch
        for batch in self.batches:
            queue = batch.queue
            if queue.leader != batch.sent_to_leader and (
                queue.partition == batch.sent_to_partition or queue.leader is None
            ):
                return True
        return False

    cdef list encode(self, uint8_t flags):
        """Large batches are frames of their own. The table and the others are joined."""
        cdef list frames = []
        cdef ProducerBatch batch
        cdef Py_ssize_t count = len(self.batches), first = 0, end, number, size
        cdef uint8_t* at
        while first < count:
            end, size = first, 0 if first else sizeof(RequestOpening) + count * sizeof(TableEntry)
            while end < count and (<ProducerBatch>self.batches[end]).size < OWN_FRAME_BYTES:
                size += (<ProducerBatch>self.batches[end]).size
                end += 1
            if size:
                frames.append(_new_frame(size, &at))
                if first == 0:
                    at = self._write_table(at, flags)
                for number in range(first, end):
                    batch = self.batches[number]
                    memcpy(at, batch.start, batch.size)
                    at += batch.size
            if end < count:
                frames.append(self.batches[end].data)
            first = end + 1
        return frames

    cdef uint8_t* _write_table(self, uint8_t* at, uint8_t flags) except NULL:
        cdef RequestOpening* opening = <RequestOpening*>at
        cdef TableEntry* entry = <TableEntry*>(opening + 1)
        cdef ProducerBatch batch
        opening.flags, opening.unused, opening.count = flags, 0, len(self.batches)
        for batch in self.batches:
            partition = <tuple>batch.sent_to_partition
            entry.topic_id, entry.number = partition[0], partition[1]
            entry.size, entry.placed_for = batch.size, batch.queue.placed_for
            entry += 1
        return <uint8_t*>entry


cdef _new_frame(Py_ssize_t size, uint8_t** start):
    """Memory for the caller to fill. Fresh pages for a large one would cost more than filling."""
    cdef PooledBuffer block
    if size < OWN_FRAME_BYTES:
        frame = PyBytes_FromStringAndSize(NULL, size)
        start[0] = <uint8_t*>PyBytes_AS_STRING(frame)
        return frame
    block = take_buffer(size)
    start[0] = block.start
    return memoryview(block)[:size]


cdef list _results(reply, Py_ssize_t count):
    """For each batch, the offset of its first record or else an error."""
    if isinstance(reply, Error):
        return [reply] * count
    cdef BufferView body = view_readable(reply)
    cdef const uint8_t* at = body.start
    cdef const uint8_t* end = body.start + body.size
    cdef const ResultOpening* result
    cdef list results = []
    while len(results) < count:
        result = take_result(&at, end)
        if result == NULL:
            break
        if result.failure_size == 0:
            results.append(result.base_offset)
            continue
        try:
            results.append(decode_error((<const char*>(result + 1))[: result.failure_size]))
        except InvalidRequest:
            break
    if len(results) < count or at != end:
        return [InvalidRequest("A node's reply cannot be read.", maybe_written=True)] * count
    return results


@cython.final
cdef class Sender:
    """Drains the partitions' queues into produce requests. Only the session's turns touch it.

    It makes the accumulator and joins the session, which calls `advance` in each turn and
    `on_reply` once for each request. Whoever changes a queue calls `schedule`.
    """

    cdef readonly BatchBuffer accumulator
    cdef Session session
    cdef double linger
    cdef uint8_t flags
    cdef bint awaits_acks
    cdef dict shards  # by destination
    cdef list busy  # those with something waiting
    cdef dict delayed  # the queues that are backing off, or have no leader
    cdef double delayed_until
    cdef int64_t version  # of the metadata
    cdef double advanced_at
    cdef double expects_more_until

    def __init__(self, Session session not None, settings, run_blocking, new_queue=PartitionQueue):
        self.accumulator = RecordAccumulator(
            session, settings, run_blocking, self.schedule, new_queue
        )
        self.session, self.linger = session, settings.linger
        self.flags = WAIT_FOR_ISR if settings.acks == "all" else 0
        self.awaits_acks = settings.acks != 0
        self.shards, self.busy, self.delayed = {}, [], {}
        self.delayed_until, self.expects_more_until = INFINITY, -INFINITY
        self.version = session.metadata.version
        session.parts.append(self)

    def advance(self):
        cdef BatchBuffer accumulator = self.accumulator
        cdef double now = self.session.requests.now, due, deadline
        cdef double soon = now + min(self.linger, SOON_SECONDS)
        cdef bint was_due = accumulator.budget.sender_is_due
        accumulator.budget.sender_is_due = False
        if accumulator.budget.changed:
            # Nobody woke a sender that was due, so they may be as old as its last turn.
            accumulator.register_since(self.advanced_at if was_due else now)
            self.expects_more_until = soon
        self.advanced_at = now
        if self.version != <int64_t>self.session.metadata.version:
            self._reroute()
        deadline = accumulator.expire()
        if accumulator.outgrown:
            accumulator.follow_growth()
        if now >= self.delayed_until:
            delayed, self.delayed, self.delayed_until = self.delayed, {}, INFINITY
            for queue in delayed:
                self.schedule(queue)
        due = self._dispatch_all()
        deadline = min(deadline, due, self.delayed_until)
        if self.busy and now < self.expects_more_until:
            # One turn then takes in all the new batches, where each would ask for its own.
            deadline = min(deadline, self.expects_more_until)
        accumulator.budget.sender_is_due = deadline <= soon
        return deadline

    def abort(self, error):
        self.accumulator.abort(error)

    cpdef schedule(self, PartitionQueue queue):
        """List a queue with its shard, or as delayed. Listing one too often does no harm."""
        if not (queue.has_backlog() or queue.open is not None) or queue.must_join_transaction():
            return
        if queue.leader is None or queue.retry_at > self.session.requests.now:
            self._delay(queue)
            return
        if queue.shard is None:
            destination = queue.leader.shard
            if destination not in self.shards:
                self.shards[destination] = _ShardQueue(destination)
            queue.shard = self.shards[destination]
        cdef _ShardQueue shard = <_ShardQueue>queue.shard
        cdef LinkedList waiting = shard.sealed if queue.has_backlog() else shard.filling
        if queue.owner is not waiting:
            waiting.append(queue)
        if not shard.is_listed:
            shard.is_listed = True
            self.busy.append(shard)

    cdef _delay(self, PartitionQueue queue):
        cdef double due = queue.retry_at
        if queue.leader is None:
            self.session.metadata.request_update()
            due = self.session.requests.now + RECHECK_SECONDS
        self.delayed[queue] = None
        self.delayed_until = min(self.delayed_until, due)

    cdef _reroute(self):
        cdef _ShardQueue shard
        cdef _ProduceRequest request
        cdef PartitionQueue queue
        self.version = self.session.metadata.version
        queues = self.accumulator.follow_metadata()
        for shard in list(self.shards.values()):
            for request in list(shard.requests):
                if request.has_lost_leader():
                    self.session.requests.abandon(request.id)
        for destination, shard in list(self.shards.items()):
            shard.sealed.clear()
            shard.filling.clear()
            shard.is_listed = False
            if not shard.requests:
                del self.shards[destination]
        self.busy.clear()
        self.delayed.clear()
        for queue in queues:
            queue.shard = None
            self.schedule(queue)

    cdef double _dispatch_all(self) except? -1:
        cdef double due, deadline = INFINITY
        cdef Py_ssize_t number = 0
        cdef _ShardQueue shard
        while number < len(self.busy):
            shard = self.busy[number]
            due = self._dispatch(shard)
            deadline = min(deadline, due)
            shard.is_listed = shard.has_waiting()
            if shard.is_listed:
                number += 1
            else:
                self.busy.pop(number)
        return deadline

    cdef double _dispatch(self, _ShardQueue shard) except? -1:
        """Send what is due, and say when more will be."""
        cdef double now = self.session.requests.now, due
        cdef _ProduceRequest request
        if not self.session.requests.ready(shard.address):
            self.session.metadata.request_update()
            return now + RECHECK_SECONDS
        while shard.has_window():
            request = _ProduceRequest.__new__(_ProduceRequest)
            request.sender, request.shard, request.batches = self, shard, []
            # Overdue ones go first, or a stream of full batches would hold them back for ever.
            due = self._add_filling(shard, request)
            if not self._add_sealed(shard, request):
                due = now
            elif shard.filling.first is not None and due == INFINITY:
                due = now
            if request.batches:
                self._send(shard, request)
            if due > now:
                return due
        return INFINITY

    cdef bint _add_sealed(self, _ShardQueue shard, _ProduceRequest request) except -1:
        """Take sealed batches, from each queue in turn. Says whether the request has room left."""
        cdef PartitionQueue queue
        cdef ProducerBatch batch
        while shard.sealed.first is not None:
            queue = <PartitionQueue>shard.sealed.first
            batch = queue.next_batch() if queue.retry_at <= self.session.requests.now else None
            if batch is None:
                queue.unlink()  # A reply, or the end of its backoff, brings it back.
                if queue.open is not None and not queue.has_backlog():
                    shard.filling.append(queue)
            elif request.fits(batch.plain_bytes):
                request.add(batch)
                shard.sealed.append(queue)
            else:
                return False
        return True

    cdef double _add_filling(self, _ShardQueue shard, _ProduceRequest request) except? -1:
        """Take the open batches that should wait no longer, and say when the next should not."""
        cdef double now = self.session.requests.now, due = INFINITY
        cdef double gather = shard.gather_seconds(self.linger)
        cdef PartitionQueue queue
        cdef ProducerBatch batch
        if shard.sealed.first is None:
            if self.accumulator.drain_waiters:
                due = now
            elif not shard.requests:
                due = now if self.accumulator.result_waiters else shard.paced_until
        while shard.filling.first is not None:
            queue = <PartitionQueue>shard.filling.first
            batch = queue.open
            if (
                batch is not None
                and queue.retry_at <= now
                and not queue.has_backlog()
                and queue.may_send()
            ):
                if now < min(due, batch.lingers_from + gather):
                    return min(due, batch.lingers_from + gather)
                if not request.fits(batch.builder.size):
                    return now
                self.accumulator.seal(queue)
                if (batch := queue.next_batch()) is not None:
                    request.add(batch)
                if not shard.is_saturated():
                    due = now  # A request is leaving anyway, so the younger ones go with it.
            queue.unlink()
        return INFINITY

    cdef int _send(self, _ShardQueue shard, _ProduceRequest request) except -1:
        cdef double now = self.session.requests.now
        cdef double cost = len(request.batches) * SECONDS_PER_BATCH
        cdef ProducerBatch batch
        frames = request.encode(self.flags)
        request.sent_at = now
        request.id = self.session.requests.send(
            shard.address, PRODUCE, shard.route, frames, request, REQUEST_TIMEOUT_SECONDS
        )
        shard.paced_until = min(
            max(shard.paced_until, now - BURST_SECONDS) + cost, now + MAX_PACE_SECONDS
        )
        shard.requests.append(request)
        shard.bytes_in_flight += request.plain_bytes
        if not self.awaits_acks:
            for batch in request.batches:
                self.accumulator.notify(batch, None, None)
            self.session.again()
        return 0

    cdef int on_reply(self, _ProduceRequest request, reply) except -1:
        cdef _ShardQueue shard = request.shard
        cdef double now = self.session.requests.now
        cdef list results = _results(reply, len(request.batches))
        cdef Py_ssize_t number
        cdef ProducerBatch batch
        shard.requests.remove(request)
        shard.bytes_in_flight -= request.plain_bytes
        shard.note_round_trip(now - request.sent_at)
        if request.record_count == 1 and (
            self.accumulator.result_waiters or self.accumulator.drain_waiters
        ):
            shard.paced_until = -INFINITY  # Its sender waits for each, so pacing gathers nothing.
        elif len(request.batches) > 1:
            # Back to back, requests would fill a small cluster with their fixed costs, and then
            # queue behind each other. No record waits longer than `linger` for this.
            shard.paced_until = max(shard.paced_until, now + shard.round_trip_seconds)
        for number in range(len(results)):
            batch, result = request.batches[number], results[number]
            if type(result) is not int:
                self._on_failure(batch, result)
            elif batch.queue.on_reply(batch, None, now):
                self.accumulator.resolve(batch, result, None)
            self.schedule(batch.queue)
        return 0

    cdef _on_failure(self, ProducerBatch batch, error):
        cdef PartitionQueue queue = batch.queue
        if queue.on_reply(batch, error, self.session.requests.now):
            self.accumulator.resolve(batch, None, error)
        if batch.sent_to_leader != queue.leader:
            queue.retry_at = -INFINITY
        elif not isinstance(error, (Busy, OutOfSequence)):
            self.session.metadata.request_update()
