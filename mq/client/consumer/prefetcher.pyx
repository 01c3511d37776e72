"""The fetcher's steady path: it keeps fetches in flight, and buffers what their replies bring.

`Fetcher` (`fetcher.py`) extends `Prefetcher`. It decides which partitions are in which session,
and deals with notices and errors.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint8_t

from mq.client.consumer.buffer cimport BufferedPartition, CompletedFetch, FetchState
from mq.client.net.requests cimport Requests
from mq.protocol.sections cimport RECORDS, SectionOpening, payload_of, take_section
from mq.records.cursor cimport is_exhausted
from mq.records.framing cimport Span
from mq.records.memory cimport BufferView, view_readable

from collections import deque
from operator import attrgetter

from mq.protocol.errors import Error, InvalidRequest
from mq.protocol.fetch import Records, decode_reply, encode_request
from mq.protocol.limits import MAX_FETCHES_IN_FLIGHT
from mq.protocol.wire import Kind

FETCH_BYTES = 2 << 20
PREFETCH_BYTES = 3 * FETCH_BYTES
REQUEST_TIMEOUT_SECONDS = 7.0

cdef Py_ssize_t prefetch_bytes = PREFETCH_BYTES
cdef Py_ssize_t behind_bytes = FETCH_BYTES // 2
cdef object FETCH = Kind.FETCH

cdef enum:
    # One each for the shard, the router and the socket to work on. A consumer that keeps up has a
    # single fetch in flight, so that what arrives meanwhile shares the next reply.
    FETCHES_WHEN_BEHIND = 3


@cython.final
@cython.freelist(8)
cdef class InFlightFetch:
    """It is called with its reply."""

    cdef FetchSession session
    cdef double sent_at
    cdef object id
    cdef dict listed  # the partitions that it added to the session, less those turned away

    def __call__(self, reply):
        if self in self.session.in_flight:
            self.session.on_reply(self, reply)


@cython.final
cdef class FetchSession:
    cdef readonly object destination
    cdef readonly dict partitions
    cdef Prefetcher fetcher
    cdef Requests requests
    cdef object opening
    cdef list in_flight, joining
    cdef int64_t fetches
    cdef bint is_behind

    def __init__(self, Prefetcher fetcher not None, shard, opening):
        self.fetcher, self.requests = fetcher, fetcher._session.requests
        self.destination, self.opening = shard, opening
        self.partitions, self.in_flight, self.joining = {}, [], []

    def add(self, partitions):
        for partition in sorted(partitions, key=attrgetter("turn")):
            self.partitions[partition.id] = partition
            self.joining.append(partition)

    def remove(self, partition):
        cdef InFlightFetch sent
        del self.partitions[partition.id]
        for sent in self.in_flight:
            sent.listed.pop(partition, None)

    def end(self):
        cdef InFlightFetch sent
        in_flight, self.in_flight = self.in_flight, []
        if in_flight:
            sent = in_flight[0]
            for partition in self.partitions.values():
                if partition.unserved_since is None:
                    partition.unserved_since = sent.sent_at
        for sent in in_flight:
            self.requests.abandon(sent.id)

    cdef inline double waiting_since(self) noexcept:
        return (<InFlightFetch>self.in_flight[0]).sent_at if self.in_flight else INFINITY

    cdef top_up(self, double now):
        """Sends as many fetches as should be in flight."""
        if self.joining and len(self.in_flight) < MAX_FETCHES_IN_FLIGHT:
            self.send(now)
        while len(self.in_flight) < (FETCHES_WHEN_BEHIND if self.is_behind else 1):
            self.send(now)

    cdef send(self, double now):
        cdef InFlightFetch sent = InFlightFetch.__new__(InFlightFetch)
        sent.session, sent.sent_at, sent.listed = self, now, {}
        positions = []
        for partition in self.joining:
            sent.listed[partition] = None
            positions.append(partition.fetch_position())
        del self.joining[:]
        wait_ms, max_bytes, _, committed, number, _ = self.opening
        request = encode_request((wait_ms, max_bytes, positions, committed, number, self.fetches))
        self.fetches += 1
        self.in_flight.append(sent)
        address, route, body = self.destination.address, self.destination.route, [request]
        sent.id = self.requests.send(
            address, FETCH, route, body, sent, REQUEST_TIMEOUT_SECONDS, wait_ms / 1000
        )

    cdef on_reply(self, InFlightFetch sent, reply):
        cdef bint is_in_step
        if isinstance(reply, Error):
            return self.fetcher._on_error(self, reply)
        try:
            is_in_step = self.take_sections(reply)
        except Error as error:
            return self.fetcher._on_error(self, error)
        self.in_flight.remove(sent)
        if sent.listed:
            self.fetcher._on_joined(sent.listed)
        if not (is_in_step and self.partitions):
            self.fetcher._end(self)

    cdef bint take_sections(self, body) except -1:
        """False if a partition is not where the shard believes, or wants no more records."""
        cdef BufferView reply = view_readable(body)
        cdef const uint8_t* end = reply.start + reply.size
        cdef const uint8_t* at = reply.start
        cdef bint is_in_step = True
        while at < end:
            if take_section(&at, end) == NULL:
                raise InvalidRequest("The reply to a fetch ends inside a section.")
        self.is_behind = reply.size >= behind_bytes
        at = reply.start
        while at < end:
            is_in_step &= self.take_one(body, reply, take_section(&at, end))
        return is_in_step

    cdef bint take_one(self, body, BufferView reply, const SectionOpening* section) except -1:
        cdef Prefetcher fetcher = self.fetcher
        cdef BufferedPartition partition = self.partitions.get(
            (section.position.topic_id, section.position.number)
        )
        if partition is None or partition.state() != FetchState.FETCHING:
            return False
        if <int64_t>partition.offset != section.position.offset:
            return False
        cdef Span batches = Span(payload_of(section), section.size)
        cdef int64_t next_offset = section.next_offset
        cdef bint is_whole = True
        if section.kind != RECORDS or partition.barrier is not None:
            start = <const uint8_t*>section - reply.start
            _, found = decode_reply(body[start : start + sizeof(SectionOpening) + batches.size])[0]
            if not isinstance(found, Records):
                fetcher._on_notice(self, partition, found)
                return True
            if (records := partition.before_barrier(found)) is None:
                return False
            is_whole = records is found
            batches.size, next_offset = len(records.batches), records.next_offset
        fetcher.turns += 1
        partition.turn = fetcher.turns
        fetcher.ready.append(
            partition.add(reply, batches, next_offset, fetcher._until_time, fetcher._window_end)
        )
        fetcher.ready_bytes += batches.size
        return is_whole


cdef class Prefetcher:
    def __init__(self, session, bint ends, until_time, window_end):
        self.ready, self.failed, self._shards, self.connected = [], deque(), {}, set()
        self._session, self.ends = session, ends
        self._until_time, self._window_end = until_time, window_end
        self._unserved_since = self._plan_at = INFINITY
        self.metadata_version = session.metadata.version

    @property
    def _is_started(self):
        return self.is_started

    cpdef start(self):
        if not self.is_started:
            self.is_started = True
            self._replan()

    cpdef retire(self):
        cdef CompletedFetch fetched
        cdef Py_ssize_t count = 0
        if self.key_order.is_stale:
            self.key_order.review()
        for fetched in self.ready:
            if not is_exhausted(fetched.cursor):
                break
            fetched.partition.buffered.popleft()
            self.ready_bytes -= fetched.cursor.batches.size
            count += 1
        if count:
            del self.ready[:count]
        if self._awaits_room and self.ready_bytes < prefetch_bytes:
            self._replan()

    def advance(self):
        cdef FetchSession shard
        cdef Session session = self._session
        cdef double now = session.requests.now
        cdef int64_t version = session.metadata.version
        if self.metadata_version != version:
            self.metadata_version = version
            self._follow_metadata()
        cdef double review_at = INFINITY
        if self.key_order.is_stale or self.key_order.open:
            review_at = self.key_order.advance()
        connected = session.requests.connected
        if now >= self._plan_at or self.connected != connected:
            self.connected = set(connected)
            self._plan()
        if self.ready_bytes < prefetch_bytes:
            for shard in self._shards.values():
                shard.top_up(now)
        return min(self._plan_at, review_at)

    def longest_unserved(self):
        cdef FetchSession shard
        cdef double since = self.unserved_since()
        for shard in self._shards.values():
            if shard.waiting_since() == since < self._unserved_since:
                return next(iter(shard.partitions.values()))
        return self._unserved

    cdef double unserved_since(self) except? -1:
        """When the longest wait for a leader's reply began. Infinity if there is none."""
        cdef FetchSession shard
        cdef double since = self._unserved_since
        for shard in self._shards.values():
            since = min(since, shard.waiting_since())
        return since

    cpdef _replan(self):
        self._plan_at = -INFINITY

    def _drop_ready(self, partition):
        cdef CompletedFetch fetched
        cdef list kept = []
        for fetched in self.ready:
            if fetched.partition is partition:
                self.ready_bytes -= fetched.cursor.batches.size
            else:
                kept.append(fetched)
        self.ready = kept
