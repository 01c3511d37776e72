"""Consumers' fetch sessions and their long polls. Consumers see only what is committed.

A session remembers its client's position in each partition, so a fetch does work only for
partitions with new records. This module decides what to read, and plans the reads into a
`FetchResponse`. How the records then travel is up to the response: it copies them, unless it is
the Kafka listener's kind (see `sendfile.py`).
"""

cimport cython
from libc.stdint cimport int64_t

from mq.log.append cimport BaseLog, end_offset
from mq.protocol.sections cimport NO_EPOCH
from mq.replica.commit cimport BaseLeader
from mq.replica.fetch_response cimport PartitionRead
from mq.replica.turn cimport observe

from collections import deque
from functools import partial

from mq.protocol import fetch, limits
from mq.protocol.errors import Busy, Failure, InvalidRequest, OffsetOutOfRange, Unauthorized
from mq.protocol.fetch import MAX_WAIT_MS, Expired, Refused
from mq.protocol.limits import MAX_FETCHES_IN_FLIGHT
from mq.replica.effects import SendFetchResponse

IDLE_SECONDS = 5.0

cdef Py_ssize_t MAX_FETCH_BYTES = limits.MAX_FETCH_BYTES

_PAST_THE_END = Refused(Failure.of(OffsetOutOfRange("The offset is past the end of the log.")))


@cython.final
cdef class _PendingFetch:
    cdef object caller, max_bytes
    cdef double deadline


@cython.final
cdef class ConsumerSession:
    def __cinit__(self, bytes client, number, bint committed):
        self.client, self.number, self.committed = client, number, committed
        self.new_response, self.waits_past_end = FetchResponse, True
        self.fetches, self.pending = 0, deque()
        self.positions, self.ready, self.changed = {}, {}, {}


cpdef int64_t visible_end(BaseLog log, bint committed) except -1:
    return log.get_stable_offset() if committed else log.high_watermark


@cython.final
cdef class FetchRequests:
    def __cinit__(self, BaseContext context not None, replicas):
        self._context, self._replicas = context, replicas
        self._sessions, self._watchers, self.due = {}, {}, {}

    def receive(self, caller, body):
        request = fetch.decode_request(body)
        positions = [FetchPosition(position) for position in request.positions]
        self.add_fetch(self.session_for(caller.client, request), caller, request, positions)

    def add_fetch(self, ConsumerSession session not None, caller, request, list positions):
        cdef FetchPosition position
        session.fetches += 1
        for position in positions:
            session.positions[position.partition] = position
            session.ready[position.partition] = session.changed[position.partition] = None
            self._watchers.setdefault(position.partition, {})[session] = position
        cdef _PendingFetch pending = _PendingFetch.__new__(_PendingFetch)
        pending.caller, pending.max_bytes = caller, min(request.max_bytes, MAX_FETCH_BYTES)
        pending.deadline = self._context.now() + min(request.wait_ms, MAX_WAIT_MS) / 1000
        session.pending.append(pending)
        self._respond(session)

    cpdef wake(self, partition):
        cdef ConsumerSession session
        cdef dict watchers = self._watchers.get(partition)
        if watchers is None:
            return
        role = self._context.roles.get(partition)
        for session, position in watchers.items():
            if _is_ready(role, position, session.committed):
                session.ready[partition] = session.changed[partition] = None
                self.due[session] = None

    def tick(self, double now):
        cdef ConsumerSession session
        for session in list(self._sessions.values()):
            if session.pending:
                self.due[session] = None
            elif not session.filling and session.idle_since + IDLE_SECONDS <= now:
                self._end(session)

    cdef int respond(self) except -1:
        """Respond to each waiting fetch that has something to send, or has waited long enough."""
        due, self.due = self.due, {}
        for session in due:
            self._respond(session)
        return 0

    def end_wait(self, client):
        cdef ConsumerSession session = self._sessions.get(client)
        if session is not None:
            for pending in session.pending:
                (<_PendingFetch>pending).deadline = 0
            self.due[session] = None

    def end(self, client):
        if session := self._sessions.get(client):
            self._end(session)

    def end_all(self):
        for session in list(self._sessions.values()):
            self._end(session)

    def session_for(self, client, request):
        cdef ConsumerSession session = self._sessions.get(client)
        if request.sequence == 0:
            if session is not None:
                self._end(session)
            session = ConsumerSession(client, request.session, request.committed)
            self._sessions[client] = session
        elif (
            session is None
            or session.number != request.session
            or session.fetches != request.sequence
        ):
            raise Busy("The shard has no such fetch session. Begin another.")
        elif (
            len(session.pending) >= MAX_FETCHES_IN_FLIGHT
            or len(session.positions) + len(request.positions) > fetch.MAX_POSITIONS
        ):
            raise InvalidRequest(
                f"A fetch session has at most {MAX_FETCHES_IN_FLIGHT} fetches in flight and "
                f"{fetch.MAX_POSITIONS:,} partitions."
            )
        return session

    def remove(self, ConsumerSession session not None, partition):
        del session.positions[partition]
        session.ready.pop(partition, None)
        session.changed.pop(partition, None)
        watchers = self._watchers[partition]
        del watchers[session]
        if not watchers:
            del self._watchers[partition]

    cdef int _respond(self, ConsumerSession session) except -1:
        cdef _PendingFetch pending
        cdef FetchResponse response
        while session.pending and not session.filling:
            pending = session.pending[0]
            response = self._plan(session, pending.max_bytes) if session.ready else None
            if response is not None and not response.is_empty():
                session.filling, session.planned_at = True, self._context.now()
                self._context.effects.append(SendFetchResponse(pending.caller, response))
            elif pending.deadline <= self._context.now():
                self._context.reply(pending.caller, b"")
            else:
                break
            session.pending.popleft()
            session.idle_since = self._context.now()
        return 0

    cdef FetchResponse _plan(self, ConsumerSession session, max_bytes):
        """Plan a read of each ready partition, until the response is full."""
        cdef FetchResponse response = session.new_response(
            max_bytes, partial(self._advance, session)
        )
        cdef FetchPosition position
        cdef BaseLeader leader
        cdef bint committed = session.committed
        rights = self._context.authorizer.rights_of(session.client)
        limited_rights = rights if rights.limited else None
        for partition in list(session.ready):
            position = session.positions[partition]
            notice = self._notice_for(session, position, limited_rights)
            if notice is not None:
                response.add_notice(position, notice)
                self.remove(session, partition)
            else:
                leader = self._context.roles[partition]
                below = visible_end(leader.log, committed)
                if not response.add_records(leader, position, below, committed):
                    break
                del session.ready[partition]
            if response.size > MAX_FETCH_BYTES:
                break
        if session.ready:
            response.add_unread(map(self._replicas.leader, session.changed))
        session.changed.clear()
        return response

    cdef object _notice_for(self, ConsumerSession session, FetchPosition position, rights):
        """Why the position cannot be served, unless it can."""
        if rights is not None:
            try:
                rights.require_topic("read", position.wire.topic_id)
            except Unauthorized as denial:
                return _refused(self._context, denial)
        role = self._context.roles.get(position.partition)
        if not _leads(role, position):
            return _refused(self._context, self._replicas.refusal(position.partition))
        cdef BaseLeader leader = <BaseLeader>role
        if position.wire.offset < leader.log.get_start_offset():
            return Expired(leader.log.get_start_offset())
        diverged = leader.find_divergence(&position.wire)
        if diverged is not None:
            return diverged
        if not session.waits_past_end and position.wire.offset > end_offset(leader.log):
            return _PAST_THE_END
        return None

    def _advance(self, ConsumerSession session not None, list reads):
        """A response has been sent, so move each of its positions to where its records ended."""
        cdef PartitionRead read
        cdef FetchPosition position
        if reads:
            latencies = self._context.metrics.fetch_latencies
            observe(latencies, self._context.now() - session.planned_at)
        session.filling = False
        self.due[session] = None
        for read in reads:
            position = read.position
            if read.opening.next_offset >= 0:
                traffic = read.source.traffic
                traffic.messages_out += read.opening.next_offset - position.wire.offset
                traffic.bytes_out += read.opening.size
            if session.positions.get(position.partition) is not position:
                continue
            if read.opening.next_offset < 0:
                self.remove(session, position.partition)
                continue
            # A leader's log only grows, so a position that it gave cannot diverge from it.
            position.wire.offset, position.wire.last_epoch = read.opening.next_offset, NO_EPOCH
            if _is_ready(self._context.roles.get(position.partition), position, session.committed):
                session.ready[position.partition] = None

    def _end(self, ConsumerSession session not None):
        del self._sessions[session.client]
        for partition in list(session.positions):
            self.remove(session, partition)
        while session.pending:
            self._context.reply((<_PendingFetch>session.pending.popleft()).caller, b"")


cdef object _refused(BaseContext context, error):
    context.metrics.refused(error)
    return Refused(Failure.of(error))


cdef inline bint _leads(role, FetchPosition position) noexcept:
    return (
        isinstance(role, BaseLeader)
        and (<BaseLeader>role).leader_epoch == position.wire.leader_epoch
    )


cdef bint _is_ready(role, FetchPosition position, bint committed) except -1:
    if not _leads(role, position):
        return True
    return position.wire.offset < visible_end((<BaseLeader>role).log, committed)
